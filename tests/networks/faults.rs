//! Mismatches, deaths, late ranks, aborts and shrinks, among ranks that only have the network.

use crate::{as_rank, every_collective, expect, over_loopback, succeed, sum_until_failure};
use ccl::{ErrorKind::*, Op};
use std::{thread::sleep, time::Duration};

fn wait_to_be_killed() -> ! {
    println!("ready");
    loop {
        sleep(Duration::from_secs(60));
    }
}

#[test]
fn a_mismatch_names_both_ranks_and_both_values() {
    as_rank(|world| {
        let is_odd = world.rank() == 2;
        let differ = |words: &[&str], call: &dyn Fn(&ccl::Communicator) -> ccl::Result<()>| {
            let comm = world.duplicate().unwrap();
            expect(
                &call(&comm).and_then(|()| comm.close()).unwrap_err(),
                Mismatch,
                &[words, &["#1", "on rank 2"]].concat(),
            );
        };
        let sum = |comm: &ccl::Communicator, count| comm.allreduce(&mut vec![1f32; count], Op::Sum);
        differ(&["409600", "409598"], &|comm| sum(comm, if is_odd { 409_598 } else { 409_600 }));
        differ(&["12 ", "3000000"], &|comm| sum(comm, if is_odd { 3_000_000 } else { 12 }));
        differ(&["f32", "i32"], &|comm| {
            if is_odd { comm.allreduce(&mut [1i32], Op::Sum) } else { sum(comm, 1) }
        });
        differ(&["sum", "max"], &|comm| comm.allreduce(&mut [1u8], if is_odd { Op::Max } else { Op::Sum }));
        differ(&["barrier", "broadcast"], &|comm| {
            if is_odd { comm.barrier() } else { comm.broadcast(&mut [0u8], 2) }
        });
        differ(&["root"], &|comm| comm.broadcast(&mut [0u8], if is_odd { 0 } else { 2 }));
        world.close().unwrap();
    });
    succeed(over_loopback(3, &[]));
}

#[test]
fn every_survivor_names_the_rank_that_was_killed_and_they_shrink() {
    as_rank(|comm| {
        let victim: usize = std::env::var("TEST_VICTIM").unwrap().parse().unwrap();
        expect(&sum_until_failure(&comm), RankLost, &[&format!("rank {victim} (host "), "pid "]);
        let shrunk = comm.shrink().unwrap();
        assert!(shrunk.survivors.iter().copied().eq((0..4).filter(|&rank| rank != victim)));
        let mut calls = [shrunk.last_call; 3];
        shrunk.communicator.allgather(&mut calls).unwrap();
        assert!(calls == [shrunk.last_call; 3] && (4..=comm.completed_calls()).contains(&shrunk.last_call));
        every_collective(&shrunk.communicator, &[70_000]);
    });
    for victim in 0..4 {
        let mut ranks = over_loopback(4, &[("TEST_VICTIM", &victim.to_string())]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        ranks.remove(victim).kill();
        succeed(ranks);
    }
}

#[test]
fn a_shrink_survives_a_rank_that_left_and_a_leader_that_dies_meanwhile() {
    as_rank(|comm| match comm.rank() {
        0 => {
            std::thread::spawn(move || comm.shrink());
            sleep(Duration::from_millis(300));
            wait_to_be_killed();
        }
        1 => {
            drop(comm);
            wait_to_be_killed();
        }
        rank => {
            // Rank 4 keeps the agreement open until rank 0 is dead.
            if rank == 4 {
                while std::path::Path::new(&std::env::var("TEST_WAIT_WHILE").unwrap()).exists() {
                    sleep(Duration::from_millis(10));
                }
            }
            let shrunk = comm.shrink().unwrap();
            assert_eq!(shrunk.survivors, [2, 3, 4]);
            shrunk.communicator.close().unwrap();
        }
    });
    let signal = tempfile::NamedTempFile::new().unwrap();
    let mut ranks = over_loopback(5, &[("TEST_WAIT_WHILE", signal.path().to_str().unwrap())]);
    ranks[0].wait_for_output("ready");
    ranks[0].kill();
    drop(signal);
    succeed(ranks.drain(2..));
}

#[test]
fn a_forked_child_keeps_no_connection_alive() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            comm.barrier().unwrap();
            return expect(&comm.barrier().unwrap_err(), RankLost, &["rank 1", "died"]);
        }
        // SAFETY: the child only uses this library, which is made to allow that.
        if unsafe { libc::fork() } == 0 {
            expect(&comm.barrier().unwrap_err(), InvalidUsage, &["fork"]);
            drop(comm);
            let options = ccl::Options::new().set("CCL_ATL_TRANSPORT", "tcp");
            options.local(2, |own| own.close()).unwrap();
            println!("child is done");
        } else {
            comm.barrier().unwrap();
            println!("parent is unharmed");
        }
        wait_to_be_killed();
    });
    let mut ranks = over_loopback(2, &[]);
    ["child is done", "parent is unharmed"].into_iter().for_each(|text| ranks[1].wait_for_output(text));
    ranks[1].signal(libc::SIGKILL);
    succeed(ranks.drain(..1));
}

