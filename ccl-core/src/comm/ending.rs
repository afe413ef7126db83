//! How a communicator ends: by a failure, an abort or a rank's leaving.

use super::{Comm, LANES, Tracer, report};
use crate::{Error, ErrorExt, ErrorKind, Result, error, log};
use std::sync::{Arc, atomic::Ordering::*};

/// Ends the error that [`Comm::abort_on_request`] gives. The words are all that reaches the other ranks.
const REQUESTED_ABORT: &str = "aborted the communicator";

impl Comm {
    #[inline]
    pub fn check_owned(&self) -> Result<()> {
        if self.made_in.is_inherited() {
            return Err(error!(
                InvalidUsage,
                "this communicator belongs to the parent of a fork; a child makes its own"
            ));
        }
        Ok(())
    }

    /// The error that has ended this communicator, if one has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_owned()?;
        if self.flight_recorder().flags.abort_flag.load(Acquire) { self.adopt_failure() } else { Ok(()) }
    }

    #[cold]
    fn adopt_failure(&self) -> Result<()> {
        match self.failure.get().cloned().or_else(|| self.membership.failure()) {
            Some(error) => Err(self.record_failure(error)),
            None => Ok(()),
        }
    }

    /// Ends the communicator on all ranks, and gives the error that did: an earlier one, if there is one.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if let Err(inherited) = self.check_owned() {
            return inherited;
        }
        let first = self.failure.get_or_init(|| {
            self.membership.revoke(&error);
            self.announce(self.membership.failure().unwrap_or(error))
        });
        first.clone()
    }

    fn record_failure(&self, error: Error) -> Error {
        self.failure.get_or_init(|| self.announce(error)).clone()
    }

    /// Callers often drop return codes, so a failure is also printed, once, with the flight record.
    fn announce(&self, error: Error) -> Error {
        self.tracer.iter().for_each(|tracer| tracer.failure(&error));
        let asked_for = error.kind() == ErrorKind::Aborted
            && (error.rank() == Some(self.rank) || error.to_string().ends_with(REQUESTED_ABORT));
        let level = if asked_for { log::Level::Info } else { log::Level::Error };
        let record = report::last_calls(&self.flight_recorder().snapshot());
        log::line(level, format_args!("rank {}: {error}{record}", self.rank));
        error
    }

    /// Ends every wait on every rank. `why` finishes the sentence "rank N ...".
    pub fn abort(&self, why: &str) {
        if self.check_owned().is_ok() {
            let (rank, who) = (self.rank, self.membership.identity(self.rank));
            self.fail(error!(Aborted, "rank {rank} ({who}) {why}").blaming(rank));
        }
    }

    /// The program's own abort, which no rank prints.
    pub fn abort_on_request(&self) {
        self.abort(REQUESTED_ABORT);
    }

    /// The number of the last collective that this rank completed.
    pub fn completed(&self) -> Result<u64> {
        self.check_owned().map(|()| self.flight_recorder().completed())
    }

    /// After a failure: returns once no call touches its buffers any more.
    pub fn drain(&self) {
        if self.check_owned().and(self.check_reentry()).is_ok() {
            LANES
                .into_iter()
                .for_each(|lane| self.drive_until(lane, || self.pending(lane).pending.load(Acquire) == 0));
        }
    }

    /// Gives the communicator up, without waiting for any other rank.
    pub fn leave(self: &Arc<Self>) {
        if self.made_in.is_inherited() {
            // Its locks and threads are the parent's.
            return std::mem::forget(self.clone());
        }
        if self.has_pending() {
            self.abort("dropped the communicator while its calls were running");
            self.drain();
        }
        self.tracer.iter().for_each(Tracer::leave);
        self.has_left.store(true, Relaxed);
        self.membership.leave();
        report::unregister(self);
    }
}
