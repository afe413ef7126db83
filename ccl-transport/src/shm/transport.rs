//! The queues of one lane, laid over a segment.

use super::queue::{End, SLOTS_OF_A_PAIR};
use super::{Segment, layout::LINE_PAIR, link::Link, link::Ring, pair::Pair};
use ccl_core::executor::{Cursor, FastPath};
use ccl_core::transport::{Message, Transport};
use ccl_core::{Result, error, eventcount::before_waking, flight_recorder::Lane};
use std::{ptr::NonNull, sync::Arc};

pub struct Shm {
    segment: Arc<Segment>,
    lane: Lane,
    /// By rank. A pair's memory is reserved when it is first used.
    links: Vec<Option<Box<Link>>>,
    touched: Vec<usize>,
}

impl Shm {
    pub fn new(segment: Arc<Segment>, lane: Lane) -> Self {
        Self { segment, lane, links: Vec::new(), touched: Vec::new() }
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
        let (end, slots) = (End::new(cells, *mine > index), layout.slots(self.lane, *mine, index));
        self.links.resize_with(self.links.len().max(peer + 1), || None);
        self.links[peer] = Some(Box::new(Link::new(
            end,
            rings,
            mapping.at(slots.start),
            slots.stride(),
            index,
            self.segment.waker(index),
        )));
        Ok(())
    }

    /// Reserves enough of all the pair's slots, as any of them may come round to this rank.
    #[cold]
    fn grow_slots(&mut self, peer: usize, len: usize) -> Result<()> {
        let (segment, lane) = (self.segment.clone(), self.lane);
        let link = self.link(peer)?;
        let slots = segment.layout.slots(lane, segment.index, link.index);
        if len > slots.bytes {
            return Err(error!(
                Unsupported,
                "a message of {len} bytes does not fit a slot of {}", slots.bytes
            ));
        }
        let bytes = len.next_power_of_two().min(slots.bytes);
        let mut starts = (0..SLOTS_OF_A_PAIR).map(|slot| slots.start + slot * slots.stride());
        starts.try_for_each(|start| segment.mapping.reserve(start..start + bytes))?;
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

// SAFETY: rooms and messages lie in memory that it holds until they are committed or released.
unsafe impl Transport for Shm {
    #[inline(always)]
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, false)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.room(peer, len, true)
    }

    #[inline(always)]
    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        self.touch(peer, |link| {
            link.commit(len, stamp);
            true
        })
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

    unsafe fn run_fast_path(
        &mut self,
        fast_path: &FastPath,
        cursor: &mut Cursor,
        spin_count: u32,
    ) -> Result<bool> {
        #[inline(never)]
        unsafe fn with_many(
            shm: &mut Shm,
            fast_path: &FastPath,
            cursor: &mut Cursor,
            spin_count: u32,
        ) -> Result<bool> {
            // SAFETY: by the caller's promise.
            unsafe { fast_path.run::<false>(shm, cursor, spin_count) }
        }
        // SAFETY: by the caller's promise.
        unsafe {
            match fast_path.only_peer().and_then(|peer| self.links.get_mut(peer)?.as_deref_mut()) {
                Some(link) => fast_path.run::<true>(&mut Pair { link, touched: false }, cursor, spin_count),
                None => with_many(self, fast_path, cursor, spin_count),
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
