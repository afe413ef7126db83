//! Descriptors that a forked child closes at once. A data loader's child would otherwise keep a dead rank's
//! connections and its port alive, and nobody would learn of the death.

use ccl_core::fork::Generation;
use ccl_core::sync::{Mutex, MutexGuard};
use std::{
    cell::Cell,
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    os::unix::net::UnixStream,
    sync::Once,
};

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local!(static FORKING: Cell<Option<Descriptors>> = const { Cell::new(None) });

/// The descriptors of all [`Uninherited`] values. No fork happens while they are locked.
fn descriptors() -> Descriptors {
    static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions, and the child's only closes descriptors and frees memory.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    DESCRIPTORS.lock()
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| forking.set(Some(descriptors())));
}

extern "C" fn in_parent() {
    drop(FORKING.try_with(Cell::take));
}

extern "C" fn in_child() {
    let Ok(Some(mut listed)) = FORKING.try_with(Cell::take) else { return };
    for number in std::mem::take(&mut *listed) {
        // SAFETY: its owner is an `Uninherited`, which leaves it alone in a child.
        unsafe { libc::close(number) };
    }
}

#[derive(Debug)]
pub struct Uninherited {
    descriptor: ManuallyDrop<OwnedFd>,
    made_in: Generation,
}

impl Uninherited {
    /// Keeps forks out while `open` runs, so that no child misses the descriptor.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let made_in = Generation::current();
        let mut listed = descriptors();
        let descriptor = open()?;
        listed.insert(descriptor.as_raw_fd());
        Ok(Self { descriptor: ManuallyDrop::new(descriptor), made_in })
    }

    /// Two connected Unix sockets.
    pub fn pair() -> std::io::Result<[Self; 2]> {
        let made_in = Generation::current();
        let mut listed = descriptors();
        let (near, far) = UnixStream::pair()?;
        listed.extend([near.as_raw_fd(), far.as_raw_fd()]);
        Ok([near, far].map(|end| Self { descriptor: ManuallyDrop::new(end.into()), made_in }))
    }
}

impl AsRawFd for Uninherited {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if !self.made_in.is_inherited() {
            let mut listed = descriptors();
            listed.remove(&self.descriptor.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) };
        }
    }
}
