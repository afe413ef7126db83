//! What is under way with one peer, and which message goes to it next.

use super::protocol::{HEADER_BYTES, Kind};
use super::transfer::{DataPath, Transfer};
use crate::{Result, kernel, transport::Token, transport::Transport};
use std::collections::{BTreeMap, VecDeque};

/// The largest send that does not wait for its receive.
const MAX_EAGER_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct PeerState {
    /// Sends pass through these in order, though a small one goes straight to the last.
    pub unsent: VecDeque<Transfer>,
    pub awaiting_cts: BTreeMap<u64, Transfer>,
    pub sending: VecDeque<Transfer>,
    /// Sends of one message that the transport reads from their own buffers, several at a time.
    direct_sends: VecDeque<(Transfer, Token)>,
    /// Sends that the transport has, but may still need polling for.
    pub flushing: Vec<Transfer>,
    /// The peer's RTS messages that have found their receives, and those receives.
    pub cts_to_send: VecDeque<u64>,
    pub receiving: VecDeque<Transfer>,
    /// Receives from this peer that no message has matched yet.
    pub posted: usize,
}

impl PeerState {
    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        let queued = [&self.unsent, &self.sending, &self.receiving].into_iter().flatten();
        let direct = self.direct_sends.iter().map(|(send, _)| send);
        queued.chain(self.awaiting_cts.values()).chain(&self.flushing).chain(direct)
    }

    /// The oldest direct send, if it is complete.
    pub fn take_complete_send(&mut self, transport: &mut dyn Transport) -> Result<Option<Transfer>> {
        let Some((send, token)) = self.direct_sends.front() else { return Ok(None) };
        if !transport.test_send(send.peer, *token)? {
            return Ok(None);
        }
        Ok(self.direct_sends.pop_front().map(|(send, _)| send))
    }

    pub fn is_idle(&self) -> bool {
        self.posted == 0 && self.cts_to_send.is_empty() && self.transfers().next().is_none()
    }

    /// Sends a message of at most `max_bytes` bytes, if there is one and it has room.
    pub fn send_one(&mut self, data_path: &mut DataPath, peer: usize, max_bytes: usize) -> Result<bool> {
        if let Some(send) =
            self.sending.front().filter(|send| data_path.is_one_direct_message(send, max_bytes))
        {
            let stamp = Kind::Data.stamp(send.number);
            // SAFETY: the buffer was promised to `post`, and a transfer that ends early cancels the transport.
            let token = unsafe { data_path.transport().post_send(peer, send.data, send.bytes, stamp) }?;
            let Some(token) = token else { return Ok(false) };
            self.direct_sends.extend(self.sending.pop_front().map(|send| (send, token)));
            return Ok(true);
        }
        // The receiver posts ahead for the fragments after the first, so nothing may come between them.
        if let Some(send) = self.sending.front_mut() {
            let moved = data_path.advance(send, max_bytes)?;
            if send.is_complete() {
                self.flushing.extend(self.sending.pop_front());
            }
            return Ok(moved == Some(true));
        }
        let transport = data_path.transport();
        if let Some(&number) = self.cts_to_send.front() {
            // SAFETY: there is no data.
            let sent =
                unsafe { send_copy(transport, peer, Kind::Cts.stamp(number), &[], std::ptr::null(), 0) }?;
            return Ok(sent && self.cts_to_send.pop_front().is_some());
        }
        let Some(send) = self.unsent.front() else { return Ok(false) };
        let is_eager = !send.is_on_device && send.bytes <= MAX_EAGER_BYTES.min(max_bytes - HEADER_BYTES);
        let (kind, len) = if is_eager { (Kind::Eager, send.bytes) } else { (Kind::Rts, 0) };
        let (stamp, header) = (kind.stamp(send.number), bytemuck::bytes_of(&send.header));
        // SAFETY: promised to `post`.
        let sent = unsafe { send_copy(transport, peer, stamp, header, send.data, len) }?;
        match self.unsent.drain(..usize::from(sent)).next() {
            Some(send) if is_eager => self.flushing.push(send),
            Some(send) => drop(self.awaiting_cts.insert(send.number, send)),
            None => {}
        }
        Ok(sent)
    }
}

/// Sends `head` and then `len` bytes of `data` as one message, if there is room.
///
/// # Safety
/// `data` has that many bytes.
unsafe fn send_copy(
    transport: &mut dyn Transport,
    peer: usize,
    stamp: u64,
    head: &[u8],
    data: *const u8,
    len: usize,
) -> Result<bool> {
    let Some(room) = transport.reserve(peer, head.len() + len)? else { return Ok(false) };
    // SAFETY: the room has that length, and the caller vouches for `data`.
    unsafe {
        kernel::copy(head.as_ptr(), &[room.as_ptr()], head.len(), false);
        kernel::copy(data, &[room.as_ptr().add(head.len())], len, false);
    }
    transport.commit(peer, head.len() + len, stamp).map(|()| true)
}
