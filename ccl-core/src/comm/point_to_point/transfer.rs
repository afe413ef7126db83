//! One send or receive, and the way of its data through the executor.

use super::Ring;
use super::protocol::{Header, Kind, protocol_error};
use crate::executor::{Executor, MIN_DIRECT_BYTES, Progress, Stream};
use crate::signature::{Purpose, Signature, UserCall};
use crate::transport::Transport;
use crate::{Call, Collective, Result, comm::request::Outcome};
use std::{ptr::NonNull, sync::Arc};

/// A send or a receive that has not ended.
pub struct Transfer {
    pub signature: Signature,
    /// What reports call it.
    pub user_call: UserCall,
    pub header: Header,
    pub peer: usize,
    pub data: *mut u8,
    pub bytes: usize,
    /// Only the network can touch the data.
    pub is_on_device: bool,
    moved: usize,
    pub ring: Option<Arc<Ring>>,
    /// What moves the next so many bytes.
    segment: Option<(Box<Stream>, usize)>,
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
            user_call: UserCall::new(call, Purpose::Plain),
            header: Header { tag: call.tag, count: call.count as u64, dtype: call.dtype.code().into() },
            peer: call.root,
            data: if call.collective == Collective::Send { call.input.cast_mut() } else { call.output },
            bytes: call.count * call.dtype.size(),
            is_on_device: false,
            moved: 0,
            ring,
            segment: None,
            number,
            outcome,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.moved == self.bytes
    }

    /// Where the next segment lies and how long it is, unless its ring is not ready.
    fn next_segment(&self, message_bytes: usize) -> Option<(*mut u8, usize)> {
        let (rest, sends) = (self.bytes - self.moved, self.signature.collective() == Collective::Send);
        let one_message = rest.min(message_bytes);
        let (offset, len) = match &self.ring {
            Some(ring) => (ring.offset(one_message, message_bytes, sends)?, one_message),
            // Other messages may come before the first, so receives are posted ahead only after it.
            None if !sends && self.moved == 0 => (0, one_message),
            None => (self.moved, rest),
        };
        Some((self.data.wrapping_add(offset), len))
    }
}

/// Moves the data of transfers that have been matched.
pub struct DataPath {
    executor: Executor,
    /// Streams that are not in use: those that receive, and those that send.
    #[expect(clippy::vec_box, reason = "a transfer takes one without moving it")]
    spare: [Vec<Box<Stream>>; 2],
}

impl DataPath {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self { executor: Executor::new(transport, false), spare: Default::default() }
    }

    #[inline]
    pub fn transport(&mut self) -> &mut dyn Transport {
        &mut *self.executor.transport
    }

    /// Whether a transfer needs no stream, and so need not wait for the ones before it.
    pub fn is_one_direct_message(&mut self, transfer: &Transfer, message_bytes: usize) -> bool {
        let &Transfer { peer, bytes, is_on_device, .. } = transfer;
        bytes <= message_bytes
            && transfer.ring.is_none()
            && (is_on_device || bytes >= MIN_DIRECT_BYTES && self.transport().prefers_direct(peer, bytes))
    }

    /// Lets a matched receive begin as soon as its message comes, if that can be.
    pub fn expect(&mut self, receive: &Transfer, message_bytes: usize) {
        let &Transfer { peer, data, bytes, number, .. } = receive;
        if let Some(data) = NonNull::new(data).filter(|_| self.is_one_direct_message(receive, message_bytes))
        {
            // SAFETY: the buffer was promised to `post`, and a transfer that ends early cancels the transport.
            unsafe { self.transport().expect(peer, data, bytes, Kind::Data.stamp(number)) };
        }
    }

    /// Gives whether anything moved, or `None` if the peer's next message is not this transfer's.
    pub fn advance(&mut self, transfer: &mut Transfer, message_bytes: usize) -> Result<Option<bool>> {
        let direction = transfer.signature.collective();
        let spare = &mut self.spare[usize::from(direction == Collective::Send)];
        let (stream, len) = match &mut transfer.segment {
            Some(segment) => segment,
            None => {
                let Some((data, len)) = transfer.next_segment(message_bytes) else { return Ok(Some(false)) };
                let mut stream = spare.pop().map_or_else(|| Stream::new(direction).map(Box::new), Ok)?;
                stream.bind(transfer.peer, data, len, message_bytes, Kind::Data.stamp(transfer.number));
                if transfer.is_on_device {
                    stream.forbid_staging();
                }
                transfer.segment.insert((stream, len))
            }
        };
        let (len, steps) = (*len, self.executor.steps_done);
        // SAFETY: the buffer was promised to `post`, and a transfer that ends early cancels the transport.
        match unsafe { self.executor.advance_stream(stream) }? {
            Progress::Refused(peer) if len > message_bytes => Err(protocol_error(peer)),
            Progress::Refused(_) => {
                spare.extend(transfer.segment.take().map(|(stream, _)| stream));
                Ok(None)
            }
            Progress::Done => {
                spare.extend(transfer.segment.take().map(|(stream, _)| stream));
                transfer.moved += len;
                transfer.ring.iter().for_each(|ring| ring.advance(len));
                Ok(Some(true))
            }
            _ => Ok(Some(self.executor.steps_done != steps)),
        }
    }
}
