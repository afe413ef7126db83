//! A communicator on a CUDA or Level Zero device: each call is a kernel on the caller's own queue.
//!
//! | between two ranks | messages go through |
//! |---|---|
//! | one host, with peer access | a FIFO in the receiver's device memory ([`connection`]) |
//! | anywhere else | a FIFO in pinned or registered memory, and the host's transport ([`proxy`]) |
//!
//! Where all ranks are processes on one GPU, one of them runs most collectives for all ([`shared_gpu`]).

mod collectives;
mod connection;
mod control;
pub mod handshake;
mod idle;
mod job;
mod one_sided;
mod order;
mod pool;
mod prepared;
mod progress;
mod proxy;
pub mod runtime;
mod setup;
mod shared_gpu;
mod transfers;
mod window;

pub use connection::Connection;
pub use idle::if_process_is_idle;
pub use one_sided::{OneSided, PartBounds};
pub use prepared::Prepared;
pub use transfers::check_source;
pub use window::Window;

use super::call::{CallerQueue, DeviceCall, INPUT, OUTPUT};
use super::failure::{Holder, Policy};
use super::{fail, slabs::Slabs, transfer::Transfer, wait_for};
use crate::KernelDevice;
use crate::kernel::Arithmetic;
use crate::program::{Area, Launch, Program, flags};
use ccl_core::comm::{Comm, Request};
use ccl_core::settings::DevicePath;
use ccl_core::signature::{Signature, mix};
use ccl_core::sync::Mutex;
use ccl_core::{Collective, Error, Result, error};
use collectives::Collectives;
use control::{DOORBELLS, Lane, MAX_STATUSES, Status};
use job::{Job, Jobs, Member};
use order::Order;
use progress::{Captured, CollectiveTask, GroupRun, ReplayHook, TransferHook};
use runtime::Runtime;
use shared_gpu::SharedGpuService;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Beyond so many kinds of call, the programs are made anew.
const MAX_CACHED: usize = 256;

/// The proxy has moved a short message in less time than another process's turn on the GPU takes, so such a kernel
/// waits a little before it suspends. A poll lasts about a microsecond.
const POLLS_FOR_PROXY: u64 = 30;

fn uses_links(comm: &Comm) -> bool {
    comm.settings.device_path != DevicePath::Staged
}

struct CollectiveLane {
    collectives: Collectives,
    /// By the hash of the signature, and the format between hosts.
    cache: HashMap<(u64, u8), (Signature, Arc<Prepared>)>,
    /// Of all collectives on the device so far.
    digest: u64,
    order: Order,
    /// For ordinary calls, and for captured ones.
    statuses: [Arc<Status>; 2],
    captured: Arc<Captured>,
    shared_gpu: Option<SharedGpuService>,
}

impl CollectiveLane {
    fn new(
        collectives: Collectives,
        statuses: [Arc<Status>; 2],
        shared_gpu: Option<SharedGpuService>,
    ) -> Self {
        let (cache, order, captured) = Default::default();
        Self { collectives, cache, digest: 0, order, statuses, captured, shared_gpu }
    }
}

/// What a call has been started as.
pub struct Started {
    pub requests: Vec<Request>,
    pub prepared: Arc<Prepared>,
}

/// The fields are dropped in this order, the runtime with its pool last.
pub struct Direct {
    comm: Arc<Comm>,
    policy: Arc<Policy>,
    jobs: Jobs,
    collectives: Option<CollectiveLane>,
    connections: HashMap<usize, Arc<Connection>>,
    has_warned: bool,
    /// For each kind of `SlotMemory`.
    slabs: [Slabs; 2],
    /// The queues that last had a send or receive, each with its doorbell.
    doorbell_users: VecDeque<(usize, usize)>,
    /// The hooks that serve graphs.
    replay_hooks: Vec<Request>,
    is_closing: Arc<AtomicBool>,
    pub runtime: Runtime,
}

impl Direct {
    pub fn new(comm: &Arc<Comm>, policy: &Arc<Policy>, device: Arc<dyn KernelDevice>) -> Result<Self> {
        let runtime = Runtime::new(device)?;
        policy.add(Arc::downgrade(&runtime.control) as Weak<dyn Holder>);
        Ok(Self {
            comm: comm.clone(),
            policy: policy.clone(),
            jobs: Jobs::default(),
            collectives: None,
            connections: HashMap::new(),
            has_warned: false,
            slabs: Default::default(),
            doorbell_users: (0..DOORBELLS).map(|doorbell| (usize::MAX, doorbell)).collect(),
            replay_hooks: Vec::new(),
            is_closing: Arc::default(),
            runtime,
        })
    }

