//! What the defaults do on hosts with more cores than a test machine has, counted on the real plans.

use ccl_core::selection::{Method, Model, Problem, choose};
use ccl_core::sim::{Machine, Outcome, Simulator, compare};
use ccl_core::topology::MAX_FULLY_BUFFERED_RANKS;
use ccl_core::{Collective, Collective::*, Settings, Topology};

const RANKS: [usize; 3] = [8, 64, 128];
const PIECE_BYTES: usize = 32 << 10;

/// Two sockets with a core for each rank, and a cache for every eight cores or each socket.
fn machine(ranks: usize) -> Machine {
    Machine { sockets: 2, caches: (ranks / 8).max(2), cores: None }
}

/// `bytes` is a rank's part where the buffer has parts.
fn simulate_on(machine: Machine, ranks: usize, collective: Collective, bytes: usize) -> Outcome {
    let topology = machine.place(Topology::new(vec![0; ranks]));
    let settings = Settings::new(Default::default()).unwrap();
    let problem = Problem::of_f32(collective, bytes / 4, &topology);
    let choice = choose(problem, &settings);
    let outcome =
        Simulator::new(collective, &topology, Model::REFERENCE, machine).run(choice, bytes / 4).unwrap();
    println!("{collective} of {bytes} on {ranks} by {}: {outcome:?}", choice.method());
    outcome
}

fn simulate(ranks: usize, collective: Collective, bytes: usize) -> Outcome {
    simulate_on(machine(ranks), ranks, collective, bytes)
}

#[test]
fn a_rank_writes_each_byte_once() {
    let bytes = 16 << 20;
    for ranks in RANKS {
        // On a grid a rank also writes the result of its stripe, which is an eighth of the buffer or less.
        for collective in [Allreduce, Reduce, Broadcast] {
            assert!(
                simulate(ranks, collective, bytes).shared_bytes <= bytes + bytes / 8,
                "{collective} on {ranks}"
            );
        }
        let part = bytes / ranks;
        assert_eq!(simulate(ranks, Allgather, part).shared_bytes, part);
        for collective in [ReduceScatter, Alltoall] {
            assert_eq!(simulate(ranks, collective, part).shared_bytes, bytes - part);
        }
    }
}

#[test]
fn large_calls_move_long_pieces_among_any_number_of_ranks() {
    for ranks in RANKS.into_iter().chain([3, 9, 100, 256, 384]) {
        for collective in [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter, Alltoall, Gather, Scatter]
        {
            if collective == ReduceScatter && ranks > MAX_FULLY_BUFFERED_RANKS {
                // Its owners need a message of every rank at once, which bounds the length.
                continue;
            }
            let is_whole = matches!(collective, Allreduce | Reduce | Broadcast);
            let outcome = simulate(ranks, collective, if is_whole { 64 << 20 } else { 256 << 10 });
            assert!(outcome.piece_bytes >= PIECE_BYTES, "{collective} on {ranks}");
        }
    }
}

#[test]
fn small_calls_take_hops_and_messages_in_the_logarithm_of_the_ranks() {
    for ranks in RANKS {
        let logarithm = ranks.ilog2() as usize;
        for (collective, bytes) in
            [(Barrier, 0), (Allreduce, 8), (Allreduce, 256), (Reduce, 8), (Broadcast, 8), (Allgather, 8)]
        {
            let Outcome { chain, messages, .. } = simulate(ranks, collective, bytes);
            assert!(chain <= 2 * logarithm && messages <= 5 * logarithm, "{collective} on {ranks}");
        }
    }
    let [few, many] = [16, 128].map(|ranks| simulate(ranks, Allreduce, 8).seconds);
    assert!(many < 2.5 * few, "eight times the ranks take {:.1} times as long", many / few);
}

#[test]
fn an_allreduce_is_near_the_best_that_keeps_the_order_of_the_ranks() {
    for ranks in RANKS {
        let topology = machine(ranks).place(Topology::new(vec![0; ranks]));
        let mut methods = Method::all(Allreduce, &topology);
        methods.retain(|method| method.algorithm.in_rank_order);
        let counts: Vec<_> = (1..23).step_by(3).map(|shift| 1 << shift).collect();
        let all =
            compare(Allreduce, &topology, (Model::REFERENCE, machine(ranks)), &methods, &counts).unwrap();
        for (at, count) in counts.into_iter().enumerate() {
            let best = all.iter().map(|outcomes| outcomes[at].seconds).fold(f64::INFINITY, f64::min);
            assert!(simulate(ranks, Allreduce, 4 * count).seconds < 1.4 * best, "{count} on {ranks}");
        }
    }
}

#[test]
fn a_broadcast_crosses_between_sockets_once() {
    for (ranks, bytes) in [64, 128].into_iter().flat_map(|ranks| [(ranks, 8), (ranks, 16 << 20)]) {
        assert_eq!(simulate(ranks, Broadcast, bytes).socket_bytes, bytes);
    }
}

#[test]
fn ranks_that_share_cores_keep_their_messages_few_and_long() {
    let two_cores = Machine { cores: Some(2), ..Machine::UNIFORM };
    for ranks in [16, 64, 128] {
        let outcome = simulate_on(two_cores, ranks, Allreduce, 64 << 10);
        assert!(outcome.piece_bytes >= PIECE_BYTES && outcome.chain == 2 && outcome.messages <= 2 * ranks);
    }
}
