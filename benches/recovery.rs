//! How soon 8 ranks on 2 hosts work again after a death: `cargo test --bench recovery -- --nocapture
//! --test-threads 1`. `TEST_TRIALS` gives the number of deaths, which go round the ranks.
//!
//! The hosts are network namespaces, which need the component `network-tools`. The parts are `#[test]`s only since
//! `test_support` starts ranks that way; they print figures and judge none.

use ccl::{Communicator, Op, UniqueId};
use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};
use std::{collections::BTreeMap, thread::sleep, time::Duration};
use test_support::{
    DEADLINE, Finished, Hosts, Process, in_loopback_namespace_aloud, rank, rank_command, replacing, succeed,
};

const RANKS: usize = 8;

fn number(name: &str) -> Option<usize> {
    std::env::var(name).ok().map(|text| text.trim().parse().expect(name))
}

fn trials() -> usize {
    number("TEST_TRIALS").unwrap_or(2 * RANKS)
}

fn milliseconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_secs_f64() * 1e3
}

/// Notes the time of an event. All processes read one clock.
fn note(event: &str, trial: usize, time: f64) {
    println!("event {event} {trial} {time}");
}

fn good_call(comm: &Communicator) -> ccl::Result<()> {
    let mut values = [1f32; 256];
    comm.allreduce(&mut values, Op::Sum).map(|()| assert!(values == [comm.size() as f32; 256]))
}

/// Makes a call every millisecond or so, until the trial's victim has died.
fn work_until_failure(comm: &Communicator, trial: usize) {
    for call in 0.. {
        if call == 50 && comm.rank() == trial % RANKS {
            note("death", trial, milliseconds());
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        if good_call(comm).is_err() {
            return;
        }
        sleep(Duration::from_millis(1));
    }
}

/// Prints the time between two events, each of which counts where it came last.
fn report(title: &str, ends: &[Finished], [from, to]: [&str; 2]) {
    let mut times = BTreeMap::new();
    for line in ends.iter().flat_map(|end| end.stdout.lines()) {
        if let ["event", event, trial, time] = line.split(' ').collect::<Vec<_>>()[..] {
            let last = times.entry((event, trial.parse::<usize>().unwrap())).or_insert(0f64);
            *last = last.max(time.parse().unwrap());
        }
    }
    let mut spans: Vec<_> = (0..trials()).map(|trial| times[&(to, trial)] - times[&(from, trial)]).collect();
    spans.sort_by(f64::total_cmp);
    println!("| {title} | {:.0} ms | {:.0} ms |", spans[spans.len() / 2], spans[spans.len() - 1]);
}

fn shrink_and_grow_as(rank: usize, trial: usize) -> ccl::Result<()> {
    let grown = if rank < RANKS {
        let comm = ccl::init()?;
        work_until_failure(&comm, trial);
        let smaller = comm.shrink()?.communicator;
        good_call(&smaller)?;
        note("shrunk", trial, milliseconds());
        smaller.barrier()?;
        let id = (smaller.rank() == 0).then(UniqueId::new).transpose()?;
        id.iter().for_each(|id| std::fs::write("id", id.to_bytes()).unwrap());
        smaller.barrier()?;
        println!("growing");
        smaller.grow(id.as_ref(), RANKS)?
    } else {
        let id = UniqueId::from_bytes(&std::fs::read("id").unwrap())?;
        note("init", trial, milliseconds());
        Communicator::from_unique_id(&id, RANKS - 1, RANKS)?
    };
    good_call(&grown)?;
    note("grown", trial, milliseconds());
    grown.close()
}

#[test]
fn shrink_and_grow() {
    if let Some(rank) = rank() {
        return shrink_and_grow_as(rank, number("TRIAL").unwrap()).unwrap();
    }
    in_loopback_namespace_aloud(DEADLINE, || {
        let (hosts, mut ends) = (Hosts::new(2), Vec::new());
        for trial in 0..trials() {
            let start = |rank, host| {
                let mut command = rank_command(rank, RANKS, 29500);
                command.env("TRIAL", trial.to_string()).current_dir(hosts.folder());
                Process::spawn(hosts.enter(host, &mut command))
            };
            let mut ranks: Vec<_> = (0..RANKS).map(|rank| start(rank, rank / 4)).collect();
            ends.push(ranks.remove(trial % RANKS).finish());
            // Looking more often would take the cores from the ranks.
            sleep(Duration::from_millis(300));
            ranks[0].wait_for_output("growing");
            ranks.push(start(RANKS, trial % RANKS / 4));
            ends.extend(succeed(ranks));
        }
        report("from a death to the survivors' next good call, with shrink", &ends, ["death", "shrunk"]);
        report(
            "from a newcomer's from_unique_id to the first good call, with grow",
            &ends,
            ["init", "grown"],
        );
    });
}

fn repair_as_rank() -> ccl::Result<()> {
    let began = milliseconds();
    let mut comm = ccl::init()?;
    let mut is_new = comm.is_newcomer();
    let mut deaths = [0];
    loop {
        good_call(&comm)?;
        let worked = milliseconds();
        comm.allreduce(&mut deaths, Op::Max)?;
        let trial = deaths[0] as usize;
        if trial > 0 {
            note("repaired", trial - 1, worked);
        }
        if std::mem::take(&mut is_new) {
            note("init", trial - 1, began);
        }
        if trial == trials() {
            return comm.close();
        }
        work_until_failure(&comm, trial);
        comm = comm.repair()?.communicator;
        deaths[0] += 1u64;
    }
}

#[test]
fn repair() {
    if rank().is_some() {
        return repair_as_rank().unwrap();
    }
    in_loopback_namespace_aloud(DEADLINE, || {
        let hosts = Hosts::new(2);
        let ends = succeed([0, 1].map(|host| {
            let mut command = replacing(env!("CARGO_BIN_EXE_ccl"), 4 * host..4 * host + 4, RANKS, trials());
            Process::spawn(hosts.enter(host, &mut command))
        }));
        report("from a newcomer's init to the first good call, with repair", &ends, ["init", "repaired"]);
        report("from a death to the next good call, with repair", &ends, ["death", "repaired"]);
    });
}
