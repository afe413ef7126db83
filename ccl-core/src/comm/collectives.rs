//! The lane of collectives: one call at a time, in the order in which they were made.

use super::diagnosis::Watch;
use super::{Comm, Extent, Session, Task, Turn, calls::refusal, extent, request::Outcome, waiter::Waiter};
use crate::executor::{Cursor, Executor, Progress, Schedule};
use crate::flight_recorder::Lane;
use crate::selection::{self, Choice, Method, Problem};
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective, Error, ErrorExt, Op, Result, sync::lock};
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// Each call has one place in the cache, so a hit is one comparison.
const CACHED_SCHEDULES: usize = 64;

pub(super) fn choose(comm: &Comm, call: &Call) -> Choice {
    let count = match call.collective {
        Collective::Allgatherv => call.output_counts.iter().sum::<usize>() / comm.size(),
        Collective::Alltoallv => 0,
        _ => call.count,
    };
    let (collective, bytes, topology) = (call.collective, count * call.dtype.size(), &*comm.topology);
    match *lock(&comm.trial) {
        Some((tried, method)) if tried == collective => Problem { collective, bytes, topology }.by(method),
        _ => selection::choose(collective, bytes, topology, &comm.settings),
    }
}

impl Comm {
    /// For `ccl tune`: runs a collective by this method until the next is tried. All ranks call it between calls.
    pub fn try_method(&self, collective: Collective, method: Method) {
        *lock(&self.trial) = Some((collective, method));
        lock(&self.collectives).schedules.0.fill_with(|| None);
    }
}

/// What a schedule is cached by.
#[derive(Clone, Copy)]
pub(super) struct Key {
    pub collective: Collective,
    signature: Signature,
    /// What tells two operators of one kind apart. The schedule keeps a custom one, and so its address, alive.
    parameter: u64,
}

impl Key {
    #[inline(always)]
    pub fn new(call: &Call, purpose: Purpose) -> Self {
        let parameter = match &call.op {
            Op::PreMulSum(factor) => factor.to_bits(),
            Op::Custom(custom) => Arc::as_ptr(&custom.fold).addr() as u64,
            _ => 0,
        };
        Self { collective: call.collective, signature: Signature::new(call, purpose), parameter }
    }
}

/// What it takes to repeat a call.
pub(super) struct Cached {
    key: Key,
    hash: u64,
    extent: Extent,
    pub schedule: Arc<Schedule>,
}

pub(super) struct Schedules([Option<Box<Cached>>; CACHED_SCHEDULES]);

impl Schedules {
    /// Fails if an argument other than the addresses is bad.
    #[inline(always)]
    pub fn get(&mut self, comm: &Comm, call: &Call, key: Key) -> Result<&Cached> {
        let place = &mut self.0[key.signature.quick_hash() % CACHED_SCHEDULES];
        let ragged = matches!(key.collective, Collective::Allgatherv | Collective::Alltoallv);
        if ragged
            || matches!(place, Some(cached) if (cached.key.signature, cached.key.parameter) != (key.signature, key.parameter))
        {
            *place = None;
        }
        Ok(match place {
            Some(cached) => cached,
            none => none.insert(compile(comm, call, key)?),
        })
    }
}

#[inline(never)]
fn compile(comm: &Comm, call: &Call, key: Key) -> Result<Box<Cached>> {
    let extent = extent(call, comm.rank, comm.size())?;
    let schedule = Arc::new(comm.compile(call)?);
    Ok(Box::new(Cached { key, hash: key.signature.hash(), extent, schedule }))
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
    watch: Watch,
}

