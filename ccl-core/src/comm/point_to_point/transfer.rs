//! One send or receive.

use super::{Ring, protocol::Header};
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective, comm::request::Outcome, transport::Token};
use std::sync::Arc;

/// A send or a receive that has not ended.
pub struct Transfer {
    pub signature: Signature,
    pub header: Header,
    pub peer: usize,
    pub data: *mut u8,
    pub bytes: usize,
    pub moved: usize,
    pub ring: Option<Arc<Ring>>,
    /// The direct send of the next fragment, whose place in the ring must wait for it.
    pub token: Option<Token>,
    /// Its age, and the number of its RTS.
    pub number: u64,
    pub outcome: Arc<Outcome>,
}

// SAFETY: whoever starts a call lends its buffer until it ends, to whichever thread drives it.
unsafe impl Send for Transfer {}

impl Transfer {
    #[inline]
    pub fn new(call: &Call, ring: Option<Arc<Ring>>, number: u64, outcome: Arc<Outcome>) -> Self {
        Self {
            signature: Signature::new(call, Purpose::Plain),
            header: Header { tag: call.tag, count: call.count as u64, dtype: call.dtype.code().into() },
            peer: call.root,
            data: if call.collective == Collective::Send { call.input.cast_mut() } else { call.output },
            bytes: call.count * call.dtype.size(),
            moved: 0,
            ring,
            token: None,
            number,
            outcome,
        }
    }

    /// The next fragment of at most `max_bytes` bytes, unless its ring is not ready.
    pub fn fragment(&self, max_bytes: usize) -> Option<(*mut u8, usize)> {
        let (len, sends) =
            (max_bytes.min(self.bytes - self.moved), self.signature.collective() == Collective::Send);
        let offset =
            self.ring.as_ref().map_or(Some(self.moved), |ring| ring.offset(len, max_bytes, sends))?;
        Some((self.data.wrapping_add(offset), len))
    }

    pub fn advance(&mut self, bytes: usize) {
        self.moved += bytes;
        self.ring.iter().for_each(|ring| ring.advance(bytes));
    }
}
