//! Runs a communicator's calls on device memory, ordered on the caller's queue: as kernels on CUDA and Level Zero
//! ([`direct`]), and by the host on OpenCL ([`staged`]).

mod call;
mod device_state;
mod direct;
mod exit;
mod failure;
mod group;
mod reducer;
mod slabs;
mod staged;
mod task;
mod timing;
mod transfer;
mod window;

pub use call::{ForeignQueue, On, on_foreign, with_factor_at, with_wrapping_averages};
pub use direct::{OneSided, Window};
pub use failure::{ERROR_TIMEOUT, end_process};
pub use group::Group;
pub use reducer::Reducer;

use call::{CallerQueue, DeviceCall};
use ccl_core::comm::{Comm, Request};
use ccl_core::sync::Mutex;
use ccl_core::{Call, Collective, Error, ErrorExt, Result, error, fork::PerProcess};
use device_state::DeviceState;
use direct::{Connection, Direct, handshake::block_on};
use failure::Policy;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use transfer::Transfer;

/// OpenCL programs may bring a new context at any call. Beyond so many, the oldest one's memory is given back.
const MAX_DEVICES: usize = 8;

/// How long a communicator that is dropped waits for its queued calls, and then for queues to leave them.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The memory of communicators that were dropped while a queue or a graph still had calls of theirs. Freeing may wait
/// for the device, so it is left to the next communicator that comes to a device or is dropped.
static LEFT_OVER: PerProcess<Mutex<Vec<DeviceState>>> = PerProcess::new();

/// It may wait for the whole device.
pub fn free_left_over() {
    let unused: Vec<_> = LEFT_OVER.get().lock().extract_if(.., DeviceState::can_be_freed).collect();
    drop(unused);
}

#[derive(Default)]
struct State {
    /// The one that was last used comes last.
    devices: Vec<DeviceState>,
    unfinished: VecDeque<Request>,
}

impl State {
    /// The state of the device that a call was checked for.
    fn device_of(&mut self, call: &DeviceCall) -> Result<&mut DeviceState> {
        let found =
            self.devices.iter_mut().rev().find(|state| Arc::as_ptr(&state.device).addr() == call.context);
        found.ok_or_else(|| error!(InvalidArgument, "queue: a group can use {MAX_DEVICES} contexts at most"))
    }

    fn is_ready_for(&mut self, call: &DeviceCall) -> bool {
        self.device_of(call).ok().and_then(DeviceState::direct).is_none_or(|direct| direct.is_ready_for(call))
    }

    async fn set_up(&mut self, comm: &Comm, calls: &[&DeviceCall]) -> Result<()> {
        let Some(direct) = self.device_of(calls[0])?.direct() else { return Ok(()) };
        direct.set_up(calls).await.map_err(|error| fail(comm, calls[0].signature().name(), error))
    }

    fn connection_for(&mut self, call: &DeviceCall) -> Option<Arc<Connection>> {
        self.device_of(call).ok()?.direct()?.connection_for(call)
    }

    /// # Safety
    /// As for [`Engine::start`].
    unsafe fn start_collective(&mut self, call: DeviceCall) -> Result<Request> {
        // SAFETY: by the caller's promise.
        let request = unsafe { self.device_of(&call)?.start_collective(call) }?;
        self.note(&request);
        Ok(request)
    }

    /// The transfers are of one queue, and the first is of this communicator.
    unsafe fn start_transfers(
        &mut self,
        transfers: Vec<Transfer>,
        connections: Vec<Option<Arc<Connection>>>,
    ) -> Result<Vec<Request>> {
        // SAFETY: by the caller's promise.
        unsafe { self.device_of(&transfers[0].call)?.start_transfers(transfers, connections) }
    }

    fn note(&mut self, request: &Request) {
        while self.unfinished.front().is_some_and(|request| request.result().is_some()) {
            self.unfinished.pop_front();
        }
        self.unfinished.push_back(request.clone());
    }

    fn direct(&mut self) -> Option<&mut Direct> {
        self.devices.iter_mut().find_map(DeviceState::direct)
    }

    /// After the last call has ended, its queue is about to pass the mark behind it.
    fn collect_times(&mut self) {
        wait_for(CLOSE_TIMEOUT, || self.devices.iter_mut().all(|state| state.timer.collect()));
    }
}

/// The device side of one communicator. It costs nothing before the first call.
pub struct Engine {
    comm: Arc<Comm>,
    policy: Arc<Policy>,
    state: Mutex<State>,
}

