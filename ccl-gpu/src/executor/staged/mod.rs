//! A communicator on an OpenCL device, whose memory no peer can map and whose kernels cannot wait. A call blocks the
//! caller's queue, and the host is the proxy for all of its messages.

mod blocked;
mod collective;
mod staging;
mod transfers;

use super::call::{CallerQueue, DeviceCall, OUTPUT};
use super::exit::{DriverUser, DriverUsers};
use super::failure::Policy;
use super::task::{Turn, task};
use super::timing::Pending;
use super::{slabs::Slabs, transfer::Transfer};
use crate::StagedDevice;
use blocked::{BlockedQueue, Outputs, Side};
use ccl_core::Result;
use ccl_core::comm::{Comm, Request};
use ccl_core::executor::Schedule;
use staging::{Needs, Staging};
use std::sync::Arc;

/// It holds on to all that tasks use, so that a driver's frees run on the caller's thread.
pub struct Staged {
    comm: Arc<Comm>,
    policy: Arc<Policy>,
    /// The last is the largest, and in use.
    stagings: Vec<Arc<Staging>>,
    slabs: Slabs,
    side: Arc<Side>,
    device: Arc<dyn StagedDevice>,
    users: Arc<DriverUsers>,
}

impl Staged {
    pub fn new(comm: &Arc<Comm>, policy: &Arc<Policy>, device: Arc<dyn StagedDevice>) -> Result<Self> {
        let side = Side::new(device.side_queue(comm.settings.trace.is_some())?, policy);
        Ok(Self {
            comm: comm.clone(),
            policy: policy.clone(),
            stagings: Vec::new(),
            slabs: Slabs::default(),
            side,
            device,
            users: DriverUsers::new(comm),
        })
    }

    pub fn driver_user(&self) -> DriverUser {
        self.users.add()
    }

    /// # Safety
    /// Here and below, the device owns the calls' queue, and their buffers stay valid until they have run.
    unsafe fn block<'a>(
        &self,
        queue: &CallerQueue,
        calls: impl IntoIterator<Item = &'a DeviceCall>,
    ) -> Result<BlockedQueue> {
        let mut outputs = Outputs {
            holds: self.policy.holds(matches!(queue, CallerQueue::Foreign(_))),
            user: Some(self.driver_user()),
            ..Outputs::default()
        };
        for call in calls {
            outputs.ranges.push((call.places()[OUTPUT], call.extent.output));
            outputs.retained.extend(call.retained.iter().cloned());
        }
        let block = match queue {
            // SAFETY: by the caller's promise.
            CallerQueue::Raw(queue) => unsafe { self.device.block(*queue) }?,
            CallerQueue::Foreign(queue) => queue.block()?,
        };
        Ok(BlockedQueue::new(block, &self.side, &self.comm, outputs))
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

    /// Also gives the algorithm. An error comes before anything was queued.
    pub unsafe fn start_collective(
        &mut self,
        call: DeviceCall,
        mut timed: Option<Pending>,
    ) -> Result<(Request, &'static str)> {
        let (comm, arguments) = (&self.comm, call.arguments());
        let choice = comm.choose(&arguments, comm.wire());
        let schedule = Schedule::for_device(&arguments, choice, &comm.topology, comm.rank)?;
        let staging = self.staging(Needs::of(&schedule))?;
        let (signature, algorithm) = (call.signature(), schedule.algorithm.name);
        let match_id = call.arguments().match_id.to_owned();
        // SAFETY: by the caller's promise.
        let mut blocked = unsafe { self.block(&call.queue, [&call]) }?;
        timed.iter_mut().for_each(|timed| timed.algorithm = algorithm);
        blocked.timed = timed;
        // In this order, so that the device has stopped before its memory is let go.
        let mut parts = (blocked, call, staging);
        let run = async move |turn: &Turn| {
            let (blocked, call, staging) = &mut parts;
            turn.poll(|| blocked.reached()).await?;
            collective::fetch_factor(turn, call, staging, blocked).await?;
            collective::run(turn, call, &schedule, staging, blocked).await?;
            blocked.has_succeeded = true;
            Ok(())
        };
        Ok((self.comm.start_task(signature, task(&match_id, run), true), algorithm))
    }

    /// Starts sends and receives of one queue behind one block, so that none waits for another.
    pub unsafe fn start_transfers(
        &mut self,
        transfers: Vec<Transfer>,
        timed: Option<Pending>,
    ) -> Result<Vec<Request>> {
        let queue = transfers[0].call.queue.clone();
        let (transfers, bytes) = transfers::lay_out(transfers);
        let allocate = |bytes| self.device.allocate(crate::MemoryKind::Pinned, bytes);
        let pinned = self.slabs.take(Some(&queue), bytes, allocate)?;
        // SAFETY: by the caller's promise.
        let mut blocked =
            unsafe { self.block(&queue, transfers.iter().map(|placed| &placed.transfer.call)) }?;
        blocked.timed = timed;
        Ok(transfers::start(transfers, blocked, pinned))
    }

    /// For a call on a communicator that has failed: fills its output, and holds its queue.
    pub unsafe fn fail_on_queue(&mut self, call: &DeviceCall) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.block(&call.queue, [call]) }.map(drop)
    }
}
