//! Model-checks the shared-memory queues and their sleep and wake path. The protocols are the real source
//! files, compiled against loom's atomics and a model of the futex in which a lost wake-up is a deadlock.

#[path = "../../ccl-core/src/eventcount/protocol.rs"]
mod eventcount;
#[path = "../src/shm/pool.rs"]
#[expect(dead_code, reason = "the model never gives a slot back unused")]
mod pool;
#[path = "../src/shm/queue.rs"]
#[expect(dead_code, reason = "a message in a window is acknowledged like one in a send buffer")]
mod queue;

mod platform {
    use loom::sync::{Condvar, Mutex};
    use std::{num::NonZeroU32, sync::atomic::Ordering::Relaxed, time::Duration};

    pub use loom::sync::atomic::{AtomicU64, fence};

    #[derive(Default)]
    pub struct AtomicU32 {
        word: loom::sync::atomic::AtomicU32,
        kernel: Mutex<()>,
        woken: Condvar,
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.word
        }
    }

    pub fn futex_wait(futex: &AtomicU32, expected: u32, _: NonZeroU32, _: Duration) {
        let kernel = futex.kernel.lock().unwrap();
        if futex.load(Relaxed) == expected {
            drop(futex.woken.wait(kernel));
        }
    }

    pub fn futex_wake(futex: &AtomicU32, _: NonZeroU32) {
        let _kernel = futex.kernel.lock().unwrap();
        futex.woken.notify_all();
    }
}

use eventcount::{EventCount, Sleepers};
use loom::cell::UnsafeCell;
use pool::Pool;
use queue::{End, Header, IN_BUFFER, PUBLISHED, Received, SLOTS_OF_A_PAIR};
use std::{sync::Arc, time::Duration};

const CELLS: usize = 8;

/// What lies in shared memory. Loom reports any access to a payload that the protocol has not ordered.
#[derive(Default)]
struct Memory {
    headers: [[Header; CELLS]; 2],
    cells: [[UnsafeCell<u64>; CELLS]; 2],
    acks: [platform::AtomicU64; 2],
    slots: [UnsafeCell<u64>; SLOTS_OF_A_PAIR],
    eventcounts: [EventCount; 2],
    sleepers: [Sleepers; 2],
}

// SAFETY: that the cells are never raced on is what is being checked.
unsafe impl Sync for Memory {}

impl Memory {
    fn wait<T>(&self, side: usize, mut ready: impl FnMut() -> Option<T>) -> T {
        let mut wait_key = None;
        loop {
            if let Some(value) = ready() {
                return value;
            }
            let eventcount = &self.eventcounts[side];
            match wait_key.take() {
                Some(wait_key) => eventcount.sleep(wait_key, Duration::MAX),
                None => self.sleepers[side].register(*wait_key.insert(eventcount.wait_key(0))),
            }
        }
    }

    fn wake(&self, side: usize) {
        eventcount::before_waking();
        self.sleepers[side].wake(&self.eventcounts[side]);
    }
}

struct Rank {
    memory: Arc<Memory>,
    side: usize,
    end: End,
    fences: bool,
}

impl Rank {
    fn wait<T>(&mut self, mut ready: impl FnMut(&mut End, &Memory) -> Option<T>) -> T {
        self.memory.wait(self.side, || ready(&mut self.end, &self.memory))
    }

    fn wake_peer(&self) {
        if self.fences {
            eventcount::before_waking();
        }
        self.memory.sleepers[1 - self.side].wake(&self.memory.eventcounts[1 - self.side]);
    }

    fn write(&mut self, value: u64, slotted: bool, reply: bool) {
        let side = self.side;
        self.wait(|end, memory| end.has_room(&memory.acks[side], slotted).then_some(()));
        let place = match slotted {
            true => &self.memory.slots[usize::from(self.end.reserve_slot(reply))],
            false => &self.memory.cells[side][self.end.outgoing_cell()],
        };
        // SAFETY: loom checks it.
        place.with_mut(|place| unsafe { *place = value });
    }

    fn commit(&mut self, value: u64, slotted: bool) {
        self.end.commit(&self.memory.headers[self.side][self.end.outgoing_cell()], 8, value, slotted);
        self.wake_peer();
    }

    fn read(&mut self, expected: u64) {
        let other = 1 - self.side;
        let Received { len, stamp, slot } =
            self.wait(|end, memory| end.peek(&memory.headers[other][end.incoming_cell(0)]));
        let place = slot.map_or(&self.memory.cells[other][self.end.incoming_cell(0)], |slot| {
            &self.memory.slots[usize::from(slot)]
        });
        // SAFETY: loom checks it.
        assert_eq!((len, stamp, place.with(|place| unsafe { *place })), (8, expected, expected));
    }

    fn release(&mut self) {
        self.end.release(&self.memory.acks[1 - self.side]);
    }

    fn send(&mut self, value: u64, slotted: bool) {
        self.write(value, slotted, false);
        self.commit(value, slotted);
    }

    fn receive(&mut self, expected: u64) {
        self.read(expected);
        self.release();
        self.wake_peer();
    }
}

