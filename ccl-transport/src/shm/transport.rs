//! The queues of one lane, laid over a block.

use super::queue::{End, Header, SLOTS_OF_A_PAIR};
use super::{Block, layout::LINE_PAIR};
use ccl_core::transport::{Message, Transport};
use ccl_core::{Result, bell::before_waking, error, journal::Lane};
use std::ptr::NonNull;
use std::sync::{Arc, atomic::AtomicU64};

const CACHE_LINE: usize = 64;

/// The address of a receipt, which the ring's cells follow.
#[derive(Clone, Copy)]
struct Ring {
    start: NonNull<u8>,
    cell_bytes: usize,
}

impl Ring {
    #[inline]
    fn receipt<'a>(self) -> &'a AtomicU64 {
        // SAFETY: a ring is used only by the transport that keeps its block mapped.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    fn header<'a>(self, cell: usize) -> &'a Header {
        // SAFETY: as for the receipt; the queue's cell numbers are within the ring.
        unsafe { self.start.add(LINE_PAIR + cell * self.cell_bytes).cast().as_ref() }
    }

    /// Data shares the header's line only if all of it fits there: the receiver is polling that line.
    #[inline]
    fn data(self, cell: usize, len: usize) -> NonNull<u8> {
        let skipped = if size_of::<Header>() + len <= CACHE_LINE { size_of::<Header>() } else { CACHE_LINE };
        // SAFETY: within the cell.
        unsafe { self.start.add(LINE_PAIR + cell * self.cell_bytes + skipped) }
    }

    #[inline]
    fn needs_slot(self, len: usize) -> bool {
        len > self.cell_bytes - CACHE_LINE
    }
}

struct Link {
    end: End,
    outgoing: Ring,
    incoming: Ring,
    slots: NonNull<u8>,
    slot_stride: usize,
    /// How much of each slot has its pages.
    reserved_bytes: usize,
    index: usize,
    /// The peer may have something to wake up for.
    touched: bool,
}

impl Link {
    #[inline]
    fn slot(&self, slot: u8) -> NonNull<u8> {
        // SAFETY: within the pair's slots.
        unsafe { self.slots.add(usize::from(slot).min(SLOTS_OF_A_PAIR - 1) * self.slot_stride) }
    }
}

pub struct Shm {
    block: Arc<Block>,
    lane: Lane,
    /// By rank. A pair's memory is reserved when it is first used.
    links: Vec<Option<Box<Link>>>,
    touched: Vec<usize>,
}

// SAFETY: the pointers lead into `block`, which any thread may use.
unsafe impl Send for Shm {}

impl Shm {
    pub fn new(block: Arc<Block>, lane: Lane) -> Self {
        Self { block, lane, links: Vec::new(), touched: Vec::new() }
    }

    #[inline(always)]
    fn link(&mut self, peer: usize) -> Result<&mut Link> {
        if !matches!(self.links.get(peer), Some(Some(_))) {
            self.open(peer)?;
        }
        self.links[peer].as_deref_mut().ok_or_else(|| unreachable_peer(peer))
    }

    #[cold]
    fn open(&mut self, peer: usize) -> Result<()> {
        let Block { mapping, layout, index: mine, .. } = &*self.block;
        let index =
            self.block.index_of(peer).filter(|index| index != mine).ok_or_else(|| unreachable_peer(peer))?;
        let offsets = [layout.ring(self.lane, *mine, index), layout.ring(self.lane, index, *mine)];
        let first = offsets[0].min(offsets[1]);
        mapping.reserve(first..first + 2 * layout.ring_bytes())?;
        let [outgoing, incoming] =
            offsets.map(|offset| Ring { start: mapping.at(offset), cell_bytes: layout.cell_bytes });
        let (end, slots) =
            (End::new(layout.cells, *mine > index), mapping.at(layout.slots(self.lane, *mine, index)));
        self.links.resize_with(self.links.len().max(peer + 1), || None);
        let slot_stride = layout.slot_stride();
        self.links[peer] = Some(Box::new(Link {
            end,
            outgoing,
            incoming,
            slots,
            slot_stride,
            reserved_bytes: 0,
            index,
            touched: false,
        }));
        Ok(())
    }

    /// Reserves enough of all the pair's slots, as any of them may come round to this rank.
    #[cold]
    fn grow_slots(&mut self, peer: usize, len: usize) -> Result<()> {
        let (block, lane) = (self.block.clone(), self.lane);
        let (layout, link) = (block.layout, self.link(peer)?);
        if len > layout.slot_bytes {
            return Err(error!(
                Unsupported,
                "a message of {len} bytes does not fit a slot of {}", layout.slot_bytes
            ));
        }
        let (first, bytes) =
            (layout.slots(lane, block.index, link.index), len.next_power_of_two().min(layout.slot_bytes));
        let mut starts = (0..SLOTS_OF_A_PAIR).map(|slot| first + slot * layout.slot_stride());
        starts.try_for_each(|start| block.mapping.reserve(start..start + bytes))?;
        link.reserved_bytes = bytes;
        Ok(())
    }

    #[inline(always)]
    fn room(&mut self, peer: usize, len: usize, reply: bool) -> Result<Option<NonNull<u8>>> {
        let mut link = self.link(peer)?;
        let slotted = link.outgoing.needs_slot(len);
        if !link.end.has_room(link.outgoing.receipt(), slotted) {
            return Ok(None);
        }
        if !slotted {
            return Ok(Some(link.outgoing.data(link.end.outgoing_cell(), len)));
        }
        if len > link.reserved_bytes {
            self.grow_slots(peer, len)?;
            link = self.link(peer)?;
        }
        let slot = link.end.reserve_slot(reply);
        Ok(Some(link.slot(slot)))
    }

    #[inline(always)]
    fn touch(&mut self, peer: usize, change: impl FnOnce(&mut Link)) -> Result<()> {
        let link = self.link(peer)?;
        change(link);
        if !std::mem::replace(&mut link.touched, true) {
            self.touched.push(peer);
        }
        Ok(())
    }
}

#[cold]
fn unreachable_peer(peer: usize) -> ccl_core::Error {
    error!(Unsupported, "rank {peer} is not another rank of this host")
}

impl Transport for Shm {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, false)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, true)
    }

    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        self.touch(peer, |Link { end, outgoing, .. }| {
            end.commit(outgoing.header(end.outgoing_cell()), len, stamp, outgoing.needs_slot(len));
        })
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        let link = self.link(peer)?;
        let cell = link.end.incoming_cell();
        Ok(link.end.peek(link.incoming.header(cell)).map(|letter| {
            let data = letter.slot.map_or(link.incoming.data(cell, letter.len), |slot| link.slot(slot));
            Message { data, len: letter.len, stamp: letter.stamp }
        }))
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.touch(peer, |link| link.end.release(link.incoming.receipt()))
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        if !self.touched.is_empty() {
            before_waking();
            while let Some(link) = self.touched.pop().and_then(|peer| self.links[peer].as_mut()) {
                link.touched = false;
                self.block.wake(link.index);
            }
        }
        Ok(None)
    }

    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>> {
        let (count, start) =
            (self.block.members.len(), self.block.members.partition_point(|member| member.0 < first));
        for index in (start..start + count).map(|index| index % count) {
            let peer = self.block.members[index].0;
            if index != self.block.index && self.peek(peer)?.is_some() {
                return Ok(Some(peer));
            }
        }
        Ok(None)
    }
}
