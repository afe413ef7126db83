//! The queues of one lane, laid over a block.

use super::queue::{End, SLOTS_OF_A_PAIR};
use super::{Block, link::Link, link::Ring};
use ccl_core::transport::{Delivery, Message, Transport};
use ccl_core::{Result, bell::before_waking, error, journal::Lane, kernel};
use std::{ptr::NonNull, sync::Arc};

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
        self.links[peer] =
            Some(Box::new(Link::new(end, outgoing, incoming, slots, layout.slot_stride(), index)));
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
        let link = self.link(peer)?;
        let room = link.reserve(len, reply);
        if link.lacks_pages(len) {
            self.grow_slots(peer, len)?;
        }
        Ok(room)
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

impl Transport for Shm {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, false)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, true)
    }

    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        self.touch(peer, |link| {
            link.commit(len, stamp);
            true
        })
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        Ok(self.link(peer)?.peek())
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.touch(peer, Link::release)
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

    fn prefers_direct(&self, peer: usize, len: usize) -> bool {
        self.links.get(peer).and_then(Option::as_ref).is_some_and(|link| link.is_streaming(len))
    }

    unsafe fn send_direct(&mut self, peer: usize, data: *const u8, len: usize, stamp: u64) -> Result<bool> {
        let Some(room) = self.reserve(peer, len)? else { return Ok(false) };
        // SAFETY: the caller vouches for the data, and the room has that length.
        unsafe { self.link(peer)?.write_stream(data, room, len) };
        self.commit(peer, len, stamp).map(|()| true)
    }

    unsafe fn receive_direct(
        &mut self,
        peer: usize,
        data: *mut u8,
        len: usize,
        stamp: u64,
    ) -> Result<Delivery> {
        let Some(message) = self.peek(peer)? else { return Ok(Delivery::Pending) };
        if (message.len, message.stamp) != (len, stamp) {
            return Ok(Delivery::Unexpected { len: message.len, stamp: message.stamp });
        }
        // SAFETY: the caller vouches for the memory, and the message has that length.
        unsafe { kernel::copy(message.data.as_ptr(), &[data], len, false) };
        self.release(peer).map(|()| Delivery::Done)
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
