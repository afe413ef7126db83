//! The choice of algorithm across hosts, and the settings that steer it.

use ccl_core::algorithms::Participant;
use ccl_core::executor::Schedule;
use ccl_core::selection::{Method, Model, Problem, Tuning, choose, estimate, parts};
use ccl_core::sim::Machine;
use ccl_core::{Call, Collective, Collective::*, DataType, Op, Settings, Topology, Wire, sim};
use std::collections::BTreeSet;

const PLANNED: [Collective; 8] =
    [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter, Gather, Scatter, Alltoall];

/// Ranks in order on hosts that differ by one at most.
fn spread(hosts: usize, ranks: usize) -> Topology {
    Topology::new((0..ranks).map(|rank| rank * hosts / ranks))
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::new(variables.iter().copied().collect()).unwrap()
}

fn counts(collective: Collective, ranks: usize, shifts: &[u32]) -> Vec<usize> {
    let mut counts: Vec<_> =
        shifts.iter().map(|shift| ((1 << shift) / 4 / parts(collective, ranks)).max(1)).collect();
    counts.dedup();
    counts
}

/// `TEST_JOBS="1024/1024 128/1024"` names other hosts and ranks.
#[test]
fn the_default_is_within_a_quarter_of_the_best() {
    let jobs = std::env::var("TEST_JOBS").unwrap_or("2/2 3/3 8/8 13/13 48/48 2/16 3/10 4/32".into());
    let (defaults, mut misses) = (settings(&[]), 0);
    for (hosts, ranks) in jobs.split_whitespace().map(|job| job.split_once('/').unwrap()) {
        let (topology, mut worst) = (spread(hosts.parse().unwrap(), ranks.parse().unwrap()), 0f64);
        for collective in PLANNED {
            let counts = counts(collective, topology.size(), &[3, 12, 15, 17, 19, 21, 24, 27]);
            let methods = Method::all(collective, &topology);
            let outcomes =
                sim::compare(collective, &topology, (Model::REFERENCE, Machine::UNIFORM), &methods, &counts)
                    .unwrap();
            for (size, &count) in counts.iter().enumerate() {
                let problem = Problem::of_f32(collective, count, &topology);
                let rows = || methods.iter().zip(&outcomes).map(|(&method, row)| (method, row[size].seconds));
                let default = choose(problem, &defaults).method();
                let chosen = rows().find(|row| row.0 == default).unwrap();
                let best = rows().min_by(|left, right| left.1.total_cmp(&right.1)).unwrap();
                assert!(
                    best.1 * 1.0001 > sim::lower_bound(collective, &topology, Model::REFERENCE, count),
                    "{best:?}"
                );
                worst = worst.max(chosen.1 / best.1);
                if chosen.1 > 1.25 * best.1 {
                    let [chosen, best] = [chosen, best].map(|(method, seconds)| {
                        let estimated = estimate(problem, method).0;
                        format!("{method} takes {:.0} us (estimated {:.0})", seconds * 1e6, estimated * 1e6)
                    });
                    misses += 1;
                    println!("{hosts}/{ranks}, {collective} of {}: {chosen}, {best}", problem.whole_bytes());
                }
            }
        }
        println!("{hosts} hosts, {ranks} ranks: at most {worst:.2} of the best");
    }
    assert_eq!(misses, 0);
}

#[test]
fn plans_and_peers_grow_slower_than_the_ranks() {
    for (per_host, reproducible) in [(1, "0"), (8, "0"), (8, "1")] {
        let settings = settings(&[("CCL_REPRODUCIBLE", reproducible)]);
        let [fewer, more] = [1024, 8192].map(|ranks| {
            let (topology, mut most) = (spread(ranks / per_host, ranks), [0; 2]);
            for &collective in &PLANNED[..7] {
                for (count, rank) in
                    counts(collective, ranks, &[3, 15, 21, 27]).into_iter().zip([0, 1, 0, ranks / 2])
                {
                    let call =
                        Call::new(collective, std::ptr::null(), std::ptr::null_mut(), count, DataType::F32);
                    let choice = choose(Problem::of_bytes(collective, count * 4, &topology), &settings);
                    let steps = Schedule::new(&call, choice, &topology, rank).unwrap().plan.steps;
                    let peers: BTreeSet<_> =
                        steps.iter().flat_map(|step| step.senders().chain(step.receivers())).collect();
                    most = [most[0].max(steps.len()), most[1].max(peers.len())];
                }
            }
            most
        });
        assert!(more[0] < 2 * fewer[0] && more[1] < 2 * fewer[1] && more[1] < 32, "{fewer:?}, then {more:?}");
    }
}

