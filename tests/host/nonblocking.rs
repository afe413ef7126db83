//! Requests, scopes, groups, and several threads and communicators at once.

use crate::collective_check::{COLLECTIVES, check};
use crate::{options, ranks};
use ccl::{
    Communicator, Op,
    raw::Collective::{Allgatherv, Allreduce, Alltoallv},
};
use std::time::{Duration, Instant};

fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + test_support::DEADLINE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn every_owning_call_runs_in_order_and_is_waited_for_backwards() {
    ranks(options(), 2, |comm| {
        let mine = || vec![1 + comm.rank() as i16, 10 + comm.rank() as i16];
        let pick = |first: &[i16], second: &[i16]| [first, second][comm.rank()].to_vec();
        let requests = [
            (comm.start_allreduce(mine(), Op::Sum), vec![3, 21]),
            (comm.start_reduce(mine(), Op::Prod, 1), pick(&[1, 10], &[2, 110])),
            (comm.start_broadcast(mine(), 1), vec![2, 11]),
            (comm.start_allgather(mine()), vec![1, 11]),
            (comm.start_allgatherv(mine(), &[0, 2]), vec![2, 11]),
            (comm.start_reduce_scatter(mine(), Op::Sum), pick(&[3, 10], &[2, 21])),
            (comm.start_alltoall(mine()), pick(&[1, 2], &[10, 11])),
            (comm.start_gather(pick(&[1, 0], &[7]), 0), pick(&[1, 7], &[7])),
            (comm.start_scatter(pick(&[0], &[5, 6]), 1), pick(&[5], &[5, 6])),
        ];
        let counts = [[0, 2], [2, 0]][comm.rank()];
        let (swap, barrier) =
            (comm.start_alltoallv(mine(), vec![0; 2], &counts, &counts), comm.start_barrier());
        comm.barrier()?;
        assert!(barrier.test()? && swap.wait()?.1 == pick(&[2, 11], &[1, 10]));
        for (request, expected) in requests.into_iter().rev() {
            assert_eq!(request.wait()?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_request_that_is_only_tested_completes() {
    ranks(options(), 3, |comm| {
        for count in [1, 1_000_000] {
            let request = comm.start_allreduce(vec![1u32; count], Op::Sum);
            eventually(|| request.test().unwrap());
            assert!(request.wait()? == vec![3; count]);
        }
        Ok(())
    });
}

#[test]
fn calls_advance_while_the_caller_makes_none() {
    test_support::in_ranks(2, &[], |_| {
        let comm = ccl::init().unwrap();
        for (number, count) in (1..).step_by(2).zip([1, 2_000_000, 1]) {
            drop(comm.start_allreduce(vec![0u8; count], Op::Sum));
            let request = comm.start_allreduce(vec![2u8; count], Op::Sum);
            eventually(|| comm.completed_calls() == number + 1);
            assert!(request.wait().unwrap() == vec![4; count]);
            // Long enough for the progress thread to fall asleep.
            std::thread::sleep(Duration::from_millis(50 * comm.rank() as u64 + 30));
        }
    });
}

#[test]
fn opposite_orders_of_waiting_finish() {
    test_support::in_ranks(2, &[], |rank| {
        let first = ccl::init().unwrap();
        let second = first.duplicate().unwrap();
        for count in [1, 1_000_000] {
            let mut requests =
                Vec::from([&first, &second].map(|comm| comm.start_allreduce(vec![1u32; count], Op::Sum)));
            requests.rotate_left(rank);
            requests.into_iter().for_each(|request| assert!(request.wait().unwrap() == vec![2; count]));
        }
    });
}

#[test]
fn two_threads_each_drive_their_own_communicator() {
    fn is_send_and_sync<T: Send + Sync>(value: T) -> T {
        value
    }
    test_support::in_ranks(3, &[], |_| {
        let world = is_send_and_sync(ccl::init().unwrap());
        let drive = |comm: Communicator| {
            (0..200).for_each(|turn| check(&comm, COLLECTIVES[turn % 11], turn * 31, turn % 3, true))
        };
        let threads = [world.duplicate().unwrap(), world].map(|comm| std::thread::spawn(move || drive(comm)));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_group_fuses_small_allreduces_of_one_kind() {
    ranks(options(), 3, |comm| {
        let (mut sums, mut maxima, mut large) =
            ([[1u32; 5]; 40], [[comm.rank() as u32]; 2], vec![1u32; 100_000]);
        comm.group(|group| {
            sums.iter_mut().try_for_each(|sum| group.allreduce(sum, Op::Sum))?;
            group.allreduce::<u32>(&mut [], Op::Sum)?;
            maxima.iter_mut().try_for_each(|most| group.allreduce(most, Op::Max))?;
            group.allreduce(&mut large, Op::Max)
        })?;
        assert_eq!((sums, maxima, large[99_999], comm.completed_calls()), ([[3; 5]; 40], [[2]; 2], 1, 3));
        Ok(())
    });
}

#[test]
fn grouped_calls_on_one_buffer_follow_each_other() {
    ranks(options(), 2, |comm| {
        let (mut value, mut group) = ([1u8], ccl::raw::Group::default());
        let data = value.as_mut_ptr();
        (0..3).try_for_each(|_| {
            group.add(comm, &ccl::raw::Call::new(Allreduce, data, data, 1, ccl::DataType::U8))
        })?;
        // SAFETY: `value` outlives the waits.
        unsafe { group.start() }.into_iter().try_for_each(|request| request?.wait().map(drop))?;
        assert_eq!(value, [8]);
        Ok(())
    });
}

#[test]
fn alltoallv_follows_counts_that_change_from_call_to_call() {
    // Through a cell, a slot, the executor and several chunks, and back again.
    let counts = [3, 0, 70, 1, 3000, 5000, 2, 100_000, 9, 9, 4000, 0];
    for (size, algorithm) in [(2, "auto"), (3, "auto"), (3, "pairwise")] {
        ranks(options().set("CCL_ALLTOALLV", algorithm), size, |comm| {
            for collective in [Alltoallv, Allgatherv] {
                counts.into_iter().for_each(|count| check(comm, collective, count, 0, false));
            }
            Ok(())
        });
    }
}

#[test]
fn a_small_call_whose_peer_is_late_goes_on_in_the_background() {
    let has_started = std::sync::Barrier::new(2);
    ranks(options(), 2, |comm| {
        for round in 0..3 {
            let early = (comm.rank() == round % 2).then(|| comm.start_allreduce(vec![round as u8], Op::Sum));
            has_started.wait();
            let request = early.unwrap_or_else(|| comm.start_allreduce(vec![10], Op::Sum));
            eventually(|| comm.completed_calls() > round as u64);
            assert_eq!(request.wait()?, [10 + round as u8]);
        }
        Ok(())
    });
}
