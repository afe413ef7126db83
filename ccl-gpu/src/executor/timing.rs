//! Device calls in the trace. Two marks enclose a call's kernel, and are read at a later call, since only a caller's
//! thread may ask the driver. Behind a stream block, the side queue times the work.

use super::call::{CallerQueue, DeviceCall};
use super::direct::Prepared;
use crate::{Device, KernelDevice, Mark, driver::monotonic};
use ccl_core::comm::Comm;
use ccl_core::trace::DeviceWork;
use std::{collections::VecDeque, ops::Range, sync::Arc};

/// A collective, or a group's sends and receives, whose times are yet to be known.
pub struct Pending {
    comm: Arc<Comm>,
    device: String,
    name: &'static str,
    /// 0 for sends and receives.
    number: u64,
    bytes: usize,
    pub algorithm: &'static str,
}

impl Pending {
    /// For calls that are about to start. `None` unless the communicator's calls are recorded.
    pub fn new<'a>(
        comm: &Arc<Comm>,
        device: &dyn Device,
        calls: impl IntoIterator<Item = &'a DeviceCall>,
    ) -> Option<Self> {
        let last = comm.tracer.as_ref()?.last_collective()?;
        let calls = Vec::from_iter(calls);
        let collective = calls.first()?.collective();
        let is_mixed = calls.iter().any(|other| other.collective() != collective);
        Some(Self {
            comm: comm.clone(),
            device: device.info().name.clone(),
            name: if is_mixed { "send and recv" } else { collective.name() },
            number: if collective.is_point_to_point() { 0 } else { last + 1 },
            bytes: calls.iter().map(|call| call.extent.larger()).sum(),
            algorithm: "",
        })
    }

    pub fn record(self, reached: u64, span: Option<Range<u64>>) {
        let Self { comm, device, name, number, bytes, algorithm } = self;
        if let Some(tracer) = &comm.tracer {
            tracer.device_work(DeviceWork { number, name, device: &device, algorithm, bytes, reached, span });
        }
    }
}

/// A device's kernels that are being timed.
#[derive(Default)]
pub struct Timer {
    marked: VecDeque<(Pending, [Box<dyn Mark>; 2])>,
}

impl Timer {
    /// A trace without the device's times is no reason to fail a call.
    ///
    /// # Safety
    /// The device owns the queue, which is not capturing.
    pub unsafe fn mark(device: &dyn KernelDevice, queue: &CallerQueue) -> Option<Box<dyn Mark>> {
        let CallerQueue::Raw(queue) = queue else { return None };
        // SAFETY: by the caller's promise.
        unsafe { device.mark(*queue) }.ok()
    }

    pub fn add(&mut self, mut pending: Pending, prepared: &Prepared, marks: [Option<Box<dyn Mark>>; 2]) {
        pending.algorithm = prepared.algorithm;
        if let Some(tracer) = &pending.comm.tracer {
            let within = prepared.traffic.iter().filter(|&&(peer, _)| peer < pending.comm.size());
            within.for_each(|&(peer, bytes)| tracer.device_traffic(peer, bytes));
        }
        match marks {
            [Some(first), Some(last)] => self.marked.push_back((pending, [first, last])),
            _ => pending.record(monotonic(), None),
        }
    }

    /// Records the calls that their queues have passed, and tells whether that is all of them.
    pub fn collect(&mut self) -> bool {
        while let Some((_, [first, last])) = self.marked.front() {
            let span = match last.time() {
                Ok(None) => return false,
                Ok(Some(end)) => first.time().ok().flatten().map(|start| start..end),
                Err(_) => None,
            };
            if let (Some((pending, _)), Some(span)) = (self.marked.pop_front(), span) {
                pending.record(span.start, Some(span));
            }
        }
        true
    }
}
