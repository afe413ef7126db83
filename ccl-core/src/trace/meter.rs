//! Measures waiting and traffic by standing between the engine and a transport, so an untraced job has no
//! code for either.

use super::{format::Record, now, recorder::Recorder};
use crate::Result;
use crate::transport::{Buffers, Delivery, DeviceNetwork, FastPath, Message, Token, Transport};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A peer's traffic is recorded whenever this share of it is not, so a killed rank's is short by no more.
const UNRECORDED_SHARE: u64 = 128;

/// Between spinning ranks, so many looks for a message take about as long as its way from core to core. They count
/// as moving, which saves reading the clock in a call that nobody is late to.
pub const SPINS_IN_FLIGHT: u32 = 20;

/// What passed through one transport. One thread at a time counts, under the lock of the transport's lane.
pub struct Meter {
    recorder: Arc<Recorder>,
    comm: u32,
    /// When the transport was first found not ready; 0 while things move.
    stuck_since: AtomicU64,
    waited: AtomicU64,
    /// Set while the messages are the tracer's own.
    pub is_muted: AtomicBool,
    /// For each peer: the bytes sent, and those of them that are recorded.
    sent: Box<[[AtomicU64; 2]]>,
}

impl Meter {
    pub fn new(recorder: Arc<Recorder>, comm: u32, size: usize) -> Self {
        let (stuck_since, waited, is_muted) = Default::default();
        Self {
            recorder,
            comm,
            stuck_since,
            waited,
            is_muted,
            sent: (0..size).map(|_| Default::default()).collect(),
        }
    }

    /// The nanoseconds spent waiting since this was last asked.
    #[inline]
    pub fn take_waited(&self, now: u64) -> u64 {
        let (since, waited) = (self.stuck_since.load(Relaxed), self.waited.load(Relaxed));
        self.stuck_since.store(0, Relaxed);
        self.waited.store(0, Relaxed);
        waited + if since == 0 { 0 } else { now.saturating_sub(since) }
    }

    /// A wait ends where the attempt that succeeds begins, since that may move data itself.
    #[inline(always)]
    fn attempt<T>(
        &self,
        attempt: impl FnOnce() -> Result<T>,
        succeeded: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        let since = self.stuck_since.load(Relaxed);
        let began = if since == 0 { 0 } else { now() };
        let outcome = attempt()?;
        match (since, succeeded(&outcome)) {
            (0, false) => self.stuck_since.store(now(), Relaxed),
            (1.., true) => self.waited.store(self.take_waited(began), Relaxed),
            _ => {}
        }
        Ok(outcome)
    }

    #[inline]
    pub fn count(&self, peer: usize, bytes: usize) {
        let Some([sent, recorded]) = self.sent.get(peer).filter(|_| !self.is_muted.load(Relaxed)) else {
            return;
        };
        let total = sent.load(Relaxed) + bytes as u64;
        sent.store(total, Relaxed);
        if total.saturating_sub(recorded.load(Relaxed)) > total / UNRECORDED_SHARE {
            self.record(peer);
        }
    }

    #[cold]
    fn record(&self, peer: usize) {
        let [sent, recorded] = &self.sent[peer];
        let total = sent.load(Relaxed);
        if let bytes @ 1.. = total.saturating_sub(recorded.fetch_max(total, Relaxed)) {
            self.recorder.write(now(), &Record::Traffic { comm: self.comm, peer: peer as u32, bytes });
        }
    }

    pub fn record_all(&self) {
        (0..self.sent.len()).for_each(|peer| self.record(peer));
    }
}

/// Every method of [`Transport`] has to be passed on, those with a default too.
pub struct Metered {
    pub inner: Box<dyn Transport>,
    pub meter: Arc<Meter>,
    /// How many looks for a message are not waiting yet, and how many there have been.
    pub spin_count: u32,
    pub spun: u32,
}

// SAFETY: it only passes on what another transport lends.
#[warn(clippy::missing_trait_methods)]
unsafe impl Transport for Metered {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.meter.attempt(|| self.inner.reserve(peer, len), Option::is_some)
    }

    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        self.inner.commit(peer, len, stamp).map(|()| self.meter.count(peer, len))
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        let message = if self.spun < self.spin_count && self.meter.stuck_since.load(Relaxed) == 0 {
            self.inner.peek(peer)
        } else {
            self.meter.attempt(|| self.inner.peek(peer), Option::is_some)
        }?;
        self.spun = if message.is_some() { 0 } else { self.spun.saturating_add(1) };
        Ok(message)
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.inner.release(peer)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.meter.attempt(|| self.inner.reserve_reply(peer, len), Option::is_some)
    }

    fn publish(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.meter.attempt(|| self.inner.publish(peer, len), Option::is_some)
    }

    fn is_lendable(&mut self, data: NonNull<u8>, len: usize) -> bool {
        self.inner.is_lendable(data, len)
    }

    fn lend(&mut self, peer: usize, data: NonNull<u8>, len: usize) -> Result<Option<NonNull<u8>>> {
        self.meter.attempt(|| self.inner.lend(peer, data, len), Option::is_some)
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        self.inner.poll()
    }

    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>> {
        self.inner.any_waiting(first)
    }

    fn cancel(&mut self) {
        self.inner.cancel();
    }

    /// A fast path looks only for as long as a message is in flight, so it has no waiting to time.
    unsafe fn run_fast_path(&mut self, path: &FastPath, buffers: Buffers, spin_count: u32) -> Result<usize> {
        // SAFETY: by the caller's promise.
        let steps = unsafe { self.inner.run_fast_path(path, buffers, spin_count) }?;
        path.sent(steps).for_each(|(peer, bytes)| self.meter.count(peer, bytes));
        Ok(steps)
    }

    fn prefers_direct(&self, peer: usize, len: usize) -> bool {
        self.inner.prefers_direct(peer, len)
    }

    fn device_network(&self) -> Option<Arc<dyn DeviceNetwork>> {
        self.inner.device_network()
    }

    unsafe fn post_send(
        &mut self,
        peer: usize,
        data: *const u8,
        len: usize,
        stamp: u64,
    ) -> Result<Option<Token>> {
        // SAFETY: by the caller's promise.
        let post = || unsafe { self.inner.post_send(peer, data, len, stamp) };
        let token = self.meter.attempt(post, Option::is_some)?;
        self.meter.count(peer, if token.is_some() { len } else { 0 });
        Ok(token)
    }

    fn test_send(&mut self, peer: usize, token: Token) -> Result<bool> {
        self.meter.attempt(|| self.inner.test_send(peer, token), |&is_complete| is_complete)
    }

    unsafe fn post_receive(
        &mut self,
        peer: usize,
        ahead: usize,
        data: Option<NonNull<u8>>,
        len: usize,
        stamp: u64,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.inner.post_receive(peer, ahead, data, len, stamp) }
    }

    unsafe fn expect(&mut self, peer: usize, data: NonNull<u8>, len: usize, stamp: u64) {
        // SAFETY: by the caller's promise.
        unsafe { self.inner.expect(peer, data, len, stamp) }
    }

    fn test_receive(&mut self, peer: usize) -> Result<Delivery> {
        self.meter.attempt(|| self.inner.test_receive(peer), |&delivery| delivery == Delivery::Done)
    }
}
