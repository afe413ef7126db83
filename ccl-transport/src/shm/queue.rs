//! The protocol between two ranks: a ring of cells each way, and slots for what does not fit a cell.
//!
//! Among a few ranks, each pair has slots, and slots travel with the data. Whoever has just read one holds its lines in its cache, and so is the cheapest
//! to write it next. Each rank therefore keeps one *spare* slot: it sends in the spare, and when it releases a
//! message it keeps that message's slot as the spare and hands the old spare to the sender in its place.
//!
//! Among more ranks, or with several readers, a long message lies in the sender's own buffer, and its cell says where.
//!
//! This file knows only numbers of cells and slots, not where they lie.

use super::platform::AtomicU64;
use bytemuck::{Pod, Zeroable, cast};
use ccl_core::transport::QUEUE_DEPTH;
use std::sync::atomic::Ordering::*;

/// For each way, one for every place in the queue and a spare.
pub const SLOTS_OF_A_PAIR: usize = 2 * (QUEUE_DEPTH + 1);

const NO_SLOT: u8 = 0xff;

/// In place of a slot's number: the message lies in memory of the sender's, and has this one reader.
pub const IN_BUFFER: u8 = 0xfe;

/// The same, where others may read it too.
pub const PUBLISHED: u8 = 0xfd;

/// The same, where it lies in the sender's part of a window.
pub const IN_WINDOW: u8 = 0xfc;

/// The start of a cell. Only the sender writes it.
#[derive(Default)]
#[repr(C)]
pub struct Header {
    /// The message's number from 1 in the upper half, then 24 bits of length and 8 of slot.
    sequence: AtomicU64,
    stamp: AtomicU64,
    /// The sender's own ack. Ranks that take turns never have to fetch each other's.
    ack: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    pub len: usize,
    pub stamp: u64,
    /// `None` if the data is in the cell. Otherwise a slot of the pair, or one of the constants above.
    pub slot: Option<u8>,
}

/// What a receiver has released, as the one word that it writes for the sender.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ack {
    /// Four bits for each place in the queue: the slot that is now there, xor the one that was at first.
    handed_back: u16,
    slotted: u16,
    messages: u32,
}

/// The first slot of a side's queue, and after those its spare.
#[inline]
fn first_slot(is_upper: bool) -> u8 {
    u8::from(is_upper) * (QUEUE_DEPTH as u8 + 1)
}

/// One rank's end of a pair.
pub struct End {
    /// The number of cells, less one.
    cell_mask: u32,
    /// The same for the cells that are acknowledged together.
    batch_mask: u32,
    is_upper: bool,
    sent: u32,
    sent_slotted: u16,
    /// The peer's ack as last read. Reading it costs a cache miss, so that waits until room runs out.
    theirs: Ack,
    ours: Ack,
    spare: u8,
    /// The slot of the message that was peeked.
    peeked: Option<u8>,
    /// The spare holds a message that is yet to be committed, so it must not be handed away.
    spare_is_reserved: bool,
}

impl End {
    /// `cells` is a power of two from 4, and exactly one end is the upper.
    pub fn new(cells: usize, is_upper: bool) -> Self {
        Self {
            cell_mask: cells as u32 - 1,
            batch_mask: cells as u32 / 4 - 1,
            is_upper,
            sent: 0,
            sent_slotted: 0,
            theirs: Ack::zeroed(),
            ours: Ack::zeroed(),
            spare: first_slot(is_upper) + QUEUE_DEPTH as u8,
            peeked: None,
            spare_is_reserved: false,
        }
    }

    /// Cells are used out of order, or the processor's prefetcher would run on from one into the next, and
    /// take it from the sender just before it is written.
    #[inline]
    fn cell(&self, message: u32) -> usize {
        (message.wrapping_mul(13) & self.cell_mask) as usize
    }

    #[inline]
    pub fn outgoing_cell(&self) -> usize {
        self.cell(self.sent)
    }

    /// The cell of the next message, or of one so many after it.
    #[inline]
    pub fn incoming_cell(&self, ahead: u32) -> usize {
        self.cell(self.ours.messages.wrapping_add(ahead))
    }

    /// Acks come two ways, so one may be older than the last.
    #[inline]
    fn update_ack(&mut self, word: u64) {
        let ack = cast::<_, Ack>(word);
        if ack.messages.wrapping_sub(self.theirs.messages) <= self.cell_mask + 1 {
            self.theirs = ack;
        }
    }

    #[inline]
    pub fn has_room(&mut self, their_ack: &AtomicU64, slotted: bool) -> bool {
        let fits = |end: &Self| {
            end.sent.wrapping_sub(end.theirs.messages) <= end.cell_mask
                && (!slotted || end.sent_slotted.wrapping_sub(end.theirs.slotted) < QUEUE_DEPTH as u16)
        };
        fits(self) || {
            self.update_ack(their_ack.load(Acquire));
            fits(self)
        }
    }

