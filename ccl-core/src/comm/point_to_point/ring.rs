//! A send or receive whose buffer is only a ring, which someone else fills or drains meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

/// Byte `n` of the message lies at `n % lap`. The ring holds at least two of the transport's messages.
pub struct Ring {
    pub(super) bytes: usize,
    lap: AtomicUsize,
    ready: AtomicUsize,
    moved: AtomicUsize,
}

impl Ring {
    pub fn new(bytes: usize) -> Arc<Self> {
        let (lap, ready, moved) = Default::default();
        Arc::new(Self { bytes, lap, ready, moved })
    }

    /// The bytes of one message to or from `peer`. A ring of an even number of them is used to its end.
    pub fn message_bytes(comm: &crate::comm::Comm, peer: usize) -> usize {
        super::message_bytes(comm, peer)
    }

    /// An even number of whole fragments, or 0 until the peer, and with it the size of a fragment, is known.
    pub fn lap(&self) -> usize {
        self.lap.load(Acquire)
    }

    /// The bytes that have been sent from the ring, or received into it.
    pub fn moved(&self) -> usize {
        self.moved.load(Acquire)
    }

    /// The bytes that have been put into the ring for a send, or taken out of it for a receive.
    pub fn set_ready(&self, bytes: usize) {
        self.ready.store(bytes, Release);
    }

    /// Where the next `len` bytes go or come from, if they may move yet.
    pub(super) fn offset(&self, len: usize, fragment: usize, sends: bool) -> Option<usize> {
        let (lap, moved) = (self.bytes - self.bytes % (2 * fragment), self.moved());
        self.lap.store(lap, Release);
        (moved + len <= self.ready.load(Acquire) + if sends { 0 } else { lap }).then_some(moved % lap)
    }

    pub(super) fn advance(&self, bytes: usize) {
        self.moved.fetch_add(bytes, Release);
    }
}
