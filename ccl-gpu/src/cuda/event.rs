//! CUDA events, and their times by the host's clock.

use super::{Context, api::*};
use crate::{Mark, driver::monotonic};
use ccl_core::{Result, error};
use std::sync::Arc;

/// The driver gives the time between two events as a float, which after this long is still good to 0.1 µs.
const ORIGIN_LIFETIME: u64 = 1_000_000_000;

/// How long to wait for the first origin, and for a later one. Its stream may be stuck behind a caller's.
const FIRST_TIMEOUT: u64 = 2_000_000_000;
const LATER_TIMEOUT: u64 = 100_000;

/// An origin that may have passed longer than this before it was seen, as when the thread was preempted, is no use.
const MAX_ERROR: u64 = 200_000;

pub struct Event {
    context: Context,
    pub id: usize,
}

impl Event {
    pub(super) fn new(context: Context, flags: u32) -> Result<Self> {
        // SAFETY: the call only writes the handle.
        let id: Id = context
            .enter(|api| api.get("create an event", |id| unsafe { (api.cuEventCreate)(id, flags) }))?;
        Ok(Self { context, id: id as usize })
    }

    /// # Safety
    /// The stream is valid, and of this context.
    unsafe fn record(context: Context, stream: Id) -> Result<Self> {
        let event = Self::new(context, 0)?;
        context.enter(|api| {
            // SAFETY: the caller vouches for the stream, and the event is ours.
            api.check(unsafe { (api.cuEventRecord)(event.id as Id, stream) }, "record an event")
        })?;
        Ok(event)
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        self.context.enter(|api| match unsafe { (api.cuEventQuery)(self.id as Id) } {
            ERROR_NOT_READY => Ok(false),
            status => api.check(status, "query an event").map(|()| true),
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours; the driver keeps it until its stream has passed it.
        let _ = self.context.enter(|api| Ok(unsafe { (api.cuEventDestroy_v2)(self.id as Id) }));
    }
}

/// An event, and the host's time when it was seen to pass.
struct Origin(Event, u64);

impl Origin {
    fn take(context: Context, timeout: u64) -> Result<Option<Self>> {
        let deadline = monotonic() + timeout;
        loop {
            match Self::attempt(context, deadline)? {
                None if monotonic() < deadline => {}
                origin => return Ok(origin),
            }
        }
    }

    fn attempt(context: Context, deadline: u64) -> Result<Option<Self>> {
        let mut not_before = monotonic();
        // SAFETY: the stream is ours, and the driver keeps it until its work is done.
        let event = context.enter(|api| unsafe {
            let stream = api.new_stream()?;
            let event = Event::record(context, stream);
            (api.cuStreamDestroy_v2)(stream);
            event
        })?;
        loop {
            let asked = monotonic();
            if event.has_passed()? {
                let seen = monotonic();
                return Ok((seen - not_before <= MAX_ERROR).then(|| Self(event, not_before.midpoint(seen))));
            }
            if asked > deadline {
                return Ok(None);
            }
            not_before = asked;
        }
    }
}

#[derive(Default)]
pub struct Clock {
    origin: Option<Arc<Origin>>,
    tried_at: Option<u64>,
}

impl Clock {
    /// # Safety
    /// The stream is valid, and of this context.
    pub(super) unsafe fn mark(&mut self, context: Context, stream: Id) -> Result<Box<dyn Mark>> {
        if self.tried_at.is_none_or(|then| monotonic() > then + ORIGIN_LIFETIME) {
            let timeout = if self.origin.is_none() { FIRST_TIMEOUT } else { LATER_TIMEOUT };
            let fresh = Origin::take(context, timeout)?;
            (self.origin, self.tried_at) = (fresh.map(Arc::new).or(self.origin.take()), Some(monotonic()));
        }
        let origin =
            self.origin.clone().ok_or_else(|| error!(Device, "the device is too busy to tell the time"))?;
        // SAFETY: by the caller's promise.
        Ok(Box::new(Timed(unsafe { Event::record(context, stream) }?, origin)))
    }
}

struct Timed(Event, Arc<Origin>);

impl Mark for Timed {
    fn time(&self) -> Result<Option<u64>> {
        let (Self(event, _), Origin(origin, then)) = (self, &*self.1);
        let since = |api: &Api| {
            // SAFETY: the events are ours.
            api.get("time an event", |time| unsafe {
                (api.cuEventElapsedTime)(time, origin.id as Id, event.id as Id)
            })
        };
        let milliseconds: Option<f32> =
            event.has_passed()?.then(|| event.context.enter(since)).transpose()?;
        Ok(milliseconds.map(|time| then.saturating_add_signed((f64::from(time) * 1e6) as i64)))
    }
}
