//! Sleeping until another thread or process has something for us.

mod protocol;

pub use protocol::{EventCount, Sleepers, WaitKey, before_waking};

/// What the protocol runs on. The model checker swaps this module for its own.
mod platform {
    use rustix::thread::futex::{self, Flags};
    use rustix::time::{ClockId, Timespec, clock_gettime};
    use std::{num::NonZeroU32, time::Duration};

    pub use std::sync::atomic::{AtomicU32, fence};

    /// Returns early on a signal too; callers look again anyway.
    pub fn futex_wait(word: &AtomicU32, expected: u32, bits: NonZeroU32, limit: Duration) {
        let until = Timespec::try_from(limit)
            .ok()
            .and_then(|limit| clock_gettime(ClockId::Monotonic).checked_add(limit));
        let _ = futex::wait_bitset(word, Flags::empty(), expected, until.as_ref(), bits);
    }

    pub fn futex_wake(word: &AtomicU32, bits: NonZeroU32) {
        let _ = futex::wake_bitset(word, Flags::empty(), i32::MAX as u32, bits);
    }
}
