//! Four hosts of two ranks, in network namespaces.

use crate::{as_rank, every_collective, expect, sends_and_receives, succeed, sum_until_failure};
use ccl::ErrorKind::RankLost;
use std::time::Duration;
use test_support::{Hosts, Process, in_loopback_namespace, start_ranks};

pub fn start(hosts: &Hosts, places: &[usize], variables: &[(&str, &str)]) -> Vec<Process> {
    let place = |rank: usize, command: &mut _| {
        hosts.enter(places[rank], command).env("CCL_JOB_KEY", "test").envs(variables.iter().copied());
    };
    start_ranks(places.len(), place)
}

const IN_PAIRS: [usize; 8] = [0, 0, 1, 1, 2, 2, 3, 3];

#[test]
#[ignore = "needs network-tools"]
fn every_call_is_right_under_delay_and_loss() {
    as_rank(|comm| {
        every_collective(&comm, &[0, 5, 40_001]);
        sends_and_receives(&comm, &[3, 140_000]);
        let part = comm.split(Some(comm.rank() as u64 / 3), -(comm.rank() as i64)).unwrap().unwrap();
        every_collective(&part, &[1000]);
    });
    in_loopback_namespace(|| {
        let mut hosts = Hosts::new(4);
        hosts.delay(1, Duration::from_millis(3));
        hosts.lose(2, 2);
        let ranks = start(&hosts, &[0, 1, 2, 3, 3, 2, 0, 1], &[("CCL_LOG_LEVEL", "info")]);
        let ends = succeed(ranks);
        assert!(ends[0].stderr.contains("hosts: 4; transports: shm+tcp"), "{}", ends[0]);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn the_last_data_of_a_rank_that_exits_gets_through_a_bad_link() {
    as_rank(|comm| {
        let expected: Vec<u32> = (0..1 << 20).collect();
        let mut values = if comm.rank() == 0 { expected.clone() } else { vec![0; expected.len()] };
        comm.broadcast(&mut values, 0).unwrap();
        assert!(values == expected);
        // SAFETY: it ends the process, with no chance to tidy up.
        unsafe { libc::_exit(0) };
    });
    in_loopback_namespace(|| {
        let mut hosts = Hosts::new(2);
        hosts.delay(1, Duration::from_millis(10));
        hosts.lose(1, 1);
        succeed(start(&hosts, &[0, 1], &[]));
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_host_that_vanishes_is_named_and_only_the_majority_goes_on() {
    as_rank(|comm| {
        let (error, is_cut_off) = (sum_until_failure(&comm), comm.rank() < 2);
        expect(&error, RankLost, &["cannot be reached", "has not answered for 3 s"]);
        assert_eq!(error.rank().unwrap() >= 2, is_cut_off, "{error}");
        match comm.shrink() {
            Err(error) if is_cut_off => expect(&error, RankLost, &["majority"]),
            shrunk => {
                let shrunk = shrunk.unwrap();
                assert_eq!(shrunk.survivors, [2, 3, 4, 5, 6, 7]);
                every_collective(&shrunk.communicator, &[1000]);
            }
        }
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(4);
        let mut ranks = start(&hosts, &IN_PAIRS, &[("CCL_HEARTBEAT_TIMEOUT", "3")]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        hosts.cut(0);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_death_on_another_host_is_named_by_all() {
    as_rank(|comm| {
        expect(&sum_until_failure(&comm), RankLost, &["rank 4 (host"]);
        let shrunk = comm.shrink().unwrap();
        assert_eq!(shrunk.survivors, [0, 1, 2, 3, 5, 6, 7]);
        every_collective(&shrunk.communicator, &[1000]);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(4);
        let mut ranks = start(&hosts, &IN_PAIRS, &[]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        ranks.remove(4).kill();
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_connection_that_is_reset_is_an_error_and_a_shrink_mends_it() {
    as_rank(|comm| {
        expect(&sum_until_failure(&comm), RankLost, &["cannot reach rank", "over tcp"]);
        let shrunk = comm.shrink().unwrap();
        assert_eq!(shrunk.survivors, [0, 1]);
        every_collective(&shrunk.communicator, &[70_000]);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let mut ranks = start(&hosts, &[0, 1], &[]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        hosts.reset_busy_connections(1);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_window_reaches_the_ranks_of_its_host_and_says_so_for_the_others() {
    as_rank(|comm| {
        let (rank, mut window) = (comm.rank(), comm.window::<u32>(300_000).unwrap());
        let (near, far) = (rank ^ 2, rank ^ 1);
        assert_eq!(window.peers(), [rank % 2, rank % 2 + 2]);
        window.put(&vec![1 << rank; 300_000], near, 0).and_then(|()| window.signal(near)).unwrap();
        for result in
            [window.put(&[1], far, 0), window.get(&mut [1], far, 0), window.signal(far), window.wait(far)]
        {
            expect(
                &result.unwrap_err(),
                ccl::ErrorKind::Unsupported,
                &[&format!("rank {far} ("), "one host"],
            );
        }
        let mut sums = vec![0; 300_000];
        window.wait(near).and_then(|()| window.allreduce(.., ccl::Op::Sum)).unwrap();
        window.get(&mut sums, rank, 0).unwrap();
        assert!(sums.iter().all(|&sum| sum == 15));
    });
    in_loopback_namespace(|| _ = succeed(start(&Hosts::new(2), &[0, 1, 0, 1], &[])));
}
