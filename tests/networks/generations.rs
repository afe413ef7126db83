//! Kill and repair, over and over, on 8 ranks on 2 hosts that each have a `ccl run --replace`. Values must stay right,
//! and the two ranks that are never killed must not grow. `TEST_GENERATIONS` gives the length.

use crate::collective_check::{COLLECTIVES, try_check};
use crate::soak::{MEASURES, Usage, usage, variable};
use crate::{newcomers::select, succeed};
use ccl::{Communicator, ErrorKind::*, Op};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use rustix::process::{Signal, getpid, kill_process};
use std::{thread, time::Duration};
use test_support::{DEADLINE, Hosts, Process, in_loopback_namespace_aloud, rank, replacing};

const MORTALS: [usize; 6] = [0, 2, 3, 4, 5, 7];

/// In fewer generations a process is still making its first connections.
const MIN_FOR_TREND: u64 = 24;

/// How far each of [`MEASURES`] may rise. Staging buffers come and go with the traffic, and connections with the waits.
const SLACK: Usage = [8 << 10, 8 << 10, 256, 16, 0, 4, 0];

/// Checks calls until the generation's victim has died in one of them.
fn live(comm: &Communicator, generation: u64) -> ccl::Result<()> {
    let mut random = SmallRng::seed_from_u64(generation);
    let victim = *MORTALS.choose(&mut random).unwrap();
    let delay = Duration::from_micros(random.random_range(0..3000));
    for call in 0.. {
        if call == 2 && comm.rank() == victim {
            thread::spawn(move || {
                thread::sleep(delay);
                kill_process(getpid(), Signal::KILL)
            });
        }
        let count = *[1, 1, 40, 40, 300, 300, 5000].choose(&mut random).unwrap();
        let root = random.random_range(0..comm.size());
        try_check(comm, *COLLECTIVES.choose(&mut random).unwrap(), count, root, random.random())?;
    }
    Ok(())
}

fn play(generations: u64) {
    let mut comm = ccl::init().unwrap();
    let (mut generation, mut samples) = ([0], Vec::with_capacity(generations as usize + 1));
    loop {
        let mut newest = generation;
        let outcome = comm.allreduce(&mut newest, Op::Max).and_then(|()| {
            generation = newest;
            if !MORTALS.contains(&comm.rank()) {
                samples.push(usage());
            }
            if generation[0] < generations { live(&comm, generation[0]) } else { Ok(()) }
        });
        let Err(error) = outcome else { break };
        assert!(matches!(error.kind(), RankLost | Aborted), "{error}");
        let repaired = comm.repair().unwrap();
        assert_eq!(repaired.survivors.len(), 7);
        comm = repaired.communicator;
        generation[0] += 1;
    }
    if !samples.is_empty() && generations >= MIN_FOR_TREND {
        assert_flat(comm.rank(), &samples);
    }
    comm.close().unwrap();
}

/// The least of the last quarter must not lie above the most of the second.
fn assert_flat(rank: usize, samples: &[Usage]) {
    let quarter = |index: usize| &samples[samples.len() * index / 4..samples.len() * (index + 1) / 4];
    for (measure, name) in MEASURES.into_iter().enumerate() {
        let range = |index| {
            let values = quarter(index).iter().map(|sample| sample[measure]);
            values.clone().min().unwrap()..=values.max().unwrap()
        };
        let ranges = [0, 1, 2, 3].map(range);
        println!("rank {rank}, {name} by quarter: {ranges:?}");
        assert!(*ranges[3].start() <= ranges[1].end() + SLACK[measure], "{name} grew");
    }
}

fn over(network: &str, by_default: u64) {
    let generations = variable("TEST_GENERATIONS", by_default);
    if rank().is_some() {
        return play(generations);
    }
    let limit = DEADLINE + Duration::from_secs(2 * generations);
    in_loopback_namespace_aloud(limit + DEADLINE, || {
        let hosts = Hosts::new(2);
        let mut launchers = [0, 1].map(|host| {
            let ranks = 4 * host..4 * host + 4;
            let mut command = replacing(env!("CARGO_BIN_EXE_ccl"), ranks, 8, generations as usize);
            Process::spawn(hosts.enter(host, select(network, &mut command)))
        });
        // A rank that fails a check is replaced too, and the others would wait for it.
        let has_panicked = |launcher: &Process| launcher.stderr().contains("panicked");
        for _ in 0..limit.as_secs() {
            if launchers[0].wait(Duration::from_secs(1)).is_some() || launchers.iter().any(has_panicked) {
                break;
            }
        }
        launchers.iter().for_each(|it| assert!(!has_panicked(it), "{}{}", it.stdout(), it.stderr()));
        let ends = succeed(launchers);
        let replaced: usize = ends.iter().map(|end| end.stderr.matches("is started again").count()).sum();
        assert_eq!(replaced as u64, generations);
        let lines = ends.iter().flat_map(|end| end.stdout.lines());
        lines.filter(|line| line.contains("by quarter")).for_each(|line| println!("{line}"));
    });
}

#[test]
#[ignore = "needs network-tools"]
fn values_stay_right_and_nothing_grows_over_tcp() {
    over("tcp", MIN_FOR_TREND);
}

#[test]
#[ignore = "needs network-tools and libfabric"]
fn values_stay_right_and_nothing_grows_over_ofi() {
    over("ofi", 6);
}

#[test]
#[should_panic = "sockets grew"]
fn a_socket_left_by_each_generation_fails_a_short_run() {
    assert_flat(
        0,
        &(0..MIN_FOR_TREND).map(|generation| [9000, 0, 0, 50, 4, 20 + generation, 9]).collect::<Vec<_>>(),
    );
}
