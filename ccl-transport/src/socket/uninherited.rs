//! Descriptors that a forked child closes at once. A data loader's child would otherwise keep a dead rank's
//! connections and its port alive, and nobody would learn of the death.

use ccl_core::{fork::Generation, sync::lock};
use std::{
    cell::Cell,
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{Mutex, MutexGuard, Once},
};

struct Descriptors {
    /// Those of [`Uninherited`] values.
    kept: BTreeSet<RawFd>,
    /// Connections that are still being made.
    passing: BTreeSet<RawFd>,
}

static DESCRIPTORS: Mutex<Descriptors> =
    Mutex::new(Descriptors { kept: BTreeSet::new(), passing: BTreeSet::new() });

thread_local!(static FORKING: Cell<Option<ForkLock>> = const { Cell::new(None) });

/// While this exists no fork happens, so a descriptor can be opened and listed in one step.
pub struct ForkLock(MutexGuard<'static, Descriptors>);

impl ForkLock {
    pub fn acquire() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions, and the child's only closes descriptors and frees memory.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        Self(lock(&DESCRIPTORS))
    }

    /// The result must not be dropped while the lock is held.
    pub fn keep(&mut self, descriptor: OwnedFd) -> Uninherited {
        self.0.kept.insert(descriptor.as_raw_fd());
        Uninherited { descriptor: ManuallyDrop::new(descriptor), made_in: Generation::current() }
    }

    /// Lists descriptors that their owner opens and closes only under the lock.
    pub fn list(&mut self, descriptors: impl Iterator<Item = impl AsFd>) {
        self.0.passing.extend(descriptors.map(|descriptor| descriptor.as_fd().as_raw_fd()));
    }

    /// Undoes [`list`](Self::list), before the owner may close them.
    pub fn unlist(&mut self, descriptors: impl Iterator<Item = impl AsFd>) {
        descriptors.for_each(|descriptor| _ = self.0.passing.remove(&descriptor.as_fd().as_raw_fd()));
    }
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| forking.set(Some(ForkLock::acquire())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(ForkLock(mut listed))) = FORKING.try_with(Cell::take) else { return };
    for &number in listed.kept.union(&listed.passing) {
        // SAFETY: its owner is a thread that the child lacks, or an `Uninherited`, which leaves it alone here.
        unsafe { libc::close(number) };
    }
    listed.kept.clear();
    listed.passing.clear();
}

#[derive(Debug)]
pub struct Uninherited {
    descriptor: ManuallyDrop<OwnedFd>,
    made_in: Generation,
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if !self.made_in.is_inherited() {
            let mut fork_lock = ForkLock::acquire();
            fork_lock.0.kept.remove(&self.descriptor.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) };
        }
    }
}
