//! The queues of one lane, laid over a segment.

use super::buffer::{BufferSlot, SendBuffer};
use super::queue::End;
use super::{Segment, layout::LINE_PAIR, link::Link, link::Ring, pair::Pair};
use ccl_core::transport::{Buffers, FastPath, Message, Transport};
use ccl_core::{Result, error, eventcount::before_waking};
use std::{ptr::NonNull, sync::Arc};

pub struct Shm {
    segment: Arc<Segment>,
    lane: usize,
    /// By rank. A pair's memory is reserved when it is first used.
    links: Vec<Option<Box<Link>>>,
    has_pair_slots: bool,
    buffer: SendBuffer,
    /// The slot that `publish` has given since the last commit.
    publication: Option<BufferSlot>,
    touched: Vec<usize>,
}

impl Shm {
    pub fn new(segment: Arc<Segment>, lane: usize) -> Self {
        let has_pair_slots = segment.layout.has_pair_slots();
        let buffer = SendBuffer::new(segment.layout.send_buffer(lane, segment.index));
        Self {
            segment,
            lane,
            links: Vec::new(),
            has_pair_slots,
            buffer,
            publication: None,
            touched: Vec::new(),
        }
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
        let Segment { mapping, layout, index: mine, .. } = &*self.segment;
        let index = self
            .segment
            .index_of(peer)
            .filter(|index| index != mine)
            .ok_or_else(|| unreachable_peer(peer))?;
        let offsets = [layout.ring(self.lane, *mine, index), layout.ring(self.lane, index, *mine)];
        let cells = layout.cells_of(self.lane);
        offsets
            .iter()
            .try_for_each(|&start| mapping.reserve(start..start + LINE_PAIR + cells * layout.cell_bytes))?;
        let rings = offsets.map(|offset| Ring { start: mapping.at(offset), cell_bytes: layout.cell_bytes });
        let slots = self.has_pair_slots.then(|| layout.pair_slots(self.lane, *mine, index));
        let (start, stride) = slots.map_or((0, 0), |slots| (slots.offset(0), slots.stride()));
        let end = End::new(cells, *mine > index);
        let link =
            Link::new(end, rings, mapping.at(0), (mapping.at(start), stride), self.segment.waker(index));
        self.links.resize_with(self.links.len().max(peer + 1), || None);
        self.links[peer] = Some(Box::new(link));
        Ok(())
    }

    /// Reserves enough of all the pair's slots, as any of them may come round to this rank.
    #[cold]
    fn grow_pair_slots(&mut self, peer: usize, len: usize) -> Result<()> {
        let index = self.segment.index_of(peer).ok_or_else(|| unreachable_peer(peer))?;
        let slots = self.segment.layout.pair_slots(self.lane, self.segment.index, index);
        if len > slots.bytes {
            return Err(error!(Unsupported, "a message of {len} bytes does not fit a slot"));
        }
        let bytes = len.next_power_of_two().min(slots.bytes);
        for start in (0..slots.count).map(|slot| slots.offset(slot)) {
            self.segment.mapping.reserve(start..start + bytes)?;
        }
        self.link(peer)?.reserved_bytes = bytes;
        Ok(())
    }

    #[inline(always)]
    fn room(&mut self, peer: usize, len: usize, reply: bool) -> Result<Option<NonNull<u8>>> {
        let has_pair_slots = self.has_pair_slots;
        let link = self.link(peer)?;
        if has_pair_slots {
            let room = link.reserve(len, reply);
            if link.lacks_pages(len) {
                self.grow_pair_slots(peer, len)?;
            }
            Ok(room)
        } else if link.fits_cell(len) && link.buffer_slot.is_none() {
            Ok(link.reserve_cell(len))
        } else {
            self.room_in_buffer(peer, len)
        }
    }

    fn room_in_buffer(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = self.link(peer)?;
        if !link.has_room_for_slot() {
            return Ok(None);
        }
        let reserved = link.buffer_slot.take();
        let slot = self.slot_for(len, reserved)?;
        self.link(peer)?.buffer_slot = slot;
        Ok(slot.map(|slot| self.segment.mapping.at(slot.offset)))
    }

