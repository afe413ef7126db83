//! Bad arguments are refused by name, and a call that fails never passes for a result.

use crate::rig::*;
use ccl::device::{Backend, Device};
use ccl::raw::{Call, Collective::*, On};
use ccl::{DataType, Error, ErrorKind, Op};
use std::time::Duration;
use test_support::{in_ranks, rank, start_ranks};

#[track_caller]
fn assert_says<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("the call should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

fn warmed_up() -> Rig {
    let mut rig = Rig::new(1 << 12);
    (0..4).for_each(|_| rig.check(&Case::new(Allreduce, 10)));
    rig
}

fn allreduce(count: usize) -> Call<'static> {
    Call::new(Allreduce, std::ptr::null(), std::ptr::null_mut(), count, DataType::F32)
}

#[test]
#[ignore = "needs a device"]
fn bad_arguments_are_refused_and_the_communicator_goes_on() {
    in_ranks(2, &[], |_| {
        let mut rig = Rig::new(1 << 12);
        let ([input, output], refused) = (&rig.arenas, ErrorKind::InvalidArgument);
        assert_says(rig.start(&allreduce(1 << 24), [input, output], [0, 0]), refused, "past its allocation");
        assert_says(rig.start(&allreduce(10), [input, input], [0, 4]), refused, "overlap");
        assert_says(
            rig.start(&allreduce(10).with_op(Op::BitOr), [input, output], [0, 0]),
            refused,
            "for integers",
        );
        assert_says(
            rig.start(&allreduce(10).with_op(Op::custom::<f32>(|_, _| {})), [input, output], [0, 0]),
            refused,
            "custom",
        );
        let (mut call, mut on_host) = (allreduce(10), [0f32; 10]);
        // SAFETY: these calls are refused.
        let start = |call: &Call| unsafe { rig.comm.start_on(call, &On::new(rig.queue.raw())) };
        assert_says(start(&call), refused, "input is null");
        // OpenCL has no way to tell whether something is a `cl_mem`.
        if backend() != Backend::OpenCl {
            (call.input, call.output) = (input.raw().0, on_host.as_mut_ptr().cast());
            assert_says(start(&call), refused, "allreduce: output: ");
        }
        assert_says(Device::open(backend(), 99), ErrorKind::Device, "device 99");
        assert_says(rig.queue.allocate::<u8>(1 << 50), ErrorKind::Device, "memory");
        rig.check(&Case::new(Allreduce, 10));
    });
}

