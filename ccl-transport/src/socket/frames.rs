//! Messages of bounded length on a non-blocking stream.

use super::{Stream, passing};
use rustix::event::PollFlags;
use std::{collections::VecDeque, io, os::fd::OwnedFd, sync::Arc};

const HEADER: usize = size_of::<u32>();
/// A body grows by so much at a time.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// A short frame and a file, which stand in for a long frame on a Unix socket.
pub struct FileFrame {
    pub frame: Arc<[u8]>,
    pub file: OwnedFd,
}

/// A frame, and what may go in its place.
type Outgoing = (Arc<[u8]>, Option<Arc<FileFrame>>);

/// The frames on their way into and out of one socket. Each has a little-endian length in front.
pub struct Frames {
    limit: usize,
    header: [u8; HEADER],
    body: Vec<u8>,
    received: usize,
    /// Whether a frame may come with a file, and the file of the last.
    takes_files: bool,
    file: Option<OwnedFd>,
    outgoing: VecDeque<Outgoing>,
    sent: usize,
}

impl Frames {
    /// `limit` is the longest frame that this end accepts.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            header: [0; HEADER],
            body: Vec::new(),
            received: 0,
            takes_files: false,
            file: None,
            outgoing: VecDeque::new(),
            sent: 0,
        }
    }

    /// For a Unix socket, which is never encrypted. Other frames' files are closed unseen.
    pub fn taking_files(self) -> Self {
        Self { takes_files: true, ..self }
    }

    /// The file that came with the last frame. It is missing if this process had no descriptor free.
    pub fn take_file(&mut self) -> Option<OwnedFd> {
        self.file.take()
    }

    /// Makes a frame, which any number of sockets can then share. `body` is shorter than 4 GiB.
    pub fn encode(body: &[u8]) -> Arc<[u8]> {
        [&(body.len() as u32).to_le_bytes(), body].concat().into()
    }

    /// The reverse of [`encode`](Self::encode).
    pub fn body(frame: &[u8]) -> &[u8] {
        &frame[HEADER..]
    }

    /// Queues what [`encode`](Self::encode) made, for [`flush`](Self::flush) to send.
    pub fn queue(&mut self, frame: Arc<[u8]>) {
        self.outgoing.push_back((frame, None));
    }

    /// Queues `shorter`, or `frame` should the socket refuse the file.
    pub fn queue_either(&mut self, frame: Arc<[u8]>, shorter: Option<Arc<FileFrame>>) {
        self.outgoing.push_back((frame, shorter));
    }

    /// Sends what the socket takes, and tells whether that was everything.
    pub fn flush(&mut self, socket: &Stream) -> io::Result<bool> {
        while let Some((frame, shorter)) = self.outgoing.front_mut() {
            if let Some(FileFrame { frame: short, file }) = shorter.as_deref() {
                match passing::send(socket, short, file) {
                    Ok(0) => return Ok(false),
                    Ok(sent) => (*frame, self.sent) = (short.clone(), sent),
                    Err(_) => {}
                }
                *shorter = None;
            }
            if self.sent < frame.len() {
                self.sent += socket.send(&frame[self.sent..])?;
            }
            if self.sent < frame.len() {
                return Ok(false);
            }
            self.outgoing.pop_front();
            self.sent = 0;
        }
        Ok(true)
    }

    /// The next frame, if it has arrived whole. It reads nothing beyond that frame, and takes memory only as
    /// bytes arrive. A frame over the limit gives `InvalidData`, the end of the stream `UnexpectedEof`.
    pub fn receive(&mut self, socket: &Stream) -> io::Result<Option<Vec<u8>>> {
        loop {
            let room = if let Some(filled) = self.received.checked_sub(HEADER) {
                let length = u32::from_le_bytes(self.header) as usize;
                if length > self.limit {
                    let cause = format!("a frame of {length} bytes is over the limit of {}", self.limit);
                    return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
                }
                if filled == length {
                    self.received = 0;
                    return Ok(Some(std::mem::take(&mut self.body)));
                }
                let growth = length.min(filled + ZEROS.len()) - self.body.len();
                self.body.extend_from_slice(&ZEROS[..growth]);
                &mut self.body[filled..]
            } else {
                &mut self.header[self.received..]
            };
            let received = match self.received {
                0 if self.takes_files => passing::receive(socket, room, &mut self.file),
                _ => socket.receive(room),
            };
            match received? {
                0 => return Ok(None),
                length => self.received += length,
            }
        }
    }

    /// What to wait for on the socket.
    pub fn interest(&self) -> PollFlags {
        if self.outgoing.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }
}
