//! Networks that fail while the ranks live: firewalls, outages, black holes and hosts that lose each other.

use crate::{as_rank, every_collective, expect, hosts::start, succeed, sum_until_failure};
use ccl::{Communicator, ErrorKind::*, Op};
use std::{path::Path, thread::sleep, time::Duration};
use test_support::{Hosts, Process, in_loopback_namespace};

const SHORT_HEARTBEAT: (&str, &str) = ("CCL_HEARTBEAT_TIMEOUT", "3");

/// A file that exists until the test has done something that the ranks must wait for.
const PAUSE_FILE: &str = "TEST_PAUSE_FILE";

fn may_resume() -> bool {
    !Path::new(&std::env::var(PAUSE_FILE).unwrap()).exists()
}

fn pause() {
    println!("ready");
    while !may_resume() {
        sleep(Duration::from_millis(10));
    }
}

/// Starts ranks and waits until they are ready. Dropping the file lets them resume.
fn start_paused(
    hosts: &Hosts,
    places: &[usize],
    variables: &[(&str, &str)],
) -> (Vec<Process>, tempfile::NamedTempFile) {
    let pause_file = tempfile::NamedTempFile::new().unwrap();
    let mut ranks =
        start(hosts, places, &[variables, &[(PAUSE_FILE, pause_file.path().to_str().unwrap())]].concat());
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
    (ranks, pause_file)
}

/// Shrinks, and prints the survivors once their communicator has worked, or else the error.
fn shrink_and_report(comm: &Communicator) {
    match comm.shrink() {
        Ok(shrunk) => {
            every_collective(&shrunk.communicator, &[70_000]);
            println!("outcome: {:?}", shrunk.survivors);
        }
        Err(error) => {
            assert_eq!(error.kind(), RankLost, "{error}");
            println!("outcome: {error}");
        }
    }
}

#[track_caller]
fn expect_outcomes(ranks: Vec<Process>, expected: &[&str]) {
    assert_eq!(ranks.len(), expected.len());
    for (end, words) in succeed(ranks).iter().zip(expected) {
        assert!(
            end.stdout.lines().any(|line| line.starts_with("outcome: ") && line.contains(words)),
            "{end}"
        );
    }
}

#[test]
#[ignore = "needs network-tools"]
fn a_firewall_that_rejects_lets_at_most_one_side_go_on() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        pause();
        let error = comm.barrier().unwrap_err();
        assert!(error.kind() == Aborted || error.to_string().contains("reach"), "{error}");
        shrink_and_report(&comm);
    });
    in_loopback_namespace(|| {
        let no = "only a majority";
        let cases: [(&[usize], &[&str]); 3] =
            [(&[0, 0, 1, 1], &[no; 4]), (&[0, 1], &[no; 2]), (&[0, 1, 1], &[no, "[1, 2]", "[1, 2]"])];
        let hosts = Hosts::new(2);
        let jobs = cases.map(|(places, _)| start_paused(&hosts, places, &[SHORT_HEARTBEAT]));
        (0..2).for_each(|host| hosts.filter(host, "tcp flags & rst == 0 reject with tcp reset"));
        for (ranks, (_, expected)) in jobs.map(|(ranks, _pause_file)| ranks).into_iter().zip(cases) {
            expect_outcomes(ranks, expected);
        }
    });
}

/// The victims are stopped first, so that they die with unread data, which turns their closes into resets.
#[test]
#[ignore = "needs network-tools"]
fn survivors_that_are_no_majority_go_on_if_the_others_were_killed() {
    as_rank(|comm| {
        expect(&sum_until_failure(&comm), RankLost, &["has died or exited"]);
        shrink_and_report(&comm);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        for (places, survivors) in
            [(&[0, 1][..], 1), (&[0, 0, 1, 2], 1), (&[0, 0, 0, 1, 1, 1, 2, 2, 2, 2], 3)]
        {
            let (mut ranks, _pause_file) = start_paused(&hosts, places, &[]);
            let victims = ranks.split_off(survivors);
            victims.iter().for_each(|victim| victim.signal(libc::SIGSTOP));
            sleep(Duration::from_millis(500));
            drop(victims);
            let expected = format!("{:?}", Vec::from_iter(0..survivors));
            expect_outcomes(ranks, &vec![expected.as_str(); survivors]);
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_late_rank_never_goes_on_alone_after_the_others_have_finished() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            pause();
        } else {
            println!("ready");
            comm.set_timeout(Some(Duration::from_secs(4)));
        }
        shrink_and_report(&comm);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(5);
        // It is busy, or stopped, or off the network while the others shrink.
        let jobs = [2, 3, 4].map(|late_host| {
            let (ranks, pause_file) = start_paused(&hosts, &[0, 1, late_host], &[SHORT_HEARTBEAT]);
            match late_host {
                3 => ranks[2].signal(libc::SIGSTOP),
                4 => hosts.cut(4),
                _ => {}
            }
            (ranks, pause_file)
        });
        let late = jobs.map(|(mut ranks, pause_file)| {
            let late = ranks.pop().unwrap();
            expect_outcomes(ranks, &["[0, 1]"; 2]);
            (late, pause_file)
        });
        hosts.reconnect(4);
        late[1].0.signal(libc::SIGCONT);
        let late = late.map(|(rank, _pause_file)| rank);
        expect_outcomes(
            late.into(),
            &["may have gone on without rank 2", "may have gone on without rank 2", "rank 2"],
        );
    });
}