#[test]
fn every_rank_carries_a_share_between_uneven_hosts() {
    let topology = Topology::new([0, 1, 0, 2, 1, 0, 0, 2, 1]);
    for collective in [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter] {
        let choice = choose(Problem::of_bytes(collective, 16 << 20, &topology), &settings(&[]));
        for rank in 0..topology.size() {
            let participant = Participant { between: choice.between, ..Participant::new(&topology, rank, 0) };
            let steps = choice.algorithm.plan(collective, participant).unwrap().steps;
            let mut peers = steps.iter().flat_map(|step| step.senders().chain(step.receivers()));
            assert!(
                peers.any(|peer| topology.host_of(peer) != topology.host_of(rank)),
                "{collective}, rank {rank}"
            );
        }
    }
}

#[test]
fn wide_partials_fit_where_hosts_have_many_ranks() {
    let topology = spread(8, 2048);
    let call =
        Call::new(ReduceScatter, std::ptr::null(), std::ptr::null_mut(), 1, DataType::I64).with_op(Op::Avg);
    let choice = choose(
        Problem::of_bytes(ReduceScatter, 8, &topology),
        &settings(&[("CCL_REDUCE_SCATTER", "leaders")]),
    );
    let shape = Schedule::new(&call, choice, &topology, 1).unwrap().plan.shape;
    assert!(shape.widest_local * 16 <= topology.local_message_bytes());
}

#[test]
fn narrow_floats_go_by_an_algorithm_that_sends_no_partial_sums() {
    let topology = spread(16, 16);
    for (collective, least) in [(Allreduce, 1.875), (ReduceScatter, 0.9375)] {
        for bytes in [2 << 20, 16 << 20, 1 << 30] {
            let count = bytes / 2 / parts(collective, 16);
            let call = Call::new(collective, std::ptr::null(), std::ptr::null_mut(), count, DataType::BF16);
            let choice = choose(Problem::new(&call, &topology, Wire::Exact), &settings(&[]));
            let schedule = Schedule::new(&call, choice, &topology, 3).unwrap();
            let steps = schedule.plan.in_order(schedule.chunking.chunks);
            let operands = steps.flat_map(|(step, chunk)| schedule.bind(step, chunk).unwrap().destinations);
            let sent: usize = operands.filter(|to| to.is_message()).map(|to| to.bytes).sum();
            let sent = sent as f64 / bytes as f64;
            assert!(sent < 1.001 * least, "{collective} of {bytes} sends {sent} by {}", choice.method());
        }
    }
}

#[test]
fn a_narrow_wire_passes_over_a_tuned_algorithm_that_cannot_use_it() {
    let (topology, mut tuned) = (spread(4, 4), settings(&[]));
    tuned.tuning = Tuning::parse("ccl-tuning 1\nallreduce 4 4 0-max recursive_doubling").unwrap();
    let wire = |count, settings: &Settings| {
        let call = Call::new(Allreduce, std::ptr::null(), std::ptr::null_mut(), count, DataType::F32);
        choose(Problem::new(&call, &topology, Wire::Int8), settings).wire
    };
    assert_eq!([wire(1024, &tuned), wire(1025, &tuned)], [Wire::Exact, Wire::Int8]);
    assert_eq!(wire(1025, &settings(&[("CCL_ALLREDUCE", "one_shot")])), Wire::Exact);
    assert!(Settings::new([("CCL_WIRE", "bf16"), ("CCL_REPRODUCIBLE", "1")].into_iter().collect()).is_err());
}

