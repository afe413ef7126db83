//! What a communicator keeps on one device, and the choice of a call's path there.

use super::call::{CallerQueue, DeviceCall};
use super::exchange::{self, Leg, Passage, Replayed};
use super::held::{Held, Side};
use super::peers::on_stream::{OnStream, ReplayWatch, Shared};
use super::peers::{self, Peers};
use super::relay::{Recipe, Relays};
use super::staged::{self, Needs, Staging};
use super::timing::{Label, Timer};
use super::turn::{Driver, Turn, task};
use super::{Standing, streams_of};
use crate::kernel::Format;
use crate::{Device, Memory, MemoryKind, RawQueue};
use ccl_core::comm::{Comm, Request};
use ccl_core::{Collective, Result, error};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

/// Whether collectives go through peers' memory.
enum Path {
    Staged,
    /// The ranks meet on the host. The first collective fills it in, with `None` if they have to stage.
    Meeting(Arc<OnceLock<Option<Peers>>>),
    /// They will meet on their streams, once [`Station::begin_setup`]'s request has ended.
    Unset(Arc<Mutex<Option<Shared>>>, Option<Request>),
    OnStream(OnStream),
}

/// Pinned memory for sends and receives. One queue's groups run one at a time, so they can share it.
struct Slab {
    user: (usize, ThreadId),
    memory: Arc<dyn Memory>,
    bytes: usize,
}

/// The station holds on to all that tasks use, so that a driver's frees run on the caller's thread.
pub struct Station {
    comm: Arc<Comm>,
    path: Path,
    relays: Relays,
    /// The last is the largest, and in use.
    stagings: Vec<Arc<Staging>>,
    slabs: Vec<Slab>,
    side: Arc<Mutex<Side>>,
    /// How the last collective ran, once it has.
    pub algorithm: Arc<Mutex<&'static str>>,
    is_watching_replays: bool,
    pub timer: Timer,
    pub device: Arc<dyn Device>,
}

impl Station {
    pub fn new(comm: &Arc<Comm>, device: Arc<dyn Device>) -> Result<Self> {
        let path = match (peers::is_eligible(comm, &*device), device.streams()) {
            (false, _) => Path::Staged,
            (true, None) => Path::Meeting(Arc::default()),
            (true, Some(_)) => Path::Unset(Arc::default(), None),
        };
        let side = Arc::new(Mutex::new(Side {
            queue: device.side_queue(comm.settings.trace.is_some())?,
            submitted: 0,
        }));
        let (relays, stagings, slabs, algorithm) = Default::default();
        Ok(Self {
            comm: comm.clone(),
            path,
            relays,
            stagings,
            slabs,
            side,
            algorithm,
            is_watching_replays: false,
            timer: Timer::default(),
            device,
        })
    }

    /// Whether no stream will touch our memory any more.
    pub fn is_idle(&self) -> bool {
        self.relays.is_idle() && !matches!(&self.path, Path::OnStream(on_stream) if !on_stream.is_idle())
    }

    /// The stream, if the device has streams.
    fn stream(&self, queue: &CallerQueue) -> Option<RawQueue> {
        if let CallerQueue::Raw(queue) = queue { self.device.streams().map(|_| *queue) } else { None }
    }

    /// # Safety
    /// Here and below, the device owns the call's queue and the call's buffers stay valid until it has run.
    pub unsafe fn is_capturing(&self, queue: &CallerQueue) -> Result<bool> {
        // SAFETY: by the caller's promise.
        self.stream(queue)
            .map_or(Ok(false), |stream| unsafe { streams_of(&*self.device)?.is_capturing(stream) })
    }

    /// Ranks on streams have to meet once before their first collective. The calling thread has to end this.
    pub fn begin_setup(&mut self, call: &DeviceCall) -> Option<Request> {
        let Path::Unset(result, request) = &mut self.path else { return None };
        let (comm, device, side, result) =
            (self.comm.clone(), self.device.clone(), self.side.clone(), result.clone());
        let set_up = async move |turn: &Turn| {
            if let Some(peers) = peers::set_up(turn, &comm, device, &side).await? {
                let shared = Shared::new(turn, peers).await?;
                *result.lock() = Some(shared);
            }
            Ok(())
        };
        Some(
            request
                .get_or_insert_with(|| {
                    self.comm.start_task(call.signature(), task(Driver::Caller, set_up), false)
                })
                .clone(),
        )
    }

