//! The queues of one lane, laid over a segment.

use super::buffer::{BufferSlot, SendBuffer};
use super::lending::{Lending, WindowAddress};
use super::link::{Link, OwnMemory, Ring, SHORT_BYTES};
use super::queue::End;
use super::{Segment, layout::LINE_PAIR, pair};
use ccl_core::transport::{Buffers, FastPath, Message, Transport};
use ccl_core::window::WindowTable;
use ccl_core::{Result, error, eventcount::before_waking};
use std::sync::atomic::{Ordering::SeqCst, fence};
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
    lending: Lending,
    touched: Vec<usize>,
}

impl Shm {
    pub fn new(segment: Arc<Segment>, lane: usize, windows: Arc<WindowTable>) -> Self {
        let lending = Lending::new(windows, segment.members[segment.index].0);
        let has_pair_slots = segment.layout.has_pair_slots();
        let buffer = SendBuffer::new(segment.layout.send_buffer(lane, segment.index));
        Self {
            segment,
            lane,
            links: Vec::new(),
            has_pair_slots,
            buffer,
            publication: None,
            lending,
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
        let rings = offsets
            .map(|offset| Ring { cells: mapping.at(offset + LINE_PAIR), cell_bytes: layout.cell_bytes });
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
        } else if link.fits_cell(len) && link.reserved.is_none() {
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
        let reserved =
            if let Some(OwnMemory::Buffer(slot)) = link.reserved.take() { Some(slot) } else { None };
        let slot = self.slot_for(len, reserved)?;
        self.link(peer)?.reserved = slot.map(OwnMemory::Buffer);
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

    #[inline(never)]
    fn borrow(&mut self, peer: usize, (address, len, stamp): (WindowAddress, usize, u64)) -> Result<Message> {
        let data = self.lending.borrow(peer, address, len);
        let data =
            data.ok_or_else(|| error!(System, "a message of rank {peer} lies in no window of this rank"))?;
        Ok(Message { data, len, stamp })
    }

    /// A lender whose call has failed has its memory back, and may have changed what was just read.
    fn check_lender(&self) -> Result<()> {
        fence(SeqCst);
        match self.segment.header().has_failed() {
            true => Err(error!(Aborted, "the communicator failed while a peer's window was being read")),
            false => Ok(()),
        }
    }

    /// A peer that has yet to read what this rank has lent it.
    #[inline(never)]
    fn open_reader(&mut self) -> Option<usize> {
        let links = &mut self.links;
        let is_open =
            |&(peer, message): &(usize, u32)| links[peer].as_mut().is_some_and(|it| !it.is_released(message));
        self.lending.readers.retain(is_open);
        self.lending.readers.first().map(|reader| reader.0)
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
        self.link(peer)?.reserved = slot.map(OwnMemory::Buffer);
        Ok(slot.map(|slot| self.segment.mapping.at(slot.offset)))
    }

    #[inline]
    fn is_lendable(&mut self, data: NonNull<u8>, len: usize) -> bool {
        self.lending.find(data.as_ptr(), len)
    }

    fn lend(&mut self, peer: usize, data: NonNull<u8>, len: usize) -> Result<Option<NonNull<u8>>> {
        let link = self.link(peer)?;
        if !link.has_room_for_slot() {
            return Ok(None);
        }
        if link.reserved.is_none() {
            self.link(peer)?.reserved = self.lending.lend(peer).map(OwnMemory::Window);
        }
        match self.link(peer)?.reserved {
            Some(OwnMemory::Window(_)) => Ok(Some(data)),
            _ => self.reserve(peer, len),
        }
    }

    #[inline(always)]
    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        let mut lent = None;
        self.touch(peer, |link| {
            match link.reserved.take() {
                Some(memory) => lent = Some((memory, link.commit_lent(memory, len, stamp))),
                None => link.commit(len, stamp),
            }
            true
        })?;
        match lent {
            Some((OwnMemory::Buffer(slot), message)) => {
                self.buffer.lend(slot, peer, message);
                self.publication.take_if(|_| slot.is_published);
            }
            Some((OwnMemory::Window(_), message)) => self.lending.note_reader(peer, message),
            None => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        let link = self.link(peer)?;
        match link.peek() {
            None => link.peek_in_window().map(|in_window| self.borrow(peer, in_window)).transpose(),
            message => Ok(message),
        }
    }

    #[inline(always)]
    fn release(&mut self, peer: usize) -> Result<()> {
        if self.lending.give_back(peer) {
            self.check_lender()?;
        }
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
        Ok(if self.lending.readers.is_empty() { None } else { self.open_reader() })
    }

    fn cancel(&mut self) {
        self.lending.cancel();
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
                Some(link) if path.max_bytes() <= SHORT_BYTES => {
                    pair::run::<true>(link, path, buffers, spin_count)
                }
                Some(link) => pair::run::<false>(link, path, buffers, spin_count),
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
