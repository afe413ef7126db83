//! The handle of a non-blocking call.

use super::{Comm, PollStatus, progress};
use crate::sync::Mutex;
use crate::{Result, flight_recorder::Lane};
use std::sync::{Arc, OnceLock, atomic::AtomicU64};

/// How often one test may poll, so that it returns soon however large the call.
const POLLS_IN_A_TEST: usize = 8;

#[derive(Default)]
pub(super) struct Outcome {
    result: OnceLock<Result<Option<usize>>>,
    /// Dropped when the call ends.
    kept: Mutex<Vec<Box<dyn Send>>>,
    /// The number that a send or receive has in the trace.
    pub traced_as: AtomicU64,
}

impl Outcome {
    pub fn set(&self, result: Result<Option<usize>>) {
        self.result.get_or_init(|| result);
        let _kept = std::mem::take(&mut *self.kept.lock());
    }
}

/// Dropping it does not stop the call.
#[derive(Clone)]
pub struct Request(Option<Running>);

#[derive(Clone)]
struct Running {
    comm: Arc<Comm>,
    lane: Lane,
    outcome: Arc<Outcome>,
}

impl Request {
    /// For a call that has succeeded, or needs nothing more of the host.
    pub const ENDED: Self = Self(None);

    pub(super) fn new(comm: Arc<Comm>, lane: Lane) -> (Self, Arc<Outcome>) {
        let outcome = Arc::<Outcome>::default();
        (Self(Some(Running { comm, lane, outcome: outcome.clone() })), outcome)
    }

    /// Whether it is [`ENDED`](Self::ENDED).
    #[inline]
    pub(super) fn is_known_ended(&self) -> bool {
        self.0.is_none()
    }

    /// The result if the call has ended, without advancing it. For a receive it holds the rank that sent.
    #[inline]
    pub fn result(&self) -> Option<Result<Option<usize>>> {
        self.0.as_ref().map_or(Some(Ok(None)), Running::result)
    }

    /// Advances the call as far as is quick, and gives [`result`](Self::result).
    #[inline]
    pub fn test(&self) -> Option<Result<Option<usize>>> {
        self.0.as_ref().map_or(Some(Ok(None)), Running::test)
    }

    /// Inside a custom operator of the communicator this fails, although the call goes on.
    #[inline]
    pub fn wait(&self) -> Result<Option<usize>> {
        self.0.as_ref().map_or(Ok(None), Running::wait)
    }

    /// As [`test`](Self::test), for a future that will then sleep. `Stuck` means that the progress thread does the
    /// rest. Otherwise some communicator advances only on its callers' threads, so the future has to be polled again.
    pub(super) fn advance_for_future(&self) -> Result<PollStatus> {
        let Some(running) = &self.0 else { return Ok(PollStatus::Stuck) };
        let status = running.advance();
        if running.result().is_some() {
            return Ok(PollStatus::Stuck);
        }
        running.comm.check_reentry()?;
        if running.comm.callers_only {
            return Ok(status.max(PollStatus::Polling));
        }
        progress::wake();
        Ok(progress::help())
    }

    /// Drops `value` when the call has ended, on the thread that ends it and maybe under the communicator's locks.
    pub fn keep(&self, value: Box<dyn Send>) {
        let Some(running) = &self.0 else { return };
        let mut kept = running.outcome.kept.lock();
        if running.outcome.result.get().is_none() {
            kept.push(value);
        }
    }
}

impl Running {
    fn result(&self) -> Option<Result<Option<usize>>> {
        self.outcome.result.get().cloned().or_else(|| self.comm.check_owned().err().map(Err))
    }

    /// Gives `Moved` if it achieved something.
    fn advance(&self) -> PollStatus {
        let mut status = PollStatus::Stuck;
        for _ in 0..POLLS_IN_A_TEST {
            if self.result().is_some() {
                break;
            }
            if self.comm.drive(self.lane) != PollStatus::Moved {
                return status.max(progress::help());
            }
            status = PollStatus::Moved;
        }
        status
    }

    fn test(&self) -> Option<Result<Option<usize>>> {
        self.advance();
        self.result()
    }

    fn wait(&self) -> Result<Option<usize>> {
        loop {
            match self.result() {
                Some(result) => return result,
                None => self.comm.check_reentry()?,
            }
            self.comm.drive_until(self.lane, || self.outcome.result.get().is_some());
        }
    }
}
