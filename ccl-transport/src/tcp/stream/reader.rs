//! The reading end of a stream.

use super::{EAGER_BYTES, PREFIX, part, receive_parts};
use crate::net::{Completion, EAGER_TAG, Token};
use crate::socket::{Stream, closed};
use ccl_core::transport::NETWORK_MESSAGE_BYTES;
use std::{io, ptr::NonNull};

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
    pub eager_receives: &'a mut Vec<Receive>,
    pub pieces: &'a mut Vec<Receive>,
}

/// Small messages come through its buffer, many to a read; a long body goes round it.
pub struct Reader {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// The receive that is being filled, and how far it is.
    pub filling: Option<(Receive, usize)>,
    /// Whether the next message is here, but has no receive yet.
    pub stalled: bool,
}

impl Reader {
    pub fn new() -> Self {
        Self {
            buffer: vec![0; 2 * (PREFIX + EAGER_BYTES)].into(),
            start: 0,
            end: 0,
            filling: None,
            stalled: false,
        }
    }

    /// Completes what receives it can. The end of the stream is `UnexpectedEof`, and junk `InvalidData`.
    pub fn read(
        &mut self,
        socket: &Stream,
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
            let Some(got) = receive_parts(socket, &mut parts[usize::from(body.iov_len == 0)..])? else {
                break;
            };
            if got == 0 {
                return Err(closed());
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
                let cause = format!("it sent an unexpected frame of {len} bytes");
                io::Error::new(io::ErrorKind::InvalidData, cause)
            };
            let receive = match tag {
                _ if len > if tag == EAGER_TAG { EAGER_BYTES } else { NETWORK_MESSAGE_BYTES } => {
                    return Err(junk());
                }
                // Eager message receives are shared by all peers, so none is held for a slow one.
                EAGER_TAG if rest.len() < len => return Ok(()),
                EAGER_TAG => receives
                    .eager_receives
                    .pop()
                    .map(|receive| Receive { len: len.min(receive.len), ..receive }),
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
    use crate::socket::Uninherited;
    use rand::{Rng, SeedableRng, rngs::SmallRng};
    use std::{io::Write, os::unix::net::UnixStream};

    const GUARD: u8 = 0xA5;

    /// Valid frames, some then damaged, arrive in random slices. Whole ones must come out right, and nothing
    /// may be written outside a receive.
    #[test]
    fn frames_survive_any_slicing_and_junk_stays_inside_its_buffer() {
        let mut refused = 0;
        for seed in 0..600 {
            let mut random = SmallRng::seed_from_u64(seed);
            let (mut wire, mut sent, mut rooms) = (Vec::new(), Vec::new(), Vec::new());
            let (mut eager_receives, mut pieces) = (Vec::new(), Vec::new());
            let mut prefixes = Vec::new();
            for token in 0..6 {
                let tag = if random.random() { EAGER_TAG } else { token as u32 + 1 };
                let len = random.random_range(
                    0..=[9, EAGER_BYTES, 3 * EAGER_BYTES][token % if tag == 0 { 2 } else { 3 }],
                );
                let room = if tag == EAGER_TAG { EAGER_BYTES } else { len };
                rooms.push(vec![GUARD; room + 8]);
                let receive =
                    Receive { token, tag, data: NonNull::new(rooms[token].as_mut_ptr()), len: room };
                if tag == EAGER_TAG {
                    eager_receives.insert(0, receive)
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
            let ((mut near, far), mut reader, mut done) =
                (UnixStream::pair().unwrap(), Reader::new(), Vec::new());
            let far = Stream::plain(Uninherited::open(|| io::Result::Ok(far.into())).unwrap());
            let mut rest = &wire[..];
            while !rest.is_empty() && !reader.stalled {
                let longest = [5, 40_000][random.random_range(0..2)];
                near.write_all(rest.split_off(..random.random_range(1..=longest).min(rest.len())).unwrap())
                    .unwrap();
                let receives = Receives { eager_receives: &mut eager_receives, pieces: &mut pieces };
                if let Err(cause) = reader.read(&far, receives, &mut done) {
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