    /// The connection that a send or receive goes through, once it is set up.
    pub fn connection_for(&self, call: &DeviceCall) -> Option<Arc<Connection>> {
        self.connections.get(&transfers::linked_peer(&self.comm, &call.arguments())?).cloned()
    }

    /// While all are taken by queued calls, it waits for one of those.
    fn take_status(&mut self) -> Result<Arc<Status>> {
        let mut taken = self.runtime.control.take_status();
        wait_for(Duration::MAX, || {
            if taken.is_none() {
                self.jobs.prune();
                taken = self.runtime.control.take_status();
            }
            taken.is_some() || !self.jobs.has_queued() || self.comm.check().is_err()
        });
        self.comm.check()?;
        taken.ok_or_else(|| {
            error!(
                Unsupported,
                "a communicator's graphs can hold {MAX_STATUSES} groups of sends and receives"
            )
        })
    }

    fn launch_of(&self, job: &Job, arithmetic: Arithmetic, queue: &CallerQueue, is_captured: bool) -> Launch {
        let mut launch =
            self.runtime.launch_of(&job.prepared.programs[0], arithmetic, &job.status, job.number);
        launch.arguments.digest = job.digest;
        if self.policy.holds(matches!(queue, CallerQueue::Foreign(_))) {
            launch.arguments.flags |= flags::HOLDS;
        }
        if is_captured {
            launch.arguments.flags |= flags::IS_REPLAY;
        }
        if job.prepared.proxy.is_some() {
            launch.arguments.flags |= flags::ANNOUNCES;
            if job.prepared.programs[0].rounds <= 2 {
                launch.arguments.polls = POLLS_FOR_PROXY;
            }
        } else if is_captured && job.shared_gpu.is_none() {
            launch.arguments.flags |= flags::IS_QUIET;
        }
        launch
    }

    fn job(&self, status: Arc<Status>, prepared: Arc<Prepared>) -> Job {
        Job {
            comm: self.comm.clone(),
            policy: self.policy.clone(),
            status,
            number: self.runtime.control.next_number(),
            digest: 0,
            prepared,
            members: Vec::new(),
            shared_gpu: None,
        }
    }

    /// # Safety
    /// Here and below, the device owns the call's queue, and the call's buffers stay valid until it has run.
    unsafe fn submit(
        &self,
        queue: &CallerQueue,
        launch: Launch,
        suspensions: usize,
        lane: Lane,
        doorbell: usize,
    ) -> Result<()> {
        // SAFETY: by the caller's promise; the job keeps our own memory.
        unsafe {
            match self.runtime.streams.as_ref().filter(|_| suspensions > 0) {
                Some(streams) => {
                    let doorbell =
                        self.runtime.control.doorbells(&**streams)?.0.address(lane) + 8 * doorbell as u64;
                    self.runtime.submit_suspending(queue, launch, suspensions, doorbell)
                }
                None => self.runtime.submit(queue, &launch),
            }
        }
    }

    /// Keeps a captured job for as long as its graph lives, and has a hook serve its replays. Gives what tells that.
    unsafe fn keep_for_graph(
        &mut self,
        job: &Arc<Job>,
        queue: &CallerQueue,
        captured: Arc<Captured>,
    ) -> Result<Weak<()>> {
        let token = Arc::new(());
        let graph = Arc::downgrade(&token);
        match self.runtime.stream(queue) {
            // SAFETY: by the caller's promise.
            Some((streams, stream)) => unsafe { streams.keep_with_graph(stream, Box::new(token)) }?,
            // SYCL does not say when a graph is destroyed.
            None => std::mem::forget(token),
        }
        self.jobs.add(job.clone(), Some(graph.clone()));
        if captured.add(job, &graph) {
            self.replay_hooks.retain(|hook| hook.result().is_none());
            let hook = ReplayHook::new(captured, self.is_closing.clone(), job.status.clone());
            self.replay_hooks.push(self.comm.start_progress_hook(Box::new(hook)));
        }
        Ok(graph)
    }

