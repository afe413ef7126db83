//! One rank's end of a pair, with addresses: where each message goes, and which cache lines to ask for early.
//!
//! A crossing between cores costs more than all the rest of a small call. So a sender takes its next cell's
//! lines while it waits, and a receiver asks for all of a message's lines at once.

use super::queue::{End, Header, IN_BUFFER, IN_WINDOW, PUBLISHED, Received, SLOTS_OF_A_PAIR};
use super::{buffer::BufferSlot, layout::LINE_PAIR, lending::WindowAddress, segment::Waker};
use ccl_core::kernel::{PREFETCH_BYTES, Processor, prefetch, prefetch_bulk, prefetch_for_writing};
use ccl_core::transport::Message;
use std::{ptr::NonNull, sync::atomic::AtomicU64};

const CACHE_LINE: usize = 64;

/// In an exchange a longer message goes faster in a slot, whose lines are here already.
const MAX_IN_COLD_CELL: usize = 3 * CACHE_LINE;

/// So many bytes fit beside the header, in its line.
pub const SHORT_BYTES: usize = CACHE_LINE - size_of::<Header>();

/// After so many messages one way, the next ones make a stream.
const STREAM: u64 = 4;

/// A ring's cells, which follow its ack.
#[derive(Clone, Copy)]
pub struct Ring {
    pub cells: NonNull<u8>,
    pub cell_bytes: usize,
}

impl Ring {
    #[inline]
    fn ack<'a>(self) -> &'a AtomicU64 {
        // SAFETY: a ring is used only by the transport that keeps its segment mapped.
        unsafe { self.cells.sub(LINE_PAIR).cast().as_ref() }
    }

    #[inline]
    fn cell(self, cell: usize) -> NonNull<u8> {
        // SAFETY: the queue's cell numbers are within the ring.
        unsafe { self.cells.add(cell * self.cell_bytes) }
    }
}

#[inline]
fn header<'a>(cell: NonNull<u8>) -> &'a Header {
    // SAFETY: as for an ack.
    unsafe { cell.cast().as_ref() }
}

/// Data shares the header's line only if all of it fits there: the receiver is polling that line.
#[inline]
fn data_offset(len: usize) -> usize {
    if len <= SHORT_BYTES { size_of::<Header>() } else { CACHE_LINE }
}

/// The first line, and any others of `bytes`.
#[inline(always)]
fn each_line(start: NonNull<u8>, bytes: usize, hint: fn(*const u8)) {
    hint(start.as_ptr());
    let mut offset = CACHE_LINE;
    while offset < bytes {
        hint(start.as_ptr().wrapping_add(offset));
        offset += CACHE_LINE;
    }
}

#[derive(Clone, Copy)]
pub enum OwnMemory {
    Buffer(BufferSlot),
    Window(WindowAddress),
}

pub struct Link {
    end: End,
    outgoing: Ring,
    incoming: Ring,
    /// The cells of the next message each way.
    next_out: NonNull<u8>,
    next_in: NonNull<u8>,
    /// What the offset of a message in the peer's send buffer counts from.
    segment: NonNull<u8>,
    /// The pair's own slots, if it has any.
    slots: NonNull<u8>,
    slot_stride: usize,
    /// How much of each slot has its pages.
    pub reserved_bytes: usize,
    /// Where the next message lies, if that is in this rank's own memory.
    pub reserved: Option<OwnMemory>,
    waker: Waker,
    /// The peer may have something to wake up for.
    pub touched: bool,
    /// Whether the reserved message is in a slot.
    slotted: bool,
    history: History,
}

// SAFETY: the pointers lead into a segment, which any thread may use.
unsafe impl Send for Link {}

/// What recent messages suggest about the next.
#[derive(Default)]
struct History {
    /// No message has been received since the last was sent.
    sent_last: bool,
    /// Messages received since one was sent.
    received_in_a_row: u64,
    /// Of those, how many in a row were there at the first look.
    found_in_a_row: u64,
    /// How much of its cell the last message received took.
    incoming_bytes: usize,
    /// The data of the peeked message, if it is long and has no other reader.
    peeked: Option<(NonNull<u8>, usize)>,
}