impl Engine {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { policy: Policy::new(&comm), comm, state: Mutex::default() }
    }

    /// The state for a queue's device.
    unsafe fn device_for<'a>(
        &self,
        state: &'a mut State,
        queue: &CallerQueue,
    ) -> Result<&'a mut DeviceState> {
        let mut found = None;
        for (index, known) in state.devices.iter().enumerate().rev() {
            let owns = match queue {
                // SAFETY: the caller vouches for the queue.
                CallerQueue::Raw(queue) => unsafe { known.device.owns(*queue) }?,
                CallerQueue::Foreign(queue) => Arc::ptr_eq(&queue.device(), &known.device),
            };
            if owns {
                found = Some(index);
                break;
            }
        }
        match found {
            Some(index) => state.devices[index..].rotate_left(1),
            // SAFETY: the caller vouches for the queue.
            None => unsafe { self.admit(state, queue) }?,
        }
        state.devices.last_mut().ok_or_else(|| error!(Device, "the communicator has no device"))
    }

    unsafe fn admit(&self, state: &mut State, queue: &CallerQueue) -> Result<()> {
        let device = match queue {
            CallerQueue::Raw(queue) => {
                // SAFETY: the caller vouches for the queue, which `owns` also checks.
                unsafe { crate::adopt(*queue).and_then(|it| it.owns(*queue).map(|_| it)) }?
            }
            CallerQueue::Foreign(queue) => queue.device(),
        };
        if let Some(bound) = state.direct().filter(|_| device.info().backend != crate::Backend::OpenCl) {
            let name = &bound.runtime.device.info().name;
            return Err(error!(
                InvalidArgument,
                "queue: it is of another device or context than this communicator's first call, on {name}"
            ));
        }
        if state.devices.len() >= MAX_DEVICES
            && let Some(oldest) = state.devices.iter_mut().position(|known| known.direct().is_none())
        {
            state.devices.remove(oldest);
        }
        direct::if_process_is_idle(free_left_over);
        state.devices.push(DeviceState::new(&self.comm, &self.policy, device)?);
        Ok(())
    }

    unsafe fn check(&self, state: &mut State, call: &Call, on: &On) -> Result<DeviceCall> {
        // SAFETY: by the caller's promise.
        let device = unsafe { self.device_for(state, &on.queue) }?;
        match device.direct() {
            Some(_) => direct::check_source(&self.comm, call)?,
            None => on.queue.check_is_not_recording()?,
        }
        DeviceCall::new(&self.comm, &device.device, call, on, device.driver_user())
    }

    /// A caller that ignores this error must not find its input where the result should be.
    unsafe fn check_alive(&self, call: &Call, on: &On) -> Result<()> {
        self.comm.check_owned()?;
        let Err(error) = self.comm.check() else { return self.comm.check_reentry() };
        if matches!(on.queue, CallerQueue::Foreign(_)) && self.policy.holds(true) {
            let mut state = self.state.lock();
            // SAFETY: by the caller's promise. The communicator's error is the one that matters.
            let _ = unsafe {
                self.check(&mut state, call, on)
                    .and_then(|call| state.device_of(&call)?.fail_on_queue(&call, &error))
            };
        }
        Err(error)
    }

    /// Queues a call. A bad argument is refused here, and other errors come from the request.
    ///
    /// # Safety
    /// The queue is valid, and the buffers stay valid until the queue has passed the call.
    pub unsafe fn start(&self, call: &Call, on: &On) -> Result<Request> {
        // SAFETY: by the caller's promise.
        let started = unsafe {
            self.check_alive(call, on)?;
            let _announcement = self.comm.announce_call(call);
            self.check_and_start(call, on)
        };
        let request = started.map_err(|error| {
            // SAFETY: by the caller's promise.
            let failure = unsafe { self.check_alive(call, on) }.err();
            failure.unwrap_or_else(|| self.comm.refuse(call.collective, error))
        })?;
        self.attend(&request);
        Ok(request)
    }

    /// Collective: does now what the first call would, so that no call on `on`'s device waits for a peer on the host.
    ///
    /// # Safety
    /// The queue is valid.
    pub unsafe fn connect(&self, on: &On) -> Result<()> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let call = unsafe { self.check(&mut state, &Call::barrier(), on) };
        let call = call.map_err(|error| fail(&self.comm, "set-up", error))?;
        block_on(state.set_up(&self.comm, &[&call]), || self.comm.abort("was interrupted"))
    }

    unsafe fn check_and_start(&self, call: &Call, on: &On) -> Result<Request> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let call = unsafe { self.check(&mut state, call, on) }?;
        if !state.is_ready_for(&call) {
            block_on(state.set_up(&self.comm, &[&call]), || self.comm.abort("was interrupted"))?;
        }
        if !call.collective().is_point_to_point() {
            // SAFETY: by the caller's promise.
            return unsafe { state.start_collective(call) };
        }
        let connections = vec![state.connection_for(&call)];
        // SAFETY: by the caller's promise.
        let request =
            unsafe { state.start_transfers(vec![Transfer { comm: self.comm.clone(), call }], connections) }?
                .remove(0);
        state.note(&request);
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

    /// Says that this communicator's callers may never ask for an error, so a failed call has to hold its queue.
    pub fn set_unattended(&self) {
        self.policy.set_unattended();
    }

    /// The program is being told how the communicator fares. If it has failed, held queues go on.
    pub fn acknowledge(&self) {
        if self.comm.check_owned().is_ok() && self.comm.check().is_err() {
            self.policy.release();
        }
    }

    /// The program has been given the error and will [`release`](Self::release) the queues itself, so its process goes on.
    pub fn take_error(&self) {
        if self.comm.check_owned().is_ok() && self.comm.check().is_err() {
            self.policy.set_taken();
        }
    }

    pub fn is_error_taken(&self) -> bool {
        self.policy.is_taken()
    }

    /// No call holds its queue any more, whether it has failed already or does so later.
    pub fn release(&self) {
        if self.comm.check_owned().is_ok() {
            self.policy.release();
        }
    }

    /// Whether no call or replay is being started, queued or held. It does not wait.
    pub fn is_idle(&self) -> bool {
        let Some(mut state) = self.state.try_lock().filter(|_| self.comm.check_owned().is_ok()) else {
            return false;
        };
        state.direct().is_none_or(|direct| direct.is_idle())
    }

    /// Whether a call has used this device, in this context.
    pub fn uses(&self, device: &Arc<dyn crate::Device>) -> bool {
        self.state.lock().devices.iter().any(|known| Arc::ptr_eq(&known.device, device))
    }

    /// How the last collective runs: the name of its algorithm, or `shared_device`.
    pub fn last_algorithm(&self) -> &'static str {
        self.state.lock().devices.last().map_or("", |state| state.algorithm)
    }

    /// The bytes that kernels have written to host memory, to be sent from there.
    pub fn proxied_bytes(&self) -> usize {
        self.state.lock().devices.iter().map(|state| state.proxied_bytes).sum()
    }

    /// The captured calls for which memory is still kept.
    pub fn captured_calls(&self) -> usize {
        self.state.lock().direct().map_or(0, Direct::captured_calls)
    }

    /// Waits for every call that was queued.
    pub fn finish(&self) -> Result<()> {
        self.comm.check_owned()?;
        let unfinished = std::mem::take(&mut self.state.lock().unfinished);
        let result = unfinished.iter().map(|request| request.wait().map(drop)).fold(Ok(()), Result::and);
        self.state.lock().collect_times();
        result
    }

    /// Gives all device memory back, before the communicator is left. Calls that do not end soon are aborted.
    pub fn close(&self) {
        if self.retire() {
            free_left_over();
        }
    }

    /// As [`close`](Self::close), but leaves the memory to [`free_left_over`]. Says whether there is any.
    pub fn retire(&self) -> bool {
        if self.comm.check_owned().is_err() {
            // The drivers' threads and locks are the parent's.
            std::mem::forget(self.state.try_lock().map(|mut state| std::mem::take(&mut *state)));
            return false;
        }
        let mut state = std::mem::take(&mut *self.state.lock());
        if state.devices.is_empty() {
            return false;
        }
        let has_ended =
            |requests: &VecDeque<Request>| requests.iter().all(|request| request.test().is_some());
        let is_idle = |state: &mut State| state.direct().is_none_or(|direct| direct.is_idle());
        if !wait_for(CLOSE_TIMEOUT, || {
            has_ended(&state.unfinished) && (self.comm.check().is_err() || is_idle(&mut state))
        }) {
            self.comm.abort("dropped the communicator while its device calls were queued");
        }
        let replay_hooks = state.direct().map(Direct::close).unwrap_or_default();
        replay_hooks.iter().for_each(|hook| drop(hook.wait()));
        if self.comm.check().is_err() {
            self.comm.drain();
        }
        state.collect_times();
        wait_for(CLOSE_TIMEOUT, || is_idle(&mut state));
        LEFT_OVER.get().lock().append(&mut state.devices);
        true
    }
}

/// Waits at most `limit` for something that wakes nobody, and says whether it came.
fn wait_for(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    if holds() {
        return true;
    }
    let start = Instant::now();
    while !holds() {
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Fails the communicator with an error of this rank's device, worded so that the other ranks can place it.
fn fail(comm: &Comm, call: &str, error: Error) -> Error {
    let (rank, who) = (comm.rank, comm.membership.identity(comm.rank));
    comm.fail(match error.rank() {
        Some(_) => error,
        None => error.within(format_args!("{call} on rank {rank} ({who})")).blaming(rank),
    })
}
