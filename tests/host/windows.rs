//! Windows, and the calls on them.

use crate::collective_check::COLLECTIVES;
use crate::{options, ranks};
use ccl::raw::{Call, Collective};
use ccl::{Communicator, DataType};
use ccl::{ErrorKind::*, Op, Window};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

fn own<T: ccl::Element>(window: &Window<T>, rank: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); window.len()];
    window.get(&mut values, rank, 0).unwrap();
    values
}

#[test]
fn every_rank_puts_to_and_gets_from_every_other() {
    for (size, each) in [(1, 1), (2, 0), (3, 1001), (8, 70_000)] {
        ranks(options(), size, |comm| {
            let (rank, window) = (comm.rank(), comm.window::<u64>(size * each)?);
            assert!(window.peers().iter().copied().eq(0..size) && window.len() == size * each);
            assert!(own(&window, rank).iter().all(|&value| value == 0));
            comm.barrier()?;
            let message =
                |from, to| (0..each).map(|at| (at * 100 + from * 10 + to) as u64).collect::<Vec<_>>();
            for peer in 0..size {
                window.put(&message(rank, peer), peer, rank * each)?;
                window.signal(peer)?;
            }
            (0..size).try_for_each(|peer| window.wait(peer))?;
            assert!(own(&window, rank) == (0..size).flat_map(|from| message(from, rank)).collect::<Vec<_>>());
            comm.barrier()?;
            let (next, mut got) = ((rank + 1) % size, vec![0; each]);
            window.get(&mut got, next, next * each)?;
            assert!(got == message(next, next));
            Ok(())
        });
    }
}

#[test]
fn a_signal_orders_the_writes_before_it_and_is_taken_once() {
    ranks(options(), 2, |comm| {
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let (window, unused) = (comm.window::<u32>(100)?, comm.window::<u32>(1)?);
        for round in 1..3000 {
            if round as usize % 2 == rank {
                // Now and then the other rank has time to fall asleep.
                std::thread::sleep(std::time::Duration::from_millis(if round % 500 < 2 { 5 } else { 0 }));
                window.put(&[round; 100], other, 0).and_then(|()| window.signal(other))?;
            } else {
                window.wait(other)?;
                assert_eq!(own(&window, rank), [round; 100]);
            }
        }
        (0..3).try_for_each(|_| window.signal(other))?;
        comm.barrier()?;
        let taken = [(); 4].map(|()| window.test(other).unwrap());
        assert_eq!((taken, unused.test(other)?), ([true, true, true, false], false));
        comm.barrier()
    });
}

#[test]
fn collectives_on_a_window_give_the_bits_of_ordinary_memory() {
    for (size, count) in [(2, 7), (2, 3_000_001), (3, 1000), (5, 300_003)] {
        ranks(options(), size, |comm| {
            let rank = comm.rank();
            let input: Vec<f32> = (0..count).map(|at| 1.0 / (at % 1000 + 3 * rank + 1) as f32).collect();
            let mut window = comm.window::<f32>(1 + (size + 1) * count)?;
            let (first, rest) = (1..1 + count, 1 + count..);
            window.put(&input, rank, 1)?;

            let mut gathered = vec![0.0; size * count];
            comm.allgather_into(&input, &mut gathered)?;
            window.allgather_into(first.clone(), rest.clone())?;
            assert!(own(&window, rank)[rest.clone()] == gathered);

            let mut sums = vec![0.0; count];
            comm.reduce_scatter_into(&gathered, &mut sums, Op::Sum)?;
            window.reduce_scatter_into(rest, first.clone(), Op::Sum)?;
            assert!(own(&window, rank)[first.clone()] == sums);

            comm.allreduce(&mut sums, Op::Avg)?;
            window.allreduce(first.clone(), Op::Avg)?;
            let after = own(&window, rank);
            assert!(after[first] == sums && after[0] == 0.0 && after[1 + count..] == gathered);
            Ok(())
        });
    }
}

