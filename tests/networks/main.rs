//! Jobs whose ranks do not all share memory. Those in `hosts` need the component `network-tools`.

mod calls;
#[path = "../collective_check/mod.rs"]
mod collective_check;
mod encryption;
mod faults;
mod flows;
mod generations;
mod heap;
mod hosts;
mod newcomers;
mod partitions;
mod soak;
mod starting;

use ccl::{Communicator, Error, ErrorKind, Op};
use collective_check::{COLLECTIVES, check};
use std::time::{Duration, Instant};
use test_support::{DEADLINE, Process, start_ranks, succeed};

/// The network is the default, or the one that the tests' environment names.
const NO_SHARED_MEMORY: (&str, &str) = ("CCL_ATL_SHM", "0");

/// In a rank, runs `body` and exits. In the test itself, does nothing.
fn as_rank(body: impl FnOnce(Communicator)) {
    if test_support::rank().is_some() {
        body(ccl::init().unwrap_or_else(|error| panic!("{error}")));
        std::process::exit(0);
    }
}

fn over_loopback(size: usize, variables: &[(&str, &str)]) -> Vec<Process> {
    start_ranks(size, |_, command| _ = command.envs([NO_SHARED_MEMORY]).envs(variables.iter().copied()))
}

#[track_caller]
fn expect(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

/// Says "ready" and then sums, with right results, until that fails.
fn sum_until_failure(comm: &Communicator) -> Error {
    comm.barrier().unwrap();
    let began = Instant::now();
    for round in (0u32..).take_while(|_| began.elapsed() < DEADLINE / 2) {
        let mut values = vec![round % 1000; [1, 200_000][round as usize % 2]];
        match comm.allreduce(&mut values, Op::Sum) {
            Ok(()) => assert!(values == vec![round % 1000 * comm.size() as u32; values.len()]),
            Err(error) => return error,
        }
        if round == 2 {
            println!("ready");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    panic!("the sums go on, so the fault did not strike")
}

fn every_collective(comm: &Communicator, counts: &[usize]) {
    for (case, &count) in counts.iter().enumerate() {
        for collective in COLLECTIVES {
            check(comm, collective, count, (case + 1) % comm.size(), case % 2 == 1);
        }
    }
}

/// Passes messages round a ring, and then from everyone to rank 0, which takes them from any source.
fn sends_and_receives(comm: &Communicator, counts: &[usize]) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for &count in counts {
        let of = |rank: usize| (0..count).map(|place| (place * size + rank) as u32).collect::<Vec<_>>();
        let (sending, mut got) = (comm.start_send(of(rank), next, 1), vec![0; count]);
        comm.recv(&mut got, previous, 1).unwrap();
        assert!(got == of(previous) && sending.wait().unwrap() == of(rank));
        if rank != 0 {
            comm.send(&of(rank), 0, 2).unwrap();
        }
        for _ in (1..size).filter(|_| rank == 0) {
            let source = comm.recv_any(&mut got, 2).unwrap();
            assert!(got == of(source));
        }
        comm.barrier().unwrap();
    }
}