#[test]
fn reproducible_choices_keep_the_order_at_every_size() {
    let settings = settings(&[("CCL_REPRODUCIBLE", "on")]);
    for topology in [(2, 2), (2, 7), (3, 3), (5, 20), (200, 200)].map(|(hosts, ranks)| spread(hosts, ranks)) {
        for (collective, shift) in
            (0..32).flat_map(|shift| [Allreduce, Reduce, ReduceScatter].map(|it| (it, shift)))
        {
            let method = choose(Problem::of_bytes(collective, 1 << shift, &topology), &settings).method();
            assert!(method.is_reproducible(collective, &topology), "{collective} by {method}");
        }
    }
}

#[test]
fn scaleout_forces_the_phase_between_hosts() {
    let chosen = |collective, variables: &[(&str, &str)], hosts| {
        choose(Problem::of_bytes(collective, 1 << 22, &spread(hosts, 8)), &settings(variables))
            .method()
            .to_string()
    };
    let scaleout = [("CCL_ALLREDUCE_SCALEOUT", "ring:0-1K; Double-Tree:1025-max")];
    assert_eq!(chosen(Allreduce, &scaleout, 4), "hierarchical/double_tree");
    assert_eq!(chosen(Allreduce, &scaleout, 8), "double_tree");
    assert_eq!(chosen(Allreduce, &scaleout, 1), chosen(Allreduce, &[], 1));
    assert_eq!(chosen(Allreduce, &[scaleout[0], ("CCL_ALLREDUCE", "leaders")], 4), "leaders/double_tree");
    assert_eq!(chosen(Allreduce, &[scaleout[0], ("CCL_ALLREDUCE", "star")], 4), "star");
    assert_eq!(chosen(Broadcast, &[("CCL_BCAST_SCALEOUT", "tree")], 4), "hierarchical/binomial");
    assert_eq!(chosen(Alltoall, &[("CCL_ALLTOALL_SCALEOUT", "pairwise")], 4), "pairwise");
    assert!(chosen(Allreduce, &[("CCL_ALLREDUCE", "2d")], 4).starts_with("hierarchical/"));
    assert!(Settings::new([("CCL_REDUCE_SCALEOUT", "leaders")].into_iter().collect()).is_err());
}

#[test]
fn a_tuning_file_holds_for_its_shape_and_yields_to_what_is_forced_or_promised() {
    let saved = "\u{feff}# ours\r\n\r\nCCL-Tuning  1\r\nAllReduce\t4 8 0 - 4 KiB Leaders/Ring # why\r\nccl-tuning 1\rallreduce 4 8 64-64 star";
    let chosen = |bytes, hosts, variables: &[(&str, &str)]| {
        let mut settings = settings(variables);
        settings.tuning = Tuning::parse(saved).unwrap();
        choose(Problem::of_bytes(Allreduce, bytes, &spread(hosts, 8)), &settings).method().to_string()
    };
    assert_eq!([chosen(4096, 4, &[]), chosen(64, 4, &[])], ["leaders/ring", "star"]);
    assert_eq!(chosen(8, 4, &[("CCL_ALLREDUCE", "binomial")]), "binomial");
    for other in [chosen(4097, 4, &[]), chosen(8, 2, &[]), chosen(8, 4, &[("CCL_REPRODUCIBLE", "1")])] {
        assert_ne!(other, "leaders/ring");
    }
}

#[test]
fn a_bad_tuning_file_says_what_is_wrong() {
    let fault = |text: &str| Tuning::parse(text).unwrap_err();
    assert!(fault("").contains("does not begin") && fault("ccl-tuning 3").contains("version 3"));
    assert!(Tuning::load("/dev/zero").unwrap_err().contains("larger than 1 MiB"));
    for (line, complaint) in [
        ("allreduce 2 4", "line 3, a rule needs"),
        ("allreduce 5 4 0-max ring", "hosts takes"),
        ("allreduce 2 4 9-1 ring", "bytes takes"),
        ("gather 2 4 0-max ring", "gather has no algorithm ring"),
        ("allreduce 2 4 0-max ring/ring", "neither"),
        ("allreduce 2 4 0-max leaders", "neither"),
        ("allreduce 1 4 0-max ring", "would change the bits"),
    ] {
        let fault = fault(&format!("ccl-tuning 1\r\n\r\n{line}"));
        assert!(fault.contains(complaint), "{fault}");
    }
}
