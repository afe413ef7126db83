//! Ranks that die, leave or abort.

use crate::{die, failed, named, outcomes};
use ccl::{ErrorKind::*, Op};
use std::time::Duration;
use test_support::{in_ranks, rank, start_ranks, succeed};

#[test]
fn every_survivor_names_a_rank_that_is_killed_mid_call() {
    if rank().is_some() {
        test_support::forbid(&[libc::SYS_pidfd_open]);
        let (comm, mut values) = (ccl::init().unwrap(), vec![0u32; 1 << 20]);
        let calls =
            std::iter::repeat_with(|| comm.allreduce(&mut values, Op::Sum).inspect(|()| println!("running")));
        let error = failed(&calls.collect::<ccl::Result<()>>(), RankLost, "has died");
        assert_eq!(comm.barrier(), Err(error.clone()), "the first error sticks");
        return println!("blames {}: {error}", error.rank().unwrap());
    }
    for (victim, algorithm) in [(0, "auto"), (1, "ring"), (2, "auto"), (3, "double_tree")] {
        let mut ranks = start_ranks(4, |_, command| _ = command.env("CCL_ALLREDUCE", algorithm));
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("running\nrunning"));
        // It is not reaped until the others have finished, as under a launcher that is slow to do so.
        let victim_process = ranks.remove(victim);
        victim_process.signal(libc::SIGKILL);
        for survivor in ranks {
            let (finished, name) = (survivor.finish().success(), named(victim, &victim_process));
            assert!(
                finished.stdout.contains(&format!("blames {victim}: ")) && finished.stdout.contains(&name),
                "{finished}"
            );
            assert!(
                finished.stderr.contains(&name) && finished.stderr.contains("allreduce of 1048576 u32, sum"),
                "{finished}"
            );
        }
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        if rank == 1 {
            // SAFETY: the child only sleeps, until its process group is killed.
            unsafe { (libc::fork() == 0).then(|| libc::pause()) };
            die();
        }
        return drop(failed(
            &comm.recv(&mut [0u8], 1, 3),
            RankLost,
            "recv of 1 u8 from rank 1 with tag 3: rank 1 (",
        ));
    }
    start_ranks(2, |_, _| ()).drain(..).next().unwrap().finish().success();
}

#[test]
fn a_rank_that_has_done_its_part_may_go() {
    in_ranks(3, &[], |rank| {
        let (comm, mut value) = (ccl::init().unwrap(), [rank].map(|rank| rank as u64));
        comm.barrier().unwrap();
        if rank == 1 {
            comm.send(&[5u8], 0, 0).and(comm.broadcast(&mut value, 1)).unwrap();
            // SAFETY: it ends the process.
            unsafe { libc::_exit(0) };
        }
        // Rank 0 waits for rank 2 through many looks at rank 1's death.
        std::thread::sleep(Duration::from_millis(150 * rank as u64));
        let mut small = [0u8];
        match rank {
            0 => comm.recv(&mut small, 2, 0).and(comm.recv(&mut small, 1, 0)),
            _ => comm.send(&[6u8], 0, 0),
        }
        .and(comm.broadcast(&mut value, 1))
        .unwrap();
        assert_eq!((value, small[0], comm.check()), ([1], if rank == 0 { 5 } else { 0 }, Ok(())));
    });
}

#[test]
fn a_rank_that_drops_the_communicator_early_is_named() {
    let result = ccl::local(3, |comm| if comm.rank() == 2 { Ok(()) } else { comm.barrier() });
    assert_eq!(failed(&result, RankLost, "has dropped the communicator").rank(), Some(2));
    let result = ccl::local(3, |comm| if comm.rank() == 0 { comm.recv_any(&mut [0u8], 0) } else { Ok(0) });
    failed(&result, RankLost, "from any rank");
}

#[test]
fn abort_from_another_thread_ends_every_wait() {
    let results = outcomes(4, |comm| match comm.rank() {
        0 => comm.barrier(),
        1 => comm.start_barrier().wait(),
        2 => comm.send(&vec![0u8; 1 << 20], 0, 0),
        _ => std::thread::scope(|scope| {
            let waiting = scope.spawn(|| comm.recv(&mut [0u8], 0, 0));
            std::thread::sleep(Duration::from_millis(100));
            comm.abort();
            waiting.join().unwrap()
        }),
    });
    results
        .iter()
        .for_each(|result| assert_eq!(failed(result, Aborted, "aborted the communicator").rank(), Some(3)));
}

#[test]
fn dropping_with_calls_running_returns_and_fails_them() {
    let requests = ccl::local(2, |comm| {
        let request = (comm.rank() == 0).then(|| (comm.start_barrier(), comm.start_recv(vec![0u8], 1, 0)));
        Ok((request, (comm.rank() == 1).then_some(comm)))
    });
    let [(Some((barrier, receive)), _), (_, Some(other))] =
        <[_; 2]>::try_from(requests.unwrap()).ok().unwrap()
    else {
        panic!()
    };
    for result in [barrier.wait(), receive.wait().map(drop), other.barrier()] {
        failed(&result, Aborted, "dropped the communicator while its calls were running");
    }
}

#[test]
fn a_panic_in_a_users_operator_fails_all_ranks() {
    let results = outcomes(2, |comm| {
        let rank = comm.rank();
        comm.allreduce(&mut [1u8], Op::custom::<u8>(move |_, _| assert_eq!(rank, 0)))
            .and_then(|()| ccl::internal::finalize(comm))
    });
    results.iter().for_each(|result| _ = failed(result, Aborted, "allreduce #1 on rank 1"));
}

#[test]
fn a_rank_that_cannot_start_fails_all_with_its_cause() {
    let causes = [(libc::SYS_memfd_create, "create shared memory"), (libc::SYS_ftruncate, "allocate")];
    if let Some(rank) = rank() {
        let case: usize = std::env::var("CASE").unwrap().parse().unwrap();
        // In the later cases only the second communicator cannot be made.
        let first = (case >= 2).then(|| ccl::init().unwrap());
        let (victim, (call, cause)) = (usize::from(case < 2), causes[case % 2]);
        if rank == victim {
            test_support::forbid(&[call]);
        }
        let second = first.as_ref().map_or_else(ccl::init, |first| first.duplicate());
        return assert_eq!(failed(&second, System, cause).rank(), Some(victim));
    }
    for case in 0..4 {
        succeed(start_ranks(3, |_, command| _ = command.env("CASE", case.to_string())));
    }
}

#[test]
fn no_new_thread_is_an_error_that_says_so() {
    in_ranks(1, &[], |_| {
        test_support::forbid(&[libc::SYS_clone, libc::SYS_clone3]);
        failed(&ccl::init(), System, "new thread");
    });
}

#[test]
fn a_limit_on_file_size_fails_all_ranks_with_its_name() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    in_ranks(2, &[], |_| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(100 << 10), maximum: None }).unwrap();
        failed(&ccl::init(), System, "raise ulimit -f");
    });
}
