//! A communicator's engine: it orders calls, drives them, waits, and finds out why a wait does not end.

mod collectives;
mod diagnosis;
mod errand;
mod group;
mod point_to_point;
mod progress;
mod report;
mod request;
mod task;
mod validate;
mod waiter;

pub use errand::{Errand, Stall};
pub use group::Group;
pub use point_to_point::Ring;
pub use report::{live, report};
pub use request::Request;
pub use task::{OwnedCall, Run, Session, Task};
pub use validate::{Extent, extent};
pub use waiter::{check_interrupt, set_interrupt_check};

use crate::bell::{Bell, before_waking};
use crate::executor::{Crew, Executor, Program};
use crate::journal::{Journal, Lane};
use crate::signature::{Purpose, Signature};
use crate::sync::{lock, try_lock};
use crate::trace::{Announcement, Seat, Tracer};
use crate::transport::Transport;
use crate::{
    Call, Collective, Error, ErrorKind, Result, Settings, Topology, error, fork::Generation, log,
    roster::Roster,
};
use collectives::{Collectives, Key, Queued};
use crossbeam_queue::SegQueue;
use point_to_point::PointToPoint;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

const LANES: [Lane; 2] = [Lane::Collectives, Lane::PointToPoint];

/// A non-blocking call up to this size takes its first steps at once, as that costs less than waking a thread.
const EAGER_BYTES: usize = 32 << 10;

/// What a communicator is made of.
pub struct Parts {
    /// The same on all ranks, and different for each communicator.
    pub id: u64,
    pub rank: usize,
    pub topology: Arc<Topology>,
    pub settings: Arc<Settings>,
    pub roster: Arc<dyn Roster>,
    pub bell: &'static Bell,
    pub collectives: Box<dyn Transport>,
    pub point_to_point: Box<dyn Transport>,
    pub crew: Option<Arc<Crew>>,
    /// The host has more ranks than cores for them.
    pub crowded: bool,
    /// No thread of ours may use the transports.
    pub callers_only: bool,
    pub seat: Seat,
}

/// What one attempt to advance a lane's non-blocking calls achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// Nothing, and the bell will ring when there is more.
    Stuck,
    /// Nothing, and only asking again will tell.
    Polling,
    Moved,
}

#[derive(Default)]
struct Backlog {
    /// Non-blocking calls that have not ended.
    pending: AtomicUsize,
    /// Callers that are driving them, for whom the progress thread stands back.
    waiters: AtomicUsize,
}

pub struct Comm {
    pub id: u64,
    pub rank: usize,
    pub topology: Arc<Topology>,
    pub settings: Arc<Settings>,
    pub roster: Arc<dyn Roster>,
    journal: NonNull<Journal>,
    bell: &'static Bell,
    made_in: Generation,
    crowded: bool,
    pub callers_only: bool,
    pub tracer: Option<Tracer>,
    /// In milliseconds; 0 is never.
    timeout: AtomicU64,
    failure: OnceLock<Error>,
    /// What runs in place of selection's choice.
    trial: Mutex<Option<(Collective, crate::selection::Method)>>,
    collectives: Mutex<Collectives>,
    /// Collectives that wait for their turn. It is apart from the lock, which a large call holds for long.
    inbox: SegQueue<Queued>,
    point_to_point: Mutex<PointToPoint>,
    errands: errand::Errands,
    backlogs: [Backlog; 2],
    /// Whether the progress thread knows of this communicator.
    enlisted: AtomicBool,
}

