//! The cases. Unless they say otherwise, one thread drives all ranks, and polls them all while it waits.

use crate::World;
use ccl_core::transport::{QUEUE_DEPTH, Transport};
use std::time::{Duration, Instant};

pub type Make<'a> = &'a dyn Fn(usize) -> World;
pub type Ranks = [Box<dyn Transport>];

/// Bytes that differ with the stamp and the place.
pub fn pattern(len: usize, stamp: u64) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|place| (place * (stamp % 250 + 1) + stamp / 250) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

pub fn until<T>(ranks: &mut Ranks, mut attempt: impl FnMut(&mut Ranks) -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(result) = attempt(ranks) {
            return result;
        }
        ranks.iter_mut().for_each(|rank| _ = rank.poll().unwrap());
        assert!(began.elapsed() < test_support::DEADLINE, "stuck");
        // Yielding on a busy machine gives up a whole time slice.
        std::thread::sleep((began.elapsed() / 8).min(Duration::from_millis(5)));
    }
}

pub fn try_send(from: &mut Box<dyn Transport>, to: usize, len: usize, stamp: u64) -> Option<()> {
    let room = from.reserve(to, len).unwrap()?;
    assert_eq!(from.reserve(to, len).unwrap(), Some(room));
    // SAFETY: the room is `len` long.
    unsafe { room.as_ptr().copy_from_nonoverlapping(pattern(len, stamp).as_ptr(), len) };
    from.commit(to, len, stamp).unwrap();
    Some(())
}

pub fn try_receive(at: &mut Box<dyn Transport>, from: usize, len: usize, stamp: u64) -> Option<()> {
    let message = at.peek(from).unwrap()?;
    assert_eq!((message.len, message.stamp), (len, stamp));
    assert_eq!(at.peek(from).unwrap().unwrap().data, message.data);
    // SAFETY: the message is lent until it is released.
    assert!(unsafe { std::slice::from_raw_parts(message.data.as_ptr(), len) } == pattern(len, stamp));
    at.release(from).unwrap();
    Some(())
}

pub fn send(ranks: &mut Ranks, from: usize, to: usize, len: usize, stamp: u64) {
    until(ranks, |ranks| try_send(&mut ranks[from], to, len, stamp));
}

pub fn receive(ranks: &mut Ranks, at: usize, from: usize, len: usize, stamp: u64) {
    until(ranks, |ranks| try_receive(&mut ranks[at], from, len, stamp));
}

pub fn flush(ranks: &mut Ranks, rank: usize) {
    until(ranks, |ranks| ranks[rank].poll().unwrap().is_none().then_some(()));
}

pub fn every_size_arrives_whole_and_in_order(make: Make) {
    let World { mut communicator, longest } = make(3);
    let ranks = &mut communicator();
    let edges = (3..20)
        .flat_map(|power| [-65, -64, -63, -1, 0, 1].map(|off| (1usize << power).saturating_add_signed(off)));
    let sizes: Vec<_> = edges.chain([longest]).filter(|&len| len <= longest).collect();
    for (round, sizes) in (0..).step_by(100).zip(sizes.chunks(QUEUE_DEPTH)) {
        let messages = |(from, to)| {
            (0..).zip(sizes).map(move |(place, &len)| (from, to, len, round + 10 * from as u64 + place))
        };
        let messages = || [(0, 1), (1, 0), (2, 0), (0, 2)].into_iter().flat_map(messages);
        messages().for_each(|(from, to, len, stamp)| send(ranks, from, to, len, stamp));
        messages().for_each(|(from, to, len, stamp)| receive(ranks, to, from, len, stamp));
    }
}

pub fn the_promised_depth_is_taken_before_any_release(make: Make) {
    let World { mut communicator, longest } = make(2);
    let ranks = &mut communicator();
    // What went before must not eat into it.
    for before in 0..7 {
        for stamp in 0..before {
            send(ranks, 0, 1, longest / 3, stamp);
            receive(ranks, 1, 0, longest / 3, stamp);
        }
        (0..QUEUE_DEPTH as u64).for_each(|stamp| send(ranks, 0, 1, longest, stamp));
        flush(ranks, 0);
        (0..QUEUE_DEPTH as u64).for_each(|stamp| receive(ranks, 1, 0, longest, stamp));
    }
}

/// Sends from rank 0 to rank 1 until the queue stays full, and gives the count.
fn fill(ranks: &mut Ranks, len: usize) -> u64 {
    let (mut sent, mut refusals) = (0, 0);
    until(ranks, |ranks| {
        while try_send(&mut ranks[0], 1, len, sent).is_some() {
            sent += 1;
            assert!(sent < 10_000 && sent as usize * len <= 16 << 20, "the queue has no bound");
        }
        refusals += usize::from(sent >= QUEUE_DEPTH as u64);
        (refusals > 10).then_some(sent)
    })
}