#[test]
fn bad_arguments_are_refused_and_change_nothing() {
    ranks(options(), 2, |comm| {
        let mut window = comm.window::<u16>(10)?;
        let refusals = [
            (window.put(&[1; 3], 0, 8), "put: 3 elements at offset 8 do not fit a window of 10"),
            (window.get(&mut [1], 0, usize::MAX), "do not fit"),
            (window.put(&[1], 2, 0), "peer is 2"),
            (window.signal(2), "peer is 2"),
            (window.wait(9), "peer is 9"),
            (window.allreduce(5..11, Op::Sum), "5..11 is not within 10"),
            (window.allreduce_into(0..4, 2..6, Op::Sum), "overlap"),
            (comm.window::<u64>(usize::MAX).map(drop), "overflows"),
        ];
        for (result, words) in refusals {
            let error = result.unwrap_err();
            assert!(error.kind() == InvalidArgument && error.to_string().contains(words), "{error}");
        }
        comm.barrier()?;
        assert_eq!(own(&window, comm.rank()), [0; 10]);
        Ok(())
    });
}

#[test]
fn the_own_part_outlasts_the_communicator() {
    let windows = options().local(2, |comm| comm.window::<u8>(1)).unwrap();
    for (rank, mut window) in windows.into_iter().enumerate() {
        window.put(&[7], rank, 0).unwrap();
        assert_eq!(own(&window, rank), [7]);
        for result in [window.put(&[1], 1 - rank, 0), window.wait(1 - rank), window.allreduce(.., Op::Sum)] {
            assert_eq!(result.unwrap_err().kind(), InvalidUsage);
        }
    }
}

#[test]
fn windows_hold_no_descriptor_and_leave_no_mapping() {
    test_support::in_ranks(2, &[], |_| {
        let comm = ccl::init().unwrap();
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        let before = (descriptors(), mappings());
        let windows: Vec<_> = (0..200).map(|_| comm.window::<u8>(5000).unwrap()).collect();
        // A few connections are in passing hands at any moment.
        assert!(descriptors() <= before.0 + 4 && mappings() == before.1 + 200);
        drop(windows);
        assert_eq!(mappings(), before.1);
        comm.close().unwrap();
    });
}

/// Runs a call at `base`, which holds two buffers of `whole` elements, and gives what they hold afterwards.
fn outcome(
    comm: &Communicator,
    base: *mut u32,
    whole: usize,
    collective: Collective,
    in_place: bool,
) -> Vec<u32> {
    use Collective::*;
    let (rank, part) = (comm.rank(), whole / comm.size());
    let counts = vec![part; comm.size()];
    let own = base.wrapping_add(rank * part);
    let (input, output) = match collective {
        _ if !in_place || collective == Alltoallv => (base, base.wrapping_add(whole)),
        Allgather | Allgatherv | Gather => (own, base),
        ReduceScatter | Scatter => (base, own),
        _ => (base, base),
    };
    let count = if matches!(collective, Allreduce | Reduce | Broadcast) { whole } else { part };
    let call = Call::new(collective, input.cast(), output.cast(), count, DataType::U32);
    // SAFETY: both buffers lie within the memory, which no peer writes.
    unsafe {
        let memory = std::slice::from_raw_parts_mut(base, 2 * whole);
        memory.iter_mut().zip(0..).for_each(|(value, at)| *value = 31 * at + rank as u32);
        comm.run(&call.with_root(1).with_counts(&counts, &counts)).unwrap();
        std::slice::from_raw_parts(base, 2 * whole).to_vec()
    }
}

