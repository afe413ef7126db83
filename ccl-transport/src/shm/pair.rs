//! The queues to one peer alone, for a small call that has no other. Nothing has to be looked up.

use super::link::Link;
use ccl_core::transport::{Buffers, FastPath, Message, Transport};
use ccl_core::{Result, error, eventcount::before_waking};
use std::ptr::NonNull;

/// Every `peer` stands for the link's. With `SHORT`, every message shares its header's line, and any other is left
/// to the whole transport.
pub struct Pair<'a, const SHORT: bool> {
    link: &'a mut Link,
    /// The peer may have something to wake up for.
    touched: bool,
}

/// # Safety
/// As for [`FastPath::run`], and `link` leads to the path's only peer.
#[inline(never)]
pub unsafe fn run<const SHORT: bool>(
    link: &mut Link,
    path: &FastPath,
    buffers: Buffers,
    spin_count: u32,
) -> Result<usize> {
    // SAFETY: by the caller's promise.
    unsafe { path.run::<true>(&mut Pair::<SHORT> { link, touched: false }, buffers, spin_count) }
}

// SAFETY: rooms and messages lie in memory that it holds until they are committed or released.
unsafe impl<const SHORT: bool> Transport for Pair<'_, SHORT> {
    /// Slots that have to grow are left to the whole transport.
    #[inline(always)]
    fn reserve(&mut self, _: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        if SHORT {
            return Ok(self.link.reserve_short());
        }
        Ok(self.link.reserve(len, false).filter(|_| !self.link.lacks_pages(len)))
    }

    #[inline(always)]
    fn commit(&mut self, _: usize, len: usize, stamp: u64) -> Result<()> {
        if SHORT {
            self.link.commit_short(len, stamp)
        } else {
            self.link.commit(len, stamp)
        }
        self.touched = true;
        Ok(())
    }

    #[inline(always)]
    fn peek(&mut self, _: usize) -> Result<Option<Message>> {
        Ok(if SHORT { self.link.peek_short() } else { self.link.peek() })
    }

    #[inline(always)]
    fn release(&mut self, _: usize) -> Result<()> {
        self.touched |= if SHORT { self.link.release_short() } else { self.link.release() };
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<usize>> {
        if std::mem::take(&mut self.touched) {
            before_waking();
            self.link.wake();
        }
        Ok(None)
    }

    fn any_waiting(&mut self, _: usize) -> Result<Option<usize>> {
        Err(error!(Unsupported, "a pair has no other source"))
    }
}