    /// The slot to write the next message into. A `reply` is written over the peeked message, which has to be
    /// released before the reply is committed.
    #[inline]
    pub fn reserve_slot(&mut self, reply: bool) -> u8 {
        let reused = self.peeked.filter(|&slot| reply && slot < IN_WINDOW);
        self.spare_is_reserved = reused.is_none();
        reused.unwrap_or(self.spare)
    }

    /// There must be room, and `header` is that of the outgoing cell.
    #[inline]
    pub fn commit(&mut self, header: &Header, len: usize, stamp: u64, slotted: bool) {
        let mut slot = NO_SLOT;
        if slotted {
            let place = self.sent_slotted as u8 % QUEUE_DEPTH as u8;
            let handed_back =
                (self.theirs.handed_back >> (4 * place)) as u8 & 0xf ^ (first_slot(self.is_upper) + place);
            slot = std::mem::replace(&mut self.spare, handed_back);
            (self.sent_slotted, self.spare_is_reserved) = (self.sent_slotted.wrapping_add(1), false);
        }
        self.signal(header, len, stamp, slot);
    }

    /// Like `commit`, for a message in the sender's own memory. It needs room for a slotted one.
    /// Gives the message's number.
    #[inline]
    pub fn commit_lent(&mut self, header: &Header, len: usize, stamp: u64, kind: u8) -> u32 {
        self.sent_slotted = self.sent_slotted.wrapping_add(1);
        self.signal(header, len, stamp, kind);
        self.sent
    }

    /// Whether the peer is done with the message of this number.
    #[inline]
    pub fn is_released(&mut self, their_ack: &AtomicU64, message: u32) -> bool {
        let is_open =
            |end: &Self| end.sent.wrapping_sub(message) < end.sent.wrapping_sub(end.theirs.messages);
        if is_open(self) {
            self.update_ack(their_ack.load(Acquire));
        }
        !is_open(self)
    }

    #[inline(always)]
    fn signal(&mut self, header: &Header, len: usize, stamp: u64, slot: u8) {
        self.sent = self.sent.wrapping_add(1);
        header.stamp.store(stamp, Relaxed);
        header.ack.store(cast(self.ours), Relaxed);
        header.sequence.store(u64::from(self.sent) << 32 | (len as u64) << 8 | u64::from(slot), Release);
    }

    /// `header` is that of the incoming cell.
    #[inline]
    pub fn peek(&mut self, header: &Header) -> Option<Received> {
        let word = header.sequence.load(Acquire);
        if (word >> 32) as u32 != self.ours.messages.wrapping_add(1) {
            return None;
        }
        self.update_ack(header.ack.load(Relaxed));
        self.peeked = Some(word as u8).filter(|&slot| slot != NO_SLOT);
        Some(Received {
            len: (word as u32 >> 8) as usize,
            stamp: header.stamp.load(Relaxed),
            slot: self.peeked,
        })
    }

    #[inline]
    pub fn has_peeked(&self, slot: u8) -> bool {
        self.peeked == Some(slot)
    }

    /// Gives whether the sender has been told. Cells are acknowledged a quarter of the ring at a time, which
    /// leaves the sender its depth, and keeps a sender that waits for room from fetching every ack.
    #[inline(always)]
    pub fn release(&mut self, our_ack: &AtomicU64) -> bool {
        self.ours.messages = self.ours.messages.wrapping_add(1);
        if self.peeked.is_none() && self.ours.messages & self.batch_mask != 0 {
            return false;
        }
        if let Some(slot) = self.peeked.take() {
            if slot < IN_WINDOW {
                self.hand_back(slot);
            }
            self.ours.slotted = self.ours.slotted.wrapping_add(1);
        }
        our_ack.store(cast(self.ours), Release);
        true
    }

    /// Keeps the slot of a released message as the spare, and gives the sender the old spare in its place.
    #[inline(always)]
    fn hand_back(&mut self, slot: u8) {
        let handed_back =
            if self.spare_is_reserved { slot } else { std::mem::replace(&mut self.spare, slot) };
        let place = self.ours.slotted as u8 % QUEUE_DEPTH as u8;
        let nibble = u16::from(handed_back ^ (first_slot(!self.is_upper) + place));
        self.ours.handed_back = self.ours.handed_back & !(0xf << (4 * place)) | nibble << (4 * place);
    }
}

const _: () = assert!(QUEUE_DEPTH == 4, "an ack has four nibbles, and each names one of ten slots");
