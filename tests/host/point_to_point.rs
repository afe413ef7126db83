//! Send and receive.

use crate::{options, ranks};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

fn message(from: usize, tag: u64, len: usize) -> Vec<u32> {
    let first = (from as u32) << 28 | (tag as u32) << 22;
    (first..first + len as u32).collect()
}

const LENGTHS: [usize; 8] = [0, 1, 9, 300, 8186, 8193, 40_000, 700_001];

#[test]
fn tags_match_in_any_order_to_others_and_to_self() {
    for size in [1, 2, 3] {
        ranks(options(), size, |comm| {
            let (rank, tags) = (comm.rank(), || (0..).zip(LENGTHS).collect::<Vec<_>>().into_iter());
            let all = || (0..size).flat_map(|peer| tags().map(move |(tag, len)| (peer, tag, len)));
            let sends: Vec<_> =
                all().map(|(peer, tag, len)| comm.start_send(message(rank, tag, len), peer, tag)).collect();
            for (peer, tag, len) in all().rev() {
                let mut got = vec![0; len];
                comm.recv(&mut got, peer, tag)?;
                assert!(got == message(peer, tag, len), "{len} from {peer}");
            }
            sends.into_iter().try_for_each(|send| send.wait().map(drop))
        });
    }
}

#[test]
fn messages_of_one_tag_keep_their_order_and_small_sends_do_not_wait() {
    ranks(options(), 2, |comm| {
        let other = 1 - comm.rank();
        (0..1000u32).try_for_each(|number| comm.send(&[number], other, u64::MAX))?;
        for number in 0..1000 {
            let mut got = [0u32];
            comm.recv(&mut got, other, u64::MAX)?;
            assert_eq!(got, [number]);
        }
        Ok(())
    });
}

#[test]
fn any_source_says_who_sent() {
    ranks(options(), 4, |comm| {
        for len in [3, 100_000] {
            let send = comm.start_send(message(comm.rank(), 1, len), 0, len as u64);
            let mut sources = Vec::new();
            for _ in 0..if comm.rank() == 0 { 4 } else { 0 } {
                let mut got = vec![0; len];
                sources.push(comm.recv_any(&mut got, len as u64)?);
                assert!(got == message(sources[sources.len() - 1], 1, len));
            }
            sources.sort();
            assert!(comm.rank() != 0 || sources == [0, 1, 2, 3]);
            send.wait()?;
        }
        Ok(())
    });
}

#[test]
fn a_group_exchanges_large_messages_beside_a_collective() {
    ranks(options(), 3, |comm| {
        let (mine, mut theirs, mut count) =
            (message(comm.rank(), 0, 300_000), vec![vec![0; 300_000]; 3], [1u8]);
        comm.group(|group| {
            (0..3).try_for_each(|peer| group.send(&mine, peer, 0))?;
            group.allreduce(&mut count, ccl::Op::Sum)?;
            theirs.iter_mut().enumerate().try_for_each(|(peer, theirs)| group.recv(theirs, peer, 0))
        })?;
        assert!(count == [3] && (0..3).all(|peer| theirs[peer] == message(peer, 0, 300_000)));
        Ok(())
    });
}

#[test]
fn one_thread_sends_while_another_waits_to_receive() {
    ranks(options(), 2, |comm| {
        let (other, mut got) = (1 - comm.rank(), vec![0; 200_000]);
        std::thread::scope(|scope| {
            let receive = scope.spawn(|| comm.recv(&mut got, other, 0));
            comm.barrier()?;
            comm.send(&message(comm.rank(), 0, 200_000), other, 0)?;
            receive.join().unwrap()
        })?;
        assert!(got == message(other, 0, 200_000));
        Ok(())
    });
}

#[test]
fn a_message_never_received_does_not_reach_the_next_communicator() {
    ranks(options(), 2, |world| {
        let (old, mut got) = (world.duplicate()?, [0]);
        old.send(&[1], 1 - world.rank(), 0)?;
        old.close()?;
        let new = world.duplicate()?;
        new.send(&[2], 1 - world.rank(), 0)?;
        new.recv(&mut got, 1 - world.rank(), 0)?;
        assert_eq!(got, [2]);
        Ok(())
    });
}

/// More than the unexpected queue holds, in messages of 4 KiB.
const FLOOD: usize = 5000;

#[test]
fn a_sender_waits_once_the_unexpected_queue_is_full_and_others_still_get_through() {
    let sent = AtomicUsize::new(0);
    ranks(options(), 3, |comm| match comm.rank() {
        0 => {
            assert_eq!(comm.recv_any(&mut [0u8], 99)?, 2);
            assert!(sent.load(Relaxed) * 4096 < 17 << 20);
            let mut got = [0; 1024];
            for number in 0..FLOOD {
                comm.recv(&mut got, 1, 1)?;
                assert_eq!(got, [number as u32; 1024]);
            }
            comm.recv(&mut [0u8], 2, 98)
        }
        1 => (0..FLOOD).try_for_each(|number| {
            sent.store(number, Relaxed);
            comm.send(&[number as u32; 1024], 0, 1)
        }),
        _ => {
            while sent.load(Relaxed) * 4096 < 15 << 20 {
                comm.check()?;
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_millis(200));
            comm.send(&[0u8], 0, 98).and_then(|()| comm.send(&[0u8], 0, 99))
        }
    });
}

#[test]
fn a_receive_behind_a_full_unexpected_queue_is_diagnosed_by_either_rank() {
    for first_to_give_up in 0..2 {
        let errors = options().local(2, |comm| {
            if comm.rank() == first_to_give_up {
                comm.set_timeout(Some(Duration::from_secs(1)));
            }
            let result = match comm.rank() {
                0 => comm.recv(&mut [0u8], 1, 99),
                _ => (0..FLOOD).try_for_each(|_| comm.send(&[0u32; 1024], 0, 1)),
            };
            Ok((result.unwrap_err(), comm))
        });
        for (error, _) in errors.unwrap() {
            let words =
                "rank 0 takes no more messages from rank 1, since those that it has not received yet fill";
            assert!(error.kind() == ccl::ErrorKind::Timeout && error.to_string().contains(words), "{error}");
        }
    }
}
