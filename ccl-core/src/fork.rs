//! Telling a forked child from its parent. The child has the parent's memory but none of its threads, so
//! whatever was made in another generation is left alone: its locks may be held for ever.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::*};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that something was made in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static WATCHING: AtomicBool = AtomicBool::new(false);
        // Threads that race here each register, which only makes a child count twice.
        if !WATCHING.load(Acquire) {
            // SAFETY: the handler touches one atomic.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            WATCHING.store(true, Release);
        }
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A static that a forked child gets afresh.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let held = self.0.load(Acquire);
            // SAFETY: a published box is never freed.
            if let Some((_, value)) = unsafe { held.as_ref() }.filter(|(made_in, _)| !made_in.is_inherited())
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
            if self.0.compare_exchange(held, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