fn model(preemptions: usize, fences: bool, body: fn(&mut Rank)) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.check(move || {
        let memory = Arc::new(Memory::default());
        let [mut lower, mut upper] =
            [0, 1].map(|side| Rank { memory: memory.clone(), side, end: End::new(CELLS, side == 1), fences });
        let thread = loom::thread::spawn(move || body(&mut upper));
        body(&mut lower);
        thread.join().unwrap();
    });
}

fn stream(rank: &mut Rank, count: u64, slotted: bool) {
    (1..=count)
        .for_each(|value| if rank.side == 0 { rank.send(value, slotted) } else { rank.receive(value) });
}

#[test]
fn a_stream_goes_round_the_cells() {
    model(2, true, |rank| stream(rank, 11, false));
}

#[test]
fn a_stream_gets_its_slots_handed_back() {
    model(2, true, |rank| stream(rank, 7, true));
}

/// As in a two-shot allreduce, with the answer written over the question, and then beside it.
#[test]
fn slots_travel_in_an_exchange() {
    model(1, true, |rank| {
        let (mine, theirs) = (100 * rank.side as u64, 100 - 100 * rank.side as u64);
        for (round, reply) in [(0, true), (2, false), (4, true)] {
            rank.send(mine + round, true);
            rank.read(theirs + round);
            rank.write(mine + round + 1, true, reply);
            rank.release();
            rank.commit(mine + round + 1, true);
            rank.receive(theirs + round + 1);
        }
    });
}

const READERS: usize = 2;

/// A rank's send buffer, and its queue to each reader. A cell holds the number of a slot. The rank sleeps in the
/// memory of the first pair.
#[derive(Default)]
struct Publisher {
    pairs: [Memory; READERS],
    buffer: [UnsafeCell<u64>; 2],
}

// SAFETY: that the slots are never raced on is what is being checked.
unsafe impl Sync for Publisher {}

/// Sends each value to the readers that are listed for it, through a buffer of `slots`. The sender waits for the
/// acks of only the first `heeded` readers.
fn publish(slots: usize, heeded: usize, messages: &'static [(u64, &'static [usize])]) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(1);
    checker.check(move || {
        let shared = Arc::new(Publisher::default());
        let read = |reader: usize| {
            let shared = shared.clone();
            loom::thread::spawn(move || {
                let (pair, mut end) = (&shared.pairs[reader], End::new(CELLS, true));
                for &(value, _) in messages.iter().filter(|(_, readers)| readers.contains(&reader)) {
                    let cell = end.incoming_cell(0);
                    pair.wait(1, || end.peek(&pair.headers[0][cell]));
                    // SAFETY: loom checks it.
                    let slot = pair.cells[0][cell].with(|slot| unsafe { *slot }) as usize;
                    // SAFETY: loom checks it.
                    assert_eq!(shared.buffer[slot].with(|data| unsafe { *data }), value);
                    end.release(&pair.acks[0]);
                    shared.pairs[0].wake(0);
                }
            })
        };
        let threads: Vec<_> = (0..READERS).map(read).collect();
        let (mut pool, mut ends) = (Pool::new(slots), [(); READERS].map(|()| End::new(CELLS, false)));
        for &(value, readers) in messages {
            let mut is_released = |peer: usize, message| {
                peer >= heeded || ends[peer].is_released(&shared.pairs[peer].acks[0], message)
            };
            let slot = shared.pairs[0].wait(0, || pool.take(&mut is_released));
            // SAFETY: loom checks it.
            shared.buffer[slot as usize].with_mut(|data| unsafe { *data = value });
            for &peer in readers {
                let (pair, end) = (&shared.pairs[peer], &mut ends[peer]);
                assert!(end.has_room(&pair.acks[0], true));
                let cell = end.outgoing_cell();
                // SAFETY: loom checks it.
                pair.cells[0][cell].with_mut(|place| unsafe { *place = slot.into() });
                let kind = if readers.len() > 1 { PUBLISHED } else { IN_BUFFER };
                pool.lend(slot, peer, end.commit_lent(&pair.headers[0][cell], 8, value, kind));
                pair.wake(1);
            }
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_published_slot_is_written_again_only_after_all_have_read_it() {
    publish(1, READERS, &[(1, &[0, 1]), (2, &[0, 1])]);
}

#[test]
fn slots_come_back_in_any_order() {
    publish(2, READERS, &[(1, &[0]), (2, &[1]), (3, &[0, 1])]);
}

#[test]
fn the_model_catches_a_reader_that_is_not_waited_for() {
    if test_support::rank().is_some() {
        return publish(1, 1, &[(1, &[0, 1]), (2, &[0, 1])]);
    }
    test_support::start_ranks(1, |_, _| ()).remove(0).finish().failure(&["left == right"]);
}

#[test]
fn the_model_catches_a_missing_fence() {
    if test_support::rank().is_some() {
        return model(2, false, |rank| stream(rank, 1, false));
    }
    test_support::start_ranks(1, |_, _| ()).remove(0).finish().failure(&["deadlock"]);
}
