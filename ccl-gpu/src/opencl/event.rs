//! Events, and the stream blocks that they make on the caller's queue.

use super::{ClDevice, api::*};
use crate::{HostEvent, StreamBlock};
use ccl_core::Result;
use std::ptr::{null, null_mut};

/// The event of the command that `enqueue` adds.
pub fn event_of(api: &Api, action: &str, enqueue: impl FnOnce(*mut Id) -> i32) -> Result<Owned> {
    Owned::new(api.clReleaseEvent, action, |status| {
        let mut event = null_mut();
        *status = enqueue(&mut event);
        event
    })
}

pub fn has_finished(api: &Api, event: &Owned) -> Result<bool> {
    // SAFETY: the event is ours.
    let status: i32 = unsafe { info(api.clGetEventInfo, event.id, EVENT_EXECUTION_STATUS) }?;
    check(status.min(0), "finish a command")?;
    Ok(status == COMPLETE)
}

pub struct ClHostEvent {
    api: &'static Api,
    event: Owned,
}

impl ClHostEvent {
    pub(super) fn new(device: &ClDevice) -> Result<Self> {
        let api = device.api;
        // SAFETY: the context is ours.
        let create = |status: &mut _| unsafe { (api.clCreateUserEvent)(device.context.id, status) };
        Ok(Self { api, event: Owned::new(api.clReleaseEvent, "create an event", create)? })
    }
}

impl HostEvent for ClHostEvent {
    fn raw(&self) -> Id {
        self.event.id
    }

    fn open(&mut self) {
        // SAFETY: the event is ours, and this is the only status that it gets.
        unsafe { (self.api.clSetUserEventStatus)(self.event.id, COMPLETE) };
    }
}

pub struct ClStreamBlock {
    reached: Owned,
    host_event: ClHostEvent,
}

impl ClStreamBlock {
    /// # Safety
    /// The queue is valid and of the device's context. It may be out of order.
    pub(super) unsafe fn new(device: &ClDevice, queue: Id) -> Result<Self> {
        let (api, action) = (device.api, "order the call on the queue");
        // SAFETY: the caller vouches for the queue, and the events are ours.
        unsafe {
            let reached =
                event_of(api, action, |event| (api.clEnqueueMarkerWithWaitList)(queue, 0, null(), event))?;
            let block = Self { reached, host_event: ClHostEvent::new(device)? };
            // A driver may hold back a whole batch that waits for a user event, the marker included.
            check((api.clFlush)(queue), action)?;
            check((api.clEnqueueBarrierWithWaitList)(queue, 1, &block.host_event.raw(), null_mut()), action)?;
            Ok(block)
        }
    }
}

impl StreamBlock for ClStreamBlock {
    fn reached(&mut self) -> Result<bool> {
        has_finished(self.host_event.api, &self.reached)
    }
}

impl Drop for ClStreamBlock {
    fn drop(&mut self) {
        self.host_event.open();
    }
}
