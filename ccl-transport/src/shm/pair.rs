//! The queues to one peer alone, for a small call that has no other. Nothing has to be looked up.

use super::link::Link;
use ccl_core::transport::{Message, Transport};
use ccl_core::{Result, error, eventcount::before_waking};
use std::ptr::NonNull;

/// Every `peer` stands for the link's.
pub struct Pair<'a> {
    pub link: &'a mut Link,
    /// The peer may have something to wake up for.
    pub touched: bool,
}

// SAFETY: rooms and messages lie in memory that it holds until they are committed or released.
unsafe impl Transport for Pair<'_> {
    /// Slots that have to grow are left to the whole transport.
    #[inline(always)]
    fn reserve(&mut self, _: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        Ok(self.link.reserve(len, false).filter(|_| !self.link.lacks_pages(len)))
    }

    #[inline(always)]
    fn commit(&mut self, _: usize, len: usize, stamp: u64) -> Result<()> {
        self.link.commit(len, stamp);
        self.touched = true;
        Ok(())
    }

    #[inline(always)]
    fn peek(&mut self, _: usize) -> Result<Option<Message>> {
        Ok(self.link.peek())
    }

    #[inline(always)]
    fn release(&mut self, _: usize) -> Result<()> {
        self.touched |= self.link.release();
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
