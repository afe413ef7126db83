//! The host's part in a call that is on a queue: it runs the proxy, sees the call end, and finds out why one does not.

use super::control::{Status, Word};
use super::idle::Unfinished;
use super::job::{CapturedJob, Job, check_all};
use super::proxy::ProxyRun;
use ccl_core::comm::{Comm, ProgressHook, Session, Stall, Task};
use ccl_core::executor::Progress;
use ccl_core::membership::Liveness;
use ccl_core::signature::{Purpose, Signature, UserCall, mix};
use ccl_core::sync::Mutex;
use ccl_core::{Call, DataType, Error, ErrorExt, Result, dtype_code, dtype_from_code, error};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_millis(10);

/// Streams that share a doorbell can take each other's ring, so a call that stays suspended is woken this often.
const RING_EVERY: Duration = Duration::from_secs(1);

/// Nothing wakes the proxy when a kernel has written, and a nap would add to every message's way. So it polls
/// without a pause until it has had nothing to do for this long.
const PROXY_SPIN_TIME: Duration = Duration::from_millis(100);

/// What both ends of a send and its receive must agree on.
pub fn transfer_salt(count: usize, dtype: DataType) -> u32 {
    mix(0, count as u64) as u32 ^ dtype_code(dtype)
}

/// The FIFO that a kernel waits at.
#[derive(Clone, Copy)]
struct Awaited {
    name: usize,
    /// Whether the kernel has looked again since the peer was known to be gone. Until then, all that the peer owed
    /// may be there, and only the kernel be slow.
    is_in_vain: bool,
}

#[derive(Default)]
struct Observer {
    /// The last look, and the last ring.
    times: Option<[Instant; 2]>,
    awaited: Option<Awaited>,
    /// How often the kernel has named each FIFO whose peer is gone.
    after_loss: HashMap<usize, usize>,
}

impl Observer {
    fn look(&mut self, status: &Status, is_gone: impl Fn(usize) -> bool) -> Option<Awaited> {
        let now = Instant::now();
        let [looked_at, rung_at] = self.times.get_or_insert([now; 2]);
        if now - *looked_at < LOOK_EVERY || self.awaited.is_some_and(|awaited| awaited.is_in_vain) {
            return self.awaited;
        }
        *looked_at = now;
        let named = status.take(Word::Waiting).checked_sub(1).map(|name| name as usize);
        let name = named.or(self.awaited.map(|awaited| awaited.name))?;
        let mut is_in_vain = false;
        if is_gone(name) {
            // The first two may have been written before the peer went.
            let count = self.after_loss.entry(name).or_default();
            *count += usize::from(named.is_some());
            is_in_vain = *count > 2;
        }
        if self.after_loss.contains_key(&name) || now - *rung_at >= RING_EVERY {
            *rung_at = now;
            status.control.ring();
        }
        Some(*self.awaited.insert(Awaited { name, is_in_vain }))
    }

    /// Whether the peer can be blamed: for being late while it lives, and else for being gone.
    fn can_blame(&self, awaited: Awaited) -> bool {
        awaited.is_in_vain || !self.after_loss.contains_key(&awaited.name)
    }
}

fn is_gone(comm: &Comm, rank: usize) -> bool {
    rank < comm.size() && comm.membership.observe(rank).liveness != Liveness::Alive
}

/// One run of a job.
struct JobRun {
    job: Arc<Job>,
    proxy: Option<ProxyRun>,
    observer: Observer,
    stall: Stall,
    moved_at: Instant,
    has_spun: bool,
}

impl JobRun {
    fn new(job: Arc<Job>) -> Self {
        Self {
            job,
            proxy: None,
            observer: Observer::default(),
            stall: Stall::default(),
            moved_at: Instant::now(),
            has_spun: false,
        }
    }

    fn start_proxy(&mut self) {
        // SAFETY: the kernel has said that it has begun, and the job keeps its FIFOs until all calls have ended.
        self.proxy =
            self.job.prepared.proxy.as_ref().map(|proxy| unsafe { ProxyRun::new(proxy, self.job.digest) });
    }

    /// Starts the proxy once the kernel has begun, and says whether anything moved.
    fn advance_call(&mut self) -> Result<bool> {
        let status = &self.job.status;
        if self.proxy.is_none() && status.load(Word::Entered) == self.job.number {
            status.take(Word::Entered);
            self.start_proxy();
        }
        self.advance_proxy()
    }

    fn advance_proxy(&mut self) -> Result<bool> {
        let has_moved =
            self.proxy.as_mut().map_or(Ok(false), |proxy| proxy.advance(&self.job.status.control))?;
        if has_moved {
            self.moved_at = Instant::now();
        }
        Ok(has_moved)
    }

    /// Whether to report progress although nothing has moved, which keeps this thread awake. Every other attempt
    /// says no, and is left to look into the wait.
    fn spins(&mut self) -> bool {
        let may_spin = self.job.prepared.proxy.is_some() && !self.job.comm.oversubscribed;
        self.has_spun = may_spin && !self.has_spun && self.moved_at.elapsed() < PROXY_SPIN_TIME;
        if self.has_spun {
            std::thread::yield_now();
        }
        self.has_spun
    }

