//! A caller's queue that stands at a stream block, and the device work that is done meanwhile.

use super::timing::Pending;
use crate::{Command, Queue, StreamBlock, driver::monotonic};
use ccl_core::{Result, error};
use parking_lot::Mutex;
use std::sync::Arc;

/// A side queue that several calls may be using, and how many submissions it has had.
pub struct Side {
    queue: Box<dyn Queue>,
    submitted: u64,
}

impl Side {
    pub fn new(queue: Box<dyn Queue>) -> Self {
        Self { queue, submitted: 0 }
    }

    /// Runs commands to their end, holding up the thread.
    ///
    /// # Safety
    /// Every operand is valid.
    pub unsafe fn run(&mut self, commands: &[Command]) -> Result<()> {
        // SAFETY: by the caller's promise, and the wait outlasts them.
        let result = unsafe { self.queue.submit(commands) }.map(|()| self.submitted += 1);
        self.queue.finish().and(result)
    }
}

/// Dropping it opens the stream block, once no work of ours touches the caller's buffers.
pub struct BlockedQueue {
    block: Box<dyn StreamBlock>,
    /// For a stream block that brings no queue of its own.
    side: Option<Arc<Mutex<Side>>>,
    reached_at: Option<u64>,
    /// For the trace.
    pub timed: Option<Pending>,
    /// The last submission, and the last that is known to have finished.
    last: u64,
    finished: u64,
}

impl BlockedQueue {
    pub fn new(block: Box<dyn StreamBlock>, side: Option<Arc<Mutex<Side>>>) -> Self {
        Self { block, side, reached_at: None, timed: None, last: 0, finished: 0 }
    }

    pub fn reached(&mut self) -> Result<bool> {
        if self.reached_at.is_none() && self.block.reached()? {
            self.reached_at = Some(monotonic());
            // What the side queue has done so far is not this call's.
            self.take_span();
        }
        Ok(self.reached_at.is_some())
    }

    fn take_span(&mut self) -> Option<std::ops::Range<u64>> {
        self.timed.as_ref()?;
        self.with_queue(|queue, _| Ok(queue.take_span())).ok()?
    }

    fn with_queue<T>(&mut self, action: impl FnOnce(&mut dyn Queue, &mut u64) -> Result<T>) -> Result<T> {
        match (&self.side, self.block.queue()) {
            (_, Some(queue)) => action(queue, &mut { self.last }),
            (Some(side), None) => {
                let Side { queue, submitted } = &mut *side.lock();
                action(&mut **queue, submitted)
            }
            (None, None) => Err(error!(Device, "the device has no queue for the call's work")),
        }
    }

    /// Gives a ticket for [`has_finished`](Self::has_finished). Without commands, it is that of those before.
    ///
    /// # Safety
    /// The stream block is reached, and every operand stays valid until the ticket has finished or this is dropped.
    pub unsafe fn submit(&mut self, commands: &[Command]) -> Result<u64> {
        if !commands.is_empty() {
            self.last = self.with_queue(|queue, submitted| {
                // SAFETY: by the caller's promise.
                let result = unsafe { queue.submit(commands) };
                // Some of the commands may have started, and have no ticket to wait for.
                result.inspect_err(|_| drop(queue.finish()))?;
                *submitted += 1;
                Ok(*submitted)
            })?;
        }
        Ok(self.last)
    }

    pub fn has_finished(&mut self, ticket: u64) -> Result<bool> {
        if self.finished < ticket {
            self.finished = self.with_queue(|queue, submitted| Ok(*submitted - queue.pending()? as u64))?;
        }
        Ok(self.finished >= ticket)
    }
}

impl Drop for BlockedQueue {
    fn drop(&mut self) {
        if self.finished < self.last {
            // The call has failed already, and a device that fails too touches nothing more.
            let _ = self.with_queue(|queue, _| queue.finish());
        }
        if let (span, Some(timed), Some(reached)) = (self.take_span(), self.timed.take(), self.reached_at) {
            timed.record(reached, span);
        }
    }
}
