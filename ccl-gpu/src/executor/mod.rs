//! Runs a communicator's calls on device memory, ordered on the caller's queue.
//!
//! | path | when | who orders it |
//! |---|---|---|
//! | [`peers::on_stream`] | one host, shared device memory, a device with streams | the streams themselves |
//! | [`peers`] | the same without streams | the host, behind a stream block |
//! | [`staged`], [`exchange`] | everywhere else | the host, behind a stream block or a [`relay`] |

mod blocked;
mod call;
mod device_state;
mod exchange;
mod group;
mod peers;
mod relay;
mod slabs;
mod staged;
mod staging;
mod timing;
mod turn;

pub use call::{ForeignQueue, On, on_foreign};
pub use group::Group;

use crate::{Device, Streams};
use call::{CallerQueue, DeviceCall};
use ccl_core::comm::{Comm, Request};
use ccl_core::{Call, Collective, Error, ErrorExt, Result, error};
use device_state::DeviceState;
use exchange::Transfer;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Release};
use std::time::{Duration, Instant};
use timing::Label;

/// OpenCL programs may bring a new context at any call. Beyond so many, the oldest one's memory is given back.
const MAX_DEVICES: usize = 8;

/// How long a communicator that is dropped waits for its queued calls, and then for streams to leave them.
const PATIENCE: Duration = Duration::from_secs(2);

/// Progress hooks that serve captured graphs, and run until the communicator ends.
#[derive(Default)]
struct ReplayProgressHooks {
    requests: Vec<Request>,
    is_closing: Arc<AtomicBool>,
}

#[derive(Default)]
struct State {
    /// The one that was last used comes last.
    stations: Vec<DeviceState>,
    unfinished: VecDeque<Request>,
    replays: ReplayProgressHooks,
}

/// The device side of one communicator. It costs nothing before the first call.
pub struct Engine {
    comm: Arc<Comm>,
    state: Mutex<State>,
}

impl State {
    /// The station for a queue, and the progress hooks that it may add to.
    unsafe fn station(
        &mut self,
        comm: &Arc<Comm>,
        queue: &CallerQueue,
    ) -> Result<(&mut DeviceState, &mut ReplayProgressHooks)> {
        let mut found = None;
        for (index, station) in self.stations.iter().enumerate().rev() {
            let owns = match queue {
                // SAFETY: the caller vouches for the queue.
                CallerQueue::Raw(queue) => unsafe { station.device.owns(*queue) }?,
                CallerQueue::Foreign(queue) => Arc::ptr_eq(&queue.device(), &station.device),
            };
            if owns {
                found = Some(index);
                break;
            }
        }
        let station = match (found, queue) {
            (Some(index), _) => self.stations.remove(index),
            // SAFETY: the caller vouches for the queue.
            (None, CallerQueue::Raw(queue)) => self.admit(comm, unsafe { crate::adopt(*queue) }?)?,
            (None, CallerQueue::Foreign(queue)) => self.admit(comm, queue.device())?,
        };
        let last = self.stations.len();
        self.stations.push(station);
        Ok((&mut self.stations[last], &mut self.replays))
    }

    fn admit(&mut self, comm: &Arc<Comm>, device: Arc<dyn Device>) -> Result<DeviceState> {
        let shares = |station: &&DeviceState| station.device.sharing().is_some();
        if let Some(bound) = self.stations.iter().find(shares).filter(|_| device.sharing().is_some()) {
            let name = &bound.device.info().name;
            return Err(error!(
                InvalidArgument,
                "queue: it is of another device or context than this communicator's first call, on {name}"
            ));
        }
        if self.stations.len() >= MAX_DEVICES
            && let Some(oldest) = self.stations.iter().position(|station| !shares(&station))
        {
            self.stations.remove(oldest);
        }
        DeviceState::new(comm, device)
    }

    fn note(&mut self, request: &Request) {
        while self.unfinished.front().is_some_and(|request| request.result().is_some()) {
            self.unfinished.pop_front();
        }
        self.unfinished.push_back(request.clone());
    }
}

