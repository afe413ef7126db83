//! Non-blocking calls that have not ended, and who drives them.

use super::{Comm, PollStatus, progress, request, waiter};
use crate::{ErrorExt, Result, eventcount::before_waking, flight_recorder::Lane};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

#[derive(Default)]
pub(super) struct Pending {
    /// Non-blocking calls that have not ended.
    pub pending: AtomicUsize,
    /// Callers that are driving them, for whom the progress thread stands back.
    pub waiters: AtomicUsize,
}

impl Comm {
    pub(super) fn has_pending(&self) -> bool {
        self.pending_queues.iter().any(|pending| pending.pending.load(SeqCst) > 0)
    }

    /// Leaves whatever is unfinished to the progress thread.
    pub(super) fn register(self: &Arc<Self>, urgent: bool) {
        if self.has_pending()
            && let Err(error) = progress::register(self, urgent)
        {
            self.fail(error.blaming(self.rank));
            self.drain();
        }
    }

    /// Advances a lane's non-blocking calls a little, unless another thread is doing so.
    pub(super) fn drive(&self, lane: Lane) -> PollStatus {
        let status = match lane {
            Lane::Collectives => self.collectives.try_lock().map(|mut collectives| collectives.drive(self)),
            Lane::PointToPoint => {
                let progress_hooks = self.progress_hooks.drive(self);
                self.end_further_channels_if_failed();
                let transfers = self.point_to_point.try_lock().map(|mut transfers| transfers.drive(self));
                Some(progress_hooks.max(transfers.unwrap_or(PollStatus::Polling)))
            }
        };
        match status {
            Some(PollStatus::Stuck) => self.waiting_status(),
            // Whoever holds the lock may leave with work undone, and notifies no eventcount of that.
            status => status.unwrap_or(PollStatus::Polling),
        }
    }

    pub(super) fn drive_until(&self, lane: Lane, finished: impl Fn() -> bool) {
        let (pending, mut waiter) = (self.pending(lane), waiter::Waiter::default());
        pending.waiters.fetch_add(1, SeqCst);
        while !finished() {
            match self.drive(lane) {
                PollStatus::Moved => waiter.reset(),
                _ if finished() => break,
                status => waiter.pause(self, status),
            }
        }
        pending.waiters.fetch_sub(1, SeqCst);
        if pending.pending.load(SeqCst) > 0 {
            progress::wake();
        }
    }

    /// Ends a non-blocking call.
    pub(super) fn finish(&self, lane: Lane, outcome: &request::Outcome, result: Result<Option<usize>>) {
        if let Some(tracer) = &self.tracer {
            tracer.done(outcome.traced_as.load(Relaxed), &result);
        }
        // In this order, whoever sees the request end may drop the communicator without aborting it.
        self.pending(lane).pending.fetch_sub(1, SeqCst);
        outcome.set(result);
        before_waking();
        self.flight_recorder().flags.sleepers.wake(self.eventcount);
    }
}
