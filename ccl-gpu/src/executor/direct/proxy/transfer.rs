//! A send or receive that goes through the proxy.

use super::host_end::{HostEnd, RECEIVED};
use crate::program::{Fifo, SLOTS};
use ccl_core::comm::{Comm, OwnedCall, Request, Ring};
use ccl_core::{Collective, Result};
use std::sync::Arc;

/// A send or receive that is a single message of the host's, so it is matched by tag and its other end may be anywhere.
#[derive(Clone)]
pub struct ProxiedTransfer {
    pub comm: Arc<Comm>,
    pub call: OwnedCall,
    pub fifo: Fifo,
}

pub struct RunningTransfer {
    pub place: usize,
    transfer: ProxiedTransfer,
    end: HostEnd,
    bytes: usize,
    chunks: usize,
    /// For a message that is longer than the FIFO's slots together.
    ring: Option<Arc<Ring>>,
    pub request: Option<Request>,
    /// Chunks that the kernel has written or read, and those that the host has sent or received.
    by_kernel: usize,
    by_host: usize,
}

impl RunningTransfer {
    /// # Safety
    /// As for `ProxyRun::new`.
    pub unsafe fn new(place: usize, transfer: &ProxiedTransfer) -> Self {
        let call = transfer.call.get();
        let (bytes, slot_bytes) = (call.count * call.dtype.size(), transfer.fifo.slot_bytes);
        Self {
            place,
            transfer: transfer.clone(),
            // SAFETY: promised to `ProxyRun::new`.
            end: unsafe { HostEnd::new(&transfer.fifo, 0) },
            bytes,
            chunks: bytes.div_ceil(slot_bytes).max(1),
            ring: (bytes > SLOTS * slot_bytes).then(|| Ring::new(SLOTS * slot_bytes)),
            request: None,
            by_kernel: 0,
            by_host: 0,
        }
    }

    /// Says whether a slot has changed hands, or the host's call has begun.
    pub fn advance(&mut self, may_post: bool) -> Result<bool> {
        if self.by_host == self.chunks {
            return Ok(false);
        }
        let before = (self.by_kernel, self.by_host, self.request.is_some());
        let ProxiedTransfer { comm, call, fifo } = &self.transfer;
        let mut call = call.get();
        let sends = call.collective == Collective::Send;
        if sends {
            let next = |taken: usize| self.end.count(RECEIVED).wrapping_add((taken - self.by_host) as u32);
            while self.by_kernel < self.chunks && self.end.has_arrived(next(self.by_kernel)) {
                self.by_kernel += 1;
            }
        } else {
            self.by_kernel = self.by_host - self.end.unread();
        }
        if let Some(ring) = &self.ring {
            ring.set_ready(self.bytes.min(self.by_kernel * fifo.slot_bytes));
        }
        let has_data = !sends || self.ring.is_some() || self.by_kernel == self.chunks;
        if self.request.is_none() && may_post && has_data {
            (call.input, call.output) = (fifo.slots as *const u8, fifo.slots as *mut u8);
            // SAFETY: the slots are this transfer's, and the kernel stays until the request has ended.
            self.request = Some(unsafe { comm.post(&call, self.ring.clone()) }?);
        }
        let moved = match self.request.as_ref().and_then(Request::test).transpose()? {
            Some(_) => self.chunks,
            None => self.ring.as_ref().map_or(0, |ring| ring.moved() / fifo.slot_bytes).min(self.chunks - 1),
        };
        while self.by_host < moved {
            self.by_host += 1;
            if sends { self.end.release() } else { self.end.publish(0) }
        }
        if sends && self.by_host == self.chunks {
            self.end.publish(0);
        }
        Ok(before != (self.by_kernel, self.by_host, self.request.is_some()))
    }
}
