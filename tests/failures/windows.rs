//! Windows whose ranks disagree, die or stay silent.

use crate::{die, failed, named, outcomes};
use ccl::ErrorKind::*;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::time::Duration;
use test_support::{in_ranks, rank, start_ranks};

#[test]
fn ranks_that_ask_for_different_windows_get_a_mismatch() {
    let lengths = outcomes(3, |comm| comm.window::<f32>(10 + comm.rank() / 2).map(drop));
    let types = outcomes(2, |comm| match comm.rank() {
        0 => comm.window::<f32>(1).map(drop),
        _ => comm.window::<i32>(1).map(drop),
    });
    let calls =
        outcomes(2, |comm| if comm.rank() == 0 { comm.window::<u8>(1).map(drop) } else { comm.barrier() });
    for (results, words) in [
        (lengths, "window #1: len is 10 f32 on rank 0 but 11 f32 on rank 2"),
        (types, "len is 1 f32 on rank 0 but 1 i32 on rank 1"),
        (calls, "collective is window on rank 0 but barrier on rank 1"),
    ] {
        results.iter().for_each(|result| _ = failed(result, Mismatch, words));
    }
}

/// Rank 1 waits for rank 2, and rank 0 for rank 1.
#[test]
fn a_death_ends_every_wait_after_the_last_signal_is_taken() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        let window = comm.window::<u8>(1).unwrap();
        if rank == 2 {
            window.wait(0).and_then(|()| window.signal(1)).unwrap();
            die();
        }
        if rank == 0 { window.signal(2) } else { window.wait(2) }.unwrap();
        let error = failed(&window.wait(rank + 1), RankLost, "wait for a signal from rank 2 on window #1");
        return println!("{error}");
    }
    let mut ranks = start_ranks(3, |_, _| ());
    let victim = ranks.remove(2);
    for survivor in ranks {
        let finished = survivor.finish().success();
        assert!(finished.stdout.contains(&format!("{} has died", named(2, &victim))), "{finished}");
    }
}

#[test]
fn a_rank_that_frees_its_window_ends_a_wait_and_a_loop_of_tests() {
    for blocks in [true, false] {
        let results = outcomes(2, |comm| {
            let window = comm.window::<u8>(1)?;
            match comm.rank() {
                0 if blocks => window.wait(1),
                0 => std::iter::repeat_with(|| window.test(1)).try_for_each(|test| test.map(drop)),
                _ => Ok(()),
            }
        });
        assert_eq!(failed(&results[0], RankLost, "has freed the window").rank(), Some(1));
    }
}

#[test]
fn a_wait_against_a_collective_is_told_as_a_deadlock() {
    let results = outcomes(2, |comm| {
        let window = comm.window::<u8>(1)?;
        if comm.rank() == 0 {
            return window.wait(1);
        }
        comm.set_timeout(Some(Duration::from_secs(2)));
        comm.barrier()
    });
    let words = "waits for rank 1 in a wait for a signal from rank 1 on window #1";
    results.iter().for_each(|result| _ = failed(result, Timeout, words));
}

#[test]
fn a_window_that_cannot_be_had_fails_all_ranks() {
    for result in outcomes(2, |comm| comm.window::<u8>(1 << 50).map(drop)) {
        failed(&result, System, "more than the host's");
    }
    in_ranks(2, &[], |_| {
        let comm = ccl::init().unwrap();
        setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 20), maximum: None }).unwrap();
        failed(&comm.window::<u8>(1 << 20), System, "raise ulimit -f");
    });
}

#[test]
fn a_forked_child_gets_errors_and_may_drop_the_window() {
    in_ranks(1, &[], |_| {
        let comm = ccl::init().unwrap();
        let (window, mut status) = (comm.window::<u8>(1).unwrap(), -1);
        // SAFETY: no other thread holds a lock that the child needs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let is_refused = window.put(&[1], 0, 0).is_err() && window.signal(0).is_err();
                drop(window);
                libc::_exit(i32::from(!is_refused));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, window.test(0)), (0, Ok(false)));
    });
}
