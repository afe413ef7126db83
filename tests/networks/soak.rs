//! Mixed calls on 8 ranks on 2 hosts, with communicators made and dropped all the while. Nothing may grow.
//!
//! `TEST_SOAK_SECONDS` gives the length, and `TEST_SOAK_PAUSE_MS` a rest after each round.

use crate::{
    as_rank,
    collective_check::{COLLECTIVES, check},
    heap,
    hosts::start,
    sends_and_receives, succeed,
};
use ccl::{Communicator, Op};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};
use test_support::{DEADLINE, Hosts, in_loopback_namespace_aloud};

const PLACES: [usize; 8] = [0, 0, 1, 0, 1, 1, 0, 1];
const SAMPLES: u32 = 60;
const MIN_ROUNDS: u32 = 16;
/// A process remembers the last 1,024 communicators, and a round makes one.
const WARM_AFTER_ROUNDS: u32 = 1024;
/// Until then staging buffers and that memory may still be filling up to their limits.
const COLD_SLACK_KIB: u64 = 48 << 10;
const WARM_SLACK_KIB: u64 = 2 << 10;
/// For the least live heap apart from staging buffers, which neither the allocator nor a busy moment moves.
const HEAP_SLACK_KIB: u64 = 256;
/// A listener, and to each rank one connection for data, and one each way for credit, control, monitoring and four
/// stripes. Twice that, since calls may cross.
const MAX_SOCKETS: u64 = 2 * 15 * PLACES.len() as u64;

pub const MEASURES: [&str; 7] =
    ["resident KiB", "staging KiB", "other heap KiB", "mappings", "threads", "sockets", "other descriptors"];
const OTHER_HEAP: usize = 2;
pub type Usage = [u64; MEASURES.len()];

pub fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().expect(name))
}

pub fn usage() -> Usage {
    let read = |file| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let status = read("status");
    let field =
        |name| status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap();
    let (sockets, others): (Vec<_>, Vec<_>) = (std::fs::read_dir("/proc/self/fd").unwrap().flatten())
        .flat_map(|entry| entry.path().read_link())
        .partition(|target| target.to_string_lossy().starts_with("socket:"));
    // Pages of the program's own file come and go with the page cache.
    let resident = field("RssAnon:") + field("RssShmem:");
    let (staging, other_heap) = heap::live_bytes();
    [
        resident,
        staging >> 10,
        other_heap >> 10,
        read("maps").lines().count() as u64,
        field("Threads:"),
        sockets.len() as u64,
        others.len() as u64,
    ]
}

/// All ranks draw the same numbers from `random`.
fn round(world: &Communicator, kept: &mut VecDeque<Communicator>, random: &mut SmallRng) {
    let splits: [(u64, i64); PLACES.len()] = std::array::from_fn(|_| random.random());
    let ((colour, key), colours) = (splits[world.rank()], random.random_range(1..=3));
    kept.push_back(match random.random_bool(0.3) {
        true => world.duplicate().unwrap(),
        false => world.split(Some(colour % colours), key).unwrap().unwrap(),
    });
    for comm in [world, &kept[kept.len() - 1], &kept[random.random_range(0..kept.len())]] {
        let longest = *[1, 40, 40, 3000, 3000, 3000, 40_000, 150_000].choose(random).unwrap();
        let (count, root) = (random.random_range(0..=longest), random.random::<u32>() as usize % comm.size());
        match random.random_range(0..8) {
            0 if comm.size() > 1 => sends_and_receives(comm, &[count]),
            0 => {}
            1 => {
                let start = |call: u32| comm.start_allreduce(vec![call + comm.rank() as u32; count], Op::Max);
                for (call, request) in [0, 1, 2].map(start).into_iter().enumerate().rev() {
                    assert!(request.wait().unwrap() == vec![(call + comm.size() - 1) as u32; count]);
                }
            }
            _ => check(comm, *COLLECTIVES.choose(random).unwrap(), count, root, random.random()),
        }
    }
    retire_all_but(3, kept, random);
}

fn retire_all_but(newest: usize, kept: &mut VecDeque<Communicator>, random: &mut SmallRng) {
    for old in kept.drain(..kept.len().saturating_sub(newest)) {
        if random.random() {
            old.close().unwrap();
        }
    }
}

