//! Device calls in the trace. Behind a stream block, the side queue times the work. On a stream, two marks enclose the
//! call, and are read at a later one, since only a caller's thread may ask that driver.

use super::call::{CallerQueue, DeviceCall};
use crate::streams::Mark;
use crate::{Device, RawQueue};
use ccl_core::comm::{Comm, Extent};
use ccl_core::trace::{DeviceWork, Tracer};
use ccl_core::{Collective, Collective::*};
use parking_lot::Mutex;
use std::{collections::VecDeque, ops::Range, sync::Arc};

/// What the trace says of a collective, or of the sends and receives behind one stream block.
pub struct Label {
    comm: Arc<Comm>,
    pub queue: CallerQueue,
    collective: Collective,
    name: &'static str,
    root: usize,
    extent: Extent,
    bytes: usize,
    /// The algorithm if the call is staged through the host.
    staged: &'static str,
}

impl Label {
    /// `None` unless the communicator's calls are recorded.
    pub fn new<'a>(comm: &Arc<Comm>, calls: impl IntoIterator<Item = &'a DeviceCall>) -> Option<Self> {
        comm.tracer.as_ref()?.last_collective()?;
        let calls = Vec::from_iter(calls);
        let first = calls.first()?;
        let (call, bytes) = (first.arguments(), calls.iter().map(|call| call.extent.larger()).sum());
        let (collective, root) = (call.collective, call.root);
        let is_mixed = calls.iter().any(|other| other.collective() != collective);
        let name = if is_mixed { "send and recv" } else { collective.name() };
        let staged = if collective.is_point_to_point() { "" } else { comm.algorithm(&call) };
        Some(Self {
            comm: comm.clone(),
            queue: first.queue.clone(),
            collective,
            name,
            root,
            extent: first.extent,
            bytes,
            staged,
        })
    }

    /// The number of the collective that starts so many after the last.
    fn number(&self, ahead: u64) -> u64 {
        let last = self.comm.tracer.as_ref().and_then(Tracer::last_collective);
        last.filter(|_| !self.collective.is_point_to_point()).map_or(0, |last| last + ahead)
    }

    /// What goes from this rank's buffers to those of `peer` where kernels reach both.
    fn direct_bytes(&self, peer: usize) -> usize {
        let (input, size) = (self.extent.input, self.comm.size());
        match self.collective {
            Allreduce => 2 * input / size,
            ReduceScatter | Alltoall | Scatter => input / size,
            Reduce | Gather if peer != self.root => 0,
            _ => input,
        }
    }
}

/// A call whose times are yet to be known.
pub struct Pending {
    label: Label,
    device: Arc<dyn Device>,
    number: u64,
    algorithm: Arc<Mutex<&'static str>>,
}

impl Pending {
    pub fn record(self, reached: u64, span: Option<Range<u64>>) {
        let Self { label, device, number, algorithm } = self;
        let Some(tracer) = &label.comm.tracer else { return };
        let algorithm = if number == 0 { "" } else { *algorithm.lock() };
        if algorithm != label.staged {
            let peers = (0..label.comm.size()).filter(|&peer| peer != label.comm.rank);
            peers.for_each(|peer| tracer.device_traffic(peer, label.direct_bytes(peer)));
        }
        let (name, device, bytes) = (label.name, &device.info().name, label.bytes);
        tracer.device_work(DeviceWork { number, name, device, algorithm, bytes, reached, span });
    }
}

/// A station's calls that are being timed.
#[derive(Default)]
pub struct Timer {
    /// The call that is being started.
    starting: Option<Label>,
    /// On a stream, the mark before that call.
    first_mark: Option<(RawQueue, Box<dyn Mark>)>,
    is_staged: bool,
    marked: VecDeque<(Pending, [Box<dyn Mark>; 2])>,
}

impl Timer {
    /// `stream` is the call's queue, if the device has streams.
    ///
    /// # Safety
    /// The device owns the stream, which is not capturing.
    pub unsafe fn begin(&mut self, label: Label, device: &dyn Device, stream: Option<RawQueue>) {
        self.collect();
        // SAFETY: by the caller's promise.
        let mark = |stream| Some((stream, unsafe { device.streams()?.mark(stream) }.ok()?));
        (self.starting, self.first_mark, self.is_staged) = (Some(label), stream.and_then(mark), false);
    }

    /// The call gets a stream block, whose holder records it unless marks do.
    pub fn for_gate(
        &mut self,
        device: &Arc<dyn Device>,
        algorithm: &Arc<Mutex<&'static str>>,
    ) -> Option<Pending> {
        self.is_staged = true;
        let label = self.starting.take_if(|_| device.streams().is_none())?;
        Some(Pending { number: label.number(1), label, device: device.clone(), algorithm: algorithm.clone() })
    }

    /// `algorithm` is that of the call if it was queued.
    pub fn end(&mut self, device: &Arc<dyn Device>, algorithm: Option<&'static str>) {
        if let (Some(label), Some((stream, first)), Some(algorithm)) = (self.starting.take(), self.first_mark.take(), algorithm)
            // SAFETY: promised to `begin`.
            && let Some(Ok(last)) = device.streams().map(|streams| unsafe { streams.mark(stream) })
        {
            let algorithm = Arc::new(Mutex::new(if self.is_staged { label.staged } else { algorithm }));
            let pending = Pending { number: label.number(0), label, device: device.clone(), algorithm };
            self.marked.push_back((pending, [first, last]));
        }
    }

    /// Records the calls that their streams have passed, and tells whether that is all of them.
    pub fn collect(&mut self) -> bool {
        while let Some((_, [first, last])) = self.marked.front() {
            let span = match last.time() {
                Ok(None) => return false,
                Ok(Some(end)) => first.time().ok().flatten().map(|start| start..end),
                // A trace without the device's times is no reason to fail a call.
                Err(_) => None,
            };
            if let (Some((pending, _)), Some(span)) = (self.marked.pop_front(), span) {
                pending.record(span.start, Some(span));
            }
        }
        true
    }
}
