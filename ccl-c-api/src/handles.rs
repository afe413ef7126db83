//! Handles that can be checked: a kind, a generation and a slot, in the bits of a pointer.
//!
//! Looking one up takes no lock. An object that is removed while other threads use it, as when a watchdog
//! aborts a communicator, lives until the last of them is done.
//!
//! Users are counted, but for a slot's *owner*: the first thread to [`Table::claim`] it. Its borrows only set a
//! flag, with no atomic update and no fence, and the rare other thread that frees the object pays for both.

use crate::threads::{can_fence_all, fence_all, this_thread};
use ccl::Result;
use ccl_core::error;
use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::Deref,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::*, compiler_fence},
    },
};

const INDEX_BITS: u32 = 24;
const INDEX: u64 = (1 << INDEX_BITS) - 1;
const GENERATION: u64 = (u32::MAX as u64) << INDEX_BITS;
/// In a slot's state, where a handle has its index: whether the handle is valid, and the count of users.
const LIVE: u64 = 1 << (INDEX_BITS - 1);
const USERS: u64 = LIVE - 1;
/// One is left for whoever removes the handle.
const MAX_USERS: u64 = USERS - 1;
/// Chunk `k` holds the indices from `2^k`, so index 0 is never used.
const CHUNKS: usize = INDEX_BITS as usize;

/// Aligned, so that threads on different communicators share no cache line.
#[repr(align(64))]
struct Slot<T> {
    /// 0 while there is no value.
    state: AtomicU64,
    /// A thread, or 0. It outlasts the value, so that only one thread ever writes `is_borrowed`.
    owner: AtomicUsize,
    is_borrowed: AtomicBool,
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
pub struct Ref<T: 'static> {
    table: &'static Table<T>,
    slot: &'static Slot<T>,
    handle: u64,
}

/// Keeps a table's object alive during one call on this thread.
pub struct OwnerRef<T: 'static> {
    table: &'static Table<T>,
    slot: &'static Slot<T>,
    handle: u64,
    stays_on_its_thread: PhantomData<*const ()>,
}

/// The state of the slot that `handle` is valid for, without its users.
#[inline]
fn live(handle: u64) -> u64 {
    handle & !INDEX | LIVE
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
        slot.state.store(live(handle), Release);
        Ok(handle)
    }

    #[inline]
    pub fn get(&'static self, handle: u64) -> Result<Ref<T>> {
        self.enter(handle, MAX_USERS, |state| state + 1)
    }

    /// As [`get`](Self::get), and makes this thread the slot's owner if it has none.
    pub fn claim(&'static self, handle: u64) -> Result<Ref<T>> {
        let held = self.get(handle)?;
        if held.slot.owner.load(Relaxed) == 0 && can_fence_all() {
            let _ = held.slot.owner.compare_exchange(0, this_thread(), Relaxed, Relaxed);
        }
        Ok(held)
    }

    /// The object, if the handle is valid and this thread is its owner, and not borrowing already.
    #[inline(always)]
    pub fn borrow(&'static self, handle: u64) -> Option<OwnerRef<T>> {
        let slot = self.slot(handle)?;
        if slot.owner.load(Relaxed) != this_thread() || slot.is_borrowed.load(Relaxed) {
            return None;
        }
        slot.is_borrowed.store(true, Relaxed);
        // With `fence_all`: either we see that the handle has ended, or whoever ended it sees the flag.
        compiler_fence(SeqCst);
        let borrow = OwnerRef { table: self, slot, handle, stays_on_its_thread: PhantomData };
        if slot.state.load(Acquire) & !USERS != live(handle) {
            return None;
        }
        Some(borrow)
    }

    /// Frees the object at `index` if its handle has ended and nobody uses it. Else its last user will.
    #[cold]
    fn retire(&self, slot: &Slot<T>, index: u64) {
        let state = slot.state.load(Acquire);
        if state == 0 || state & (LIVE | USERS) != 0 {
            return;
        }
        let flag_is_current = [0, this_thread()].contains(&slot.owner.load(Relaxed)) || fence_all();
        if !flag_is_current
            || slot.is_borrowed.load(Acquire)
            || slot.state.compare_exchange(state, 0, Acquire, Relaxed).is_err()
        {
            return;
        }
        // SAFETY: the handle has ended, nobody uses it, and only this thread won the exchange.
        drop(unsafe { (*slot.value.get()).take() });
        let next = self.kind | (state + (1 << INDEX_BITS)) & GENERATION | index;
        let push = |first| {
            slot.next_free.store(first, Relaxed);
            Some(next)
        };
        let _ = self.free.fetch_update(AcqRel, Acquire, push);
    }

    /// Ends the handle, and gives the object for a last use.
    pub fn remove(&'static self, handle: u64) -> Result<Ref<T>> {
        self.enter(handle, USERS, |state| (state & !LIVE) + 1)
    }

    #[inline]
    fn enter(&'static self, handle: u64, max_users: u64, change: impl Fn(u64) -> u64) -> Result<Ref<T>> {
        let is_valid = |state| state & !USERS == live(handle);
        let update = |state| (is_valid(state) && state & USERS < max_users).then(|| change(state));
        let slot = self.slot(handle).ok_or_else(|| self.refusal(handle))?;
        match slot.state.fetch_update(Acquire, Relaxed, update) {
            Ok(_) => Ok(Ref { table: self, slot, handle }),
            Err(state) if is_valid(state) => Err(error!(
                InvalidUsage,
                "the {} is in use {MAX_USERS} times over, which is the limit", self.noun
            )),
            Err(_) => Err(self.refusal(handle)),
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
        let empty = |_| Slot {
            state: 0.into(),
            owner: 0.into(),
            is_borrowed: false.into(),
            next_free: 0.into(),
            value: None.into(),
        };
        let first = 1 << index.ilog2();
        let chunk = self.chunks[index.ilog2() as usize].get_or_init(|| (0..first).map(empty).collect());
        Ok((self.kind | index as u64, &chunk[index - first]))
    }
}

