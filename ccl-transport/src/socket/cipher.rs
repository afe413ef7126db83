//! Encryption under `CCL_ENCRYPT`: the Noise protocol with a pre-shared key, as the `snow` crate implements it.
//!
//! Each Noise message has its length in front as two big-endian bytes, which is what the specification recommends.

use super::{JobKey, receive_some, send_some};
use snow::{HandshakeState, TransportState};
use std::{io, os::fd::BorrowedFd};

/// The ephemeral keys keep recorded traffic secret even if the job's key leaks later.
const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
const MAX_MESSAGE: usize = u16::MAX as usize;
const MAX_PLAINTEXT: usize = MAX_MESSAGE - TAG_BYTES;
/// AES-GCM should not encrypt more than some hundred gigabytes under one key.
const MESSAGES_PER_KEY: u64 = if cfg!(test) { 16 } else { 1 << 20 };

fn refused(cause: snow::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("an encrypted message was altered on its way ({cause})"),
    )
}

/// The Noise messages on their way into and out of one socket.
#[derive(Default)]
struct Wire {
    outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
    received: usize,
}

impl Wire {
    /// Queues the message that `write` makes, which has at most `len` bytes. The last one must have left.
    fn queue(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
    ) -> io::Result<()> {
        self.outgoing.resize(LENGTH_BYTES + len, 0);
        let len = write(&mut self.outgoing[LENGTH_BYTES..]).map_err(io::Error::other)?;
        self.outgoing.truncate(LENGTH_BYTES + len);
        self.outgoing[..LENGTH_BYTES].copy_from_slice(&(len as u16).to_be_bytes());
        self.sent = 0;
        Ok(())
    }

    /// Tells whether the kernel has all of the message.
    fn flush(&mut self, socket: BorrowedFd) -> io::Result<bool> {
        if self.sent < self.outgoing.len() {
            self.sent += send_some(socket, &self.outgoing[self.sent..])?;
        }
        Ok(self.sent == self.outgoing.len())
    }

    /// The next message, once it is whole. It reads nothing beyond that.
    fn receive(&mut self, socket: BorrowedFd) -> io::Result<Option<&[u8]>> {
        loop {
            let length = self.incoming[..self.received].first_chunk().map(|&bytes| u16::from_be_bytes(bytes));
            let end = LENGTH_BYTES + usize::from(length.unwrap_or(0));
            if self.received == end {
                self.received = 0;
                return Ok(Some(&self.incoming[LENGTH_BYTES..end]));
            }
            self.incoming.resize(end.max(self.incoming.len()), 0);
            match receive_some(socket, &mut self.incoming[self.received..end])? {
                0 => return Ok(None),
                len => self.received += len,
            }
        }
    }
}

/// The two messages with which both ends agree on a connection's keys.
pub struct KeyExchange {
    state: HandshakeState,
    wire: Wire,
}

impl KeyExchange {
    /// `prologue` is what the two ends have said before.
    pub fn new(is_initiator: bool, key: &JobKey, prologue: &[u8]) -> io::Result<Self> {
        let key = key.derive(b"encryption");
        let build = || {
            let builder = snow::Builder::new(PROTOCOL.parse()?).psk(0, &key.0)?.prologue(prologue)?;
            if is_initiator { builder.build_initiator() } else { builder.build_responder() }
        };
        Ok(Self { state: build().map_err(io::Error::other)?, wire: Wire::default() })
    }

    pub fn wants_to_write(&self) -> bool {
        self.wire.sent < self.wire.outgoing.len()
    }

    /// Goes as far as the socket allows, and tells whether that was the end.
    pub fn advance(&mut self, socket: BorrowedFd) -> io::Result<bool> {
        while self.wire.flush(socket)? {
            if self.state.is_handshake_finished() {
                return Ok(true);
            } else if self.state.is_my_turn() {
                self.wire.queue(128, |room| self.state.write_message(&[], room))?;
            } else if let Some(message) = self.wire.receive(socket)? {
                self.state.read_message(message, &mut []).map_err(refused)?;
            } else {
                break;
            }
        }
        Ok(false)
    }

    pub fn finish(self) -> io::Result<Cipher> {
        Ok(Cipher {
            state: self.state.into_transport_mode().map_err(io::Error::other)?,
            wire: Wire::default(),
            unreported: 0,
            gathered: Vec::new(),
            plaintext: Vec::new(),
            consumed: 0,
            failure: None,
        })
    }
}

/// Both directions of an encrypted connection.
pub struct Cipher {
    state: TransportState,
    wire: Wire,
    /// The plaintext in the outgoing message, which counts as sent only once the kernel has all of that.
    unreported: usize,
    gathered: Vec<u8>,
    /// That of the last incoming message, and how much of it has been given out.
    plaintext: Vec<u8>,
    consumed: usize,
    /// A socket reports its error only once, and nothing may be read after a message that was altered.
    failure: Option<(io::ErrorKind, String)>,
}

