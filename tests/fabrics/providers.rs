//! What particular providers and fabrics need, imitated by the strict libfabric.

use crate::{check_every_call, collective_check::check, ofi::pretend_rdma_devices};
use ccl::raw::Collective;
use test_support::{Hosts, Libfabric, StrictCounts, in_ranks, rank, start_ranks, succeed};

pub const LARGE_MESSAGES: (&str, &str) = ("STRICT_MESSAGE_BYTES", "4194304");

/// Counts a large collective on two ranks that are threads. One before it has made the connections and buffers.
fn count(collective: Collective) -> StrictCounts {
    let run = || {
        let rank = |comm: ccl::Communicator| {
            check(&comm, collective, 4 << 20, 0, false);
            Ok(())
        };
        ccl::Options::new().local(2, rank).unwrap();
        StrictCounts::take()
    };
    let first = run();
    let counts = run();
    StrictCounts {
        staging_registrations: first.staging_registrations + counts.staging_registrations,
        ..counts
    }
}

#[test]
#[ignore = "needs libfabric"]
fn many_transfers_are_in_flight_from_and_to_the_callers_memory() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_MAX_UNEXPECTED", "16")], || {
        let counts = count(Collective::Allgather);
        assert!(counts.open_sends >= 4 && counts.open_receives >= 8, "{counts:?}");
        // Only the first messages of a call come before their receives, and those of a rank that is far ahead.
        assert!(counts.large_sends >= 64 && 2 * counts.unexpected < counts.large_sends, "{counts:?}");
        assert!(counts.transfer_registrations > counts.large_sends, "{counts:?}");
        assert!(counts.live_transfer_registrations == 0 && counts.longest == 512 << 10, "{counts:?}");
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_large_broadcast_skips_staging() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES], || {
        let counts = count(Collective::Broadcast);
        assert!(counts.transfer_registrations > counts.large_sends / 2, "{counts:?}");
    });
}

#[test]
#[ignore = "needs libfabric"]
fn memory_that_cannot_be_registered_is_staged() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_LOW_MEMLOCK", "1")], || {
        let counts = count(Collective::Alltoall);
        // Staging buffers are used again, and stay registered.
        assert!(counts.transfer_registrations == 0 && counts.staging_registrations < 256, "{counts:?}");
    });
}

#[test]
#[ignore = "needs libfabric"]
fn efa_gets_messages_of_a_mebibyte_and_keeps_its_registration_cache() {
    let builds = [Libfabric::Strict, Libfabric::StrictStriped];
    Libfabric::run(&builds, &[LARGE_MESSAGES, ("STRICT_PROVIDER", "efa")], || {
        let counts = count(Collective::Allreduce);
        assert_eq!(
            (counts.longest, counts.staging_registrations + counts.transfer_registrations),
            (1 << 20, 0)
        );
    });
}

#[test]
#[ignore = "needs libfabric"]
fn stripes_are_long_enough_for_verbs_to_use_rdma() {
    let variables = [LARGE_MESSAGES, ("STRICT_PROVIDER", "verbs;ofi_rxm")];
    Libfabric::run(&[Libfabric::StrictStriped], &variables, || {
        assert_eq!(count(Collective::Allreduce).longest, 256 << 10);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn cxi_keeps_its_own_queue_size() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_PROVIDER", "cxi")], || {
        in_ranks(3, &[], |_| check_every_call(&ccl::init().unwrap()));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn on_an_old_kernel_only_whole_pages_that_a_child_does_not_get_are_registered() {
    Libfabric::run(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_OLD_KERNEL", "1")], || {
        pretend_rdma_devices();
        let counts = count(Collective::Allgather);
        assert!(counts.staging_registrations > 0 && counts.transfer_registrations == 0, "{counts:?}");
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_default_fabric_that_carries_nothing_gives_way_to_tcp() {
    let variables = [("STRICT_UNPLUGGED", "1"), ("CCL_HEARTBEAT_TIMEOUT", "3"), ("CCL_ATL_TRANSPORT", "")];
    Libfabric::run(&[Libfabric::Strict], &variables, || {
        if rank().is_some() {
            return check(&ccl::init().unwrap(), Collective::Allreduce, 300_007, 0, false);
        }
        let ends = succeed(start_ranks(2, |_, _| ()));
        for words in ["warning: tcp carries the data", "between nic0 (", " and nic1 ("] {
            assert!(ends[0].stderr.contains(words), "{}", ends[0]);
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn nics_on_different_networks_fail_the_start_and_are_named() {
    Libfabric::run(&[Libfabric::DebianTcp, Libfabric::CondaTcp], &[("CCL_HEARTBEAT_TIMEOUT", "3")], || {
        if rank().is_some() {
            ccl::init().unwrap();
        }
        let hosts = Hosts::new(2);
        hosts.add_network(|host| [198, 51, 100 + host as u8, 1].into());
        let place = |rank, command: &mut _| {
            hosts.enter(rank, command).env("FI_TCP_IFACE", "eth1");
        };
        for rank in start_ranks(2, place) {
            rank.finish().failure(&["carries no message", "eth1 (198.51.100.", "eth1 (198.51.101."]);
        }
    });
}