    fn prepare_collective(&mut self, call: &DeviceCall) -> Result<(Arc<Prepared>, bool)> {
        let lane = self.collectives.as_mut().ok_or_else(|| error!(Device, "collectives are not set up"))?;
        let (arguments, signature) = (call.arguments(), call.signature());
        let is_forced =
            self.comm.settings.forced_algorithm(arguments.collective, lane.collectives.bytes_of(&arguments));
        let shared_gpu = lane.shared_gpu.as_ref().filter(|_| is_forced.is_none() && shared_gpu::takes(call));
        let is_ragged = matches!(arguments.collective, Collective::Allgatherv | Collective::Alltoallv);
        let key = (signature.hash(), self.comm.wire() as u8);
        if let Some((_, prepared)) = lane.cache.get(&key).filter(|cached| cached.0 == signature) {
            return Ok((prepared.clone(), shared_gpu.is_some()));
        }
        let prepared = Arc::new(match shared_gpu {
            Some(shared_gpu) => shared_gpu.prepare(&self.runtime, call)?,
            None => {
                lane.collectives.prepare(&self.runtime, &self.connections, &arguments, call.extent.output)?
            }
        });
        if lane.cache.len() == MAX_CACHED {
            lane.cache.clear();
        }
        if !is_ragged {
            lane.cache.insert(key, (signature, prepared.clone()));
        }
        Ok((prepared, shared_gpu.is_some()))
    }

    /// An error that has not failed the communicator comes before anything was queued.
    pub unsafe fn start_collective(&mut self, call: &DeviceCall, is_captured: bool) -> Result<Started> {
        let (prepared, is_shared) = self.prepare_collective(call)?;
        let mut lane = self.collectives.take().ok_or_else(|| error!(Device, "collectives are not set up"))?;
        lane.digest = mix(lane.digest, call.signature().hash());
        let job = Arc::new(Job {
            // Never 0, which stands for no call.
            digest: mix(lane.digest, self.comm.refusals()) | 1 << 63,
            shared_gpu: lane.shared_gpu.as_ref().filter(|_| is_shared).map(|service| Arc::clone(service)),
            ..self.job(lane.statuses[usize::from(is_captured)].clone(), prepared.clone())
        });
        let task = CollectiveTask::new(job.clone(), call.arguments().match_id, is_captured);
        // SAFETY: by the caller's promise.
        let queued = unsafe { self.queue_collective(&mut lane, call, &job, is_captured) };
        self.collectives = Some(lane);
        queued.map_err(|error| job.fail(fail(&self.comm, call.signature().name(), error)))?;
        let request = self.comm.start_task(call.signature(), Box::new(task), prepared.proxy.is_some());
        Ok(Started { requests: vec![request], prepared })
    }

    unsafe fn queue_collective(
        &mut self,
        lane: &mut CollectiveLane,
        call: &DeviceCall,
        job: &Arc<Job>,
        is_captured: bool,
    ) -> Result<()> {
        let (queue, places) = (&call.queue, call.places());
        let mut launch = self.launch_of(job, call.arithmetic, queue, is_captured);
        launch.arguments.input = places[INPUT].address();
        launch.arguments.output = places[OUTPUT].address();
        launch.arguments.factor = call.factor;
        launch.arguments.factor_at = call.factor_at.map_or(0, |place| place.address());
        // SAFETY: by the caller's promise.
        unsafe {
            let graph = match is_captured {
                true => Some(self.keep_for_graph(job, queue, lane.captured.clone())?),
                false => None,
            };
            if !is_captured {
                self.jobs.add(job.clone(), None);
            }
            lane.order.before_call(&self.runtime, queue, is_captured)?;
            match &job.shared_gpu {
                Some(shared_gpu) => {
                    shared_gpu.submit(&self.runtime, call, job.as_shared_call(), launch, graph)?
                }
                None => {
                    let suspensions = match lane.collectives.suspensions(job.prepared.programs[0].rounds) {
                        0 => 0,
                        for_peers => for_peers + job.prepared.suspensions_for_proxy(),
                    };
                    self.submit(queue, launch, suspensions, Lane::Collectives, 0)?;
                }
            }
            lane.order.after_call(queue, (!is_captured).then_some((&job.status, job.number)))
        }
    }

    /// Streams that may be suspended at the same time should not share a doorbell.
    fn doorbell_for(&mut self, queue: &CallerQueue) -> usize {
        let known = self.doorbell_users.iter().position(|user| user.0 == queue.id());
        let doorbell = self.doorbell_users.remove(known.unwrap_or(0)).map_or(0, |user| user.1);
        self.doorbell_users.push_back((queue.id(), doorbell));
        doorbell
    }

