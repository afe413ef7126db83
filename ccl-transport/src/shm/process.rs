//! A page that each process shares with its neighbours: its eventcount, and whether it is still alive.
//!
//! The second is a robust futex that the descriptor server thread holds. The kernel marks it as that thread ends, so a
//! death shows at once, by a plain load, across PID namespaces, and whatever a forked child keeps open.

use super::mapping::Mapping;
use ccl_core::{Result, eventcount::EventCount};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::*};

#[repr(C)]
struct Page {
    eventcount: EventCount,
    owner: AtomicU32,
}

pub struct Process(Mapping);

impl Process {
    pub(super) const BYTES: usize = size_of::<Page>();

    pub(super) fn map(file: impl AsFd) -> Result<Self> {
        let mapping = Mapping::new(file, Self::BYTES)?;
        mapping.reserve(0..Self::BYTES)?;
        Ok(Self(mapping))
    }

    #[inline]
    fn page(&self) -> &Page {
        // SAFETY: the mapping is that large and page-aligned, and any bits are valid atomics.
        unsafe { self.0.at(0).cast().as_ref() }
    }

    #[inline]
    pub fn eventcount(&self) -> &EventCount {
        &self.page().eventcount
    }

    pub fn is_dead(&self) -> bool {
        self.page().owner.load(Acquire) & libc::FUTEX_OWNER_DIED != 0
    }

    /// Ties the page to the calling thread, which must never end nor use a robust mutex of libc's.
    /// A process does this once.
    pub(super) fn tie_to_this_thread(&'static self) -> std::io::Result<()> {
        // The kernel's `robust_list_head` (first entry, offset from an entry to its futex, entry being
        // changed), and then a list of one entry. On the heap, leak checkers would report it.
        static LIST: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];
        let (head, entry) = (LIST.as_ptr().addr(), LIST[3].as_ptr().addr());
        let words = [entry, self.page().owner.as_ptr().addr().wrapping_sub(entry), 0, head];
        LIST.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.page().owner.store(rustix::thread::gettid().as_raw_pid() as u32, Release);
        // SAFETY: the list and the page both outlive the thread.
        let result =
            unsafe { libc::syscall(libc::SYS_set_robust_list, LIST.as_ptr(), 3 * size_of::<usize>()) };
        if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    }
}