#[test]
#[ignore = "needs network-tools"]
fn an_mtu_black_hole_is_named_and_a_shrink_leaves_it_out() {
    as_rank(|comm| {
        // So that a flight record does not fit into one packet.
        (0..200).for_each(|_| comm.barrier().unwrap());
        pause();
        let error = comm.allreduce(&mut vec![1f32; 100_000], Op::Sum).unwrap_err();
        expect(
            &error,
            RankLost,
            &["the connection from 192.0.2.", " to 192.0.2.", "for 3 s", "1500 bytes", "MTU"],
        );
        shrink_and_report(&comm);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(4);
        let by_switch = start_paused(&hosts, &[0, 1, 2], &[SHORT_HEARTBEAT]);
        let by_firewall = start_paused(&hosts, &[0, 0, 3], &[SHORT_HEARTBEAT]);
        hosts.limit_packets(2, 1400);
        hosts.filter(3, "meta length > 1400 drop");
        for ranks in [by_switch, by_firewall].map(|(ranks, _pause_file)| ranks) {
            expect_outcomes(ranks, &["[0, 1]", "[0, 1]", "the host of rank 2 is left out"]);
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn ranks_in_the_same_call_are_not_called_deadlocked() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        pause();
        comm.set_timeout(Some(Duration::from_secs(5)));
        let error = comm.allreduce(&mut vec![1f32; 100_000], Op::Sum).unwrap_err();
        expect(&error, Timeout, &["messages are not arriving"]);
        assert!(!error.to_string().contains("deadlock"), "{error}");
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let (ranks, pause_file) = start_paused(&hosts, &[0, 1], &[("CCL_HEARTBEAT_TIMEOUT", "0")]);
        hosts.limit_packets(1, 1400);
        drop(pause_file);
        succeed(ranks);
    });
}

/// Says "ready", and then sums until every rank has seen that it may resume.
fn sum_until_resumed(comm: &Communicator) {
    for round in 0u32.. {
        let mut values = vec![round % 1000; [2, 200_000][round as usize % 2]];
        values[0] = may_resume().into();
        comm.allreduce(&mut values, Op::Sum).unwrap();
        assert!(values[1..].iter().all(|&value| value == round % 1000 * comm.size() as u32));
        if values[0] == comm.size() as u32 {
            return;
        }
        if round == 2 {
            println!("ready");
        }
        // The others wait long enough to ask how this rank is.
        sleep(Duration::from_millis(if comm.rank() == 1 { 50 } else { 2 }));
    }
}

/// TCP retransmits after about 6 s, and next after 13 s, when the heartbeat has long run out.
#[test]
#[ignore = "needs network-tools"]
fn an_outage_just_under_the_heartbeat_is_survived() {
    as_rank(|comm| sum_until_resumed(&comm));
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        let heartbeat = [("CCL_HEARTBEAT_TIMEOUT", "8")];
        let jobs = [&[0, 1][..], &[0, 2, 0, 2]].map(|places| start_paused(&hosts, places, &heartbeat));
        hosts.cut(1);
        hosts.run(2, "ip link set eth0 down");
        sleep(Duration::from_millis(7500));
        hosts.reconnect(1);
        hosts.run(2, "ip link set eth0 up");
        succeed(jobs.map(|(ranks, _pause_file)| ranks).into_iter().flatten());
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_job_that_is_stopped_for_longer_than_the_heartbeat_goes_on() {
    as_rank(|comm| sum_until_resumed(&comm));
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let (ranks, pause_file) = start_paused(&hosts, &[0, 1, 0, 1], &[SHORT_HEARTBEAT]);
        // One host first, so that the other has data and questions under way.
        for first in [1, 0] {
            ranks[first..].iter().step_by(2).for_each(|rank| rank.signal(libc::SIGSTOP));
            sleep(Duration::from_millis(500));
        }
        sleep(Duration::from_secs(8));
        ranks.iter().for_each(|rank| rank.signal(libc::SIGCONT));
        sleep(Duration::from_secs(1));
        drop(pause_file);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn of_two_hosts_that_cannot_reach_each_other_a_shrink_keeps_one() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        pause();
        shrink_and_report(&comm);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(4);
        let jobs = [&[0, 1, 2][..], &[0, 0, 1, 1, 3, 3]]
            .map(|places| start_paused(&hosts, places, &[SHORT_HEARTBEAT]));
        let from_host_1 = format!("ip saddr {}", Hosts::ipv4(1));
        hosts.filter(2, &format!("{from_host_1} drop"));
        hosts.filter(3, &format!("{from_host_1} tcp flags & rst == 0 reject with tcp reset"));
        let [dropped, rejected] = jobs.map(|(ranks, _pause_file)| ranks);
        let (kept, left_out) = ("[0, 1, 2, 3]", "is left out, since rank ");
        expect_outcomes(dropped, &["[0, 1]", "[0, 1]", left_out]);
        expect_outcomes(rejected, &[kept, kept, kept, kept, left_out, left_out]);
    });
}
