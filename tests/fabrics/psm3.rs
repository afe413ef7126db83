//! Intel's psm3, a fabric provider that also runs over plain Ethernet.

use crate::{
    check_every_call, collective_check::check, collective_check::try_check, faults, ofi::outlive, ofi::strike,
};
use ccl::raw::Collective;
use std::time::Duration;
use test_support::{Hosts, Process, component, in_loopback_namespace, rank, start_ranks, succeed};

/// One rank on each host.
fn start(hosts: &Hosts, size: usize, variables: &[(&str, &str)]) -> Vec<Process> {
    let folder = component("oneccl").join("lib");
    start_ranks(size, |rank, command| {
        hosts.enter_with_sysfs(rank, command).envs([("CCL_ATL_TRANSPORT", "ofi"), ("FI_PROVIDER", "psm3")]);
        command
            .env("FI_PROVIDER_PATH", &folder)
            .env("LD_LIBRARY_PATH", &folder)
            .envs(variables.iter().copied());
    })
}

fn as_rank(body: impl FnOnce(ccl::Communicator)) {
    if rank().is_some() {
        // SAFETY: this is what a program in C starts with.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        body(ccl::init().unwrap_or_else(|error| panic!("{error}")));
        std::process::exit(0);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn every_call_is_right() {
    as_rank(|comm| check_every_call(&comm));
    in_loopback_namespace(|| {
        let ends = succeed(start(&Hosts::new(3), 3, &[("CCL_LOG_LEVEL", "info")]));
        assert!(ends[0].stderr.contains("uses ofi (psm3)"), "{}", ends[0]);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_fault_is_an_error_that_harms_no_other_communicator() {
    as_rank(|comm| faults::check_all(&comm));
    in_loopback_namespace(|| drop(succeed(start(&Hosts::new(2), 2, &[]))));
}

#[test]
#[ignore = "needs libfabric"]
fn survivors_name_a_killed_rank_and_shrink() {
    as_rank(|comm| outlive(comm, 1));
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        strike(start(&hosts, 3, &[]), 1, |victim| victim.signal(libc::SIGKILL));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_first_message_to_a_rank_that_has_died_is_an_error() {
    as_rank(|comm| {
        if comm.rank() == 2 {
            comm.recv(&mut [0u8], 0, 0).unwrap();
            // SAFETY: it only ends this process.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        if comm.rank() == 0 {
            comm.send(&[0u8], 2, 0).unwrap();
        }
        std::thread::sleep(Duration::from_millis(300));
        let error = try_check(&comm, Collective::Alltoall, 10, 0, false).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ccl::ErrorKind::RankLost, Some(2)), "{error}");
        let survivors = comm.shrink().unwrap().communicator;
        check(&survivors, Collective::Alltoall, 10, 0, false);
        survivors.close().unwrap();
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(4);
        let mut ranks = start(&hosts, 4, &[]);
        let _victim = ranks.remove(2);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn the_last_messages_of_a_rank_that_exits_arrive() {
    as_rank(|comm| {
        for _ in 0..60 {
            std::thread::sleep(Duration::from_millis(5 * comm.rank().min(1) as u64));
            check(&comm, Collective::Broadcast, 4000, 0, true);
        }
    });
    in_loopback_namespace(|| drop(succeed(start(&Hosts::new(4), 4, &[("CCL_BCAST", "one_shot")]))));
}

#[test]
#[ignore = "needs libfabric"]
fn a_first_message_to_a_rank_that_cannot_answer_does_not_abort() {
    as_rank(|comm| {
        println!("ready");
        while std::path::Path::new(&std::env::var("TEST_PAUSE_FILE").unwrap()).exists() {
            std::thread::sleep(Duration::from_millis(10));
        }
        check(&comm, Collective::Alltoall, 10, 0, false);
    });
    in_loopback_namespace(|| {
        let (hosts, pause_file) = (Hosts::new(4), tempfile::NamedTempFile::new().unwrap());
        let variables =
            [("TEST_PAUSE_FILE", pause_file.path().to_str().unwrap()), ("FI_PSM3_CONN_TIMEOUT", "4")];
        let mut ranks = start(&hosts, 4, &variables);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        ranks[2].signal(libc::SIGSTOP);
        drop(pause_file);
        std::thread::sleep(Duration::from_secs(6));
        ranks[2].signal(libc::SIGCONT);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn over_ethernet_it_is_not_the_default_and_nics_on_different_networks_are_named() {
    as_rank(|comm| comm.close().unwrap());
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        hosts.add_network(|host| [198, 51, 100 + host as u8, 1].into());
        let ends = succeed(start(&hosts, 2, &[("CCL_ATL_TRANSPORT", ""), ("CCL_LOG_LEVEL", "info")]));
        assert!(ends[0].stderr.contains("uses tcp"), "{}", ends[0]);
        for rank in start(&hosts, 2, &[("CCL_MNIC_NAME", "eth1")]) {
            rank.finish().failure(&["eth1 (TCP-198.51.100.0/24)", "eth1 (TCP-198.51.101.0/24)"]);
        }
    });
}
