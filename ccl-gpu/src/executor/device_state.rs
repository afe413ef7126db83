//! What a communicator keeps on one device.

use super::call::{CallerQueue, DeviceCall};
use super::direct::{Connection, Direct, Started};
use super::timing::{Pending, Timer};
use super::{exit::DriverUser, failure::Policy, staged::Staged, transfer::Transfer};
use crate::{Device, Execution};
use ccl_core::comm::{Comm, Request};
use ccl_core::{Error, Result};
use std::sync::Arc;

pub enum Path {
    Direct(Box<Direct>),
    Staged(Staged),
}

pub struct DeviceState {
    comm: Arc<Comm>,
    pub timer: Timer,
    pub path: Path,
    /// Of the last collective.
    pub algorithm: &'static str,
    /// What this rank's kernels have left to the proxy to send, counting a captured call once.
    pub proxied_bytes: usize,
    pub device: Arc<dyn Device>,
}

impl DeviceState {
    pub fn new(comm: &Arc<Comm>, policy: &Arc<Policy>, device: Arc<dyn Device>) -> Result<Self> {
        let path = match device.clone().execution() {
            Execution::Kernels(device) => Path::Direct(Box::new(Direct::new(comm, policy, device)?)),
            Execution::Staged(device) => Path::Staged(Staged::new(comm, policy, device)?),
        };
        Ok(Self {
            comm: comm.clone(),
            timer: Timer::default(),
            path,
            algorithm: "",
            proxied_bytes: 0,
            device,
        })
    }

    pub fn direct(&mut self) -> Option<&mut Direct> {
        match &mut self.path {
            Path::Direct(direct) => Some(direct),
            Path::Staged(_) => None,
        }
    }

    pub fn driver_user(&self) -> Option<DriverUser> {
        match &self.path {
            Path::Direct(_) => None,
            Path::Staged(staged) => Some(staged.driver_user()),
        }
    }

    /// Whether no queue and no graph will touch our memory any more.
    pub fn can_be_freed(&mut self) -> bool {
        self.direct().is_none_or(|direct| direct.is_idle() && direct.captured_calls() == 0)
    }

    /// Starts a kernel, between two marks if it is traced.
    ///
    /// # Safety
    /// Here and below, the device owns the calls' queue, and their buffers stay valid until they have run.
    unsafe fn start_kernel(
        direct: &mut Direct,
        timer: &mut Timer,
        queue: &CallerQueue,
        timed: Option<Pending>,
        start: impl FnOnce(&mut Direct, bool) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: by the caller's promise.
        let is_captured = unsafe { direct.runtime.is_capturing(queue) }?;
        let Some(timed) = timed.filter(|_| !is_captured) else { return start(direct, is_captured) };
        timer.collect();
        // SAFETY: by the caller's promise.
        let mark = |direct: &Direct| unsafe { Timer::mark(&*direct.runtime.device, queue) };
        let first = mark(direct);
        let started = start(direct, is_captured)?;
        timer.add(timed, &started.prepared, [first, mark(direct)]);
        Ok(started)
    }

    /// An error that has not failed the communicator comes before anything was queued.
    pub unsafe fn start_collective(&mut self, call: DeviceCall) -> Result<Request> {
        let timed = Pending::new(&self.comm, &*self.device, [&call]);
        // SAFETY: by the caller's promise.
        let (request, algorithm) = unsafe {
            match &mut self.path {
                Path::Staged(staged) => staged.start_collective(call, timed)?,
                Path::Direct(direct) => {
                    let start =
                        |direct: &mut Direct, is_captured| direct.start_collective(&call, is_captured);
                    let mut started = Self::start_kernel(direct, &mut self.timer, &call.queue, timed, start)?;
                    self.proxied_bytes += started.prepared.proxied_bytes;
                    (started.requests.remove(0), started.prepared.algorithm)
                }
            }
        };
        self.algorithm = algorithm;
        Ok(request)
    }

    /// `connections` has each transfer's, if it has one.
    pub unsafe fn start_transfers(
        &mut self,
        transfers: Vec<Transfer>,
        connections: Vec<Option<Arc<Connection>>>,
    ) -> Result<Vec<Request>> {
        let timed = Pending::new(&self.comm, &*self.device, transfers.iter().map(|transfer| &transfer.call));
        // SAFETY: by the caller's promise.
        unsafe {
            match &mut self.path {
                Path::Staged(staged) => staged.start_transfers(transfers, timed),
                Path::Direct(direct) => {
                    let start = |direct: &mut Direct, is_captured| {
                        direct.start_transfers(&transfers, connections, is_captured)
                    };
                    let started =
                        Self::start_kernel(direct, &mut self.timer, &transfers[0].call.queue, timed, start)?;
                    self.proxied_bytes += started.prepared.proxied_bytes;
                    Ok(started.requests)
                }
            }
        }
    }

    pub unsafe fn fail_on_queue(&mut self, call: &DeviceCall, error: &Error) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe {
            match &mut self.path {
                Path::Staged(staged) => staged.fail_on_queue(call),
                Path::Direct(direct) => direct.fail_on_queue(call, error),
            }
        }
    }
}
