//! One rank's end of a pair, with addresses: where each message goes, and which cache lines to ask for early.
//!
//! A crossing between cores costs more than all the rest of a small call. So a sender takes its next cell's
//! lines while it waits, and a receiver asks for all of a message's lines at once.

use super::layout::LINE_PAIR;
use super::queue::{End, Header, SLOTS_OF_A_PAIR};
use ccl_core::kernel::{self, PREFETCH_BYTES, prefetch, prefetch_for_writing};
use ccl_core::transport::Message;
use std::{ptr::NonNull, sync::atomic::AtomicU64, time::Instant};

const CACHE_LINE: usize = 64;

/// In an exchange a longer message goes faster in a slot, whose lines are here already.
const LONGEST_IN_COLD_CELL: usize = 3 * CACHE_LINE;

/// More messages one way than this make a stream, whose sender works `STREAM_LEAD` cells ahead.
const STREAM: u32 = 4;
const STREAM_LEAD: u32 = 8;

/// Shorter messages of a stream are not worth writing past the cache.
const LEAST_BYPASSING_BYTES: usize = 4 << 10;

/// Each way of writing a stream is timed once in so many messages.
const TRIAL_EVERY: u32 = 64;

/// The address of a receipt, which the ring's cells follow.
#[derive(Clone, Copy)]
pub struct Ring {
    pub start: NonNull<u8>,
    pub cell_bytes: usize,
}

impl Ring {
    #[inline]
    fn receipt<'a>(self) -> &'a AtomicU64 {
        // SAFETY: a ring is used only by the transport that keeps its block mapped.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    fn cell(self, cell: usize) -> NonNull<u8> {
        // SAFETY: the queue's cell numbers are within the ring.
        unsafe { self.start.add(LINE_PAIR + cell * self.cell_bytes) }
    }
}

#[inline]
fn header<'a>(cell: NonNull<u8>) -> &'a Header {
    // SAFETY: as for a receipt.
    unsafe { cell.cast().as_ref() }
}

/// Data shares the header's line only if all of it fits there: the receiver is polling that line.
#[inline]
fn data_offset(len: usize) -> usize {
    if size_of::<Header>() + len <= CACHE_LINE { size_of::<Header>() } else { CACHE_LINE }
}

#[inline(always)]
fn each_line(start: NonNull<u8>, bytes: usize, hint: fn(*const u8)) {
    let mut offset = 0;
    while offset < bytes {
        hint(start.as_ptr().wrapping_add(offset));
        offset += CACHE_LINE;
    }
}

/// Chooses how to write a one-way stream. Its slots' lines are in the receiver's cache. Between cores that share
/// a cache it is cheap to take them back; between others, going through memory is up to three times as fast.
/// Threads move, so this keeps trying both.
#[derive(Default)]
struct StreamWriter {
    messages: u32,
    /// Picoseconds a byte at the last trial: through the cache, and past it.
    costs: [u128; 2],
}

impl StreamWriter {
    unsafe fn write(&mut self, from: *const u8, to: *mut u8, len: usize) {
        let turn = (self.messages % TRIAL_EVERY) as usize;
        self.messages = self.messages.wrapping_add(1);
        // The receiver also pays for data that comes from memory, so the gain has to be clear.
        let bypass = if turn < 2 { turn == 1 } else { 2 * self.costs[0] > 3 * self.costs[1] };
        let trial = self.costs.get_mut(turn).map(|cost| (cost, Instant::now()));
        // SAFETY: the caller vouches for both.
        unsafe { kernel::copy(from, &[to], len, bypass) };
        if let Some((cost, start)) = trial {
            *cost = start.elapsed().as_nanos() * 1000 / len.max(1) as u128;
        }
    }
}

pub struct Link {
    end: End,
    outgoing: Ring,
    incoming: Ring,
    slots: NonNull<u8>,
    slot_stride: usize,
    /// How much of each slot has its pages.
    pub reserved_bytes: usize,
    /// The peer's place in the block.
    pub index: usize,
    /// The peer may have something to wake up for.
    pub touched: bool,
    /// Whether the reserved message is in a slot.
    slotted: bool,
    habits: Habits,
}

/// What recent messages suggest about the next.
#[derive(Default)]
struct Habits {
    /// Messages sent since one was received.
    sent_in_a_row: u32,
    /// Outgoing cells whose lines have been asked for.
    claimed: u32,
    /// Messages that were there at the first look, since one was sent or had to be waited for.
    found_in_a_row: u32,
    /// How much of its cell the last message received took.
    incoming_bytes: usize,
    stream: StreamWriter,
}