    /// The rank that a collective waits for, if that rank can be blamed.
    fn awaited_rank(&mut self) -> Option<usize> {
        let Job { comm, status, shared_gpu, .. } = &*self.job;
        if let Some(shared_gpu) = shared_gpu {
            return shared_gpu.awaited();
        }
        // The FIFOs to the proxy are named after no rank. Its own sends and receives find a peer that is gone.
        let awaited = self.observer.look(status, |name| is_gone(comm, name))?;
        match awaited.name < comm.size() {
            true => self.observer.can_blame(awaited).then_some(awaited.name),
            false => self.proxy.as_ref()?.awaited().filter(|&peer| !is_gone(comm, peer)),
        }
    }

    /// For a collective in a graph, which no flight recorder knows of.
    fn inspect_replayed_collective(&mut self) -> Result<()> {
        let (comm, call) = (self.job.comm.clone(), "a replayed graph");
        if let Some(peer) = self.job.status.load(Word::Refused).checked_sub(1) {
            let error = error!(Mismatch, "{call}: rank {peer} is in another call than rank {}", comm.rank);
            return Err(error.blaming(peer as usize));
        }
        match self.awaited_rank() {
            Some(peer) => self.stall.inspect(&comm, &call, |rank| rank == peer, || Some(peer)),
            None => Ok(()),
        }
    }

    fn inspect_transfers(&mut self) -> Result<()> {
        let Job { status, members, .. } = &*self.job;
        if let Some(member) =
            status.load(Word::Refused).checked_sub(1).and_then(|place| members.get(place as usize))
        {
            return Err(unequal_transfer(&member.comm, &member.call.get(), status));
        }
        let direct = |place: usize| members.get(place).filter(|member| !member.is_proxied);
        let peer_is_gone =
            |place| direct(place).is_some_and(|member| is_gone(&member.comm, member.call.get().root));
        let awaited =
            self.observer.look(status, peer_is_gone).filter(|&awaited| self.observer.can_blame(awaited));
        let Some(member) = awaited.and_then(|awaited| direct(awaited.name)) else { return Ok(()) };
        let call = member.call.get();
        let user_call = UserCall::new(&call, Purpose::Device);
        self.stall.inspect(&member.comm, &user_call, |rank| rank == call.root, || Some(call.root))
    }
}

/// For a receive that the kernel has refused a message for.
fn unequal_transfer(comm: &Comm, call: &Call, status: &Status) -> Error {
    let (rank, peer, their_count) = (comm.rank, call.root, status.load(Word::TheirLength) as usize);
    let their_code = (status.load(Word::Stamps) >> 32) as u32 ^ mix(0, their_count as u64) as u32;
    let mut theirs = call.clone();
    (theirs.count, theirs.dtype) = (their_count, dtype_from_code(their_code));
    let [theirs, ours] = [&theirs, call].map(|call| Signature::new(call, Purpose::Device));
    let difference = Signature::difference((peer, theirs), (rank, ours));
    error!(Mismatch, "the send from rank {peer} to rank {rank}: {difference}").blaming(peer)
}

/// A collective's turn in the communicator's order. The flight recorders explain it if it stalls.
pub struct CollectiveTask {
    run: JobRun,
    match_id: String,
    /// A captured call only takes its turn.
    is_captured: bool,
    _unfinished: Unfinished,
}

impl CollectiveTask {
    pub fn new(job: Arc<Job>, match_id: &str, is_captured: bool) -> Self {
        Self {
            run: JobRun::new(job),
            match_id: match_id.to_owned(),
            is_captured,
            _unfinished: Unfinished::new(),
        }
    }
}

impl Task for CollectiveTask {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        let status = &self.run.job.status;
        if self.is_captured || status.has_succeeded(self.run.job.number) {
            return Ok(Progress::Done);
        }
        if let Some(peer) = status.load(Word::Refused).checked_sub(1) {
            session.executor.salts = [Word::TheirLength, Word::OwnLength].map(|word| status.load(word));
            return Ok(Progress::Refused(peer as usize));
        }
        if self.run.advance_call()? {
            session.executor.steps_done += 1;
            return Ok(Progress::Paused);
        }
        if self.run.spins() {
            return Ok(Progress::Paused);
        }
        Ok(self.run.awaited_rank().map_or(Progress::Polling, Progress::Watching))
    }

    fn cancel(&mut self, error: &Error) {
        self.run.job.fail(error.clone());
    }

    fn match_id(&self) -> &str {
        &self.match_id
    }
}

/// What the requests of a group's sends and receives share.
pub struct GroupRun {
    run: JobRun,
    outcome: Option<Result<()>>,
    _unfinished: Unfinished,
}

impl GroupRun {
    pub fn new(job: Arc<Job>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { run: JobRun::new(job), outcome: None, _unfinished: Unfinished::new() }))
    }

    fn advance(&mut self) -> Result<Progress> {
        let job = self.run.job.clone();
        if job.status.has_succeeded(job.number) {
            return Ok(Progress::Done);
        }
        check_all(job.comms())?;
        if self.run.advance_call()? || self.run.spins() {
            return Ok(Progress::Paused);
        }
        self.run.inspect_transfers().map(|()| Progress::Polling)
    }
}