    unsafe fn relay(
        &mut self,
        stream: RawQueue,
        format: Format,
        submissions: usize,
        is_captured: bool,
    ) -> Result<Recipe> {
        self.device.prepare(format)?;
        // SAFETY: by the caller's promise.
        unsafe { self.relays.enqueue(&*self.device, stream, format, submissions, is_captured) }
    }

    unsafe fn hold(&mut self, queue: &CallerQueue, format: Format, submissions: usize) -> Result<Held> {
        // SAFETY: by the caller's promise.
        let gate = unsafe {
            match (self.stream(queue), queue) {
                (Some(stream), _) => self.relay(stream, format, submissions, false)?.gate(),
                (None, CallerQueue::Raw(queue)) => self.device.hold(*queue)?,
                (None, CallerQueue::Foreign(queue)) => queue.hold()?,
            }
        };
        let mut held = Held::new(gate, Some(self.side.clone()));
        held.timed = self.timer.for_gate(&self.device, &self.algorithm);
        Ok(held)
    }

    /// Gives the trace the device's times for what `start` queues.
    pub unsafe fn timed<T>(
        &mut self,
        label: Option<Label>,
        start: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: by the caller's promise.
        let label = label.filter(|label| unsafe { self.is_capturing(&label.queue) } == Ok(false));
        let Some(label) = label else { return start(self) };
        let stream = self.stream(&label.queue);
        // SAFETY: by the caller's promise.
        unsafe { self.timer.begin(label, &*self.device, stream) };
        let started = start(self);
        self.timer.end(&self.device, started.is_ok().then(|| *self.algorithm.lock()));
        started
    }

    /// An error that has not failed the communicator comes before anything was queued.
    pub unsafe fn start_collective(&mut self, call: DeviceCall, standing: &mut Standing) -> Result<Request> {
        if let Some(request) = self.begin_setup(&call) {
            request.wait()?;
            let Path::Unset(result, _) = std::mem::replace(&mut self.path, Path::Staged) else {
                return Ok(request);
            };
            self.path =
                result.lock().take().map_or(Path::Staged, |shared| Path::OnStream(OnStream::new(shared)));
        }
        // SAFETY: by the caller's promise.
        unsafe {
            let is_capturing = self.is_capturing(&call.queue)?;
            match (self.stream(&call.queue), &mut self.path) {
                (Some(stream), Path::OnStream(on_stream)) if on_stream.takes(&call) => {
                    *self.algorithm.lock() = on_stream.shared.peers.algorithm();
                    if !is_capturing {
                        return on_stream.start(&self.comm, &call, stream);
                    }
                    if !std::mem::replace(&mut self.is_watching_replays, true) {
                        let (comm, shared, is_closing) =
                            (self.comm.clone(), on_stream.shared.clone(), standing.is_closing.clone());
                        let watch = ReplayWatch { comm, shared, is_closing, stall: Default::default() };
                        standing.errands.push(self.comm.start_errand(Box::new(watch)));
                    }
                    on_stream.capture(&self.comm, call, stream)
                }
                _ if is_capturing && call.call.get().collective == Collective::Alltoallv => {
                    let legs = exchange::pairs_of(&self.comm, &*self.device, &call)?;
                    self.start_exchanges(legs, standing)?;
                    let agree = async |turn: &Turn| turn.gather(0u8).await.map(drop);
                    Ok(self.comm.start_task(call.signature(), task(Driver::Anyone, agree), false))
                }
                _ if is_capturing => Err(self.cannot_capture()),
                _ => self.start_held(call),
            }
        }
    }

    fn cannot_capture(&self) -> ccl_core::Error {
        let why = match self.comm.topology.is_one_host() {
            true => "the call would be staged through the host",
            false => "the communicator spans several hosts",
        };
        error!(Unsupported, "the stream is capturing a graph, which cannot be replayed as {why}")
    }

