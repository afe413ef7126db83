//! What a communicator keeps on one device, and the choice of a call's path there.

use super::blocked::{BlockedQueue, Side};
use super::call::{CallerQueue, DeviceCall};
use super::exchange::{self, Replayed, Transfer};
use super::peers::on_stream::{OnStream, Shared};
use super::peers::{self, Peers, ReplayWatch};
use super::relay::{Recipe, Relays};
use super::slabs::Slabs;
use super::staging::{Needs, Staging};
use super::timing::{Label, Timer};
use super::turn::{AdvancedBy, Turn, task};
use super::{ReplayProgressHooks, staged, streams_of};
use crate::kernel::Format;
use crate::{Device, RawQueue};
use ccl_core::comm::{Comm, Request};
use ccl_core::{Collective, Result, error};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};

/// Whether collectives go through peers' memory.
enum Path {
    Staged,
    /// The ranks meet on the host. The first collective fills it in, with `None` if they have to stage.
    Meeting(Arc<OnceLock<Option<Peers>>>),
    /// They will meet on their streams, once [`DeviceState::begin_setup`]'s request has ended.
    Unset {
        outcome: Arc<Mutex<Option<Shared>>>,
        setup: Option<Request>,
    },
    OnStream(OnStream),
}

/// The station holds on to all that tasks use, so that a driver's frees run on the caller's thread.
pub struct DeviceState {
    comm: Arc<Comm>,
    path: Path,
    relays: Relays,
    /// The last is the largest, and in use.
    stagings: Vec<Arc<Staging>>,
    slabs: Slabs,
    side: Arc<Mutex<Side>>,
    /// How the last collective ran, once it has.
    pub algorithm: Arc<Mutex<&'static str>>,
    is_watching_replays: bool,
    pub timer: Timer,
    pub device: Arc<dyn Device>,
}

