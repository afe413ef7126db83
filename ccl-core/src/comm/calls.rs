//! The ways in which a call enters a communicator.

use super::cache::Key;
use super::collectives::{Collectives, Queued};
use super::point_to_point::PointToPoint;
use super::{Comm, Extent, Request, Ring, Task, extent, task};
use crate::flight_recorder::Lane;
use crate::signature::{Purpose, Signature, UserCall};
use crate::sync::{Mutex, MutexGuard};
use crate::{Call, Collective, Error, ErrorExt, Result, trace::Announcement};
use std::sync::{Arc, atomic::Ordering::*};

/// A non-blocking call up to this size takes its first steps at once, as that costs less than waking a thread.
const EAGER_BYTES: usize = 32 << 10;

impl Comm {
    /// Runs a call to its end on the caller's thread. For a receive, gives the rank that sent.
    ///
    /// # Safety
    /// The call's buffers are valid for its counts, and nothing else writes them meanwhile.
    #[inline(always)]
    pub unsafe fn run(self: &Arc<Self>, call: &Call, purpose: Purpose) -> Result<Option<usize>> {
        // First, while the compiler still knows what the caller put into the call.
        let key = Key::new(call, purpose);
        self.check()?;
        // SAFETY: by the caller's promise.
        unsafe {
            match self.idle_collectives(call) {
                Some(mut collectives) => collectives.run(self, call, key).map(|()| None),
                None => self.run_any(&call.spilled(), purpose),
            }
        }
    }

