//! Handles that can be checked: a kind, a generation and a slot, in the bits of a pointer.
//!
//! Looking one up takes no lock. An object that is removed while other threads use it, as when a watchdog
//! aborts a communicator, lives until the last of them is done.

use ccl::{Result, raw::error};
use std::{
    cell::UnsafeCell,
    ops::Deref,
    sync::{
        OnceLock,
        atomic::{AtomicU32, AtomicU64, Ordering::*},
    },
};

const INDEX_BITS: u32 = 24;
const INDEX: u64 = (1 << INDEX_BITS) - 1;
const GENERATION: u64 = (u32::MAX as u64) << INDEX_BITS;
/// In a slot's state, where a handle has its index: whether the handle is valid, and the count of users.
const LIVE: u64 = 1 << (INDEX_BITS - 1);
const USERS: u64 = LIVE - 1;
/// Chunk `k` holds the indices from `2^k`, so index 0 is never used.
const CHUNKS: usize = INDEX_BITS as usize;

/// Aligned, so that threads on different communicators share no cache line.
#[repr(align(64))]
struct Slot<T> {
    state: AtomicU64,
    next_free: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: `value` is written only while the slot is neither live nor used, by the one thread that holds it.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

pub struct Table<T: 'static> {
    noun: &'static str,
    /// The top byte of this table's handles, which no address has.
    kind: u64,
    chunks: [OnceLock<Box<[Slot<T>]>>; CHUNKS],
    last_index: AtomicU32,
    /// The next handle of a slot that was freed, or 0. Generations keep this list safe from ABA.
    free: AtomicU64,
}

/// Keeps a table's object alive.
pub struct Held<T: 'static> {
    table: &'static Table<T>,
    slot: &'static Slot<T>,
    handle: u64,
}

impl<T> Table<T> {
    pub const fn new(noun: &'static str, kind: u8) -> Self {
        Self {
            noun,
            kind: (kind as u64) << 56,
            chunks: [const { OnceLock::new() }; CHUNKS],
            last_index: AtomicU32::new(0),
            free: AtomicU64::new(0),
        }
    }

    pub fn insert(&'static self, value: T) -> Result<u64> {
        let (handle, slot) = self.reuse().map_or_else(|| self.grow(), Ok)?;
        // SAFETY: the slot is not live, has no users, and came off the free list or is new.
        unsafe { *slot.value.get() = Some(value) };
        slot.state.store(handle & !INDEX | LIVE, Release);
        Ok(handle)
    }

    #[inline]
    pub fn get(&'static self, handle: u64) -> Result<Held<T>> {
        self.enter(handle, |state| state + 1)
    }

    /// Ends the handle, and gives the object for a last use.
    pub fn remove(&'static self, handle: u64) -> Result<Held<T>> {
        self.enter(handle, |state| (state & !LIVE) + 1)
    }

    #[inline]
    fn enter(&'static self, handle: u64, change: impl Fn(u64) -> u64) -> Result<Held<T>> {
        let update = |state| (state & !USERS == handle & !INDEX | LIVE).then(|| change(state));
        match self.slot(handle) {
            Some(slot) if slot.state.fetch_update(Acquire, Relaxed, update).is_ok() => {
                Ok(Held { table: self, slot, handle })
            }
            _ => Err(self.refusal(handle)),
        }
    }

    #[cold]
    fn refusal(&self, handle: u64) -> ccl::Error {
        let noun = self.noun;
        match handle {
            0 => error!(InvalidArgument, "the {noun} is null"),
            _ if handle & !(GENERATION | INDEX) == self.kind => {
                error!(InvalidArgument, "the {noun} is stale: it has been destroyed already")
            }
            _ => error!(InvalidArgument, "{handle:#x} is no {noun} of this library"),
        }
    }

    #[inline]
    fn slot(&self, handle: u64) -> Option<&Slot<T>> {
        let index = (handle & INDEX) as usize;
        let chunk = index.checked_ilog2()?;
        self.chunks[chunk as usize].get()?.get(index - (1 << chunk))
    }

    fn reuse(&self) -> Option<(u64, &Slot<T>)> {
        let pop = |first| self.slot(first).map(|slot| slot.next_free.load(Relaxed));
        let handle = self.free.fetch_update(AcqRel, Acquire, pop).ok()?;
        Some((handle, self.slot(handle)?))
    }

    fn grow(&self) -> Result<(u64, &Slot<T>)> {
        let next = |last: u32| (u64::from(last) < INDEX).then_some(last + 1);
        let index = 1 + self.last_index.fetch_update(Relaxed, Relaxed, next).map_err(|_| {
            error!(InvalidUsage, "{INDEX} {}s exist, which is the limit: free some", self.noun)
        })? as usize;
        let empty = |_| Slot { state: 0.into(), next_free: 0.into(), value: None.into() };
        let first = 1 << index.ilog2();
        let chunk = self.chunks[index.ilog2() as usize].get_or_init(|| (0..first).map(empty).collect());
        Ok((self.kind | index as u64, &chunk[index - first]))
    }
}

impl<T> Held<T> {
    #[cold]
    fn retire(&self) {
        // SAFETY: the handle has ended and this is the last user.
        drop(unsafe { (*self.slot.value.get()).take() });
        let next = self.handle & !GENERATION | (self.handle + (1 << INDEX_BITS)) & GENERATION;
        let push = |first| {
            self.slot.next_free.store(first, Relaxed);
            Some(next)
        };
        let _ = self.table.free.fetch_update(AcqRel, Acquire, push);
    }
}

impl<T> Clone for Held<T> {
    fn clone(&self) -> Self {
        self.slot.state.fetch_add(1, Relaxed);
        Self { ..*self }
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a slot with users holds a value, which nobody writes.
        unsafe { (*self.slot.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> Drop for Held<T> {
    #[inline]
    fn drop(&mut self) {
        if self.slot.state.fetch_sub(1, AcqRel) & (LIVE | USERS) == 1 {
            self.retire();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{sync::Arc, thread};

    #[test]
    fn a_removed_object_lives_until_its_last_user_is_done() {
        static TABLE: Table<Arc<()>> = Table::new("thing", 0xC1);
        let watched = Arc::new(());
        let handle = TABLE.insert(watched.clone()).unwrap();
        let user = TABLE.get(handle).unwrap();
        TABLE.remove(handle).unwrap();
        assert!(TABLE.get(handle).is_err() && TABLE.remove(handle).is_err());
        assert_eq!(Arc::strong_count(&watched), 2);
        drop(user);
        assert_eq!(Arc::strong_count(&watched), 1);

        let successor = TABLE.insert(watched).unwrap();
        assert_eq!(successor & INDEX, handle & INDEX);
        assert!(TABLE.get(handle).is_err() && TABLE.get(successor).is_ok());
        assert!(TABLE.get(successor ^ 1 << 57).is_err());
    }

    #[test]
    fn threads_never_see_each_others_objects() {
        static TABLE: Table<u64> = Table::new("thing", 0xC1);
        let churn = |thread: u64| {
            for value in (0..20_000).map(|round| round * 4 + thread) {
                let handle = TABLE.insert(value).unwrap();
                assert_eq!(*TABLE.remove(handle).unwrap(), value);
            }
        };
        thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || churn(thread)))));
        assert!(TABLE.last_index.load(Relaxed) <= 4);
    }
}