/// The least of the last quarter must not lie above the most of the first half.
fn assert_flat(samples: &[(u32, Usage)]) {
    let (early, late) = (&samples[..samples.len().div_ceil(2)], &samples[samples.len() * 3 / 4..]);
    let is_warm = early[early.len() - 1].0 >= WARM_AFTER_ROUNDS;
    let (memory, mappings) = if is_warm { (WARM_SLACK_KIB, 16) } else { (COLD_SLACK_KIB, 128) };
    for (measure, slack) in [memory, memory, memory, mappings, 0, MAX_SOCKETS, 0].into_iter().enumerate() {
        let before = early.iter().map(|sample| sample.1[measure]).max().unwrap();
        let after = late.iter().map(|sample| sample.1[measure]).min().unwrap();
        assert!(after <= before + slack, "{} grew from {before} to {after}: {samples:?}", MEASURES[measure]);
    }
    assert!(samples.iter().all(|(_, [.., sockets, _])| *sockets <= MAX_SOCKETS), "{samples:?}");
}

/// Once warm, the least live heap of the last quarter must be that of the second.
fn assert_no_leak(samples: &[(u32, Usage)]) {
    let quarter = |index: usize| &samples[samples.len() * index / 4..samples.len() * (index + 1) / 4];
    if quarter(1).first().is_some_and(|(rounds, _)| *rounds >= WARM_AFTER_ROUNDS) {
        let least = |index| quarter(index).iter().map(|(_, usage)| usage[OTHER_HEAP]).min().unwrap();
        let (before, after) = (least(1), least(3));
        assert!(
            after <= before + HEAP_SLACK_KIB,
            "the heap leaks, from {before} KiB to {after}: {samples:?}"
        );
    }
}

fn soak(world: Communicator, length: Duration) {
    let (began, pause) = (Instant::now(), Duration::from_millis(variable("TEST_SOAK_PAUSE_MS", 0)));
    let (mut kept, mut random, mut samples) = (VecDeque::new(), SmallRng::seed_from_u64(1), Vec::new());
    for rounds in 1.. {
        round(&world, &mut kept, &mut random);
        std::thread::sleep(pause);
        let mut seconds = [began.elapsed().as_secs_f64()];
        world.broadcast(&mut seconds, 0).unwrap();
        let elapsed = Duration::from_secs_f64(seconds[0]);
        if rounds >= MIN_ROUNDS / 2 && elapsed >= length / SAMPLES * (samples.len() as u32 + 1) {
            // What a communicator holds depends on the calls that it has seen.
            retire_all_but(0, &mut kept, &mut random);
            world.barrier().unwrap();
            let mut most = usage();
            samples.push((rounds, most));
            world.allreduce(&mut most, Op::Max).unwrap();
            if world.rank() == 0 && length.as_secs() >= SAMPLES.into() {
                let figures = most.iter().zip(MEASURES).map(|(figure, name)| format!(", {figure} {name}"));
                println!(
                    "{} s, {rounds} rounds; at most{}",
                    elapsed.as_secs(),
                    &figures.collect::<String>()[1..]
                );
            }
            if elapsed >= length && rounds >= MIN_ROUNDS {
                break;
            }
        }
    }
    world.close().unwrap();
    assert_flat(&samples);
    assert_no_leak(&samples);
}

#[test]
#[ignore = "needs network-tools"]
fn values_stay_right_and_nothing_grows() {
    let length = Duration::from_secs(variable("TEST_SOAK_SECONDS", 4));
    as_rank(|world| soak(world, length));
    in_loopback_namespace_aloud(length + 2 * DEADLINE, || {
        let (hosts, began) = (Hosts::new(2), Instant::now());
        let (mut ranks, mut shown) = (start(&hosts, &PLACES, &[]), 0);
        while ranks[0].wait(Duration::ZERO).is_none() && began.elapsed() < length + DEADLINE {
            std::thread::sleep(Duration::from_millis(500));
            let printed = ranks[0].stdout();
            print!("{}", &printed[std::mem::replace(&mut shown, printed.len())..]);
        }
        succeed(ranks);
    });
}

#[test]
#[should_panic = "resident KiB grew"]
fn a_leak_of_a_few_kibibytes_a_round_fails_a_long_run() {
    let sample = |rounds: u32| (rounds, [9000 + 3 * u64::from(rounds), 0, 0, 50, 4, 20, 9]);
    assert_flat(&(0..4000).step_by(50).map(sample).collect::<Vec<_>>());
}

#[test]
#[should_panic = "the heap leaks"]
fn a_leak_of_a_few_words_a_round_fails_a_long_run() {
    let sample = |rounds: u32| (rounds, [9000, 0, 2700 + 32 * u64::from(rounds) / 1024, 50, 4, 20, 9]);
    assert_no_leak(&(0..20_000).step_by(300).map(sample).collect::<Vec<_>>());
}