pub fn a_queue_is_bounded_and_moves_again_when_it_is_read(make: Make) {
    let World { mut communicator, longest } = make(2);
    for len in [0, longest] {
        let ranks = &mut communicator();
        let held = fill(ranks, len);
        let (mut sent, mut received) = (held, 0);
        until(ranks, |ranks| {
            while sent < 4 * held && try_send(&mut ranks[0], 1, len, sent).is_some() {
                sent += 1;
            }
            while try_receive(&mut ranks[1], 0, len, received).is_some() {
                received += 1;
            }
            (received == 4 * held).then_some(())
        });
    }
}

pub fn an_unread_communicator_holds_up_no_other(make: Make) {
    let World { mut communicator, longest } = make(2);
    let (unread, other) = (&mut communicator(), &mut communicator());
    let held = fill(unread, longest);
    for (stamp, len) in (0..20).zip([8, longest].into_iter().cycle()) {
        send(other, 0, 1, len, stamp);
        receive(other, 1, 0, len, stamp);
    }
    (0..held).for_each(|stamp| receive(unread, 1, 0, longest, stamp));
}

pub fn a_freed_communicator_leaves_nothing_to_the_next(make: Make) {
    let World { mut communicator, longest } = make(2);
    for round in 0..6 {
        let mut old = communicator();
        // The receiver goes before the messages come, or after.
        old.truncate(1 + round % 2);
        [8, longest].into_iter().for_each(|len| send(&mut old, 0, 1, len, 666));
        drop(old);
        let new = &mut communicator();
        send(new, 0, 1, longest, 1);
        receive(new, 1, 0, longest, 1);
        assert!(new[1].peek(0).unwrap().is_none());
    }
}

pub fn what_was_sent_outlives_its_sender(make: Make) {
    let World { mut communicator, longest } = make(2);
    let mut ranks = communicator();
    [8, longest].into_iter().for_each(|len| send(&mut ranks, 1, 0, len, 5));
    flush(&mut ranks, 1);
    ranks.pop();
    [8, longest].into_iter().for_each(|len| receive(&mut ranks, 0, 1, len, 5));
    assert!(ranks[0].peek(1).unwrap().is_none());
}

pub fn any_waiting_searches_round_from_where_it_is_told(make: Make) {
    let mut world = make(4);
    let ranks = &mut (world.communicator)();
    assert_eq!(ranks[2].any_waiting(0).unwrap(), None);
    for (from, len) in [(1, world.longest), (3, 0)] {
        send(ranks, from, 2, len, 1);
        until(ranks, |ranks| ranks[2].any_waiting(from).unwrap().filter(|&found| found == from));
    }
    assert_eq!([0, 1, 2, 3].map(|first| ranks[2].any_waiting(first).unwrap().unwrap()), [1, 1, 3, 3]);
    receive(ranks, 2, 3, 0, 1);
    assert_eq!(ranks[2].any_waiting(3).unwrap(), Some(1));
}

pub fn a_reply_may_use_the_room_of_its_question(make: Make) {
    let World { mut communicator, longest } = make(2);
    let ranks = &mut communicator();
    for (stamp, len) in (0..30).zip([8, 5000, longest].into_iter().cycle()) {
        send(ranks, 0, 1, len, stamp);
        let question = until(ranks, |ranks| ranks[1].peek(0).unwrap());
        let room = until(ranks, |ranks| ranks[1].reserve_reply(0, len).unwrap());
        // SAFETY: both are lent and `len` long, and may be the same.
        unsafe { room.copy_from(question.data, len) };
        ranks[1].release(0).unwrap();
        ranks[1].commit(0, len, stamp).unwrap();
        receive(ranks, 0, 1, len, stamp);
    }
}

pub fn threads_drive_their_own_communicators(make: Make) {
    let World { mut communicator, longest } = make(3);
    let ranks: Vec<_> =
        (0..3).flat_map(|id| communicator().into_iter().enumerate().map(move |rank| (id, rank))).collect();
    std::thread::scope(|scope| {
        for (id, (rank, transport)) in ranks {
            scope.spawn(move || {
                let (own, next, previous) = (&mut [transport], (rank + 1) % 3, (rank + 2) % 3);
                for (round, len) in (0..60).zip([1, 900, 40_000.min(longest), 0, longest].into_iter().cycle())
                {
                    send(own, 0, next, len, 1000 * id + 10 * round + rank as u64);
                    receive(own, 0, previous, len, 1000 * id + 10 * round + previous as u64);
                }
                flush(own, 0);
            });
        }
    });
}
