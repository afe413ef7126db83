//! The sleep and wake protocol. A sleeper signs up, looks once more, then sleeps; a waker publishes, then
//! looks for sleepers. With a fence on each side, at least one sees the other.

use super::platform::{AtomicU32, fence, futex_wait, futex_wake};
use std::{num::NonZeroU32, sync::atomic::Ordering::*, time::Duration};

/// One for each process, so that a thread can sleep on several communicators at once.
#[derive(Default)]
#[repr(transparent)]
pub struct EventCount(AtomicU32);

/// Which of a process's threads sleep on one communicator, as futex bits. Threads may share a bit.
#[derive(Default)]
#[repr(transparent)]
pub struct Sleepers(AtomicU32);

/// Lets a thread sleep, unless the eventcount has been notified since the key was taken.
#[derive(Clone, Copy)]
pub struct WaitKey {
    epoch: u32,
    bit: NonZeroU32,
}

impl EventCount {
    pub fn wait_key(&self, thread: u32) -> WaitKey {
        WaitKey {
            epoch: self.0.load(Acquire),
            bit: NonZeroU32::new(1 << (thread % 32)).unwrap_or(NonZeroU32::MIN),
        }
    }

    /// For a thread that signed up with this wait key and then found nothing to do.
    pub fn sleep(&self, wait_key: WaitKey, limit: Duration) {
        futex_wait(&self.0, wait_key.epoch, wait_key.bit, limit);
    }
}

/// Goes between publishing something and [`Sleepers::wake`]. One serves any number of them.
#[inline]
pub fn before_waking() {
    fence(SeqCst);
}

impl Sleepers {
    pub fn register(&self, wait_key: WaitKey) {
        self.0.fetch_or(wait_key.bit.get(), Release);
        fence(SeqCst);
    }

    #[inline]
    pub fn wake(&self, eventcount: &EventCount) {
        if self.0.load(Relaxed) != 0
            && let Some(bits) = NonZeroU32::new(self.0.swap(0, Acquire))
        {
            eventcount.0.fetch_add(1, Release);
            futex_wake(&eventcount.0, bits);
        }
    }
}
