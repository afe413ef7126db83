//! Large calls that are spread over channels, each with its own queues and worker.

use crate::collective_check::{COLLECTIVES, check, try_check};
use crate::{options, ranks};
use ccl::raw::Collective::*;
use ccl::{ErrorKind, Op, Options, UniqueId};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

fn with_workers(count: usize) -> Options {
    options().set("CCL_WORKER_COUNT", &count.to_string())
}

#[test]
fn every_collective_gives_right_values() {
    for (size, workers, shared_memory) in [(1, 4, "1"), (2, 7, "1"), (3, 4, "1"), (3, 2, "0")] {
        let options = with_workers(workers).set("CCL_WORKER_AFFINITY", "0").set("CCL_ATL_SHM", shared_memory);
        ranks(options, size, |comm| {
            for collective in COLLECTIVES {
                check(comm, collective, 1_200_001 / size, 0, size == 2);
            }
            Ok(())
        });
    }
}

#[test]
fn ranks_may_have_different_numbers_of_workers() {
    let id = UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        for (rank, workers) in [5, 2, 3].into_iter().enumerate() {
            let id = &id;
            scope.spawn(move || {
                let comm = with_workers(workers).join_unique_id(id, rank, 3).unwrap();
                check(&comm, Allreduce, 900_001, 0, true);
                comm.close().unwrap();
            });
        }
    });
}

#[test]
fn pairs_of_an_alltoallv_may_need_different_numbers_of_channels() {
    ranks(with_workers(3), 3, |comm| {
        // Only ranks 0 and 1 have more than one chunk, and only one way.
        let length = |from: usize, to: usize| if (from, to) == (0, 1) { 3_000_000 } else { from + to };
        let part =
            |from: usize, to: usize| (0..length(from, to)).map(move |at| (at % 251 + 7 * from + to) as u8);
        let rank = comm.rank();
        let sent: Vec<_> = (0..3).map(|to| length(rank, to)).collect();
        let received: Vec<_> = (0..3).map(|from| length(from, rank)).collect();
        let input: Vec<_> = (0..3).flat_map(|to| part(rank, to)).collect();
        let mut output = vec![0; received.iter().sum()];
        comm.alltoallv_into(&input, &mut output, &sent, &received)?;
        assert!(output.into_iter().eq((0..3).flat_map(|from| part(from, rank))));
        Ok(())
    });
}

#[test]
fn more_than_four_threads_share_a_call() {
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = threads.clone();
    let sum = Op::custom(move |total: &mut [u32], next: &[u32]| {
        seen.lock().unwrap().insert(std::thread::current().id());
        total.iter_mut().zip(next).for_each(|(total, next)| *total += next);
    });
    ranks(with_workers(8), 2, |comm| {
        // On a busy machine the caller may be done before a worker wakes.
        for _ in 0..200 {
            let mut values = vec![1u32; 2 << 20];
            comm.allreduce(&mut values, sum.clone())?;
            assert!(values.iter().all(|&value| value == 2));
            let mut count = [threads.lock().unwrap().len() as u32];
            comm.allreduce(&mut count, Op::Min)?;
            if count[0] > 2 * 4 {
                return Ok(());
            }
        }
        panic!("only {} threads took part", threads.lock().unwrap().len());
    });
}

#[test]
fn an_error_on_a_further_channel_fails_the_call_on_all_ranks() {
    let picky = Op::custom(|_: &mut [u32], next: &[u32]| assert!(!next.contains(&13), "unlucky"));
    let errors = with_workers(4).local(2, |comm| {
        let mut values = vec![1u32; 1 << 20];
        // The second run of chunks goes to the second channel.
        values[(768 << 10) / 4] = 13;
        Ok(comm.allreduce(&mut values, picky.clone()).unwrap_err())
    });
    for error in errors.unwrap() {
        assert!(error.to_string().contains("unlucky"), "{error}");
    }
}

#[test]
fn counts_that_differ_are_a_mismatch() {
    let errors = with_workers(4).local(2, |comm| {
        Ok(try_check(&comm, Allreduce, 1_000_000 + 500_000 * comm.rank(), 0, true).unwrap_err())
    });
    assert!(errors.unwrap().iter().all(|error| error.kind() == ErrorKind::Mismatch));
}
