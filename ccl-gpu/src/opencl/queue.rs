//! Our own OpenCL queues, and gates on the caller's.

use super::{ClDevice, api::*};
use crate::kernel::{Arguments, Combine};
use crate::{Command, Gate, Latch, Place, Queue, RawQueue, driver::monotonic};
use ccl_core::{Result, error};
use std::{collections::VecDeque, ops::Range, ptr::null, ptr::null_mut, sync::Arc};

/// The event of the command that `enqueue` adds.
fn event_of(api: &Api, action: &str, enqueue: impl FnOnce(*mut Id) -> i32) -> Result<Owned> {
    Owned::new(api.clReleaseEvent, action, |status| {
        let mut event = null_mut();
        *status = enqueue(&mut event);
        event
    })
}

fn has_finished(api: &Api, event: &Owned) -> Result<bool> {
    // SAFETY: the event is ours.
    let status: i32 = unsafe { info(api.clGetEventInfo, event.id, EVENT_EXECUTION_STATUS) }?;
    check(status.min(0), "finish a command")?;
    Ok(status == COMPLETE)
}

pub struct ClLatch {
    api: &'static Api,
    event: Owned,
}

impl ClLatch {
    pub(super) fn new(device: &ClDevice) -> Result<Self> {
        let api = device.api;
        // SAFETY: the context is ours.
        let create = |status: &mut _| unsafe { (api.clCreateUserEvent)(device.context.id, status) };
        Ok(Self { api, event: Owned::new(api.clReleaseEvent, "create an event", create)? })
    }
}

impl Latch for ClLatch {
    fn raw(&self) -> Id {
        self.event.id
    }

    fn open(&mut self) {
        // SAFETY: the event is ours, and this is the only status that it gets.
        unsafe { (self.api.clSetUserEventStatus)(self.event.id, COMPLETE) };
    }
}

pub struct ClGate {
    reached: Owned,
    latch: ClLatch,
}

impl ClGate {
    /// # Safety
    /// The queue is valid and of the device's context. It may be out of order.
    pub(super) unsafe fn new(device: &ClDevice, queue: Id) -> Result<Self> {
        let (api, action) = (device.api, "order the call on the queue");
        // SAFETY: the caller vouches for the queue, and the events are ours.
        unsafe {
            let reached =
                event_of(api, action, |event| (api.clEnqueueMarkerWithWaitList)(queue, 0, null(), event))?;
            let gate = Self { reached, latch: ClLatch::new(device)? };
            // A driver may hold back a whole batch that waits for a user event, the marker included.
            check((api.clFlush)(queue), action)?;
            check((api.clEnqueueBarrierWithWaitList)(queue, 1, &gate.latch.raw(), null_mut()), action)?;
            Ok(gate)
        }
    }
}

impl Gate for ClGate {
    fn reached(&mut self) -> Result<bool> {
        has_finished(self.latch.api, &self.reached)
    }
}

impl Drop for ClGate {
    fn drop(&mut self) {
        self.latch.open();
    }
}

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

    unsafe fn copy(&self, from: Place, to: Place, bytes: usize) -> Result<Owned> {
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
        self.device.with_kernel(combine.format(), |kernel| unsafe {
            let (launch, grid, kernel) = (combine.launch(kernel.grid), kernel.grid, kernel.object.id);
            for (index, place) in (0..).zip(&launch.memory) {
                let status =
                    match place {
                        Place::Object(memory, _) => {
                            (api.clSetKernelArg)(kernel, index, size_of::<Id>(), (&raw const *memory).cast())
                        }
                        _ => self.device.usm.as_ref().map_or(INVALID_MEM_OBJECT, |usm| {
                            (usm.set_argument)(kernel, index, place.address())
                        }),
                    };
                check(status, action)?;
            }
            let (last, arguments) = (launch.memory.len() as u32, (&raw const launch.arguments).cast());
            check((api.clSetKernelArg)(kernel, last, size_of::<Arguments>(), arguments), action)?;
            let (queue, items) = (self.object.id, launch.groups * grid.group_size);
            event_of(api, action, |event| {
                (api.clEnqueueNDRangeKernel)(
                    queue,
                    kernel,
                    1,
                    null(),
                    &items,
                    &grid.group_size,
                    0,
                    null(),
                    event,
                )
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

impl Queue for ClQueue {
    fn raw(&self) -> RawQueue {
        RawQueue::OpenCl(self.object.id)
    }

    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let queued_at = monotonic();
        // SAFETY: the caller vouches for the operands.
        let enqueue = |command: &Command| unsafe {
            match command {
                &Command::Copy { from, to, bytes } => self.copy(from, to, bytes),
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

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the queue is ours.
        check(unsafe { (self.device.api.clFinish)(self.object.id) }, "wait for the queue")?;
        self.pending().map(drop)
    }

    fn take_span(&mut self) -> Option<Range<u64>> {
        self.span.take()
    }
}