impl<T> Ref<T> {
    pub fn handle(&self) -> u64 {
        self.handle
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a slot with users holds a value, which nobody writes.
        unsafe { (*self.slot.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> Drop for Ref<T> {
    #[inline]
    fn drop(&mut self) {
        if self.slot.state.fetch_sub(1, AcqRel) & (LIVE | USERS) == 1 {
            self.table.retire(self.slot, self.handle & INDEX);
        }
    }
}

impl<T> Deref for OwnerRef<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a slot that was live after its flag was set holds a value, which nobody writes.
        unsafe { (*self.slot.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> Drop for OwnerRef<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.is_borrowed.store(false, Release);
        compiler_fence(SeqCst);
        if self.slot.state.load(Relaxed) & LIVE == 0 {
            self.table.retire(self.slot, self.handle & INDEX);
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
    fn a_borrow_keeps_alive_what_another_thread_removes() {
        static TABLE: Table<Arc<()>> = Table::new("thing", 0xC1);
        let watched = Arc::new(());
        let remove_elsewhere =
            |handle| thread::spawn(move || drop(TABLE.remove(handle).unwrap())).join().unwrap();
        for is_also_held in [false, true] {
            let handle = TABLE.insert(watched.clone()).unwrap();
            let held = Some(TABLE.claim(handle).unwrap()).filter(|_| is_also_held);
            let borrow = TABLE.borrow(handle).unwrap();
            assert!(TABLE.borrow(handle).is_none());
            remove_elsewhere(handle);
            assert_eq!(Arc::strong_count(&watched), 2);
            drop(borrow);
            assert_eq!(Arc::strong_count(&watched), 1 + usize::from(is_also_held));
            drop(held);
            assert!(TABLE.borrow(handle).is_none() && Arc::strong_count(&watched) == 1);
        }
        remove_elsewhere(TABLE.insert(watched.clone()).unwrap());
        assert_eq!(Arc::strong_count(&watched), 1);
    }

    #[test]
    fn a_removal_that_races_with_borrows_frees_the_object_after_them() {
        static TABLE: Table<Arc<()>> = Table::new("thing", 0xC1);
        let watched = Arc::new(());
        for _ in 0..100 {
            let handle = TABLE.insert(watched.clone()).unwrap();
            TABLE.claim(handle).unwrap();
            let remover = thread::spawn(move || drop(TABLE.remove(handle).unwrap()));
            while let Some(_borrow) = TABLE.borrow(handle) {
                assert_eq!(Arc::strong_count(&watched), 2);
            }
            remover.join().unwrap();
            assert_eq!(Arc::strong_count(&watched), 1);
        }
    }

    #[test]
    fn the_count_of_users_stops_at_its_limit() {
        static TABLE: Table<u8> = Table::new("thing", 0xC1);
        let handle = TABLE.insert(7).unwrap();
        let first = TABLE.get(handle).unwrap();
        first.slot.state.fetch_add(MAX_USERS - 2, Relaxed);
        let _last = TABLE.get(handle).unwrap();
        assert!(TABLE.get(handle).err().unwrap().to_string().contains("the limit"));
        assert_eq!(*TABLE.remove(handle).unwrap(), 7);
        assert!(TABLE.get(handle).err().unwrap().to_string().contains("stale"));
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
