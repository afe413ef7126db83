//! The lane of collectives: one call at a time, in the order in which they were made.

use super::cache::{Cached, Key, Schedules};
use super::diagnosis::Watchdog;
use super::task::{Begun, Run};
use super::{Comm, PollStatus, Request, Session, Task, request::Outcome, waiter::Waiter};
use crate::executor::{Cursor, Executor, Progress, Schedule};
use crate::flight_recorder::Lane;
use crate::selection::Method;
use crate::signature::Signature;
use crate::transport::Buffers;
use crate::{Call, Collective, Error, ErrorExt, Result};
use std::sync::{Arc, atomic::Ordering::*};

impl Comm {
    /// For `ccl tune`: runs a collective by this method until the next is tried. All ranks call it between calls.
    pub fn try_method(&self, collective: Collective, method: Method) {
        *self.trial.lock() = Some((collective, method));
        self.forget_schedules();
    }

    pub(super) fn forget_schedules(&self) {
        self.collectives.lock().schedules = Schedules::EMPTY;
    }
}

pub(super) struct Queued {
    pub signature: Signature,
    pub task: Box<dyn Task>,
    pub outcome: Arc<Outcome>,
}

pub(super) struct Collectives {
    executor: Executor,
    schedules: Schedules,
    /// The non-blocking call whose turn it is, and its stamp.
    current: Option<(Queued, u64)>,
    watchdog: Watchdog,
}

impl Collectives {
    pub fn new(executor: Executor) -> Self {
        Self {
            executor,
            schedules: Schedules::EMPTY,
            current: None,
            watchdog: Watchdog::new(Lane::Collectives),
        }
    }

    /// A blocking call. With a cached schedule this allocates nothing.
    ///
    /// # Safety
    /// As for [`Comm::run`].
    #[inline(always)]
    pub unsafe fn run(&mut self, comm: &Comm, call: &Call, key: Key) -> Result<()> {
        if self.current.is_some() {
            self.finish_current(comm)?;
        }
        let cached = checked_schedule(&mut self.schedules, comm, call, key)?;
        let flight_recorder = comm.flight_recorder();
        let buffers = Buffers::of(call, flight_recorder.begin(cached.key.signature, cached.hash));
        let (executor, watchdog) = (&mut self.executor, &mut self.watchdog);
        // SAFETY: by the caller's promise; on an error the executor is cancelled below.
        let ended = unsafe {
            match executor.begin(&cached.schedule, buffers) {
                Ok(None) => Ok(()),
                Ok(Some(cursor)) => run_to_end(comm, executor, watchdog, &cached.schedule, cursor),
                Err(error) => Err(own_fault(comm, error)),
            }
        };
        ended.map(|()| flight_recorder.complete()).map_err(|error| self.fail(comm, error))
    }

    /// Starts a call by its fast path, so that one whose peers are on time ends here, and allocates nothing.
    /// `None` if it has no fast path, or has to wait for its turn.
    ///
    /// # Safety
    /// As for [`Comm::start`].
    #[inline(always)]
    pub unsafe fn start(&mut self, comm: &Arc<Comm>, call: &Call, key: Key) -> Result<Option<Request>> {
        if self.current.is_some() {
            return Ok(None);
        }
        let cached = checked_schedule(&mut self.schedules, comm, call, key)?;
        if !cached.schedule.has_fast_path() {
            return Ok(None);
        }
        let signature = cached.key.signature;
        let stamp = comm.flight_recorder().begin(signature, cached.hash);
        // SAFETY: by the caller's promise.
        let begun = unsafe { self.executor.begin(&cached.schedule, Buffers::of(call, stamp)) };
        let Some(rest) = begun.transpose() else {
            comm.flight_recorder().complete();
            return Ok(Some(Request::ENDED));
        };
        // SAFETY: by the caller's promise.
        let task = unsafe { Begun::new(rest.map(|cursor| Run::new(cached.schedule.clone(), cursor))) };
        let (request, outcome) = Request::new(comm.clone(), Lane::Collectives);
        comm.pending(Lane::Collectives).pending.fetch_add(1, SeqCst);
        self.current = Some((Queued { signature, task: Box::new(task), outcome }, stamp));
        Ok(Some(request))
    }

    /// Another thread's call got in between.
    #[cold]
    fn finish_current(&mut self, comm: &Comm) -> Result<()> {
        let mut waiter = Waiter::default();
        while self.current.is_some() {
            match self.drive(comm) {
                PollStatus::Moved => waiter.reset(),
                _ => waiter.pause(comm, PollStatus::Polling),
            }
        }
        comm.check()
    }

    #[cold]
    fn fail(&mut self, comm: &Comm, error: Error) -> Error {
        let error = comm.fail(error);
        self.executor.cancel();
        self.watchdog.reset(comm);
        error
    }