impl Link {
    pub fn new(
        end: End,
        outgoing: Ring,
        incoming: Ring,
        slots: NonNull<u8>,
        slot_stride: usize,
        index: usize,
    ) -> Self {
        let (reserved_bytes, touched, slotted, habits) = Default::default();
        Self { end, outgoing, incoming, slots, slot_stride, reserved_bytes, index, touched, slotted, habits }
    }

    #[inline]
    fn slot(&self, slot: u8) -> NonNull<u8> {
        // SAFETY: within the pair's slots.
        unsafe { self.slots.add(usize::from(slot).min(SLOTS_OF_A_PAIR - 1) * self.slot_stride) }
    }

    #[inline(always)]
    pub fn reserve(&mut self, len: usize, reply: bool) -> Option<NonNull<u8>> {
        let longest = if self.habits.sent_in_a_row == 0 { LONGEST_IN_COLD_CELL } else { usize::MAX };
        let slotted = self.slotted || len > longest.min(self.outgoing.cell_bytes - CACHE_LINE);
        if !self.end.has_room(self.outgoing.receipt(), slotted) {
            return None;
        }
        if slotted {
            let slot = self.end.reserve_slot(reply);
            self.slotted = true;
            return Some(self.slot(slot));
        }
        // SAFETY: within the cell.
        Some(unsafe { self.outgoing.cell(self.end.outgoing_cell(0)).add(data_offset(len)) })
    }

    /// Whether the room just reserved may lie in pages that nobody has asked the kernel for.
    #[inline]
    pub fn lacks_pages(&self, len: usize) -> bool {
        self.slotted && len > self.reserved_bytes
    }

    #[inline(always)]
    pub fn commit(&mut self, len: usize, stamp: u64) {
        let slotted = std::mem::take(&mut self.slotted);
        self.end.commit(header(self.outgoing.cell(self.end.outgoing_cell(0))), len, stamp, slotted);
        let habits = &mut self.habits;
        (habits.sent_in_a_row, habits.found_in_a_row) = (habits.sent_in_a_row.saturating_add(1), 0);
        habits.claimed = habits.claimed.saturating_sub(1);
        let lead = if habits.sent_in_a_row > STREAM { STREAM_LEAD.min(self.end.free_cells()) } else { 1 };
        while habits.claimed < lead {
            let next = self.outgoing.cell(self.end.outgoing_cell(habits.claimed));
            each_line(next, if slotted { 1 } else { data_offset(len) + len }, prefetch_for_writing);
            habits.claimed += 1;
        }
    }

    /// Whether a message of this length is best written by [`write_stream`](Self::write_stream).
    #[inline]
    pub fn is_streaming(&self, len: usize) -> bool {
        self.habits.sent_in_a_row > STREAM && len >= LEAST_BYPASSING_BYTES
    }

    /// # Safety
    /// Both are valid for `len` bytes.
    pub unsafe fn write_stream(&mut self, from: *const u8, room: NonNull<u8>, len: usize) {
        // SAFETY: by the caller's promise.
        unsafe { self.habits.stream.write(from, room.as_ptr(), len) }
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Option<Message> {
        let cell = self.incoming.cell(self.end.incoming_cell(0));
        if self.habits.incoming_bytes <= CACHE_LINE + LONGEST_IN_COLD_CELL {
            each_line(cell, self.habits.incoming_bytes, prefetch);
        }
        let Some(letter) = self.end.peek(header(cell)) else {
            self.habits.found_in_a_row = 0;
            return None;
        };
        let data = match letter.slot {
            Some(slot) => self.slot(slot),
            // SAFETY: within the cell.
            None => unsafe { cell.add(data_offset(letter.len)) },
        };
        if letter.len > LONGEST_IN_COLD_CELL {
            each_line(data, letter.len.min(PREFETCH_BYTES), prefetch);
        }
        self.habits.incoming_bytes =
            if letter.slot.is_some() { 1 } else { data_offset(letter.len) + letter.len };
        Some(Message { data, len: letter.len, stamp: letter.stamp })
    }

    /// Gives whether the sender has been told.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        (self.habits.sent_in_a_row, self.habits.found_in_a_row) =
            (0, self.habits.found_in_a_row.saturating_add(1));
        // A sender that is this far ahead is done with those cells.
        if self.habits.found_in_a_row > STREAM {
            each_line(
                self.incoming.cell(self.end.incoming_cell(STREAM)),
                self.habits.incoming_bytes,
                prefetch,
            );
        }
        self.end.release(self.incoming.receipt())
    }
}
