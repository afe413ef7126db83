//! Where a window's memory lies in this process: a part for each rank of the host, all of one length.
//!
//! This says nothing of how the parts came to be mapped, and never touches their data.

use crate::eventcount::EventCount;
use crate::sync::Mutex;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

/// A word of shared memory on cache lines of its own.
#[repr(C, align(128))]
pub struct Counter(AtomicU64);

/// One rank's part of a window.
pub struct Part {
    pub rank: usize,
    pub data: NonNull<u8>,
    /// Whether the rank has freed the window, its open loans, and then the signals that each part's rank has sent it.
    pub counters: NonNull<Counter>,
    /// That of the rank's process.
    pub eventcount: NonNull<EventCount>,
}

pub struct WindowMap {
    /// The same on all ranks: the number of the collective that began to make the window.
    pub id: u64,
    /// In each part.
    pub bytes: usize,
    /// In rank order.
    parts: Vec<Part>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: it hands out addresses, and touches only atomics.
unsafe impl Send for WindowMap {}
// SAFETY: as above.
unsafe impl Sync for WindowMap {}

impl WindowMap {
    /// The room for one part's counters among so many ranks.
    pub fn counter_bytes(ranks: usize) -> usize {
        (2 + ranks) * size_of::<Counter>()
    }

    /// # Safety
    /// While `owner` lives, each part has `bytes` of data, [`counter_bytes`](Self::counter_bytes) of counters
    /// that began as zeroes, and its eventcount.
    pub unsafe fn new(id: u64, bytes: usize, parts: Vec<Part>, owner: Box<dyn Send + Sync>) -> Self {
        Self { id, bytes, parts, _owner: owner }
    }

    /// The place of `rank` among the ranks of this host, if it is one.
    #[inline]
    pub fn index_of(&self, rank: usize) -> Option<usize> {
        self.parts.binary_search_by_key(&rank, |part| part.rank).ok()
    }

    /// Where `len` bytes at `offset` in the part of `rank` are mapped, if that rank is on this host and has them.
    #[inline]
    pub fn address(&self, rank: usize, offset: usize, len: usize) -> Option<NonNull<u8>> {
        let part = &self.parts[self.index_of(rank)?];
        // SAFETY: the offset is within the part.
        (offset.checked_add(len)? <= self.bytes).then(|| unsafe { part.data.add(offset) })
    }

    /// Not 0 once the rank at `index` has freed the window. Its part stays mapped here.
    pub fn freed(&self, index: usize) -> &AtomicU64 {
        &self.counters(index)[0].0
    }

    /// How many messages the rank at `index` has yet to read from the other parts.
    fn loans(&self, index: usize) -> &AtomicU64 {
        &self.counters(index)[1].0
    }

    /// Has the rank at `index` keep the window mapped for one more message, unless it has freed the window.
    pub fn begin_loan(&self, index: usize) -> bool {
        // A rank that frees the window looks at its loans afterwards, so one of the two sees the other.
        self.loans(index).fetch_add(1, SeqCst);
        let is_freed = self.freed(index).load(SeqCst) != 0;
        if is_freed {
            self.loans(index).fetch_sub(1, SeqCst);
        }
        !is_freed
    }

    fn is_unused_by(&self, rank: usize) -> bool {
        self.index_of(rank)
            .is_some_and(|index| self.freed(index).load(SeqCst) != 0 && self.loans(index).load(SeqCst) == 0)
    }

    /// How many signals the rank at index `from` has sent the one at `to`.
    #[inline]
    pub fn signals(&self, from: usize, to: usize) -> &AtomicU64 {
        &self.counters(to)[2 + from].0
    }

    #[inline]
    pub fn eventcount(&self, index: usize) -> &EventCount {
        // SAFETY: promised to `new`.
        unsafe { self.parts[index].eventcount.as_ref() }
    }

    #[inline]
    fn counters(&self, index: usize) -> &[Counter] {
        // SAFETY: promised to `new`.
        unsafe { std::slice::from_raw_parts(self.parts[index].counters.as_ptr(), 2 + self.parts.len()) }
    }
}

/// The windows that one rank has on one communicator.
#[derive(Default)]
pub struct WindowTable {
    /// By the address of this rank's own part.
    maps: Mutex<BTreeMap<usize, Arc<WindowMap>>>,
    /// Spares the lock to communicators that never had a window.
    is_used: AtomicBool,
}

impl WindowTable {
    pub fn insert(&self, own: NonNull<u8>, map: Arc<WindowMap>) {
        self.maps.lock().insert(own.addr().get(), map);
        self.is_used.store(true, Release);
    }

    /// Forgets the windows that this `rank` has freed, unless a peer's message lies in one.
    pub fn remove_freed(&self, rank: usize) {
        self.maps.lock().retain(|_, map| !map.is_unused_by(rank));
    }

    /// This `rank` has read a message that was lent by [`WindowMap::begin_loan`].
    pub fn end_loan(&self, map: &WindowMap, rank: usize) {
        if let Some(index) = map.index_of(rank) {
            map.loans(index).fetch_sub(1, SeqCst);
        }
        if map.is_unused_by(rank) {
            self.remove_freed(rank);
        }
    }

    /// The window in whose own part these bytes lie, and their offset.
    #[inline]
    pub fn find(&self, start: *const u8, len: usize) -> Option<(Arc<WindowMap>, usize)> {
        if !self.is_used.load(Acquire) {
            return None;
        }
        let maps = self.maps.lock();
        let (base, map) = maps.range(..=start.addr()).next_back()?;
        let offset = start.addr() - base;
        (offset.checked_add(len)? <= map.bytes).then(|| (map.clone(), offset))
    }

    pub fn get(&self, id: u64) -> Option<Arc<WindowMap>> {
        self.maps.lock().values().find(|map| map.id == id).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_only_within_the_own_part() {
        let memory = Box::new([0u8; 300]);
        let at = |offset| NonNull::from(&*memory).cast::<u8>().map_addr(|start| start.saturating_add(offset));
        let zeroes = [const { Counter(AtomicU64::new(0)) }; 4];
        let (counters, eventcount) = (NonNull::from(&zeroes).cast(), NonNull::dangling());
        let parts =
            [(2, 0), (5, 100)].map(|(rank, offset)| Part { rank, data: at(offset), counters, eventcount });
        // SAFETY: the data and counters outlive the table, and nothing here looks at the eventcount.
        let map = unsafe { WindowMap::new(7, 100, parts.into(), Box::new(())) };
        let table = WindowTable::default();
        table.insert(at(100), Arc::new(map));

        let find = |offset, len| table.find(at(offset).as_ptr(), len).map(|(map, offset)| (map.id, offset));
        assert_eq!([find(100, 100), find(130, 70)], [Some((7, 0)), Some((7, 30))]);
        assert_eq!([find(99, 2), find(130, 71), find(0, 1), find(130, usize::MAX)], [None; 4]);
        let map = table.get(7).unwrap();
        assert_eq!(
            [map.address(2, 30, 70), map.address(2, 30, 71), map.address(3, 0, 0)],
            [Some(at(30)), None, None]
        );
        assert!(map.begin_loan(1));
        map.freed(1).store(1, SeqCst);
        table.remove_freed(5);
        assert!(table.get(7).is_some() && !map.begin_loan(1));
        table.end_loan(&map, 5);
        assert!(find(100, 1).is_none() && table.get(7).is_none());
    }
}