    /// The lane of collectives, if `call` is a plain one that can begin at once.
    #[inline(always)]
    fn idle_collectives(&self, call: &Call) -> Option<MutexGuard<'_, Collectives>> {
        let is_plain =
            !call.collective.is_point_to_point() && call.match_id.is_empty() && self.tracer.is_none();
        let is_next = self.pending(Lane::Collectives).pending.load(Acquire) == 0;
        if is_plain && is_next { self.collectives.try_lock() } else { None }
    }

    /// What [`run`](Self::run) keeps out of its callers' code.
    #[inline(never)]
    unsafe fn run_any(self: &Arc<Self>, call: &Call, purpose: Purpose) -> Result<Option<usize>> {
        if call.collective.is_point_to_point() {
            let _announcement = self.announce_call(call);
            // SAFETY: by the caller's promise, and the wait outlasts the call.
            return unsafe { self.post(call, None) }?.wait();
        }
        if !call.match_id.is_empty() {
            // SAFETY: as above.
            return unsafe { self.start(call) }?.wait();
        }
        self.check_reentry()?;
        let is_next = || self.pending(Lane::Collectives).pending.load(Acquire) == 0;
        if !is_next() {
            self.drive_until(Lane::Collectives, is_next);
            self.check()?;
        }
        let mut collectives = self.collectives.lock();
        // SAFETY: by the caller's promise.
        let mut run = || unsafe { collectives.run(self, call, Key::new(call, purpose)) };
        match &self.tracer {
            Some(tracer) => tracer.around(self, call, purpose, run),
            None => run(),
        }
        .map(|()| None)
    }

    /// Starts a call. A bad argument is refused here, and other errors come from the request.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the request has ended or this communicator has been left.
    #[inline]
    pub unsafe fn start(self: &Arc<Self>, call: &Call) -> Result<Request> {
        let key = Key::new(call, Purpose::Plain);
        self.check()?;
        // SAFETY: by the caller's promise.
        let begun =
            self.idle_collectives(call).map(|mut collectives| unsafe { collectives.start(self, call, key) });
        match begun.transpose()?.flatten() {
            Some(request) if request.is_known_ended() => Ok(request),
            Some(request) => {
                self.register(false);
                Ok(request)
            }
            // SAFETY: by the caller's promise.
            None => unsafe { self.start_any(call) },
        }
    }

    /// What [`start`](Self::start) keeps out of its callers' code.
    #[inline(never)]
    unsafe fn start_any(self: &Arc<Self>, call: &Call) -> Result<Request> {
        self.check_reentry()?;
        let _announcement = self.announce_call(call);
        if call.collective.is_point_to_point() {
            // SAFETY: by the caller's promise.
            let request = unsafe { self.post(call, None) }?;
            self.drive(Lane::PointToPoint);
            self.register(call.count.saturating_mul(call.dtype.size()) > EAGER_BYTES);
            return Ok(request);
        }
        let bytes = self.validate(call).map_err(|error| self.refuse(call.collective, error))?.larger();
        // SAFETY: by the caller's promise.
        let task = unsafe { task::HostCall::new(call) };
        Ok(self.start_task(Signature::new(call, Purpose::Plain), Box::new(task), bytes > EAGER_BYTES))
    }

    /// Tells an ITT collector that this thread is inside `call`, until the result is dropped.
    #[inline]
    pub fn announce_call(&self, call: &Call) -> Option<Announcement> {
        self.tracer.as_ref()?.announce(self, call)
    }

    /// Queues `task` as the next collective. A `lengthy` one is left to the progress thread from the start.
    pub fn start_task(self: &Arc<Self>, signature: Signature, task: Box<dyn Task>, lengthy: bool) -> Request {
        let (request, is_next) = self.submit(signature, task);
        if is_next && !lengthy {
            self.drive(Lane::Collectives);
        }
        self.register(lengthy);
        request
    }

    /// Only queues `task`, for a caller that then drives it. Also gives whether no other call comes before it.
    pub(super) fn submit(self: &Arc<Self>, signature: Signature, task: Box<dyn Task>) -> (Request, bool) {
        let (request, outcome) = Request::new(self.clone(), Lane::Collectives);
        let task = if let Some(tracer) = &self.tracer { tracer.wrap(signature, task) } else { task };
        let is_next = self.pending(Lane::Collectives).pending.fetch_add(1, SeqCst) == 0;
        self.submitted.push(Queued { signature, task, outcome });
        (request, is_next)
    }

    /// Checks a host call's arguments.
    pub fn validate(&self, call: &Call) -> Result<Extent> {
        if call.collective.reduces() {
            crate::kernel::Reduction::new(call.dtype, &call.op, self.size())?;
        }
        extent(call, self.rank, self.size()).and_then(|extent| extent.check_addresses(call).map(|()| extent))
    }

    /// Counts a call whose arguments were bad, so that the ranks stay in step, and gives back the error.
    #[cold]
    pub fn refuse(self: &Arc<Self>, collective: Collective, error: Error) -> Error {
        if !collective.is_point_to_point() && self.check().and(self.check_reentry()).is_ok() {
            self.refusals.fetch_add(1, Relaxed);
            self.start_task(Signature::refused(collective), Box::new(task::Nothing), false);
        }
        error.within(collective)
    }

    /// How many collectives this rank has refused. Devices compare it, as they pair calls before the digest is known.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// The algorithm that a valid collective would run.
    pub fn algorithm(&self, call: &Call) -> &'static str {
        self.choose(call, self.wire()).algorithm.name
    }

    /// Queues a send or receive, which the caller or a progress hook's thread has to drive.
    ///
    /// # Safety
    /// As for [`start`](Self::start). With a `ring`, the buffer is that ring, and the peer another rank.
    pub unsafe fn post(self: &Arc<Self>, call: &Call, ring: Option<Arc<Ring>>) -> Result<Request> {
        // SAFETY: by the caller's promise.
        unsafe { self.post_on(&self.point_to_point, call, ring, None) }
    }

    /// An internal message names the `user_call` that it belongs to.
    pub(super) unsafe fn post_on(
        self: &Arc<Self>,
        lane: &Mutex<PointToPoint>,
        call: &Call,
        ring: Option<Arc<Ring>>,
        user_call: Option<UserCall>,
    ) -> Result<Request> {
        self.check_reentry()?;
        let checked = self.validate(call).and_then(|_| self.is_on_device(call));
        let is_on_device = checked.map_err(|error| error.within(call.collective))?;
        let (request, outcome) = Request::new(self.clone(), Lane::PointToPoint);
        if let Some(tracer) = self.tracer.as_ref().filter(|_| user_call.is_none()) {
            outcome.traced_as.store(tracer.post(self, call), Relaxed);
        }
        self.pending(Lane::PointToPoint).pending.fetch_add(1, SeqCst);
        // SAFETY: the caller lends the buffer until the request ends.
        unsafe { lane.lock().post(self, call, ring, is_on_device, user_call, outcome) };
        Ok(request)
    }
}
