//! The handle of a non-blocking call.

use super::{Comm, Turn, progress};
use crate::{Result, flight_recorder::Lane, sync::lock};
use std::sync::{Arc, Mutex, OnceLock, atomic::AtomicU64};

/// How many turns one test may take, so that it returns soon however large the call.
const TURNS_IN_A_TEST: usize = 8;

#[derive(Default)]
pub(super) struct Outcome {
    result: OnceLock<Result<Option<usize>>>,
    kept: Mutex<Option<Box<dyn Send>>>,
    /// The number that a send or receive has in the trace.
    pub traced_as: AtomicU64,
}

impl Outcome {
    pub fn set(&self, result: Result<Option<usize>>) {
        self.result.get_or_init(|| result);
    }
}

/// Dropping it does not stop the call.
#[derive(Clone)]
pub struct Request {
    comm: Arc<Comm>,
    lane: Lane,
    outcome: Arc<Outcome>,
}

impl Request {
    pub(super) fn new(comm: Arc<Comm>, lane: Lane) -> Self {
        Self { comm, lane, outcome: Arc::default() }
    }

    /// For a call that needs nothing more of the host.
    pub fn ended(comm: &Arc<Comm>) -> Self {
        let request = Self::new(comm.clone(), Lane::PointToPoint);
        request.outcome.set(Ok(None));
        request
    }

    pub(super) fn outcome(&self) -> Arc<Outcome> {
        self.outcome.clone()
    }

    /// The result if the call has ended, without advancing it. For a receive it holds the rank that sent.
    pub fn result(&self) -> Option<Result<Option<usize>>> {
        self.outcome.result.get().cloned().or_else(|| self.comm.check_owned().err().map(Err))
    }

    /// Advances the call as far as is quick, and gives [`result`](Self::result).
    pub fn test(&self) -> Option<Result<Option<usize>>> {
        for _ in 0..TURNS_IN_A_TEST {
            if self.result().is_some() {
                break;
            }
            if self.comm.drive(self.lane) != Turn::Moved {
                progress::help();
                break;
            }
        }
        self.result()
    }

    /// Inside a custom operator of the communicator this fails, although the call goes on.
    pub fn wait(&self) -> Result<Option<usize>> {
        loop {
            match self.result() {
                Some(result) => return result,
                None => self.comm.check_reentry()?,
            }
            self.comm.drive_until(self.lane, || self.outcome.result.get().is_some());
        }
    }

    /// Keeps `buffer` alive until the call has ended.
    pub fn keep(&self, buffer: Box<dyn Send>) {
        if self.result().is_none() {
            *lock(&self.outcome.kept) = Some(buffer);
        }
    }
}
