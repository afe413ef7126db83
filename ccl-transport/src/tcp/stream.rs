//! Tagged messages on a byte stream: each has its tag and length in front, as two little-endian `u32`.

use crate::net::{Completion, ENVELOPE, Span, Token};
use ccl_core::{Error, transport::NETWORK_MESSAGE_BYTES};
use std::{
    collections::VecDeque,
    ffi::c_long,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
};

pub const ENVELOPE_BYTES: usize = 64 + (16 << 10);
const PREFIX: usize = 2 * size_of::<u32>();
/// A message this short that waits for the next is copied, and so is complete at once.
const SHORT: usize = 64;
const MOST_AT_ONCE: usize = 16;
/// Up to this length, joining the parts of a write here costs less than having the kernel gather them.
const JOINED: usize = 2 << 10;

/// Moves bytes with one system call. `None` means that the socket is full, or empty.
fn transfer(socket: BorrowedFd, parts: &mut [libc::iovec], sending: bool) -> io::Result<Option<usize>> {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    let (socket, flags) =
        (c_long::from(socket.as_raw_fd()), c_long::from(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT));
    // libc's own wrappers are cancellation points, which costs two atomic operations a call.
    // SAFETY: the parts are this module's own memory, or are lent until their operations complete.
    let moved = unsafe {
        let plain =
            |call, data: *mut u8, len: usize| libc::syscall(call, socket, data, len, flags, 0usize, 0usize);
        match parts {
            _ if sending && parts.iter().map(|part| part.iov_len).sum::<usize>() <= JOINED => {
                let (mut room, mut len) = (MaybeUninit::<[u8; JOINED]>::uninit(), 0);
                let joined = room.as_mut_ptr().cast::<u8>();
                for part in parts {
                    joined.add(len).copy_from_nonoverlapping(part.iov_base.cast(), part.iov_len);
                    len += part.iov_len;
                }
                plain(libc::SYS_sendto, joined, len)
            }
            _ if sending => libc::syscall(libc::SYS_sendmsg, socket, &raw const message, flags),
            [only] => plain(libc::SYS_recvfrom, only.iov_base.cast(), only.iov_len),
            _ => libc::syscall(libc::SYS_recvmsg, socket, &raw mut message, flags),
        }
    };
    match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        moved => moved.map(Some),
    }
}

fn part(data: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: data.cast_mut().cast(), iov_len: len }
}

struct Outgoing {
    head: [u8; PREFIX + SHORT],
    head_len: usize,
    tail: NonNull<u8>,
    tail_len: usize,
    /// `None` if it has been reported complete already.
    token: Option<Token>,
    /// What `tail` points to, once the sender has taken its memory back.
    copy: Vec<u8>,
}

/// Messages that wait for a connection, or for room in it.
#[derive(Default)]
pub struct Outbox {
    messages: VecDeque<Outgoing>,
    /// How much of the first is gone.
    sent: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Queues a message, and tells whether it is complete because it was copied.
    pub fn push(&mut self, tag: u32, span: Span, token: Token, copy_if_short: bool) -> bool {
        let copied = if copy_if_short && span.len <= SHORT { span.len } else { 0 };
        let mut head = [0; PREFIX + SHORT];
        head[..PREFIX].copy_from_slice([tag.to_le_bytes(), (span.len as u32).to_le_bytes()].as_flattened());
        // SAFETY: the span is lent, and `copied` is within it and the head.
        unsafe { head[PREFIX..].as_mut_ptr().copy_from_nonoverlapping(span.data.as_ptr(), copied) };
        let (head_len, tail_len, token) =
            (PREFIX + copied, span.len - copied, (copied == 0).then_some(token));
        self.messages.push_back(Outgoing {
            head,
            head_len,
            tail: span.data,
            tail_len,
            token,
            copy: Vec::new(),
        });
        token.is_none()
    }