#[test]
#[ignore = "needs a device"]
fn a_mismatch_names_both_values_fills_the_output_and_frees_the_queue() {
    for path in paths().into_iter().chain([OVER_TCP]) {
        in_ranks(2, path, |rank| {
            let mut rig = warmed_up();
            let ([input, output], words) = (&rig.arenas, "count is 12 on rank 0 but 1000 on rank 1");
            let (mut expected, count) = (rig.queue.download(output).unwrap(), [12, 1000][rank]);
            expected[..4 * count].fill(0xff);
            let request = rig.start(&allreduce(count), [input, output], [0, 0]).unwrap();
            // The queue comes first, so that nothing but the library's own thread can release it.
            assert!(rig.queue.download(output).unwrap() == expected);
            assert_says(request.wait(), ErrorKind::Mismatch, words);
            assert_says(rig.comm.check(), ErrorKind::Mismatch, words);
            assert_says(rig.comm.on(&mut rig.queue).barrier(), ErrorKind::Mismatch, words);
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn a_receive_of_another_length_is_a_mismatch() {
    in_ranks(2, &[], |rank| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        let mut buffer = queue.upload(&vec![0u8; 9_000_000 + rank]).unwrap();
        let mut calls = comm.on(&mut queue);
        if rank == 0 { calls.send(&buffer, 1, 0) } else { calls.recv(&mut buffer, 0, 0) }.unwrap();
        // A send may end before its receive has begun.
        let ended = queue.finish().and_then(|()| comm.barrier());
        assert_says(ended, ErrorKind::Mismatch, "count is 9000000 on rank 0 but 9000001 on rank 1");
    });
}

#[test]
#[ignore = "needs a device"]
fn a_rank_that_never_comes_times_out() {
    in_ranks(2, &[], |rank| {
        let mut rig = warmed_up();
        if rank == 1 {
            return assert_says(rig.comm.recv::<u8>(&mut [], 0, 0), ErrorKind::Timeout, "rank 1");
        }
        rig.comm.set_timeout(Some(Duration::from_millis(300)));
        rig.comm.on(&mut rig.queue).barrier().unwrap();
        assert_says(rig.queue.finish(), ErrorKind::Timeout, "rank 1");
    });
}

/// The first call exchanges messages to set up, and over TCP so does every other.
#[test]
#[ignore = "needs a device"]
fn reports_name_the_users_call_and_no_message_of_ours() {
    if let Some(rank) = rank() {
        let mut rig = if std::env::var_os("IS_WARM").is_some() { warmed_up() } else { Rig::new(0) };
        let mut buffer = rig.queue.upload(&[0f32; 77]).unwrap();
        if rank == 1 {
            while rig.comm.check().is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
            return;
        }
        rig.comm.set_timeout(Some(Duration::from_millis(300)));
        let (mut calls, name) = (rig.comm.on(&mut rig.queue), std::env::var("CALL").unwrap());
        let queued = if name == "recv" {
            calls.recv(&mut buffer, 1, 0)
        } else {
            calls.allreduce(&mut buffer, Op::Sum)
        };
        let error = queued.and_then(|()| rig.queue.finish()).unwrap_err();
        assert!(error.to_string().contains(&name) && error.rank() == Some(1), "{error}");
        return;
    }
    let warm = [OVER_TCP, &[("IS_WARM", "")]].concat();
    for (call, settings) in [("allreduce", DEFAULT), ("recv", DEFAULT), ("allreduce", &warm)] {
        let settings = [settings, &[("CALL", call)]].concat();
        for rank in start_ranks(2, |_, command| _ = command.envs(settings.iter().copied())) {
            let end = rank.finish().success();
            assert!(end.stderr.contains(call) && !end.stderr.contains(" u8"), "{end}");
        }
    }
}

#[test]
#[ignore = "needs a device"]
fn every_survivor_names_a_rank_that_is_killed_among_queued_calls() {
    if let Some(rank) = rank() {
        let mut rig = warmed_up();
        let mut buffer = rig.queue.upload(&[0f32; 50_000]).unwrap();
        let error = (0..).find_map(|round| {
            let queued = (0..8).try_for_each(|_| rig.comm.on(&mut rig.queue).allreduce(&mut buffer, Op::Sum));
            if round == 2 {
                println!("rank {rank} is running");
            }
            queued.and(rig.queue.finish()).err()
        });
        let victim = std::env::var("VICTIM").unwrap().parse().ok();
        assert_eq!(error.map(|error| (error.kind(), error.rank())), Some((ErrorKind::RankLost, victim)));
        return;
    }
    for (victim, path) in paths().into_iter().chain([OVER_TCP, DEFAULT]).enumerate() {
        let victim = victim % 3;
        let mut ranks = start_ranks(3, |_, command| {
            _ = command.envs(path.iter().copied()).env("VICTIM", victim.to_string())
        });
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("is running"));
        ranks.remove(victim).kill();
        for survivor in ranks {
            let end = survivor.finish().success();
            assert!(end.stderr.contains(&format!("rank {victim} (")), "{end}");
        }
    }
}

#[test]
#[ignore = "needs a device"]
fn dropping_the_communicator_frees_a_queue_that_waits() {
    in_ranks(2, &[], |rank| {
        let Rig { comm, mut queue, .. } = warmed_up();
        if rank == 1 {
            return assert_says(comm.recv::<u8>(&mut [], 0, 0), ErrorKind::Aborted, "rank 0");
        }
        comm.on(&mut queue).barrier().unwrap();
        drop(comm);
        assert_says(queue.finish(), ErrorKind::Aborted, "dropped the communicator");
    });
}

/// The survivor has queued work behind the call, and has not asked for its error.
#[test]
#[ignore = "needs a device"]
fn a_call_whose_peer_is_dead_leaves_nans() {
    for (victim, path) in paths().into_iter().chain([OVER_TCP, DEFAULT]).enumerate() {
        if rank().is_none() {
            let victim = (victim % 2).to_string();
            in_ranks(2, &[path, &[("VICTIM", &victim)]].concat(), |_| {});
            continue;
        }
        let mut rig = warmed_up();
        let mut buffers = [0; 2].map(|_| rig.queue.upload(&[1f32; 300_000]).unwrap());
        let is_victim = std::env::var("VICTIM") == Ok(rig.comm.rank().to_string());
        let peer = 1 - rig.comm.rank();
        if is_victim {
            rig.comm.recv::<u8>(&mut [], peer, 1).unwrap();
            std::process::exit(0);
        }
        buffers.iter_mut().for_each(|buffer| rig.comm.on(&mut rig.queue).allreduce(buffer, Op::Sum).unwrap());
        rig.comm.send::<u8>(&[], peer, 1).unwrap();
        assert_says(rig.queue.finish(), ErrorKind::RankLost, &format!("rank {peer}"));
        return assert!(
            buffers.iter().all(|buffer| rig.queue.download(buffer).unwrap().iter().all(|sum| sum.is_nan()))
        );
    }
}

/// Rank 0 is a caller who may never ask for an error, and waits for its queue. Rank 1 leaves once the call is queued.
fn wait_behind_a_failed_call(rank: usize, before_waiting: impl FnOnce(&Rig)) {
    let mut rig = warmed_up();
    if rank == 1 {
        rig.comm.recv::<u8>(&mut [], 0, 1).unwrap();
        std::process::exit(0);
    }
    ccl::internal::devices(&rig.comm).set_unattended();
    let [input, output] = &rig.arenas;
    let request = rig.start(&allreduce(10), [input, output], [0, 0]).unwrap();
    rig.comm.send::<u8>(&[], 1, 1).unwrap();
    assert_says(request.wait(), ErrorKind::RankLost, "rank 1");
    before_waiting(&rig);
    assert_eq!(rig.queue.download(&output.slice(..40).unwrap()).unwrap(), [0xff; 40]);
    println!("the queue went on");
}

#[test]
#[ignore = "needs a device"]
fn a_held_queue_goes_on_once_the_error_is_taken_or_if_the_setting_says_so() {
    for policy in ["hold", "release"] {
        in_ranks(2, &[("CCL_ON_DEVICE_ERROR", policy)], |rank| {
            let is_held = std::env::var("CCL_ON_DEVICE_ERROR").unwrap() == "hold";
            wait_behind_a_failed_call(rank, |rig| assert!(!is_held || rig.comm.check().is_err()));
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn a_process_that_never_takes_the_error_ends_with_its_queue_held() {
    if let Some(rank) = rank() {
        return wait_behind_a_failed_call(rank, |_| {});
    }
    let mut ranks = start_ranks(2, |_, _| {});
    let end = ranks.remove(0).finish().failure(&["has not taken the error within 10 s", "rank 1"]);
    assert!(end.status.code() == Some(1) && !end.stdout.contains("went on"), "{end}");
}