impl Collectives {
    pub fn new(executor: Executor) -> Self {
        let schedules = Schedules([const { None }; CACHED_SCHEDULES]);
        Self { executor, schedules, current: None, watch: Watch::new(Lane::Collectives) }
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
        let flight_recorder = comm.flight_recorder();
        let refused = |error| count_refusal(comm, call.collective, error);
        let Cached { schedule, hash, extent, .. } = self.schedules.get(comm, call, key).map_err(refused)?;
        extent.check_addresses(call).map_err(refused)?;
        let mut cursor = Cursor::new(call, flight_recorder.begin(key.signature, *hash));
        let (executor, watch) = (&mut self.executor, &mut self.watch);
        // SAFETY: by the caller's promise; on an error the transport is revoked below.
        let ended = unsafe {
            match executor.begin(schedule, &mut cursor) {
                Ok(true) => Ok(()),
                Ok(false) => run_to_end(comm, executor, watch, schedule, &mut cursor),
                Err(error) => Err(own_fault(comm, error)),
            }
        };
        ended.map(|()| flight_recorder.complete()).map_err(|error| self.fail(comm, error))
    }

    /// Another thread's call got in between.
    #[cold]
    fn finish_current(&mut self, comm: &Comm) -> Result<()> {
        let mut waiter = Waiter::default();
        while self.current.is_some() {
            match self.drive(comm) {
                Turn::Moved => waiter.reset(),
                _ => waiter.pause(comm, Turn::Polling),
            }
        }
        comm.check()
    }

    #[cold]
    fn fail(&mut self, comm: &Comm, error: Error) -> Error {
        let error = comm.fail(error);
        self.executor.transport.cancel();
        self.watch.rest(comm);
        error
    }

    /// Advances the oldest non-blocking call.
    pub fn drive(&mut self, comm: &Comm) -> Turn {
        let (mut queued, stamp) = match self.current.take() {
            Some(current) => current,
            None => {
                let Some(queued) = comm.submitted.pop() else { return Turn::Stuck };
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
        let turn = match progress {
            Ok(Progress::Done) => return self.end(comm, queued, Ok(())),
            Ok(Progress::Paused) => comm.check().map(|()| Turn::Moved),
            Ok(_) if steps != before => Ok(Turn::Moved),
            Ok(progress) => {
                let turn = if matches!(progress, Progress::Waiting(_)) { Turn::Stuck } else { Turn::Polling };
                self.watch.inspect(comm, &self.executor, progress).map(|()| turn)
            }
            Err(error) => Err(error),
        };
        match turn {
            Ok(turn) => {
                self.current = Some((queued, stamp));
                turn
            }
            Err(error) => self.end(comm, queued, Err(error)),
        }
    }

    fn end(&mut self, comm: &Comm, Queued { mut task, outcome, .. }: Queued, result: Result<()>) -> Turn {
        let result = result.map_err(|error| self.fail(comm, error));
        match &result {
            Ok(()) => comm.flight_recorder().complete(),
            Err(error) => task.cancel(error),
        }
        self.watch.rest(comm);
        // A turn without a step is progress too.
        self.executor.steps_done += 1;
        drop(task);
        comm.finish(Lane::Collectives, &outcome, result.map(|()| None));
        Turn::Moved
    }
}

/// Advances a blocking call and waits, by turns.
///
/// # Safety
/// As for [`Executor::advance`].
#[inline(never)]
unsafe fn run_to_end(
    comm: &Comm,
    executor: &mut Executor,
    watch: &mut Watch,
    schedule: &Schedule,
    cursor: &mut Cursor,
) -> Result<()> {
    let (flight_recorder, mut waiter, mut seen) =
        (comm.flight_recorder(), Waiter::default(), executor.steps_done);
    let first_step = seen - cursor.step() as u64;
    loop {
        // SAFETY: by the caller's promise.
        match unsafe { executor.advance(schedule, cursor) }.map_err(|error| own_fault(comm, error))? {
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
                    watch.inspect(comm, executor, progress)?;
                }
                waiter.pause(comm, if comm.topology.is_one_host() { Turn::Stuck } else { Turn::Polling });
            }
        }
    }
    watch.rest(comm);
    Ok(())
}

#[cold]
fn count_refusal(comm: &Comm, collective: Collective, error: Error) -> Error {
    let signature = refusal(collective);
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
