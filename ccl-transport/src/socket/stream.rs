//! A connection whose ends have proved the key.

use super::{Uninherited, cipher::Cipher, receive_some, send_some};
use ccl_core::sync::{Mutex, MutexGuard};
use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
};

/// Its descriptor is for options and for waiting. Bytes go through its methods, or its cipher if it has one.
pub struct Stream {
    socket: Uninherited,
    cipher: Option<Box<Mutex<Cipher>>>,
}

impl Stream {
    pub fn plain(socket: Uninherited) -> Self {
        Self { socket, cipher: None }
    }

    pub(super) fn encrypted(socket: Uninherited, cipher: Cipher) -> Self {
        Self { socket, cipher: Some(Box::new(Mutex::new(cipher))) }
    }

    pub(crate) fn cipher(&self) -> Option<MutexGuard<'_, Cipher>> {
        self.cipher.as_deref().map(Mutex::lock)
    }

    /// Sends what fits and gives its length. The next call must begin with the bytes that follow.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match self.cipher() {
            Some(mut cipher) => cipher.send(self.as_fd(), &[bytes]),
            None => send_some(self, bytes),
        }
    }

    /// Reads what has arrived and gives its length. The end of the stream is an error.
    pub fn receive(&self, room: &mut [u8]) -> io::Result<usize> {
        match self.cipher() {
            Some(mut cipher) => cipher.receive(self.as_fd(), &mut [room]),
            None => receive_some(self, room),
        }
    }

    /// Whether it holds something to read, of which the socket's readiness does not tell.
    pub(crate) fn has_buffered(&self) -> bool {
        self.cipher().is_some_and(|cipher| cipher.is_readable())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Stream {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