    /// Advances the oldest non-blocking call.
    pub fn drive(&mut self, comm: &Comm) -> PollStatus {
        let (mut queued, stamp) = match self.current.take() {
            Some(current) => current,
            None => {
                let Some(queued) = comm.submitted.pop() else { return PollStatus::Stuck };
                if let Err(error) = comm.check() {
                    return self.end(comm, queued, Err(error));
                }
                comm.flight_recorder().note_match_id(queued.task.match_id());
                let stamp = comm.flight_recorder().begin(queued.signature, queued.signature.hash());
                (queued, stamp)
            }
        };
        let before = self.executor.steps_done;
        let mut session =
            Session { comm, executor: &mut self.executor, schedules: &mut self.schedules, stamp };
        let progress = queued.task.advance(&mut session).map_err(|error| own_fault(comm, error));
        let steps = self.executor.steps_done;
        let status = match progress {
            Ok(Progress::Done) => return self.end(comm, queued, Ok(())),
            Ok(Progress::Paused) => comm.check().map(|()| PollStatus::Moved),
            Ok(_) if steps != before => Ok(PollStatus::Moved),
            Ok(progress) => {
                let status = if matches!(progress, Progress::Waiting(_)) {
                    PollStatus::Stuck
                } else {
                    PollStatus::Polling
                };
                self.watchdog.inspect(comm, &self.executor, progress).map(|()| status)
            }
            Err(error) => Err(error),
        };
        match status {
            Ok(status) => {
                self.current = Some((queued, stamp));
                status
            }
            Err(error) => self.end(comm, queued, Err(error)),
        }
    }

    fn end(
        &mut self,
        comm: &Comm,
        Queued { mut task, outcome, .. }: Queued,
        result: Result<()>,
    ) -> PollStatus {
        let result = result.map_err(|error| self.fail(comm, error));
        match &result {
            Ok(()) => comm.flight_recorder().complete(),
            Err(error) => task.cancel(error),
        }
        self.watchdog.reset(comm);
        // A call without a step is progress too.
        self.executor.steps_done += 1;
        drop(task);
        comm.finish(Lane::Collectives, &outcome, result.map(|()| None));
        PollStatus::Moved
    }
}

/// A call with a bad argument is counted, and refused.
#[inline(always)]
fn checked_schedule<'a>(
    schedules: &'a mut Schedules,
    comm: &Comm,
    call: &Call,
    key: Key,
) -> Result<&'a Cached> {
    let collective = call.collective;
    let refused = |error| count_refusal(comm, collective, error);
    let cached = schedules.get(comm, call, key).map_err(refused)?;
    cached.extent.check_addresses(call).map_err(refused)?;
    Ok(cached)
}

/// Advances a blocking call and waits, by turns.
///
/// # Safety
/// As for [`Executor::advance`].
#[inline(never)]
unsafe fn run_to_end(
    comm: &Comm,
    executor: &mut Executor,
    watchdog: &mut Watchdog,
    schedule: &Arc<Schedule>,
    mut cursor: Cursor,
) -> Result<()> {
    let (flight_recorder, mut waiter, mut seen) =
        (comm.flight_recorder(), Waiter::default(), executor.steps_done);
    let first_step = seen - cursor.step() as u64;
    loop {
        // SAFETY: by the caller's promise.
        match unsafe { executor.advance(schedule, &mut cursor) }.map_err(|error| own_fault(comm, error))? {
            Progress::Done => break,
            Progress::Paused => {}
            progress => {
                let steps = executor.steps_done;
                if std::mem::replace(&mut seen, steps) != steps {
                    waiter.reset();
                }
                if waiter.is_fresh() {
                    flight_recorder
                        .position
                        .store(flight_recorder.started() << 24 | (steps - first_step) & 0xff_ffff, Relaxed);
                }
                if !waiter.is_spinning() {
                    watchdog.inspect(comm, executor, progress)?;
                }
                waiter.awaited = if let Progress::Waiting(peer) = progress { Some(peer) } else { None };
                waiter.pause(comm, comm.waiting_status());
            }
        }
    }
    watchdog.reset(comm);
    Ok(())
}

#[cold]
fn count_refusal(comm: &Comm, collective: Collective, error: Error) -> Error {
    let signature = Signature::refused(collective);
    comm.refusals.fetch_add(1, Relaxed);
    comm.flight_recorder().begin(signature, signature.hash());
    comm.flight_recorder().complete();
    error.within(collective)
}

/// Words an error from this rank's transport, operator or device so that the other ranks can place it.
#[cold]
fn own_fault(comm: &Comm, error: Error) -> Error {
    let (name, number, rank) =
        (comm.flight_recorder().current().name(), comm.flight_recorder().started(), comm.rank);
    match error.rank() {
        Some(_) => error.within(format_args!("{name} #{number}")),
        None => error
            .within(format_args!("{name} #{number} on rank {rank} ({})", comm.membership.identity(rank)))
            .blaming(rank),
    }
}