impl Link {
    pub(super) fn new(
        end: End,
        [outgoing, incoming]: [Ring; 2],
        segment: NonNull<u8>,
        (slots, slot_stride): (NonNull<u8>, usize),
        waker: Waker,
    ) -> Self {
        Self {
            next_out: outgoing.cell(end.outgoing_cell()),
            next_in: incoming.cell(end.incoming_cell(0)),
            end,
            outgoing,
            incoming,
            segment,
            slots,
            slot_stride,
            reserved_bytes: 0,
            reserved: None,
            waker,
            touched: false,
            slotted: false,
            history: History::default(),
        }
    }

    #[inline]
    fn slot(&self, slot: u8) -> NonNull<u8> {
        // SAFETY: within the pair's slots.
        unsafe { self.slots.add(usize::from(slot).min(SLOTS_OF_A_PAIR - 1) * self.slot_stride) }
    }

    /// Room in a cell or in one of the pair's slots.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, reply: bool) -> Option<NonNull<u8>> {
        let is_for_cell = len <= MAX_IN_COLD_CELL || self.history.sent_last && self.fits_cell(len);
        let slotted = self.slotted || !is_for_cell;
        if !slotted {
            return self.reserve_cell(len);
        }
        if !self.has_room_for_slot() {
            return None;
        }
        let slot = self.end.reserve_slot(reply);
        self.slotted = true;
        Some(self.slot(slot))
    }

    #[inline(always)]
    pub fn fits_cell(&self, len: usize) -> bool {
        len <= self.outgoing.cell_bytes - CACHE_LINE
    }

    /// For a length that [fits](Self::fits_cell).
    #[inline(always)]
    pub fn reserve_cell(&mut self, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: within the cell.
        self.end.has_room(self.outgoing.ack(), false).then(|| unsafe { self.next_out.add(data_offset(len)) })
    }

    /// Room for up to [`SHORT_BYTES`].
    #[inline(always)]
    pub fn reserve_short(&mut self) -> Option<NonNull<u8>> {
        if self.slotted { None } else { self.reserve_cell(0) }
    }

    #[inline(always)]
    pub fn has_room_for_slot(&mut self) -> bool {
        self.end.has_room(self.outgoing.ack(), true)
    }

    /// Whether the peer is done with the message of this number.
    #[inline]
    pub fn is_released(&mut self, message: u32) -> bool {
        self.end.is_released(self.outgoing.ack(), message)
    }

    /// Whether the room just reserved may lie in pages that nobody has asked the kernel for.
    #[inline]
    pub fn lacks_pages(&self, len: usize) -> bool {
        self.slotted && len > self.reserved_bytes
    }

    #[inline(always)]
    pub fn commit(&mut self, len: usize, stamp: u64) {
        let slotted = std::mem::take(&mut self.slotted);
        self.end.commit(header(self.next_out), len, stamp, slotted);
        self.next_cell(if slotted { 1 } else { data_offset(len) + len });
    }

    #[inline(always)]
    pub fn commit_short(&mut self, len: usize, stamp: u64) {
        self.end.commit(header(self.next_out), len, stamp, false);
        self.next_cell(1);
    }

    /// Sends where a message lies, and gives the message's number. It needs room for a slot.
    #[inline]
    pub fn commit_lent(&mut self, memory: OwnMemory, len: usize, stamp: u64) -> u32 {
        // SAFETY: the cell is ours until it is committed, and has room for either address after its header.
        let kind = unsafe {
            let address = self.next_out.add(size_of::<Header>());
            match memory {
                OwnMemory::Buffer(slot) => {
                    address.cast().write(slot.offset);
                    if slot.is_published { PUBLISHED } else { IN_BUFFER }
                }
                OwnMemory::Window(in_window) => {
                    address.cast().write(in_window);
                    IN_WINDOW
                }
            }
        };
        let message = self.end.commit_lent(header(self.next_out), len, stamp, kind);
        self.next_cell(1);
        message
    }

    /// Moves on after a message that took `bytes` of its cell, as the next one probably will.
    #[inline(always)]
    fn next_cell(&mut self, bytes: usize) {
        self.next_out = self.outgoing.cell(self.end.outgoing_cell());
        each_line(self.next_out, bytes, prefetch_for_writing);
        self.history.sent_last = true;
        self.history.received_in_a_row = 0;
        self.history.found_in_a_row = 0;
    }

    /// To be called after [`ccl_core::eventcount::before_waking`].
    #[inline(always)]
    pub fn wake(&self) {
        self.waker.wake();
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Option<Message> {
        let cell = self.next_in;
        if self.history.incoming_bytes <= CACHE_LINE + MAX_IN_COLD_CELL {
            each_line(cell, self.history.incoming_bytes, prefetch);
        }
        let Some(received) = self.end.peek(header(cell)) else {
            self.history.found_in_a_row = 0;
            return None;
        };
        let (data, in_cell) = match received.slot {
            Some(IN_WINDOW) => return None,
            // SAFETY: the cell holds the message's offset in the segment.
            Some(IN_BUFFER | PUBLISHED) => unsafe {
                (self.segment.add(cell.add(size_of::<Header>()).cast().read()), 1)
            },
            Some(slot) => (self.slot(slot), 1),
            None => {
                let offset = data_offset(received.len);
                // SAFETY: within the cell.
                (unsafe { cell.add(offset) }, offset + received.len)
            }
        };
        self.history.incoming_bytes = in_cell;
        if received.len > MAX_IN_COLD_CELL {
            each_line(data, received.len.min(PREFETCH_BYTES), prefetch_bulk);
            self.history.peeked = (received.slot != Some(PUBLISHED)).then_some((data, received.len));
        }
        Some(Message { data, len: received.len, stamp: received.stamp })
    }

    /// `peek`, for a message of up to [`SHORT_BYTES`] in its cell. The caller compares the length.
    #[inline(always)]
    pub fn peek_short(&mut self) -> Option<Message> {
        let Some(Received { len, stamp, slot: None }) = self.end.peek(header(self.next_in)) else {
            self.history.found_in_a_row = 0;
            return None;
        };
        self.history.incoming_bytes = 1;
        // SAFETY: within the cell.
        Some(Message { data: unsafe { self.next_in.add(size_of::<Header>()) }, len, stamp })
    }

    /// The next message's address, length and stamp, if it lies in a window. `peek` leaves those out.
    pub fn peek_in_window(&mut self) -> Option<(WindowAddress, usize, u64)> {
        if !self.end.has_peeked(IN_WINDOW) {
            return None;
        }
        let received = self.end.peek(header(self.next_in))?;
        // SAFETY: the cell holds the message's address.
        Some((unsafe { self.next_in.add(size_of::<Header>()).cast().read() }, received.len, received.stamp))
    }

    /// Gives whether the sender has been told.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        // A reserved slot may be this very one, with a reply in it.
        if let Some((data, len)) = self.history.peeked.take()
            && self.history.received_in_a_row >= STREAM
            && !self.slotted
            && Processor::here().gains_by_dirtying()
        {
            // The sender will write these lines again.
            // SAFETY: the message is ours until it is released below.
            (0..len).step_by(CACHE_LINE).for_each(|offset| unsafe { data.add(offset).write_volatile(0) });
        }
        self.release_short()
    }

    /// `release`, after `peek_short`.
    #[inline(always)]
    pub fn release_short(&mut self) -> bool {
        let told = self.end.release(self.incoming.ack());
        self.next_in = self.incoming.cell(self.end.incoming_cell(0));
        if self.history.found_in_a_row >= STREAM {
            // A sender that is this far ahead is done with that cell.
            let ahead = self.incoming.cell(self.end.incoming_cell(STREAM as u32 - 1));
            each_line(ahead, self.history.incoming_bytes, prefetch_bulk);
        }
        self.history.sent_last = false;
        self.history.received_in_a_row += 1;
        self.history.found_in_a_row += 1;
        told
    }
}