impl Engine {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { comm, state: Mutex::default() }
    }

    unsafe fn check(&self, call: &Call, on: &On) -> Result<DeviceCall> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let (station, _) = unsafe { state.station(&self.comm, &on.queue) }?;
        DeviceCall::new(&self.comm, &*station.device, call, on)
    }

    /// Queues a call. A bad argument is refused here, and other errors come from the request.
    ///
    /// # Safety
    /// The queue is valid, and the buffers stay valid until the queue has passed the call.
    pub unsafe fn start(&self, call: &Call, on: &On) -> Result<Request> {
        self.comm.check()?;
        let _announcement = self.comm.announce_call(call);
        // SAFETY: by the caller's promise.
        let started = unsafe {
            self.check(call, on).and_then(|checked| match call.collective.is_point_to_point() {
                true => Ok(self.start_exchanges(vec![Transfer::new(self.comm.clone(), checked)])?.remove(0)),
                false => self.start_collective(checked),
            })
        };
        let request = started.map_err(|error| self.refuse(call.collective, error))?;
        self.attend(&request);
        Ok(request)
    }

    fn refuse(&self, collective: Collective, error: Error) -> Error {
        self.comm.check().err().unwrap_or_else(|| self.comm.refuse(collective, error))
    }

    /// Where no thread of ours may use the transport, nothing else would ever let the queue go on.
    fn attend(&self, request: &Request) {
        if self.comm.callers_only {
            // The caller gets the outcome from the request.
            let _ = request.wait();
        }
    }

    unsafe fn start_collective(&self, call: DeviceCall) -> Result<Request> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let request = unsafe {
            let (station, replays) = state.station(&self.comm, &call.queue)?;
            station.timed(Label::new(&self.comm, [&call]), |station| station.start_collective(call, replays))
        };
        request.inspect(|request| state.note(request))
    }

    /// The transfers are of one queue, and the first is of this communicator.
    unsafe fn start_exchanges(&self, transfers: Vec<Transfer>) -> Result<Vec<Request>> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let requests = unsafe {
            let (station, replays) = state.station(&self.comm, &transfers[0].call.queue)?;
            let label = Label::new(&self.comm, transfers.iter().map(|transfer| &transfer.call));
            station.timed(label, |station| station.start_exchanges(transfers, replays))
        };
        requests.inspect(|requests| requests.iter().for_each(|request| state.note(request)))
    }

    /// How the last collective that has begun runs: `shared_device`, `slices`, or a staged algorithm.
    pub fn last_algorithm(&self) -> &'static str {
        self.state.lock().stations.last().map_or("", |station| *station.algorithm.lock())
    }

    /// Waits for every call that was queued.
    pub fn finish(&self) -> Result<()> {
        self.comm.check_owned()?;
        let unfinished = std::mem::take(&mut self.state.lock().unfinished);
        let result = unfinished.iter().map(|request| request.wait().map(drop)).fold(Ok(()), Result::and);
        collect_times(&mut self.state.lock().stations);
        result
    }

    /// Gives all device memory back, before the communicator is left. Calls that do not end soon are aborted.
    pub fn close(&self) {
        if self.comm.check_owned().is_err() {
            // The drivers' threads and locks are the parent's.
            return std::mem::forget(self.state.try_lock().map(|mut state| std::mem::take(&mut *state)));
        }
        let State { mut stations, unfinished, replays } = std::mem::take(&mut *self.state.lock());
        replays.is_closing.store(true, Release);
        let requests = || unfinished.iter().chain(&replays.requests);
        if !wait_for(PATIENCE, || requests().all(|request| request.test().is_some())) {
            self.comm.abort("dropped the communicator while its device calls were queued");
        }
        if self.comm.check().is_err() && !stations.is_empty() {
            self.comm.drain();
        }
        collect_times(&mut stations);
        // A stream that is still busy with the caller's earlier work will come to our words later.
        if !wait_for(PATIENCE, || stations.iter().all(DeviceState::is_idle)) {
            std::mem::forget(stations);
        }
    }
}

/// After the last call has ended, its stream is about to pass the mark behind it.
fn collect_times(stations: &mut [DeviceState]) {
    let start = Instant::now();
    for station in stations {
        wait_for(PATIENCE.saturating_sub(start.elapsed()), || station.timer.collect());
    }
}

/// Waits at most `limit` for something that rings no eventcount, and says whether it came.
fn wait_for(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

fn streams_of(device: &dyn Device) -> Result<&dyn Streams> {
    device.streams().ok_or_else(|| error!(Unsupported, "{} has no streams", device.info().backend))
}

/// Words an error of this rank's device so that the other ranks can place it.
fn own_fault(comm: &Comm, call: &DeviceCall, error: Error) -> Error {
    let (rank, name) = (comm.rank, call.signature().name());
    match error.rank() {
        Some(_) => error,
        None => error
            .within(format_args!("{name} on rank {rank} ({})", comm.membership.identity(rank)))
            .blaming(rank),
    }
}