    pub fn flush(&mut self, socket: BorrowedFd, completions: &mut Vec<Completion>) -> io::Result<()> {
        while !self.is_empty() {
            let (mut parts, mut used) = ([part(std::ptr::null(), 0); 2 * MOST_AT_ONCE], 0);
            let (mut skip, mut offered) = (self.sent, 0);
            for message in self.messages.iter().take(MOST_AT_ONCE) {
                let tail = message.tail.as_ptr().cast_const();
                for (data, len) in [(message.head.as_ptr(), message.head_len), (tail, message.tail_len)] {
                    if skip < len {
                        parts[used] = part(data.wrapping_add(skip), len - skip);
                        (used, offered) = (used + 1, offered + len - skip);
                    }
                    skip = skip.saturating_sub(len);
                }
            }
            let taken = transfer(socket, &mut parts[..used], true)?.unwrap_or(0);
            self.sent += taken;
            while let Some(first) = self.messages.front().filter(|it| it.head_len + it.tail_len <= self.sent)
            {
                self.sent -= first.head_len + first.tail_len;
                completions.extend(first.token.map(|token| Completion { token, outcome: Ok(0) }));
                self.messages.pop_front();
            }
            if taken < offered {
                break;
            }
        }
        Ok(())
    }

    pub fn fail(&mut self, cause: &Error, completions: &mut Vec<Completion>) {
        let tokens = std::mem::take(self).messages.into_iter().filter_map(|message| message.token);
        completions.extend(tokens.map(|token| Completion { token, outcome: Err(cause.clone()) }));
    }

    /// The message still goes, from a copy, as part of it may be gone already.
    pub fn cancel(&mut self, token: Token) {
        if let Some(message) = self.messages.iter_mut().find(|message| message.token == Some(token)) {
            // SAFETY: the tail is still lent.
            message.copy =
                unsafe { std::slice::from_raw_parts(message.tail.as_ptr(), message.tail_len) }.to_vec();
            message.tail = NonNull::from(&mut message.copy[..]).cast();
        }
    }
}

/// A receive that is posted.
#[derive(Clone, Copy)]
pub struct Receive {
    pub token: Token,
    pub tag: u32,
    /// `None` once it is cancelled: the message is then read and dropped.
    pub data: Option<NonNull<u8>>,
    pub len: usize,
}

/// The receives that a stream may use.
pub struct Receives<'a> {
    pub envelopes: &'a mut Vec<Receive>,
    pub pieces: &'a mut Vec<Receive>,
}