    unsafe fn start_held(&mut self, call: DeviceCall) -> Result<Request> {
        let program = self.comm.compile(&call.call.get())?;
        let needs = Needs::of(&program);
        if !self.stagings.last().is_some_and(|staging| staging.holds(needs)) {
            self.stagings.push(Arc::new(Staging::new(
                &*self.device,
                needs,
                self.stagings.last().map(Arc::as_ref),
            )?));
        }
        let staging = self.stagings[self.stagings.len() - 1].clone();
        let meeting = if let Path::Meeting(peers) = &self.path { Some(peers.clone()) } else { None };
        let meeting = meeting.filter(|_| call.call.get().collective != Collective::Alltoallv);
        let (comm, device, side, algorithm) =
            (self.comm.clone(), self.device.clone(), self.side.clone(), self.algorithm.clone());
        // SAFETY: by the caller's promise.
        let held = unsafe {
            self.hold(&call.queue, call.format(), program.plan.steps.len() * program.tiling.tiles)
        }?;
        let signature = call.signature();
        // In this order, so that the device has stopped before its memory is let go.
        let mut parts = (held, call, staging);
        let run = async move |turn: &Turn| {
            let (held, call, staging) = &mut parts;
            if let Some(meeting) = meeting.as_ref().filter(|meeting| meeting.get().is_none()) {
                let peers = peers::set_up(turn, &comm, device, &side).await?;
                meeting.get_or_init(|| peers);
            }
            turn.poll(|| held.reached()).await?;
            staged::fetch_factor(turn, call, staging, held).await?;
            if let Some(peers) = meeting.as_ref().and_then(|meeting| meeting.get()?.as_ref())
                && peers.run(turn, call, held).await?
            {
                *algorithm.lock() = peers.algorithm();
                return Ok(());
            }
            *algorithm.lock() = program.algorithm.name;
            staged::run(turn, call, &program, staging, held).await
        };
        Ok(self.comm.start_task(signature, task(Driver::Anyone, run), true))
    }

    fn slab(&mut self, queue: &CallerQueue, bytes: usize, is_captured: bool) -> Result<Arc<dyn Memory>> {
        // A graph may run at any time, so its slab is nobody's queue's.
        let user = (if is_captured { usize::MAX } else { queue.id() }, thread::current().id());
        let suits = |slab: &&mut Slab| {
            slab.bytes >= bytes && (slab.user == user && !is_captured || Arc::strong_count(&slab.memory) == 1)
        };
        if let Some(slab) = self.slabs.iter_mut().find(suits) {
            slab.user = user;
            return Ok(slab.memory.clone());
        }
        let bytes = bytes.next_power_of_two().max(64 << 10);
        let memory = Arc::<dyn Memory>::from(self.device.allocate(MemoryKind::Pinned, bytes)?);
        self.slabs.push(Slab { user, memory: memory.clone(), bytes });
        Ok(memory)
    }

    /// Starts sends and receives of one queue behind one gate, so that none waits for another.
    pub unsafe fn start_exchanges(
        &mut self,
        mut legs: Vec<Leg>,
        standing: &mut Standing,
    ) -> Result<Vec<Request>> {
        let ((bytes, submissions), queue) = (exchange::lay_out(&mut legs), legs[0].call.queue.clone());
        let legs: Vec<_> = legs.into_iter().map(Arc::new).collect();
        // SAFETY: by the caller's promise.
        unsafe {
            let is_capturing = self.is_capturing(&queue)?;
            if is_capturing && !self.comm.topology.is_one_host() {
                return Err(self.cannot_capture());
            }
            let pinned = self.slab(&queue, bytes, is_capturing)?;
            let Some(stream) = self.stream(&queue).filter(|_| is_capturing) else {
                let held = self.hold(&queue, Format::Bytes, submissions)?;
                return Ok(exchange::passages(&legs, held, pinned).into_iter().map(Passage::start).collect());
            };
            let recorded = legs.iter().map(|leg| Request::ended(&leg.comm)).collect();
            let (recipe, is_closing) =
                (self.relay(stream, Format::Bytes, submissions, true)?, standing.is_closing.clone());
            standing.errands.push(self.comm.start_errand(Box::new(Replayed {
                legs,
                recipe,
                pinned,
                running: Vec::new(),
                is_closing,
            })));
            Ok(recorded)
        }
    }
}
