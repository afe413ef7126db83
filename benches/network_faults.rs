//! How soon ranks on 4 hosts of 2 learn of a fault, with default settings:
//! `cargo test --bench network_faults -- --nocapture --test-threads 1`.
//!
//! The hosts are network namespaces, which need the component `network-tools`. The parts are `#[test]`s only since
//! `test_support` starts ranks that way; they print figures and judge none.

use ccl::{Communicator, Op};
use rustix::time::{ClockId, clock_gettime};
use std::{thread::sleep, time::Duration};
use test_support::{DEADLINE, Hosts, Process, in_loopback_namespace_aloud, start_ranks};

const RANKS: usize = 8;
const ODD_RANK: usize = 5;

fn seconds(clock: ClockId) -> f64 {
    Duration::try_from(clock_gettime(clock)).unwrap().as_secs_f64()
}

/// Runs `rank` on every rank, and then shows the largest figure that a rank gave, less what `parent` gives.
fn measure(
    title: &str,
    rank: impl FnOnce(&Communicator) -> f64,
    parent: impl FnOnce(&Hosts, &mut Vec<Process>) -> f64,
) {
    if test_support::rank().is_some() {
        let comm = ccl::init().unwrap();
        comm.barrier().unwrap();
        println!("ready");
        println!("figure {}", rank(&comm));
        // A rank that exits would give the others a second way to find out.
        loop {
            sleep(DEADLINE);
        }
    }
    in_loopback_namespace_aloud(DEADLINE, || {
        let hosts = Hosts::new(RANKS / 2);
        let mut ranks = start_ranks(RANKS, |rank, command| _ = hosts.enter(rank / 2, command));
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        let base = parent(&hosts, &mut ranks);
        let figure = |rank: &mut Process| {
            rank.wait_for_output("figure ");
            rank.stdout().split_once("figure ").unwrap().1.trim().parse::<f64>().unwrap()
        };
        println!("| {title} | {:.3} |", ranks.iter_mut().map(figure).fold(f64::MIN, f64::max) - base);
    });
}

/// Gives the time of the failure.
fn sum_until_failure(comm: &Communicator) -> f64 {
    while comm.allreduce(&mut [0f32; 256], Op::Sum).is_ok() {
        sleep(Duration::from_millis(1));
    }
    seconds(ClockId::Monotonic)
}

/// The odd rank does `mischief` where the others sum. Gives the time from then to the failure.
fn time_mischief(comm: &Communicator, mischief: impl FnOnce()) -> f64 {
    let mut start = [seconds(ClockId::Monotonic) + 0.5];
    comm.broadcast(&mut start, 0).unwrap();
    sleep(Duration::from_secs_f64((start[0] - seconds(ClockId::Monotonic)).max(0.0)));
    if comm.rank() == ODD_RANK {
        mischief();
    }
    sum_until_failure(comm) - start[0]
}

#[test]
fn mismatch() {
    let rank =
        |comm: &Communicator| time_mischief(comm, || _ = comm.allreduce(&mut [0f32; 300_000], Op::Sum));
    measure("a count differs: seconds until the last rank's error", rank, |_, _| 0.0);
}

#[test]
fn abort() {
    let rank = |comm: &Communicator| time_mischief(comm, || comm.abort());
    measure("a rank aborts: seconds until the last rank's error", rank, |_, _| 0.0);
}

#[test]
fn death() {
    measure("a rank is killed: seconds until the last rank's error", sum_until_failure, |_, ranks| {
        sleep(Duration::from_millis(500));
        let now = seconds(ClockId::Monotonic);
        ranks.remove(ODD_RANK).kill();
        now
    });
}

#[test]
fn vanishing() {
    measure("a host's link is cut: seconds until the last rank's error", sum_until_failure, |hosts, _| {
        hosts.cut(ODD_RANK / 2);
        seconds(ClockId::Monotonic)
    });
}
