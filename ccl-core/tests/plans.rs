//! Proves every algorithm of the registry, and that the checker catches what it should.

use ccl_core::algorithms::{Algorithm, ONE_SHOT, RING, Seat, serving};
use ccl_core::plan::{Place, Plan, check::prove};
use ccl_core::{Collective, Collective::*, Settings, Topology, selection::choose};

fn one_host(size: usize) -> Topology {
    Topology::new(vec![0; size], |_| 1 << 16)
}

fn plans(algorithm: &Algorithm, collective: Collective, topology: &Topology, root: usize) -> Vec<Plan> {
    (0..topology.size())
        .map(|rank| algorithm.plan(collective, Seat::new(topology, rank, root)).unwrap())
        .collect()
}

fn prove_all(collectives: &[Collective]) {
    for &collective in collectives {
        for (algorithm, size) in
            serving(collective).flat_map(|algorithm| (1..=33).map(move |size| (algorithm, size)))
        {
            let topology = one_host(size);
            let roots = if !collective.has_root() {
                vec![0]
            } else if size <= 9 {
                (0..size).collect()
            } else {
                vec![0, size / 2, size - 1]
            };
            for root in roots {
                let case = format!("{collective} by {} on {size} ranks, root {root}", algorithm.name);
                let proof =
                    prove(collective, root, &topology, &plans(algorithm, collective, &topology, root));
                let proof = proof.unwrap_or_else(|fault| panic!("{case}: {fault}"));
                assert!(proof.in_rank_order || !algorithm.in_rank_order, "{case} is not in rank order");
            }
        }
    }
}

#[test]
fn reductions_are_proven_for_1_to_33_ranks() {
    prove_all(&[Allreduce, Reduce, ReduceScatter]);
}

#[test]
fn copies_are_proven_for_1_to_33_ranks() {
    prove_all(&[Broadcast, Allgather, Alltoall, Alltoallv, Gather, Scatter]);
}

#[test]
fn defaults_on_one_host_fold_in_rank_order() {
    let settings = Settings::new(Default::default()).unwrap();
    for (size, shift) in (1..=70).flat_map(|size| (0..34).map(move |shift| (size, shift))) {
        for collective in [Allreduce, Reduce, ReduceScatter] {
            let chosen = choose(collective, 1 << shift, &one_host(size), &settings).algorithm;
            assert!(
                chosen.in_rank_order && chosen.serves(collective),
                "{collective}, {size} ranks: {chosen:?}"
            );
        }
    }
}

#[test]
fn planted_faults_are_caught() {
    let topology = one_host(3);
    let fault = |algorithm, collective, plant: fn(&mut Vec<Plan>)| {
        let mut plans = plans(algorithm, collective, &topology, 0);
        plant(&mut plans);
        prove(collective, 0, &topology, &plans).unwrap_err()
    };
    let receive_first =
        fault(&RING, Allreduce, |plans| plans.iter_mut().for_each(|plan| plan.steps.swap(0, 1)));
    assert!(receive_first.contains("deadlock"), "{receive_first}");
    let counted_twice =
        fault(&ONE_SHOT, Allreduce, |plans| plans[1].steps[1].sources.push(Place::Input.raw()));
    assert!(counted_twice.contains("rank 1 ends with"), "{counted_twice}");
    let reordered = fault(&ONE_SHOT, Allreduce, |plans| plans[2].steps[1].sources.reverse());
    assert!(reordered.contains("different orders"), "{reordered}");
    let overwritten = fault(&ONE_SHOT, Alltoall, |plans| {
        plans[0].steps.rotate_left(2);
        plans[0].steps.iter_mut().for_each(|step| step.lag = 0);
    });
    assert!(overwritten.contains("in place true"), "{overwritten}");
}