// SAFETY: the only pointer is to the journal, which is all atomics and lives as long as `roster`.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    pub fn new(parts: Parts) -> Result<Arc<Self>> {
        let (tracer, parts) = Tracer::new(parts);
        let Parts { id, rank, topology, settings, roster, bell, crowded, callers_only, .. } = parts;
        let journal =
            roster.journal(rank).ok_or_else(|| error!(Startup, "rank {rank} has no journal"))?.into();
        let spins = !crowded && topology.is_one_host();
        let comm = Arc::new(Self {
            collectives: Mutex::new(Collectives::new(Executor::new(parts.collectives, parts.crew, spins))),
            point_to_point: Mutex::new(PointToPoint::new(parts.point_to_point)),
            id,
            rank,
            topology,
            settings,
            roster,
            journal,
            bell,
            made_in: Generation::current(),
            crowded,
            callers_only,
            tracer,
            timeout: AtomicU64::new(0),
            failure: OnceLock::new(),
            trial: Mutex::default(),
            inbox: SegQueue::new(),
            errands: Default::default(),
            backlogs: Default::default(),
            enlisted: AtomicBool::new(false),
        });
        comm.set_timeout(comm.settings.timeout);
        report::register(&comm);
        Ok(comm)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// Not for an inherited communicator, whose shared memory the child does not have.
    #[inline]
    fn journal(&self) -> &Journal {
        // SAFETY: `roster` keeps it alive.
        unsafe { self.journal.as_ref() }
    }

    #[inline]
    fn backlog(&self, lane: Lane) -> &Backlog {
        &self.backlogs[lane as usize]
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.timeout.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let millis = timeout.map_or(0, |timeout| timeout.as_micros().div_ceil(1000));
        self.timeout.store(millis.try_into().unwrap_or(0), Relaxed);
    }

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
        if self.journal().door.alarm.load(Acquire) { self.adopt_failure() } else { Ok(()) }
    }

    #[cold]
    fn adopt_failure(&self) -> Result<()> {
        match self.failure.get().cloned().or_else(|| self.roster.failure()) {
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
            self.roster.spread(&error);
            self.announce(self.roster.failure().unwrap_or(error))
        });
        first.clone()
    }

    fn record_failure(&self, error: Error) -> Error {
        self.failure.get_or_init(|| self.announce(error)).clone()
    }

    /// Callers often drop return codes, so a failure is also printed, once, with the flight record.
    fn announce(&self, error: Error) -> Error {
        self.tracer.iter().for_each(|tracer| tracer.failure(&error));
        let asked_for = error.kind() == ErrorKind::Aborted && error.rank() == Some(self.rank);
        let level = if asked_for { log::Level::Info } else { log::Level::Error };
        let record = report::last_calls(&self.journal().snapshot());
        log::line(level, format_args!("rank {}: {error}{record}", self.rank));
        error
    }

    /// Ends every wait on every rank. `why` finishes the sentence "rank N ...".
    pub fn abort(&self, why: &str) {
        if self.check_owned().is_ok() {
            let (rank, who) = (self.rank, self.roster.identity(self.rank));
            self.fail(error!(Aborted, "rank {rank} ({who}) {why}").blaming(rank));
        }
    }

    /// The number of the last collective that this rank completed.
    pub fn completed(&self) -> Result<u64> {
        self.check_owned().map(|()| self.journal().completed())
    }

    /// After a failure: returns once no call touches its buffers any more.
    pub fn drain(&self) {
        if self.check_owned().is_ok() {
            LANES
                .into_iter()
                .for_each(|lane| self.drive_until(lane, || self.backlog(lane).pending.load(Acquire) == 0));
        }
    }

    /// Gives the communicator up, without waiting for any other rank.
    pub fn leave(self: &Arc<Self>) {
        if self.made_in.is_inherited() {
            // Its locks and threads are the parent's.
            return std::mem::forget(self.clone());
        }
        if self.has_backlog() {
            self.abort("dropped the communicator while its calls were running");
            self.drain();
        }
        self.tracer.iter().for_each(Tracer::leave);
        self.roster.leave();
        report::unregister(self);
    }

    /// Runs a call to its end on the caller's thread. For a receive, gives the rank that sent.
    ///
    /// # Safety
    /// The call's buffers are valid for its counts, and nothing else writes them meanwhile.
    #[inline(always)]
    pub unsafe fn run(self: &Arc<Self>, call: &Call, purpose: Purpose) -> Result<Option<usize>> {
        // First, while the compiler still knows what the caller put into the call.
        let key = Key::new(call, purpose);
        self.check()?;
        let is_queued = self.backlog(Lane::Collectives).pending.load(Acquire) > 0;
        // SAFETY: by the caller's promise.
        unsafe {
            if key.collective.is_point_to_point() || is_queued || self.tracer.is_some() {
                return self.run_any(call, purpose);
            }
            lock(&self.collectives).run(self, call, key).map(|()| None)
        }
    }

    /// What [`run`](Self::run) keeps out of its callers' code.
    #[inline(never)]
    unsafe fn run_any(self: &Arc<Self>, call: &Call, purpose: Purpose) -> Result<Option<usize>> {
        if call.collective.is_point_to_point() {
            let _announcement = self.announce_call(call);
            // SAFETY: by the caller's promise, and the wait outlasts the call.
            return unsafe { self.post(call, None) }?.wait();
        }
        let is_next = || self.backlog(Lane::Collectives).pending.load(Acquire) == 0;
        if !is_next() {
            self.drive_until(Lane::Collectives, is_next);
            self.check()?;
        }
        let mut collectives = lock(&self.collectives);
        // SAFETY: by the caller's promise.
        let mut run = || unsafe { collectives.run(self, call, Key::new(call, purpose)) };
        match &self.tracer {
            Some(tracer) => tracer.around(self, call, purpose, run),
            None => run(),
        }
        .map(|()| None)
    }

    /// Starts a call. A bad argument is refused here, and other errors come from the request.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the request has ended or this communicator has been left.
    pub unsafe fn start(self: &Arc<Self>, call: &Call) -> Result<Request> {
        self.check()?;
        let _announcement = self.announce_call(call);
        if call.collective.is_point_to_point() {
            // SAFETY: by the caller's promise.
            let request = unsafe { self.post(call, None) }?;
            self.drive(Lane::PointToPoint);
            self.hand_over(call.count.saturating_mul(call.dtype.size()) > EAGER_BYTES);
            return Ok(request);
        }
        let bytes = self.validate(call).map_err(|error| self.refuse(call.collective, error))?.larger();
        // SAFETY: by the caller's promise.
        let task = unsafe { task::HostCall::new(call) };
        Ok(self.start_task(Signature::new(call, Purpose::Plain), Box::new(task), bytes > EAGER_BYTES))
    }

    /// Tells an ITT collector that this thread is inside `call`, until the result is dropped.
    #[inline]
    pub fn announce_call(&self, call: &Call) -> Option<Announcement> {
        self.tracer.as_ref()?.announce(self, call)
    }

    /// Queues `task` as the next collective. A `lengthy` one is left to the progress thread from the start.
    pub fn start_task(self: &Arc<Self>, signature: Signature, task: Box<dyn Task>, lengthy: bool) -> Request {
        let request = Request::new(self.clone(), Lane::Collectives);
        let task = if let Some(tracer) = &self.tracer { tracer.wrap(signature, task) } else { task };
        let first = self.backlog(Lane::Collectives).pending.fetch_add(1, SeqCst) == 0;
        self.inbox.push(Queued { signature, task, outcome: request.outcome() });
        if first && !lengthy {
            self.drive(Lane::Collectives);
        }
        self.hand_over(lengthy);
        request
    }

    /// Checks a host call's arguments.
    pub fn validate(&self, call: &Call) -> Result<Extent> {
        if call.collective.reduces() {
            crate::kernel::Reduction::new(call.dtype, &call.op, self.size())?;
        }
        extent(call, self.rank, self.size()).and_then(|extent| extent.check_addresses(call).map(|()| extent))
    }

    /// Counts a call whose arguments were bad, so that the ranks stay in step, and gives back the error.
    #[cold]
    pub fn refuse(self: &Arc<Self>, collective: Collective, error: Error) -> Error {
        if !collective.is_point_to_point() && self.check().is_ok() {
            self.start_task(refusal(collective), Box::new(task::Nothing), false);
        }
        error.within(collective)
    }

    /// The algorithm that a valid collective would run.
    pub fn algorithm(&self, call: &Call) -> &'static str {
        collectives::choose(self, call).algorithm.name
    }

    /// What a valid collective would run on the host.
    pub fn compile(&self, call: &Call) -> Result<Program> {
        Program::new(call, collectives::choose(self, call), &self.topology, self.rank)
    }

    /// Queues a send or receive, which the caller or an errand's thread has to drive.
    ///
    /// # Safety
    /// As for [`start`](Self::start). With a `ring`, the buffer is that ring, and the peer another rank.
    pub unsafe fn post(self: &Arc<Self>, call: &Call, ring: Option<Arc<Ring>>) -> Result<Request> {
        self.validate(call).map_err(|error| error.within(call.collective))?;
        let request = Request::new(self.clone(), Lane::PointToPoint);
        if let Some(tracer) = &self.tracer {
            request.outcome().traced_as.store(tracer.post(self, call), Relaxed);
        }
        self.backlog(Lane::PointToPoint).pending.fetch_add(1, SeqCst);
        // SAFETY: the caller lends the buffer until the request ends.
        unsafe { lock(&self.point_to_point).post(self, call, ring, request.outcome()) };
        Ok(request)
    }

    fn has_backlog(&self) -> bool {
        self.backlogs.iter().any(|backlog| backlog.pending.load(SeqCst) > 0)
    }

    /// Leaves whatever is unfinished to the progress thread.
    fn hand_over(self: &Arc<Self>, urgent: bool) {
        if self.has_backlog()
            && let Err(error) = progress::enlist(self, urgent)
        {
            self.fail(error.blaming(self.rank));
            self.drain();
        }
    }

    /// Advances a lane's non-blocking calls a little, unless another thread is doing so.
    fn drive(&self, lane: Lane) -> Turn {
        let turn = match lane {
            Lane::Collectives => try_lock(&self.collectives).map(|mut collectives| collectives.drive(self)),
            Lane::PointToPoint => {
                let errands = self.errands.drive(self);
                let exchanges = try_lock(&self.point_to_point).map(|mut exchanges| exchanges.drive(self));
                Some(errands.max(exchanges.unwrap_or(Turn::Polling)))
            }
        };
        match turn {
            Some(Turn::Stuck) if !self.topology.is_one_host() => Turn::Polling,
            // Whoever holds the lock may leave with work undone, and rings no bell for that.
            turn => turn.unwrap_or(Turn::Polling),
        }
    }

    fn drive_until(&self, lane: Lane, finished: impl Fn() -> bool) {
        let (backlog, mut waiter) = (self.backlog(lane), waiter::Waiter::default());
        backlog.waiters.fetch_add(1, SeqCst);
        while !finished() {
            match self.drive(lane) {
                Turn::Moved => waiter.reset(),
                _ if finished() => break,
                turn => waiter.pause(self, turn),
            }
        }
        backlog.waiters.fetch_sub(1, SeqCst);
        if backlog.pending.load(SeqCst) > 0 {
            progress::wake();
        }
    }

    /// Ends a non-blocking call.
    fn finish(&self, lane: Lane, outcome: &request::Outcome, result: Result<Option<usize>>) {
        if let Some(tracer) = &self.tracer {
            tracer.done(outcome.traced_as.load(Relaxed), &result);
        }
        // In this order, whoever sees the request end may drop the communicator without aborting it.
        self.backlog(lane).pending.fetch_sub(1, SeqCst);
        outcome.set(result);
        before_waking();
        self.journal().door.sleepers.wake(self.bell);
    }
}

fn refusal(collective: Collective) -> Signature {
    Signature::new(&Call { collective, ..Call::barrier() }, Purpose::Refused)
}
