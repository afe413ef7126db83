//! A caller's queue that is blocked, and the device work that is done meanwhile.

use crate::executor::exit::DriverUser;
use crate::executor::failure::{Holder, Policy};
use crate::executor::timing::Pending;
use crate::{Command, Memory, Place, SideQueue, StreamBlock, driver::monotonic};
use ccl_core::sync::Mutex;
use ccl_core::{Result, comm::Comm, thread};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::Duration;

const ONES_BYTES: usize = 1 << 20;

/// The side queue that a communicator's calls on a device share, and how many submissions it has had.
pub struct Side {
    queue: Mutex<(Box<dyn SideQueue>, u64)>,
    is_holding: AtomicBool,
    /// Calls that have failed, whose queues are still blocked, and whether a thread is seeing to them.
    failed: Mutex<(Vec<Failed>, bool)>,
    policy: Arc<Policy>,
}

impl Holder for Side {
    fn is_holding(&self) -> bool {
        self.is_holding.load(Acquire)
    }

    /// The thread below asks the policy.
    fn release(&self) {}
}

/// What a failed call has to fill, and the buffers that it keeps alive for that.
#[derive(Default)]
pub struct Outputs {
    pub ranges: Vec<(Place, usize)>,
    pub retained: Vec<Arc<dyn Memory>>,
    pub holds: bool,
    pub user: Option<DriverUser>,
}

struct Failed {
    block: Box<dyn StreamBlock>,
    outputs: Outputs,
}

impl Side {
    pub fn new(queue: Box<dyn SideQueue>, policy: &Arc<Policy>) -> Arc<Self> {
        let (is_holding, failed) = Default::default();
        let side =
            Arc::new(Self { queue: Mutex::new((queue, 0)), is_holding, failed, policy: policy.clone() });
        policy.add(Arc::downgrade(&side) as Weak<dyn Holder>);
        side
    }

    /// The queue's earlier work may still write the output, and may take any time, so a thread waits for that.
    fn end_failed(self: &Arc<Self>, call: Failed) {
        let (calls, has_thread) = &mut *self.failed.lock();
        if !*has_thread {
            // The thread may be the last owner of the side queue.
            let (side, user) = (self.clone(), call.outputs.user.clone());
            let serve = move || {
                side.serve_failed();
                drop((side, user));
            };
            *has_thread = thread::spawn("ccl-device-fill", serve).is_ok();
        }
        calls.push(call);
    }

    fn serve_failed(&self) {
        let mut ones = vec![0xffu8; ONES_BYTES];
        let mut calls = Vec::new();
        loop {
            let mut failed = self.failed.lock();
            calls.append(&mut failed.0);
            failed.1 = !calls.is_empty();
            drop(failed);
            if calls.is_empty() {
                return;
            }
            calls.retain_mut(|call| !self.try_end(call, Place::Host(ones.as_mut_ptr())));
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Says whether the queue may go on. A device that fails here runs nothing more either.
    fn try_end(&self, Failed { block, outputs }: &mut Failed, ones: Place) -> bool {
        // Once it is filled, a held call stays out of the driver, which may be shutting down.
        if !outputs.ranges.is_empty() && block.reached() == Ok(false) {
            return false;
        }
        for (place, bytes) in outputs.ranges.drain(..) {
            let (queue, submitted) = &mut *self.queue.lock();
            for offset in (0..bytes).step_by(ONES_BYTES) {
                // SAFETY: the caller's queue has not passed the call, so its output is valid.
                let copied = unsafe { queue.copy(ones, place.at(offset), ONES_BYTES.min(bytes - offset)) };
                *submitted += u64::from(copied.is_ok());
            }
            let _ = queue.finish();
        }
        let is_held = outputs.holds && !self.policy.is_released();
        self.is_holding.fetch_or(is_held, Release);
        !is_held
    }
}

/// Dropping it lets the queue go on. Unless the call has succeeded, its outputs are filled with ones first.
pub struct BlockedQueue {
    block: Option<Box<dyn StreamBlock>>,
    side: Arc<Side>,
    comm: Arc<Comm>,
    outputs: Outputs,
    reached_at: Option<u64>,
    /// For the trace.
    pub timed: Option<Pending>,
    /// The last submission, and the last that is known to have finished.
    last: u64,
    finished: u64,
    pub has_succeeded: bool,
}

impl BlockedQueue {
    pub fn new(block: Box<dyn StreamBlock>, side: &Arc<Side>, comm: &Arc<Comm>, outputs: Outputs) -> Self {
        Self {
            block: Some(block),
            side: side.clone(),
            comm: comm.clone(),
            outputs,
            reached_at: None,
            timed: None,
            last: 0,
            finished: 0,
            has_succeeded: false,
        }
    }

    pub fn reached(&mut self) -> Result<bool> {
        if self.reached_at.is_none() && self.block.as_mut().map_or(Ok(true), |block| block.reached())? {
            self.reached_at = Some(monotonic());
            // What the side queue has done so far is not this call's.
            self.take_span();
        }
        Ok(self.reached_at.is_some())
    }

    fn take_span(&mut self) -> Option<std::ops::Range<u64>> {
        self.timed.as_ref()?;
        self.side.queue.lock().0.take_span()
    }

    /// Numbers the submission, for [`has_finished`](Self::has_finished). Without commands, it is that of those before.
    ///
    /// # Safety
    /// The queue has come to the block, and every operand stays valid until the submission has finished or this is
    /// dropped.
    pub unsafe fn submit(&mut self, commands: &[Command]) -> Result<u64> {
        if !commands.is_empty() {
            let (queue, submitted) = &mut *self.side.queue.lock();
            // SAFETY: by the caller's promise.
            let result = unsafe { queue.submit(commands) };
            // Some of the commands may have started, and have no number to wait for.
            result.inspect_err(|_| drop(queue.finish()))?;
            *submitted += 1;
            self.last = *submitted;
        }
        Ok(self.last)
    }

    pub fn has_finished(&mut self, submission: u64) -> Result<bool> {
        if self.finished < submission {
            let (queue, submitted) = &mut *self.side.queue.lock();
            self.finished = *submitted - queue.pending()? as u64;
        }
        Ok(self.finished >= submission)
    }
}

impl Drop for BlockedQueue {
    fn drop(&mut self) {
        if self.finished < self.last {
            // The call has failed already, and a device that fails too touches nothing more.
            let _ = self.side.queue.lock().0.finish();
        }
        if let (span, Some(timed), Some(reached)) = (self.take_span(), self.timed.take(), self.reached_at) {
            timed.record(reached, span);
        }
        if let Some(block) = self.block.take().filter(|_| !self.has_succeeded) {
            self.side.end_failed(Failed { block, outputs: std::mem::take(&mut self.outputs) });
            if let Err(error) = self.comm.check() {
                self.side.policy.start_watchdog(&error);
            }
        }
    }
}
