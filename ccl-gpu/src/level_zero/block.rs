//! Holds the caller's command list with two barriers: one tells the host that the list has come this far, and
//! the other waits for the host.

use super::{Context, api::Raw, event::Event, list::barrier};
use ccl_core::{Result, error, log};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    ffi::c_void,
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

/// How long the last owner of a context waits for lists to pass stream blocks that are open already.
const PASSING_NANOSECONDS: u64 = 1_000_000_000;

struct Signals {
    reached: Event,
    open: Event,
    /// Until the list signals this, it may still look at the other two.
    passed: Event,
}

/// The stream blocks of one context.
#[derive(Default)]
pub struct Gates {
    closed: AtomicUsize,
    opened: Mutex<VecDeque<Signals>>,
}

impl Gates {
    /// Whether a queue may be waiting for us. A driver call that waits for the device is then a deadlock.
    pub fn any_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst) > 0
    }

    fn recycle(&self) {
        let mut opened = self.opened.lock();
        let passed = |signals: &mut Signals| signals.passed.is_signalled().unwrap_or(false);
        while opened.front_mut().is_some_and(passed) {
            opened.pop_front();
        }
        // One list that is held back by its owner must not pin the events of all others.
        if opened.len() > 1 {
            opened.rotate_left(1);
        }
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        let opened = mem::take(&mut *self.opened.lock());
        if !opened.iter().all(|signals| signals.passed.wait(PASSING_NANOSECONDS).unwrap_or(false)) {
            // A list still refers to these events, and they keep their pools alive.
            mem::forget(opened);
        }
    }
}

/// Counts as a closed stream block for as long as it lives.
struct Closed(Arc<Context>);

impl Closed {
    fn new(context: &Arc<Context>) -> Self {
        context.gates.closed.fetch_add(1, Ordering::SeqCst);
        Self(context.clone())
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.gates.closed.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct StreamBlock {
    signals: Option<Signals>,
    closed: Closed,
}

impl StreamBlock {
    /// # Safety
    /// `list` is null or a command list of this context, which no other thread is using.
    pub unsafe fn new(context: &Arc<Context>, list: Raw) -> Result<Self> {
        let mut immediate = u8::from(list != Raw::NULL);
        if immediate != 0 {
            // SAFETY: the list is valid. A driver before API 1.9 cannot tell, and leaves the answer alone.
            unsafe { status!(zeCommandListIsImmediate(list, &mut immediate)) };
        }
        if immediate == 0 {
            return Err(error!(InvalidArgument, "queue: a Level Zero call needs an immediate command list"));
        }
        context.gates.recycle();
        let take = || context.events.take();
        let signals = Signals { reached: take()?, open: take()?, passed: take()? };
        let closed = Closed::new(context);
        // SAFETY: the list is ours for now, and the events live until it has passed.
        unsafe {
            barrier(list, Some(&signals.reached), None)?;
            if let Err(failure) = barrier(list, Some(&signals.passed), Some(&signals.open)) {
                mem::forget(signals);
                return Err(failure);
            }
        }
        Ok(Self { signals: Some(signals), closed })
    }
}

impl crate::StreamBlock for StreamBlock {
    fn reached(&mut self) -> Result<bool> {
        self.signals.as_ref().map_or(Ok(true), |signals| signals.reached.is_signalled())
    }
}

impl Drop for StreamBlock {
    fn drop(&mut self) {
        let Some(signals) = self.signals.take() else { return };
        open(&signals.open);
        self.closed.0.gates.opened.lock().push_back(signals);
    }
}

pub struct HostEvent {
    event: Event,
    closed: Option<Closed>,
    _context: Arc<Context>,
}

impl HostEvent {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            event: context.events.take()?,
            closed: Some(Closed::new(context)),
            _context: context.clone(),
        })
    }
}

impl crate::HostEvent for HostEvent {
    fn raw(&self) -> *mut c_void {
        self.event.raw.pointer()
    }

    fn open(&mut self) {
        open(&self.event);
        self.closed = None;
    }
}

fn open(event: &Event) {
    if let Err(failure) = event.signal() {
        log!(Error, "cannot release a queue: {failure}");
    }
}
