//! Our own OpenCL queues.

use super::event::{event_of, has_finished};
use super::program::Arguments;
use super::{ClDevice, api::*};
use crate::kernel::Combine;
use crate::{Command, Place, Queue, RawQueue, SideQueue, driver::monotonic};
use ccl_core::{Result, error};
use std::{collections::VecDeque, ops::Range, ptr::null, ptr::null_mut, sync::Arc};

struct Submission {
    queued_at: u64,
    /// One for each command.
    events: Vec<Owned>,
}

pub struct ClQueue {
    submissions: VecDeque<Submission>,
    object: Owned,
    device: Arc<ClDevice>,
    timed: bool,
    span: Option<Range<u64>>,
}

impl ClQueue {
    pub(super) fn new(device: &ClDevice, timed: bool) -> Result<Self> {
        let (api, properties) = (device.api, if timed { QUEUE_PROFILING_ENABLE } else { 0 });
        // SAFETY: the context and its device are ours.
        let create = |status: &mut _| unsafe {
            (api.clCreateCommandQueue)(device.context.id, device.id as Id, properties, status)
        };
        let object = Owned::new(api.clReleaseCommandQueue, "create an OpenCL queue", create)?;
        let device = device.this.upgrade().ok_or_else(|| error!(Device, "the OpenCL device is closed"))?;
        Ok(Self { submissions: VecDeque::new(), object, device, timed, span: None })
    }

    /// Maps a whole buffer of ours until [`unmap`](Self::unmap).
    pub(super) fn map(&self, buffer: Id, bytes: usize) -> Result<Place> {
        let (map, mut status) = (self.device.api.clEnqueueMapBuffer, 0);
        // SAFETY: the buffer is that long.
        let address = unsafe {
            map(self.object.id, buffer, 1, MAP_READ_WRITE, 0, bytes, 0, null(), null_mut(), &mut status)
        };
        check(status, format_args!("pin {bytes} bytes")).map(|()| Place::Host(address))
    }

    pub(super) fn unmap(&mut self, buffer: Id, address: *mut u8) {
        // SAFETY: the mapping is from `map`, and no longer used.
        unsafe {
            (self.device.api.clEnqueueUnmapMemObject)(self.object.id, buffer, address, 0, null(), null_mut())
        };
        // The buffer is released whatever the driver says.
        let _ = self.finish();
    }

    unsafe fn enqueue_copy(&self, from: Place, to: Place, bytes: usize) -> Result<Owned> {
        if let (Place::Pointer(_), Place::Object(..)) | (Place::Object(..), Place::Pointer(_)) = (from, to) {
            // SAFETY: the caller vouches for the operands. No OpenCL call copies between these two kinds.
            return unsafe { self.combine(&Combine::copy(from, to, bytes)) };
        }
        let (api, queue, none) = (self.device.api, self.object.id, null());
        // SAFETY: the caller vouches for the operands.
        event_of(api, "copy", |event| unsafe {
            match (from, to) {
                (Place::Object(from, start), Place::Object(to, offset)) => {
                    (api.clEnqueueCopyBuffer)(queue, from, to, start, offset, bytes, 0, none, event)
                }
                (Place::Object(from, offset), Place::Host(to)) => {
                    (api.clEnqueueReadBuffer)(queue, from, 0, offset, bytes, to, 0, none, event)
                }
                (Place::Host(from), Place::Object(to, offset)) => {
                    (api.clEnqueueWriteBuffer)(queue, to, 0, offset, bytes, from, 0, none, event)
                }
                _ => self.device.usm.as_ref().map_or(INVALID_MEM_OBJECT, |usm| {
                    (usm.copy)(queue, 0, to.address(), from.address(), bytes, 0, none, event)
                }),
            }
        })
    }

    unsafe fn combine(&self, combine: &Combine) -> Result<Owned> {
        let (api, action) = (self.device.api, "launch the kernel");
        // SAFETY: the caller vouches for the operands, and the kernel is locked while its arguments are ours.
        self.device.with_kernel(combine.arithmetic.format(), |kernel| unsafe {
            let (launch, group_size, kernel) = (kernel.launch(combine), kernel.group_size, kernel.object.id);
            for (index, place) in (0..).zip(&launch.memory) {
                let status = match (place, &self.device.usm) {
                    (Place::Object(memory, _), _) => {
                        (api.clSetKernelArg)(kernel, index, size_of::<Id>(), (&raw const *memory).cast())
                    }
                    (_, Some(usm)) => (usm.set_argument)(kernel, index, place.address()),
                    (_, None) => INVALID_MEM_OBJECT,
                };
                check(status, action)?;
            }
            let (last, arguments) = (launch.memory.len() as u32, (&raw const launch.arguments).cast());
            check((api.clSetKernelArg)(kernel, last, size_of::<Arguments>(), arguments), action)?;
            let (queue, items) = (self.object.id, launch.work_items);
            event_of(api, action, |event| {
                (api.clEnqueueNDRangeKernel)(queue, kernel, 1, null(), &items, &group_size, 0, null(), event)
            })
        })
    }

    /// The device's clock is tied to the host's by the moment at which the first command was queued.
    fn span_of(&self, submission: &Submission) -> Option<Range<u64>> {
        let time = |event: &Owned, name| {
            // SAFETY: the events are ours.
            unsafe { info::<u64>(self.device.api.clGetEventProfilingInfo, event.id, name) }.ok()
        };
        let (first, last) = (submission.events.first()?, submission.events.last()?);
        let queued = time(first, PROFILING_QUEUED)?;
        let on_host = |time: u64| submission.queued_at + time.saturating_sub(queued);
        Some(on_host(time(first, PROFILING_START)?)..on_host(time(last, PROFILING_END)?))
    }
}

// SAFETY: `clFinish` waits for every command.
unsafe impl Queue for ClQueue {
    fn raw(&self) -> RawQueue {
        RawQueue::OpenCl(self.object.id)
    }

    unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { self.submit(&[Command::Copy { from, to, bytes }]) }
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the queue is ours.
        check(unsafe { (self.device.api.clFinish)(self.object.id) }, "wait for the queue")?;
        self.pending().map(drop)
    }
}

// SAFETY: a submission is counted until the events of all its commands are complete.
unsafe impl SideQueue for ClQueue {
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let queued_at = monotonic();
        // SAFETY: the caller vouches for the operands.
        let enqueue = |command: &Command| unsafe {
            match command {
                &Command::Copy { from, to, bytes } => self.enqueue_copy(from, to, bytes),
                Command::Combine(combine) => self.combine(combine),
            }
        };
        let events = commands.iter().map(enqueue).collect::<Result<_>>()?;
        self.submissions.push_back(Submission { queued_at, events });
        // SAFETY: the queue is ours.
        check(unsafe { (self.device.api.clFlush)(self.object.id) }, "start the queue")
    }

    fn pending(&mut self) -> Result<usize> {
        while let Some(oldest) = self.submissions.front() {
            for event in oldest.events.iter().rev() {
                if !has_finished(self.device.api, event)? {
                    return Ok(self.submissions.len());
                }
            }
            if let Some(span) = self.timed.then(|| self.span_of(oldest)).flatten() {
                self.span = Some(self.span.as_ref().map_or(span.start, |earlier| earlier.start)..span.end);
            }
            self.submissions.pop_front();
        }
        Ok(0)
    }

    fn take_span(&mut self) -> Option<Range<u64>> {
        self.span.take()
    }
}
