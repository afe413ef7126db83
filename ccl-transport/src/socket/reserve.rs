//! Accepting a connection when the process is out of descriptors.

use super::{FLAGS, Uninherited, wait};
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, eventfd},
    io::Errno,
    net::accept_with,
};
use std::{os::fd::OwnedFd, time::Duration};

/// A descriptor that is held only to be given up, so that a caller gets an answer and need not time out.
pub struct Reserve(Option<OwnedFd>);

impl Reserve {
    pub fn new() -> Self {
        let mut reserve = Self(None);
        reserve.restore();
        reserve
    }

    /// Takes the descriptor back if it was given up, and tells whether it is held now.
    pub fn restore(&mut self) -> bool {
        if self.0.is_none() {
            self.0 = eventfd(0, EventfdFlags::CLOEXEC).ok();
        }
        self.0.is_some()
    }

    /// The next caller, if there is one. An error means that one waits, and has to be tried again later.
    pub fn accept(&mut self, listener: &Uninherited, may_use: bool) -> Result<Option<Uninherited>, Errno> {
        loop {
            match Uninherited::open(|| accept_with(listener, FLAGS)) {
                Ok(socket) => return Ok(Some(socket)),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                // The kernel looks for a descriptor before it looks for a caller.
                Err(_) if !has_caller(listener) => return Ok(None),
                Err(Errno::MFILE | Errno::NFILE) if may_use && self.0.is_some() => self.0 = None,
                Err(cause) => return Err(cause),
            }
        }
    }
}

fn has_caller(listener: &Uninherited) -> bool {
    let mut listeners = [PollFd::new(listener, PollFlags::IN)];
    wait(&mut listeners, Some(Duration::ZERO));
    !listeners[0].revents().is_empty()
}