/// The reading end. Small messages come through its buffer, many to a read; a long body goes round it.
pub struct Inbox {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// The receive that is being filled, and how far it is.
    pub filling: Option<(Receive, usize)>,
    /// Whether the next message is here, but has no receive yet.
    pub stalled: bool,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            buffer: vec![0; 2 * (PREFIX + ENVELOPE_BYTES)].into(),
            start: 0,
            end: 0,
            filling: None,
            stalled: false,
        }
    }

    /// Completes what receives it can. The end of the stream is `UnexpectedEof`, and junk `InvalidData`.
    pub fn read(
        &mut self,
        socket: BorrowedFd,
        mut receives: Receives,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let before = completions.len();
        self.unpack(&mut receives, completions)?;
        // What was in the buffer may be all that the caller wants.
        let mut worth_reading = completions.len() == before;
        while worth_reading && !self.stalled {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            let spare = &mut self.buffer[self.end..];
            let body = match self.filling {
                Some((Receive { data: Some(data), len, .. }, filled)) => {
                    part(data.as_ptr().wrapping_add(filled), len - filled)
                }
                _ => part(std::ptr::null(), 0),
            };
            let mut parts = [body, part(spare.as_mut_ptr(), spare.len())];
            let Some(got) = transfer(socket, &mut parts[usize::from(body.iov_len == 0)..], false)? else {
                break;
            };
            if got == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
            }
            worth_reading = got == body.iov_len + spare.len();
            if let Some((_, filled)) = &mut self.filling {
                *filled += got.min(body.iov_len);
            }
            self.end += got.saturating_sub(body.iov_len);
            self.unpack(&mut receives, completions)?;
        }
        Ok(())
    }

    /// Hands out what is in the buffer.
    fn unpack(&mut self, receives: &mut Receives, completions: &mut Vec<Completion>) -> io::Result<()> {
        loop {
            if let Some((receive, filled)) = &mut self.filling {
                let here = (receive.len - *filled).min(self.end - self.start);
                if let Some(data) = receive.data {
                    // SAFETY: the receive's memory is lent, and is at least `len` long.
                    unsafe {
                        data.add(*filled)
                            .as_ptr()
                            .copy_from_nonoverlapping(self.buffer[self.start..].as_ptr(), here)
                    };
                }
                (self.start, *filled) = (self.start + here, *filled + here);
                if *filled < receive.len {
                    return Ok(());
                }
                completions.push(Completion { token: receive.token, outcome: Ok(receive.len) });
                self.filling = None;
            }
            let Some((prefix, rest)) = self.buffer[self.start..self.end].split_first_chunk::<PREFIX>() else {
                return Ok(());
            };
            let prefix = u64::from_le_bytes(*prefix);
            let (tag, len) = (prefix as u32, (prefix >> 32) as usize);
            let junk = || {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("it sent an unexpected frame of {len} bytes"),
                )
            };
            let receive = match tag {
                _ if len > if tag == ENVELOPE { ENVELOPE_BYTES } else { NETWORK_MESSAGE_BYTES } => {
                    return Err(junk());
                }
                // Envelope receives are shared by all peers, so none is held for a slow one.
                ENVELOPE if rest.len() < len => return Ok(()),
                ENVELOPE => {
                    receives.envelopes.pop().map(|receive| Receive { len: len.min(receive.len), ..receive })
                }
                _ => match receives.pieces.iter().position(|piece| piece.tag == tag) {
                    Some(place) if receives.pieces[place].len != len => return Err(junk()),
                    place => place.map(|place| receives.pieces.swap_remove(place)),
                },
            };
            self.stalled = receive.is_none();
            let Some(receive) = receive else { return Ok(()) };
            self.start += PREFIX;
            self.filling = Some((receive, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};
    use std::{io::Write, os::fd::AsFd, os::unix::net::UnixStream};

    const GUARD: u8 = 0xA5;

    /// Valid frames, some then damaged, arrive in random slices. Whole ones must come out right, and nothing
    /// may be written outside a receive.
    #[test]
    fn frames_survive_any_slicing_and_junk_stays_inside_its_buffer() {
        let mut refused = 0;
        for seed in 0..600 {
            let mut random = SmallRng::seed_from_u64(seed);
            let (mut wire, mut sent, mut rooms) = (Vec::new(), Vec::new(), Vec::new());
            let (mut envelopes, mut pieces) = (Vec::new(), Vec::new());
            let mut prefixes = Vec::new();
            for token in 0..6 {
                let tag = if random.random() { ENVELOPE } else { token as u32 + 1 };
                let len = random.random_range(
                    0..=[9, ENVELOPE_BYTES, 3 * ENVELOPE_BYTES][token % if tag == 0 { 2 } else { 3 }],
                );
                let room = if tag == ENVELOPE { ENVELOPE_BYTES } else { len };
                rooms.push(vec![GUARD; room + 8]);
                let receive =
                    Receive { token, tag, data: NonNull::new(rooms[token].as_mut_ptr()), len: room };
                if tag == ENVELOPE {
                    envelopes.insert(0, receive)
                } else {
                    pieces.push(receive)
                }
                sent.push(vec![random.random::<u8>(); len]);
                prefixes.push(wire.len());
                wire.extend([&tag.to_le_bytes(), &(len as u32).to_le_bytes(), &sent[token][..]].concat());
            }
            let damaged = seed % 3 != 0;
            if damaged {
                wire[prefixes[random.random_range(0..6)] + random.random_range(0..PREFIX)] = random.random();
            }
            let ((mut near, far), mut inbox, mut done) =
                (UnixStream::pair().unwrap(), Inbox::new(), Vec::new());
            let mut rest = &wire[..];
            while !rest.is_empty() && !inbox.stalled {
                let longest = [5, 40_000][random.random_range(0..2)];
                near.write_all(rest.split_off(..random.random_range(1..=longest).min(rest.len())).unwrap())
                    .unwrap();
                let receives = Receives { envelopes: &mut envelopes, pieces: &mut pieces };
                if let Err(cause) = inbox.read(far.as_fd(), receives, &mut done) {
                    assert!(damaged && cause.kind() == io::ErrorKind::InvalidData, "seed {seed}: {cause}");
                    refused += 1;
                    break;
                }
            }
            assert!(rooms.iter().all(|room| room.ends_with(&[GUARD; 8])), "seed {seed}");
            if !damaged {
                let got = done.iter().map(|it| &rooms[it.token][..it.outcome.clone().unwrap()]);
                assert!(got.eq(&sent), "seed {seed}");
            }
        }
        assert!(refused > 100);
    }
}
