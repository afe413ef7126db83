//! Proves every algorithm of the registry, and that the checker catches what it should.

use ccl_core::algorithms::{Algorithm, KNOMIAL, ONE_SHOT, Participant, RING, TWO_SHOT, serving};
use ccl_core::plan::{Place, Plan, check::prove};
use ccl_core::selection::{Method, Problem, choose};
use ccl_core::topology::{Level, Locality};
use ccl_core::{Collective, Collective::*, Settings, Topology};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

fn one_host(size: usize) -> Topology {
    Topology::new(vec![0; size])
}

fn plans(algorithm: &Algorithm, collective: Collective, topology: &Topology, root: usize) -> Vec<Plan> {
    (0..topology.size())
        .map(|rank| algorithm.plan(collective, Participant::new(topology, rank, root)).unwrap())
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

/// Even hosts in order, hosts of any sizes in any order, and one large host among small ones.
fn placements(size: usize) -> [Topology; 3] {
    let mut random = SmallRng::seed_from_u64(size as u64);
    let per_host = (2..size).rev().find(|&ranks| size.is_multiple_of(ranks) && ranks <= 4).unwrap_or(2);
    let hosts = random.random_range(2..=size.min(7));
    let mut lopsided: Vec<_> = (0..size).map(|rank| rank.saturating_sub(size * 2 / 3 - 1)).collect();
    lopsided.iter_mut().for_each(|host| *host = (*host).min(3));
    lopsided.shuffle(&mut random);
    let any = (0..size).map(|_| random.random_range(0..hosts)).collect();
    [(0..size).map(|rank| rank / per_host).collect(), any, lopsided]
        .map(|labels: Vec<_>| Topology::new(labels))
}

/// Also shows that all reproducible methods reduce in one order, whatever the collective and its root.
fn prove_on_hosts(sizes: impl Iterator<Item = usize>) {
    for (size, topology) in sizes.flat_map(|size| placements(size).map(|topology| (size, topology))) {
        let (mut random, mut orders) = (SmallRng::seed_from_u64(size as u64), Vec::new());
        for collective in [Allreduce, Reduce, ReduceScatter, Broadcast, Allgather, Gather, Scatter] {
            // Other flat plans do not depend on the hosts.
            let differs =
                |method: &Method| method.between.is_some() || matches!(collective, Gather | Scatter);
            for method in Method::all(collective, &topology).into_iter().filter(differs) {
                let root = if collective.has_root() { random.random_range(0..size) } else { 0 };
                let (between, pieces) =
                    (method.between.unwrap_or(&ONE_SHOT), [1, 1, 2, 6][random.random_range(0..4)]);
                let participant =
                    |rank| Participant { between, pieces, ..Participant::new(&topology, rank, root) };
                let plans: Vec<_> = (0..size)
                    .map(|rank| method.algorithm.plan(collective, participant(rank)).unwrap())
                    .collect();
                let case = format!(
                    "{collective} by {method} in {pieces} pieces on {:?}, root {root}",
                    topology.hosts()
                );
                let proof = prove(collective, root, &topology, &plans)
                    .unwrap_or_else(|fault| panic!("{case}: {fault}"));
                if collective.reduces() && method.is_reproducible(collective, &topology) {
                    orders.push(proof.order);
                    assert!(
                        proof.order.is_some() && proof.order == orders[0],
                        "{case} reduces in another order"
                    );
                }
            }
        }
    }
}

#[test]
fn two_levels_are_proven_for_2_to_24_ranks() {
    prove_on_hosts(2..=24);
}

#[test]
fn two_levels_are_proven_for_25_to_33_ranks() {
    prove_on_hosts(25..=33);
}

#[test]
fn the_cube_has_one_tree_for_every_reduction_and_root() {
    for size in 2..=20 {
        let (topology, mut orders) = (Topology::new(0..size), Vec::new());
        for (collective, root) in
            (0..size).map(|root| (Reduce, root)).chain([(Allreduce, 0), (ReduceScatter, 0)])
        {
            for method in Method::all(collective, &topology) {
                if method.is_reproducible(collective, &topology) {
                    let plans = plans(method.algorithm, collective, &topology, root);
                    orders.push(prove(collective, root, &topology, &plans).unwrap().order);
                }
            }
        }
        assert!(orders[0].is_some() && orders.iter().all(|order| *order == orders[0]), "{size} ranks");
    }
}

#[test]
fn defaults_on_one_host_reduce_in_rank_order() {
    let settings = Settings::new(Default::default()).unwrap();
    for (size, shift) in (1..=70).flat_map(|size| (0..34).map(move |shift| (size, shift))) {
        for collective in [Allreduce, Reduce, ReduceScatter] {
            let chosen =
                choose(Problem::of_bytes(collective, 1 << shift, &one_host(size)), &settings).algorithm;
            assert!(
                chosen.in_rank_order && chosen.serves(collective),
                "{collective}, {size} ranks: {chosen:?}"
            );
        }
    }
}

#[test]
fn two_shot_is_proven_for_any_number_of_owners() {
    for (size, collective) in [2, 5, 12].into_iter().flat_map(|size| [(size, Allreduce), (size, Reduce)]) {
        let topology = one_host(size);
        for owners in 1..=size {
            let participant = |rank| Participant { owners, ..Participant::new(&topology, rank, size / 2) };
            let plans: Vec<_> =
                (0..size).map(|rank| TWO_SHOT.plan(collective, participant(rank)).unwrap()).collect();
            assert!(prove(collective, size / 2, &topology, &plans).unwrap().in_rank_order);
        }
    }
}

#[test]
fn the_knomial_tree_leaves_each_cache_and_node_once() {
    // Ranks go round two nodes of three caches each, as when a launcher maps them by socket.
    let locality = |rank| Locality { node: Some(rank as u32 % 2), cache: Some(rank as u32 % 6) };
    let topology = one_host(47).with_localities(locality);
    for collective in [Allreduce, Reduce, Broadcast, Allgather] {
        let root = if collective.has_root() { 17 } else { 0 };
        let plans = plans(&KNOMIAL, collective, &topology, root);
        assert!(prove(collective, root, &topology, &plans).unwrap().in_rank_order);
        let messages_across = |level| {
            let sent_by = |(rank, plan): (usize, &Plan)| {
                let receivers = plan.steps.iter().flat_map(|step| step.receivers());
                receivers.filter(|&peer| topology.distance(rank, peer) == level).count()
            };
            plans.iter().enumerate().map(sent_by).sum::<usize>()
        };
        let ways = if collective.has_root() { 1 } else { 2 };
        assert_eq!([Level::Node, Level::Host].map(messages_across), [4 * ways, ways]);
    }
}

#[test]
fn a_plan_that_needs_more_slots_than_it_says_is_caught() {
    let topology = one_host(64);
    let mut plans = plans(&ONE_SHOT, Alltoall, &topology, 0);
    plans.iter_mut().for_each(|plan| plan.shape.needs_few_slots = true);
    assert!(prove(Alltoall, 0, &topology, &plans).unwrap_err().contains("deadlock"));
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
    let lent = fault(&ONE_SHOT, Allreduce, |plans| {
        plans.iter_mut().for_each(|plan| plan.shape.lends_in_place = true)
    });
    assert!(lent.contains("in place true") && lent.contains("a peer may still read"), "{lent}");
    let overwritten = fault(&ONE_SHOT, Alltoall, |plans| {
        plans[0].steps.rotate_left(2);
        plans[0].steps.iter_mut().for_each(|step| step.stage = 0);
    });
    assert!(overwritten.contains("in place true"), "{overwritten}");
}
