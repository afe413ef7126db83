//! The host's end of a FIFO between a kernel and the proxy.

use crate::executor::direct::control::words_at;
use crate::program::{FIFO_BYTES, Fifo, SLOTS};
use std::sync::atomic::{AtomicU64, Ordering::*};

/// Words of a FIFO's end, as in the kernel.
const CREDIT: usize = 8;
pub const SENT: usize = 16;
pub const RECEIVED: usize = 17;

/// One channel of a FIFO, from the host's side. The numbers of messages wrap.
#[derive(Clone, Copy)]
pub struct HostEnd {
    own: &'static [AtomicU64],
    kernel: &'static [AtomicU64],
}

impl HostEnd {
    /// # Safety
    /// Both ends are pinned memory that outlives the result.
    pub unsafe fn new(fifo: &Fifo, channel: usize) -> Self {
        // SAFETY: by the caller's promise.
        let end = |start: u64| unsafe { words_at(start + (channel * FIFO_BYTES) as u64, FIFO_BYTES / 8) };
        Self { own: end(fifo.theirs), kernel: end(fifo.own) }
    }

    pub fn count(self, word: usize) -> u32 {
        self.own[word].load(Acquire) as u32
    }

    pub fn has_arrived(self, number: u32) -> bool {
        self.count(number as usize % SLOTS) == number.wrapping_add(1)
    }

    /// Gives the slot of the oldest message back to the kernel.
    pub fn release(self) {
        let count = self.count(RECEIVED).wrapping_add(1).into();
        self.own[RECEIVED].store(count, Relaxed);
        self.kernel[CREDIT].store(count, Release);
    }

    /// How many of our messages the kernel has yet to take.
    pub fn unread(self) -> usize {
        self.count(SENT).wrapping_sub(self.count(CREDIT)) as usize
    }

    pub fn publish(self, stamp: u32) {
        let number = self.count(SENT);
        let count = u64::from(number.wrapping_add(1));
        self.own[SENT].store(count, Relaxed);
        self.kernel[number as usize % SLOTS].store(u64::from(stamp) << 32 | count, Release);
    }
}