impl DeviceState {
    pub fn new(comm: &Arc<Comm>, device: Arc<dyn Device>) -> Result<Self> {
        let path = match (peers::is_eligible(comm, &*device), device.streams()) {
            (false, _) => Path::Staged,
            (true, None) => Path::Meeting(Arc::default()),
            (true, Some(_)) => Path::Unset { outcome: Arc::default(), setup: None },
        };
        let side = Arc::new(Mutex::new(Side::new(device.side_queue(comm.settings.trace.is_some())?)));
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
    unsafe fn is_capturing(&self, queue: &CallerQueue) -> Result<bool> {
        // SAFETY: by the caller's promise.
        self.stream(queue)
            .map_or(Ok(false), |stream| unsafe { streams_of(&*self.device)?.is_capturing(stream) })
    }

    /// Ranks on streams have to meet once before their first collective. The calling thread has to end this.
    pub fn begin_setup(&mut self, call: &DeviceCall) -> Option<Request> {
        let Path::Unset { outcome, setup } = &mut self.path else { return None };
        let (comm, device, side, outcome) =
            (self.comm.clone(), self.device.clone(), self.side.clone(), outcome.clone());
        let set_up = async move |turn: &Turn| {
            if let Some(peers) = peers::set_up(turn, &comm, device, &side).await? {
                let shared = Shared::new(turn, peers).await?;
                *outcome.lock() = Some(shared);
            }
            Ok(())
        };
        let start = || self.comm.start_task(call.signature(), task(AdvancedBy::Caller, set_up), false);
        Some(setup.get_or_insert_with(start).clone())
    }

    fn finish_setup(&mut self, call: &DeviceCall) -> Result<()> {
        if let (Some(setup), Path::Unset { outcome, .. }) = (self.begin_setup(call), &self.path) {
            setup.wait()?;
            let shared = outcome.lock().take();
            self.path = shared.map_or(Path::Staged, |shared| Path::OnStream(OnStream::new(shared)));
        }
        Ok(())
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

    unsafe fn hold(
        &mut self,
        queue: &CallerQueue,
        format: Format,
        submissions: usize,
    ) -> Result<BlockedQueue> {
        // SAFETY: by the caller's promise.
        let block = unsafe {
            match (self.stream(queue), queue) {
                (Some(stream), _) => self.relay(stream, format, submissions, false)?.block(),
                (None, CallerQueue::Raw(queue)) => self.device.hold(*queue)?,
                (None, CallerQueue::Foreign(queue)) => queue.hold()?,
            }
        };
        let mut blocked = BlockedQueue::new(block, Some(self.side.clone()));
        blocked.timed = self.timer.for_gate(&self.device, &self.algorithm);
        Ok(blocked)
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
    pub unsafe fn start_collective(
        &mut self,
        call: DeviceCall,
        replays: &mut ReplayProgressHooks,
    ) -> Result<Request> {
        self.finish_setup(&call)?;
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
                        let watch = ReplayWatch::new(&self.comm, &on_stream.shared, &replays.is_closing);
                        replays.requests.push(self.comm.start_progress_hook(Box::new(watch)));
                    }
                    on_stream.capture(&self.comm, call, stream)
                }
                _ if is_capturing && call.collective() == Collective::Alltoallv => {
                    let transfers = exchange::pairs_of(&self.comm, &*self.device, &call)?;
                    self.start_exchanges(transfers, replays)?;
                    let agree = async |turn: &Turn| turn.barrier().await;
                    Ok(self.comm.start_task(call.signature(), task(AdvancedBy::Anyone, agree), false))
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

    fn staging(&mut self, needs: Needs) -> Result<Arc<Staging>> {
        let last = self.stagings.last();
        if let Some(staging) = last.filter(|staging| staging.holds(needs)) {
            return Ok(staging.clone());
        }
        let staging = Arc::new(Staging::new(&*self.device, needs, last.map(Arc::as_ref))?);
        self.stagings.push(staging.clone());
        Ok(staging)
    }

    /// Runs a collective behind a stream block: through peers' memory if the ranks meet on the host, else staged.
    unsafe fn start_held(&mut self, call: DeviceCall) -> Result<Request> {
        let program = self.comm.compile(&call.arguments())?;
        let staging = self.staging(Needs::of(&program))?;
        let meeting = if let Path::Meeting(peers) = &self.path { Some(peers.clone()) } else { None };
        let meeting = meeting.filter(|_| call.collective() != Collective::Alltoallv);
        let (comm, device, side, algorithm) =
            (self.comm.clone(), self.device.clone(), self.side.clone(), self.algorithm.clone());
        // SAFETY: by the caller's promise.
        let blocked = unsafe {
            self.hold(&call.queue, call.format(), program.plan.steps.len() * program.chunking.chunks)
        }?;
        let signature = call.signature();
        // In this order, so that the device has stopped before its memory is let go.
        let mut parts = (blocked, call, staging);
        let run = async move |turn: &Turn| {
            let (blocked, call, staging) = &mut parts;
            if let Some(meeting) = meeting.as_ref().filter(|meeting| meeting.get().is_none()) {
                let peers = peers::set_up(turn, &comm, device, &side).await?;
                meeting.get_or_init(|| peers);
            }
            turn.poll(|| blocked.reached()).await?;
            staged::fetch_factor(turn, call, staging, blocked).await?;
            if let Some(peers) = meeting.as_ref().and_then(|meeting| meeting.get()?.as_ref())
                && peers.run(turn, call, blocked).await?
            {
                *algorithm.lock() = peers.algorithm();
                return Ok(());
            }
            *algorithm.lock() = program.algorithm.name;
            staged::run(turn, call, &program, staging, blocked).await
        };
        Ok(self.comm.start_task(signature, task(AdvancedBy::Anyone, run), true))
    }

    /// Starts sends and receives of one queue behind one stream block, so that none waits for another.
    pub unsafe fn start_exchanges(
        &mut self,
        mut transfers: Vec<Transfer>,
        replays: &mut ReplayProgressHooks,
    ) -> Result<Vec<Request>> {
        let (bytes, submissions) = (exchange::lay_out(&mut transfers), exchange::submissions(&transfers));
        let queue = transfers[0].call.queue.clone();
        let transfers: Vec<_> = transfers.into_iter().map(Arc::new).collect();
        // SAFETY: by the caller's promise.
        unsafe {
            let is_capturing = self.is_capturing(&queue)?;
            if is_capturing && !self.comm.topology.is_one_host() {
                return Err(self.cannot_capture());
            }
            let pinned = self.slabs.take(&*self.device, (!is_capturing).then_some(&queue), bytes)?;
            let Some(stream) = self.stream(&queue).filter(|_| is_capturing) else {
                let blocked = self.hold(&queue, Format::Bytes, submissions)?;
                return Ok(exchange::start(&transfers, blocked, pinned));
            };
            let recorded = transfers.iter().map(|_| Request::ENDED).collect();
            let recipe = self.relay(stream, Format::Bytes, submissions, true)?;
            let is_closing = replays.is_closing.clone();
            let replayed = Replayed { transfers, recipe, pinned, running: Vec::new(), is_closing };
            replays.requests.push(self.comm.start_progress_hook(Box::new(replayed)));
            Ok(recorded)
        }
    }
}
