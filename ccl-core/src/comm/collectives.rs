//! The lane of collectives: one call at a time, in the order in which they were made.

use super::diagnosis::Watch;
use super::{Comm, Extent, Session, Task, Turn, extent, refusal, request::Outcome, waiter::Waiter};
use crate::executor::{Cursor, Executor, Program, Progress};
use crate::journal::Lane;
use crate::selection::{self, Choice, Method, Problem};
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective, Error, Op, Result, sync::lock};
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// Each call has one place in the cache, so a hit is one comparison.
const CACHED_PROGRAMS: usize = 64;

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
        lock(&self.collectives).programs.0.fill_with(|| None);
    }
}

/// What it takes to repeat a call.
pub(super) struct Cached {
    signature: Signature,
    /// What tells two operators of one kind apart. The program keeps a custom one, and so its address, alive.
    parameter: u64,
    hash: u64,
    extent: Extent,
    pub program: Arc<Program>,
}

pub(super) struct Programs([Option<Box<Cached>>; CACHED_PROGRAMS]);

impl Programs {
    /// Fails if an argument other than the addresses is bad.
    #[inline(always)]
    pub fn get(&mut self, comm: &Comm, call: &Call, signature: Signature) -> Result<&Cached> {
        let parameter = match &call.op {
            Op::PreMulSum(factor) => factor.to_bits(),
            Op::Custom(custom) => Arc::as_ptr(&custom.fold).addr() as u64,
            _ => 0,
        };
        let place = &mut self.0[signature.quick_hash() % CACHED_PROGRAMS];
        let ragged = matches!(call.collective, Collective::Allgatherv | Collective::Alltoallv);
        if ragged
            || place
                .as_ref()
                .is_some_and(|cached| cached.signature != signature || cached.parameter != parameter)
        {
            *place = None;
        }
        Ok(match place {
            Some(cached) => cached,
            none => none.insert(compile(comm, call, signature, parameter)?),
        })
    }
}

#[inline(never)]
fn compile(comm: &Comm, call: &Call, signature: Signature, parameter: u64) -> Result<Box<Cached>> {
    let extent = extent(call, comm.rank, comm.size())?;
    let program = Arc::new(comm.compile(call)?);
    Ok(Box::new(Cached { signature, parameter, hash: signature.hash(), extent, program }))
}

pub(super) struct Queued {
    pub signature: Signature,
    pub task: Box<dyn Task>,
    pub outcome: Arc<Outcome>,
}

pub(super) struct Collectives {
    executor: Executor,
    programs: Programs,
    /// The non-blocking call whose turn it is, and its stamp.
    current: Option<(Queued, u64)>,
    watch: Watch,
}

impl Collectives {
    pub fn new(executor: Executor) -> Self {
        let programs = Programs([const { None }; CACHED_PROGRAMS]);
        Self { executor, programs, current: None, watch: Watch::new(Lane::Collectives) }
    }

    /// A blocking call. With a cached program this allocates nothing.
    ///
    /// # Safety
    /// As for [`Comm::run`].
    #[inline]
    pub unsafe fn run(&mut self, comm: &Comm, call: &Call, purpose: Purpose) -> Result<()> {
        if self.current.is_some() {
            self.finish_current(comm)?;
        }
        let (journal, signature) = (comm.journal(), Signature::new(call, purpose));
        let cached = self.programs.get(comm, call, signature);
        let (program, hash) =
            match cached.and_then(|cached| cached.extent.check_addresses(call).map(|()| cached)) {
                Ok(cached) => (&*cached.program, cached.hash),
                Err(error) => return Err(count_refusal(comm, call.collective, error)),
            };
        let mut cursor = Cursor::new(call, journal.begin(signature, hash));
        let (mut waiter, mut seen) = (Waiter::default(), self.executor.steps_done);
        let first_step = seen;
        let error = loop {
            // SAFETY: by the caller's promise; on an error the transport is revoked below.
            match unsafe { self.executor.advance(program, &mut cursor) } {
                Ok(Progress::Done) => {
                    journal.complete();
                    self.watch.rest(comm);
                    return Ok(());
                }
                Ok(Progress::Paused) => {}
                Ok(progress) => {
                    let steps = self.executor.steps_done;
                    if std::mem::replace(&mut seen, steps) != steps {
                        waiter.reset();
                    }
                    if waiter.is_fresh() {
                        journal
                            .position
                            .store(journal.started() << 24 | (steps - first_step) & 0xff_ffff, Relaxed);
                    }
                    if !waiter.is_spinning()
                        && let Err(error) = self.watch.inspect(comm, &self.executor, progress)
                    {
                        break error;
                    }
                    waiter.pause(comm, if comm.topology.is_one_host() { Turn::Stuck } else { Turn::Polling });
                }
                Err(error) => break own_fault(comm, signature, error),
            }
        };
        Err(self.fail(comm, error))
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
        self.executor.transport.revoke();
        self.watch.rest(comm);
        error
    }

    /// Advances the oldest non-blocking call.
    pub fn drive(&mut self, comm: &Comm) -> Turn {
        let (mut queued, stamp) = match self.current.take() {
            Some(current) => current,
            None => {
                let Some(queued) = comm.inbox.pop() else { return Turn::Stuck };
                if let Err(error) = comm.check() {
                    return self.end(comm, queued, Err(error));
                }
                let stamp = comm.journal().begin(queued.signature, queued.signature.hash());
                (queued, stamp)
            }
        };
        let before = self.executor.steps_done;
        let mut session = Session { comm, executor: &mut self.executor, programs: &mut self.programs, stamp };
        let progress =
            queued.task.advance(&mut session).map_err(|error| own_fault(comm, queued.signature, error));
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
            Ok(()) => comm.journal().complete(),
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

#[cold]
fn count_refusal(comm: &Comm, collective: Collective, error: Error) -> Error {
    let signature = refusal(collective);
    comm.journal().begin(signature, signature.hash());
    comm.journal().complete();
    error.within(collective)
}

/// Words an error from this rank's transport, operator or device so that the other ranks can place it.
#[cold]
fn own_fault(comm: &Comm, signature: Signature, error: Error) -> Error {
    let (name, number, rank) = (signature.name(), comm.journal().started(), comm.rank);
    match error.rank() {
        Some(_) => error.within(format_args!("{name} #{number}")),
        None => error
            .within(format_args!("{name} #{number} on rank {rank} ({})", comm.roster.identity(rank)))
            .blaming(rank),
    }
}