impl Cipher {
    /// Sends what fits of `parts`, and gives its length. The next call must begin with the bytes that follow.
    pub fn send(&mut self, socket: BorrowedFd, parts: &[&[u8]]) -> io::Result<usize> {
        let mut sent = 0;
        while self.wire.flush(socket)? {
            sent += std::mem::take(&mut self.unreported);
            self.gathered.clear();
            let mut skip = sent;
            for part in parts {
                let rest = &part[skip.min(part.len())..];
                self.gathered.extend_from_slice(&rest[..rest.len().min(MAX_PLAINTEXT - self.gathered.len())]);
                skip = skip.saturating_sub(part.len());
            }
            if self.gathered.is_empty() {
                break;
            }
            self.wire.queue(self.gathered.len() + TAG_BYTES, |room| {
                self.state.write_message(&self.gathered, room)
            })?;
            self.unreported = self.gathered.len();
            if self.state.sending_nonce().is_multiple_of(MESSAGES_PER_KEY) {
                self.state.rekey_outgoing();
            }
        }
        Ok(sent)
    }

    /// Fills `parts` with what has arrived, and gives its length. The end of the stream is an error.
    pub fn receive(&mut self, socket: BorrowedFd, parts: &mut [&mut [u8]]) -> io::Result<usize> {
        let mut received = 0;
        for part in parts {
            let mut room = &mut **part;
            while !room.is_empty() {
                if !self.has_buffered() && !self.decrypt_next(socket) {
                    return match &self.failure {
                        Some((kind, cause)) if received == 0 => Err(io::Error::new(*kind, cause.clone())),
                        _ => Ok(received),
                    };
                }
                let len = room.len().min(self.plaintext.len() - self.consumed);
                room[..len].copy_from_slice(&self.plaintext[self.consumed..][..len]);
                room = &mut room[len..];
                self.consumed += len;
                received += len;
            }
        }
        Ok(received)
    }

    fn has_buffered(&self) -> bool {
        self.consumed < self.plaintext.len()
    }

    /// Whether a read would give something, or fail, though the socket may not be ready.
    pub fn is_readable(&self) -> bool {
        self.has_buffered() || self.failure.is_some()
    }

    /// Tells whether there was a next message.
    fn decrypt_next(&mut self, socket: BorrowedFd) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let mut decrypt = || {
            let Some(message) = self.wire.receive(socket)? else { return Ok(false) };
            self.plaintext.resize(message.len(), 0);
            self.consumed = message.len();
            let len = self.state.read_message(message, &mut self.plaintext).map_err(refused)?;
            self.plaintext.truncate(len);
            self.consumed = 0;
            if self.state.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
                self.state.rekey_incoming();
            }
            Ok(true)
        };
        decrypt().unwrap_or_else(|cause: io::Error| {
            self.failure = Some((cause.kind(), cause.to_string()));
            false
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};
    use std::os::{fd::AsFd, unix::net::UnixStream};

    fn connect(keys: [u8; 2]) -> io::Result<[(UnixStream, Cipher); 2]> {
        let (near, far) = UnixStream::pair()?;
        let mut client = KeyExchange::new(true, &JobKey([keys[0]; 32]), b"hello")?;
        let mut server = KeyExchange::new(false, &JobKey([keys[1]; 32]), b"hello")?;
        assert!(
            !client.advance(near.as_fd())? && server.advance(far.as_fd())? && client.advance(near.as_fd())?
        );
        Ok([(near, client.finish()?), (far, server.finish()?)])
    }

    #[test]
    fn bytes_survive_full_sockets_any_slicing_and_new_keys() {
        let [(near, mut sender), (far, mut receiver)] = connect([1, 1]).unwrap();
        let mut random = SmallRng::seed_from_u64(1);
        let input: Vec<u8> = (0..3_000_000).map(|place| (place % 251) as u8).collect();
        let mut output = vec![0; input.len()];
        let (mut sent, mut received) = (0, 0);
        while received < input.len() {
            let (head, tail) = input[sent..].split_at(random.random_range(0..100).min(input.len() - sent));
            sent += sender.send(near.as_fd(), &[head, tail]).unwrap();
            let end = input.len().min(received + random.random_range(0..100_000));
            let (head, tail) = output[received..end].split_at_mut((end - received) / 3);
            received += receiver.receive(far.as_fd(), &mut [head, tail]).unwrap();
        }
        assert!(output == input && sender.state.sending_nonce() > 2 * MESSAGES_PER_KEY);
    }

    #[test]
    fn another_key_and_an_altered_or_repeated_message_are_refused() {
        assert_eq!(connect([1, 2]).err().unwrap().kind(), io::ErrorKind::InvalidData);
        for is_altered in [false, true] {
            let [(near, mut sender), (far, mut receiver)] = connect([1, 1]).unwrap();
            sender.send(near.as_fd(), &[b"gradient"]).unwrap();
            let mut message = vec![0; 100];
            let len = receive_some(&far, &mut message).unwrap();
            assert!(!message.windows(8).any(|bytes| bytes == b"gradient"));
            message[5] ^= u8::from(is_altered);
            send_some(&near, &message[..len].repeat(2)).unwrap();
            let mut receive =
                || receiver.receive(far.as_fd(), &mut [&mut [0; 100]]).map_err(|cause| cause.kind());
            assert!(is_altered || receive() == Ok(8));
            assert_eq!([receive(), receive()], [Err(io::ErrorKind::InvalidData); 2]);
        }
    }
}