#[test]
fn what_a_rank_sent_before_it_exited_still_arrives() {
    as_rank(|comm| {
        let expected: Vec<u32> = (0..3 << 20).collect();
        if comm.rank() == 0 {
            comm.broadcast(&mut expected.clone(), 0).unwrap();
            // SAFETY: it ends the process, with no chance to tidy up.
            unsafe { libc::_exit(0) };
        }
        let mut got = vec![0; expected.len()];
        sleep(Duration::from_millis(200));
        comm.broadcast(&mut got, 0).unwrap();
        assert!(got == expected);
        expect(&comm.barrier().unwrap_err(), RankLost, &["rank 0"]);
    });
    succeed(over_loopback(2, &[]));
}

#[test]
fn a_rank_that_drops_the_communicator_is_told_from_one_that_died() {
    as_rank(|world| {
        let comm = world.duplicate().unwrap();
        if comm.rank() == 1 {
            comm.send(&vec![7u8; 30_000], 0, 0).unwrap();
            drop(comm);
        } else {
            comm.recv(&mut vec![0u8; 30_000], 1, 0).unwrap();
            expect(
                &comm.recv(&mut [0u8], 1, 0).unwrap_err(),
                RankLost,
                &["rank 1", "dropped the communicator"],
            );
        }
        world.close().unwrap();
    });
    succeed(over_loopback(2, &[]));
}

#[test]
fn a_timeout_names_the_rank_that_is_really_missing_and_a_majority_goes_on() {
    as_rank(|comm| {
        comm.allreduce(&mut [0u16; 7], Op::Min).unwrap();
        if comm.rank() == 3 {
            wait_to_be_killed();
        }
        comm.set_timeout(Some(Duration::from_secs(4)));
        let error = comm.barrier().unwrap_err();
        expect(&error, Timeout, &["rank 3 (host", "is missing", "#1, allreduce"]);
        assert_eq!(comm.shrink().unwrap().survivors, [0, 1, 2, 4]);
    });
    let mut ranks = over_loopback(5, &[]);
    let _late = ranks.remove(3);
    succeed(ranks);
}

#[test]
fn an_abort_ends_every_wait_even_if_its_process_exits_at_once() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        let mut heard = vec![0u8; comm.size()];
        if comm.rank() == 5 {
            (0..5).for_each(|rank| comm.recv(&mut heard, rank, 0).unwrap());
            return comm.abort();
        }
        let waited = comm.send(&heard, 5, 0).and_then(|()| match comm.rank() % 2 {
            0 => comm.recv_any(&mut heard, 1).map(drop),
            _ => comm.recv(&mut heard, comm.rank() - 1, 1),
        });
        expect(&waited.unwrap_err(), Aborted, &["rank 5"]);
    });
    succeed(over_loopback(6, &[]));
}

#[test]
fn a_busy_or_stopped_rank_is_never_declared_dead() {
    as_rank(|comm| {
        comm.barrier().unwrap();
        println!("ready");
        if comm.rank() > 0 {
            sleep(Duration::from_secs(6));
        }
        every_collective(&comm, &[70_000]);
    });
    let mut ranks = over_loopback(4, &[("CCL_HEARTBEAT_TIMEOUT", "3")]);
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
    ranks[1..].iter().for_each(|rank| rank.signal(libc::SIGSTOP));
    sleep(Duration::from_secs(5));
    ranks[1..].iter().for_each(|rank| rank.signal(libc::SIGCONT));
    succeed(ranks);
}