pub struct TransferHook {
    pub group: Arc<Mutex<GroupRun>>,
    pub place: usize,
    /// The first of each communicator advances the group, and the others wait for that.
    pub advances: bool,
}

impl ProgressHook for TransferHook {
    fn advance(&mut self) -> Result<Progress> {
        let mut group = self.group.lock();
        if group.outcome.is_none() && self.advances {
            match group.advance() {
                Ok(Progress::Done) => group.outcome = Some(Ok(())),
                Ok(progress) => return Ok(progress),
                Err(error) => group.outcome = Some(Err(group.run.job.fail(error))),
            }
        }
        group.outcome.clone().map_or(Ok(Progress::Polling), |outcome| outcome.map(|()| Progress::Done))
    }

    fn source(&self) -> Option<usize> {
        let run = &self.group.lock().run;
        let member = &run.job.members[self.place];
        match member.is_proxied {
            true => run.proxy.as_ref()?.source(self.place),
            false => Some(member.call.get())
                .filter(|call| call.collective == ccl_core::Collective::Recv)
                .map(|call| call.root),
        }
    }
}

/// The captured calls that report to one status, by number. A hook serves them for as long as there are any.
#[derive(Default)]
pub struct Captured {
    jobs: Mutex<HashMap<u64, CapturedJob>>,
}

impl Captured {
    /// Says whether a hook has to be started.
    pub fn add(&self, job: &Arc<Job>, graph: &Weak<()>) -> bool {
        let mut jobs = self.jobs.lock();
        jobs.insert(job.number, (job.clone(), graph.clone()));
        jobs.len() == 1
    }
}

/// Serves replays, which the host learns of only from the device, until their graphs are destroyed.
pub struct ReplayHook {
    captured: Arc<Captured>,
    is_closing: Arc<AtomicBool>,
    status: Arc<Status>,
    running: Option<JobRun>,
    pruned_at: Instant,
    rung_at: Instant,
}

impl ReplayHook {
    pub fn new(captured: Arc<Captured>, is_closing: Arc<AtomicBool>, status: Arc<Status>) -> Self {
        Self {
            captured,
            is_closing,
            status,
            running: None,
            pruned_at: Instant::now(),
            rung_at: Instant::now(),
        }
    }

    fn look(&mut self) -> Result<Progress> {
        // What a suspended replay has reported can be lost below, if it is taken for news of the one before.
        if self.rung_at.elapsed() >= RING_EVERY {
            self.rung_at = Instant::now();
            self.status.control.ring();
        }
        if self.status.take(Word::Replayed) != 0
            && let Some(run) = &mut self.running
        {
            (run.observer, run.stall) = Default::default();
        }
        let entered = self.status.take(Word::Entered);
        let replaying = self.status.load(Word::Replaying);
        let is_new = |number| self.running.as_ref().is_none_or(|run| run.job.number != number);
        // A quiet replay names itself each time that it reports.
        let is_proxied = self.running.as_ref().is_some_and(|run| run.proxy.is_some());
        let begun =
            [entered, replaying].into_iter().find(|&number| number != 0 && (is_proxied || is_new(number)));
        if let Some((job, _)) = self.captured.jobs.lock().get(&begun.unwrap_or(0)) {
            self.running.insert(JobRun::new(job.clone())).start_proxy();
        }
        let Some(run) = &mut self.running else { return Ok(Progress::Polling) };
        check_all(run.job.comms())?;
        if run.advance_proxy()? || run.spins() {
            return Ok(Progress::Paused);
        }
        if !run.job.members.is_empty() {
            run.inspect_transfers()?;
        } else if run.job.shared_gpu.is_none() || replaying != 0 {
            run.inspect_replayed_collective()?;
        }
        Ok(Progress::Polling)
    }

    /// Lets go of the calls of destroyed graphs, and gives one of the others.
    fn prune(&mut self) -> Option<Arc<Job>> {
        let mut jobs = self.captured.jobs.lock();
        if self.pruned_at.elapsed() >= LOOK_EVERY * (1 + jobs.len() as u32 / 64) {
            self.pruned_at = Instant::now();
            jobs.retain(|_, (_, graph)| graph.strong_count() > 0);
            self.running.take_if(|run| !jobs.contains_key(&run.job.number));
        }
        jobs.values().next().map(|(job, _)| job.clone())
    }
}

impl ProgressHook for ReplayHook {
    fn advance(&mut self) -> Result<Progress> {
        let Some(any) = self.prune() else { return Ok(Progress::Done) };
        if self.is_closing.load(Acquire) {
            self.captured.jobs.lock().clear();
            return Ok(Progress::Done);
        }
        any.comm.check().and_then(|()| self.look()).map_err(|error| {
            let error = any.fail(error);
            self.captured.jobs.lock().drain().for_each(|(_, (job, _))| drop(job.fail(error.clone())));
            error
        })
    }
}