    /// Starts sends and receives of one queue as one kernel, so that none waits for another.
    pub unsafe fn start_transfers(
        &mut self,
        transfers: &[Transfer],
        connections: Vec<Option<Arc<Connection>>>,
        is_captured: bool,
    ) -> Result<Started> {
        let queue = &transfers[0].call.queue;
        let status = self.take_status()?;
        let group = transfers::prepare(&self.runtime, &mut self.slabs, transfers, connections, is_captured)?;
        let prepared = Arc::new(group.prepared);
        let job = Job { members: group.members, ..self.job(status, prepared.clone()) };
        // Behind the proxy it is unknown who shares this GPU, unless a collective has found that out.
        let shares_gpu = self.collectives.as_ref().is_some_and(|lane| lane.collectives.suspensions(0) > 0);
        let suspensions = match group.may_suspend && (shares_gpu || !group.lanes.is_empty()) {
            true => {
                1 + transfers.len() * (1 + prepared.programs[0].rounds / crate::program::SLOTS)
                    + prepared.suspensions_for_proxy()
            }
            false => 0,
        };
        let orders = group.lanes.iter().map(|(connection, sends)| &connection.orders[usize::from(*sends)]);
        // SAFETY: by the caller's promise.
        let requests =
            unsafe { self.start_group(job, queue, &Vec::from_iter(orders), suspensions, is_captured) }?;
        Ok(Started { requests, prepared })
    }

    /// Queues a job that has members, behind the earlier calls of `orders`. Gives each member's request.
    unsafe fn start_group(
        &mut self,
        job: Job,
        queue: &CallerQueue,
        orders: &[&Mutex<Order>],
        suspensions: usize,
        is_captured: bool,
    ) -> Result<Vec<Request>> {
        let job = Arc::new(job);
        let (run, doorbell) = (GroupRun::new(job.clone()), self.doorbell_for(queue));
        // SAFETY: by the caller's promise.
        let mut enqueue = || unsafe {
            match is_captured {
                true => drop(self.keep_for_graph(&job, queue, Arc::default())?),
                false => self.jobs.add(job.clone(), None),
            }
            orders
                .iter()
                .try_for_each(|order| order.lock().before_call(&self.runtime, queue, is_captured))?;
            let launch = self.launch_of(&job, Arithmetic::COPY, queue, is_captured);
            self.submit(queue, launch, suspensions, Lane::Transfers, doorbell)?;
            let ordinary = (!is_captured).then_some((&job.status, job.number));
            orders.iter().try_for_each(|order| order.lock().after_call(queue, ordinary))
        };
        enqueue().map_err(|error| {
            job.fail(fail(&self.comm, job.members[0].call.get().collective.name(), error))
        })?;
        let request = |(place, Member { comm, .. }): (usize, &Member)| {
            if is_captured {
                return Request::ENDED;
            }
            let advances = job.members.iter().position(|first| Arc::ptr_eq(&first.comm, comm)) == Some(place);
            comm.start_progress_hook(Box::new(TransferHook { group: run.clone(), place, advances }))
        };
        Ok(job.members.iter().enumerate().map(request).collect())
    }

    /// For a call on a communicator that has failed: fills its output, and holds its queue.
    pub unsafe fn fail_on_queue(&mut self, call: &DeviceCall, error: &Error) -> Result<()> {
        let program = Program { outputs: vec![(Area::Output, call.extent.output)], ..Program::default() };
        let prepared = Prepared { programs: vec![self.runtime.load(&program)?], ..Prepared::default() };
        self.jobs.prune();
        let status = self.runtime.control.take_status().ok_or_else(|| error.clone())?;
        let job = Arc::new(self.job(status, Arc::new(prepared)));
        let mut launch = self.launch_of(&job, Arithmetic::COPY, &call.queue, false);
        launch.arguments.flags |= flags::FAILS;
        launch.arguments.output = call.places()[OUTPUT].address();
        self.jobs.add(job.clone(), None);
        job.fail(error.clone());
        // SAFETY: by the caller's promise.
        unsafe { self.runtime.submit(&call.queue, &launch) }
    }

    /// Whether no call or replay is on a queue.
    pub fn is_idle(&self) -> bool {
        let transfers = self.connections.values().flat_map(|connection| &connection.orders);
        self.jobs.have_left_their_queues()
            && self.collectives.as_ref().is_none_or(|lane| lane.order.has_no_replay())
            && transfers.into_iter().all(|order| order.lock().has_no_replay())
    }

    /// The captured calls whose graphs still exist.
    pub fn captured_calls(&mut self) -> usize {
        self.jobs.prune();
        self.jobs.captured()
    }

    /// Stops serving replays, which fail from now on. Gives the hooks that have yet to notice.
    pub fn close(&mut self) -> Vec<Request> {
        self.is_closing.store(true, Release);
        self.runtime.control.cancel();
        self.collectives
            .iter()
            .filter_map(|lane| lane.shared_gpu.as_ref())
            .for_each(|shared_gpu| shared_gpu.cancel());
        std::mem::take(&mut self.replay_hooks)
    }
}
