//! A transfer that the provider neither ends nor gives back must harm only its own communicator.

use crate::{collective_check::check, providers::LARGE_MESSAGES};
use ccl::{Communicator, ErrorKind, Op, raw::Collective};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use test_support::{Libfabric, StrictCounts, in_ranks, strict_function};

const COUNT: usize = 300_007;

/// Has rank 0's provider keep a transfer of a call that then times out.
fn fail_with_a_stuck_transfer(comm: &Communicator, is_send: bool, stalled: impl FnOnce()) {
    let (own, mut values) = (vec![1u32; COUNT], vec![0; 2 * COUNT]);
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        // SAFETY: that is its type.
        unsafe { strict_function::<extern "C" fn(bool)>(c"strict_stall")(is_send) };
    }
    comm.set_timeout(Some(Duration::from_millis(500)));
    // A message that comes before its receive is staged, so it may take a few calls.
    let error = (0..20).find_map(|_| comm.allgather_into(&own, &mut values).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    // SAFETY: that is its type.
    let is_registered =
        unsafe { strict_function::<extern "C" fn(*const u32, usize) -> bool>(c"strict_is_registered") };
    stalled();
    assert!(!is_registered(own.as_ptr(), 4 * COUNT) && !is_registered(values.as_ptr(), 8 * COUNT));
}

#[test]
#[ignore = "needs libfabric"]
fn other_communicators_go_on_and_so_does_a_shrink() {
    Libfabric::run(&[Libfabric::Strict, Libfabric::StrictStriped], &[LARGE_MESSAGES], || {
        in_ranks(2, &[], |rank| {
            let world = ccl::init().unwrap();
            // Three are enough for the numbers of the ports to wrap.
            let rounds = if std::env::var_os("CCL_MNIC").is_some() { 1 } else { 3 };
            for is_send in [false, true, false].into_iter().take(rounds) {
                let comm = world.duplicate().unwrap();
                check(&comm, Collective::Allreduce, COUNT, 0, false);
                fail_with_a_stuck_transfer(&comm, is_send, || ());
                assert!(rank == 1 || StrictCounts::take().endpoints_closed > 0);
                check(&world, Collective::Allreduce, COUNT, 0, false);
                check(&comm.shrink().unwrap().communicator, Collective::Allgather, COUNT, 0, false);
                assert!(StrictCounts::take().transfer_registrations > 0, "transfers are no longer direct");
            }
        })
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_communicator_that_is_busy_meanwhile_loses_nothing() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES], || {
        in_ranks(2, &[], |_| {
            let world = ccl::init().unwrap();
            let (comm, has_failed) = (world.duplicate().unwrap(), AtomicBool::new(false));
            check(&comm, Collective::Allreduce, COUNT, 0, false);
            std::thread::scope(|scope| {
                // Its messages have pieces, but are too short to be the one that is stalled.
                let busy = scope.spawn(|| {
                    let mut is_over = [0u8];
                    while is_over == [0] {
                        check(&world, Collective::Allgather, 10_000, 0, false);
                        is_over = [has_failed.load(Relaxed).into()];
                        world.allreduce(&mut is_over, Op::Min).unwrap();
                    }
                });
                fail_with_a_stuck_transfer(&comm, false, || {
                    has_failed.store(true, Relaxed);
                    busy.join().unwrap();
                });
            });
        })
    });
}