#[test]
fn every_large_collective_gives_the_same_where_peers_read_the_window_itself() {
    for (size, whole, workers) in [(9, 180_000, "2"), (10, 100_000, "1")] {
        ranks(options().set("CCL_WORKER_COUNT", workers), size, |comm| {
            let window = comm.window::<u32>(2 * whole)?;
            let mut ordinary = vec![0; 2 * whole];
            for collective in COLLECTIVES.into_iter().filter(|&it| it != Collective::Barrier) {
                for in_place in [false, true] {
                    let expected = outcome(comm, ordinary.as_mut_ptr(), whole, collective, in_place);
                    // With ten ranks, one of them keeps to ordinary memory.
                    let is_on_window = (size, comm.rank()) != (10, 2);
                    let base = if is_on_window {
                        window.part(comm.rank())?.cast().as_ptr()
                    } else {
                        ordinary.as_mut_ptr()
                    };
                    assert!(
                        outcome(comm, base, whole, collective, in_place) == expected,
                        "{collective} on {size}"
                    );
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_algorithm_is_safe_in_place_on_a_window() {
    for collective in
        [Collective::Allreduce, Collective::ReduceScatter, Collective::Allgather, Collective::Alltoall]
    {
        for algorithm in ccl_core::algorithms::serving(collective) {
            let variable = format!("CCL_{}", collective.name().to_uppercase());
            ranks(options().set(&variable, algorithm.name), 9, |comm| {
                let whole = 9 * 8000;
                let window = comm.window::<u32>(2 * whole)?;
                let expected = outcome(comm, vec![0; 2 * whole].as_mut_ptr(), whole, collective, true);
                let part = window.part(comm.rank())?.cast().as_ptr();
                assert!(
                    outcome(comm, part, whole, collective, true) == expected,
                    "{collective} by {algorithm:?}"
                );
                Ok(())
            });
        }
    }
}

#[test]
fn two_ranks_read_each_others_windows_in_a_very_large_allreduce() {
    ranks(options(), 2, |comm| {
        let values: Vec<_> = (0..4 << 20).map(|at| at + comm.rank() as u64).collect();
        let mut window = comm.window::<u64>(values.len())?;
        window.put(&values, comm.rank(), 0)?;
        window.allreduce(.., Op::Sum)?;
        assert!(own(&window, comm.rank()).into_iter().eq((0..4 << 20).map(|at| 2 * at + 1)));
        Ok(())
    });
}

#[test]
fn a_rank_that_has_freed_the_window_still_takes_part() {
    ranks(options(), 9, |comm| {
        let mut values = vec![1u32; 200_000];
        let window = Some(comm.window::<u32>(values.len())?).filter(|_| comm.rank() > 0);
        match window {
            Some(mut window) => {
                window.put(&values, comm.rank(), 0)?;
                window.allreduce(.., Op::Sum)?;
                window.get(&mut values, comm.rank(), 0)?;
            }
            None => comm.allreduce(&mut values, Op::Sum)?,
        }
        assert!(values.iter().all(|&sum| sum == 9));
        Ok(())
    });
}

#[test]
fn a_window_that_is_written_after_its_call_failed_never_passes_for_a_result() {
    let (is_reading, is_overwritten) = (Arc::new(Barrier::new(2)), Arc::new(Barrier::new(2)));
    let results = options().local(9, |comm| {
        let count = 8000 * 9;
        let mut window = comm.window::<u32>(count)?;
        // Rank 1 stops at the start of its sum, until rank 0 has given up and changed its input.
        let (pauses, barriers) =
            (AtomicBool::new(comm.rank() == 1), [is_reading.clone(), is_overwritten.clone()]);
        let sum = Op::custom(move |total: &mut [u32], next: &[u32]| {
            if pauses.swap(false, SeqCst) {
                barriers.iter().for_each(|barrier| _ = barrier.wait());
            }
            total.iter_mut().zip(next).for_each(|(total, next)| *total += next);
        });
        std::thread::scope(|scope| {
            if comm.rank() == 0 {
                scope.spawn(|| {
                    is_reading.wait();
                    comm.abort();
                });
            }
            let result = window.reduce_scatter(.., sum);
            if comm.rank() == 0 {
                // SAFETY: the part has that many elements.
                unsafe { window.part(0)?.cast::<u32>().write_bytes(7, count) };
                is_overwritten.wait();
            }
            Ok(result.map_err(|error| error.kind()))
        })
    });
    assert_eq!(results.unwrap()[..2], [Err(Aborted); 2]);
}