    /// The slot that is `reserved` already, if it is long enough, or else another.
    fn slot_for(&mut self, len: usize, reserved: Option<BufferSlot>) -> Result<Option<BufferSlot>> {
        match reserved {
            Some(slot) if len <= slot.bytes => return Ok(reserved),
            Some(slot) => self.buffer.give_back(slot),
            None => {}
        }
        let links = &mut self.links;
        let is_released =
            |peer: usize, message| links[peer].as_mut().is_some_and(|link| link.is_released(message));
        self.buffer.take(&self.segment.mapping, len, is_released)
    }

    /// `change` gives whether the peer can see what it did.
    #[inline(always)]
    fn touch(&mut self, peer: usize, change: impl FnOnce(&mut Link) -> bool) -> Result<()> {
        let link = self.link(peer)?;
        if change(link) && !std::mem::replace(&mut link.touched, true) {
            self.touched.push(peer);
        }
        Ok(())
    }
}

#[cold]
fn unreachable_peer(peer: usize) -> ccl_core::Error {
    error!(Unsupported, "rank {peer} is not another rank of this host")
}

// SAFETY: rooms and messages lie in memory that it holds until they are committed or released.
unsafe impl Transport for Shm {
    #[inline(always)]
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, false)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, true)
    }

    fn publish(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        if !self.link(peer)?.has_room_for_slot() {
            return Ok(None);
        }
        let reserved = self.publication.take();
        let slot = self.slot_for(len, reserved)?.map(BufferSlot::published);
        self.publication = slot;
        self.link(peer)?.buffer_slot = slot;
        Ok(slot.map(|slot| self.segment.mapping.at(slot.offset)))
    }

    #[inline(always)]
    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        let mut lent = None;
        self.touch(peer, |link| {
            match link.buffer_slot.take() {
                Some(slot) => {
                    lent = Some((slot, link.commit_lent(slot.offset, len, stamp, slot.is_published)))
                }
                None => link.commit(len, stamp),
            }
            true
        })?;
        if let Some((slot, message)) = lent {
            self.buffer.lend(slot, peer, message);
            self.publication.take_if(|_| slot.is_published);
        }
        Ok(())
    }

    #[inline(always)]
    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        Ok(self.link(peer)?.peek())
    }

    #[inline(always)]
    fn release(&mut self, peer: usize) -> Result<()> {
        self.touch(peer, Link::release)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<usize>> {
        if !self.touched.is_empty() {
            before_waking();
            while let Some(link) = self.touched.pop().and_then(|peer| self.links[peer].as_mut()) {
                link.touched = false;
                link.wake();
            }
        }
        Ok(None)
    }

    unsafe fn run_fast_path(&mut self, path: &FastPath, buffers: Buffers, spin_count: u32) -> Result<usize> {
        #[inline(never)]
        unsafe fn with_many(
            shm: &mut Shm,
            path: &FastPath,
            buffers: Buffers,
            spin_count: u32,
        ) -> Result<usize> {
            // SAFETY: by the caller's promise.
            unsafe { path.run::<false>(shm, buffers, spin_count) }
        }
        // SAFETY: by the caller's promise.
        unsafe {
            match path
                .only_peer()
                .filter(|_| self.has_pair_slots)
                .and_then(|peer| self.links.get_mut(peer)?.as_deref_mut())
            {
                Some(link) => path.run::<true>(&mut Pair { link, touched: false }, buffers, spin_count),
                None => with_many(self, path, buffers, spin_count),
            }
        }
    }

    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>> {
        let (count, start) =
            (self.segment.members.len(), self.segment.members.partition_point(|member| member.0 < first));
        for index in (start..start + count).map(|index| index % count) {
            let peer = self.segment.members[index].0;
            if index != self.segment.index && self.peek(peer)?.is_some() {
                return Ok(Some(peer));
            }
        }
        Ok(None)
    }
}
