//! The listening end: it lets in whoever proves the key, and lets nobody else hold them up.

use super::{
    FLAGS, JobKey, Uninherited,
    handshake::{Handshake, Role},
};
use ccl_core::log;
use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
    net::accept_with,
};
use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

/// Connections that may be unproved at once. More wait in the listener's backlog.
const MAX_WAITING: usize = 64;
/// How long one that greeted us keeps its place while others want it.
const GRACE: Duration = Duration::from_secs(1);
const MAX_STAY: Duration = Duration::from_secs(30);

struct Pending {
    socket: OwnedFd,
    handshake: Handshake,
    since: Instant,
}

/// Listeners, and the connections to them that have yet to prove the key.
pub struct Acceptor {
    listeners: Vec<Uninherited>,
    key: JobKey,
    waiting: VecDeque<Pending>,
}

impl Acceptor {
    pub fn new(listeners: Vec<Uninherited>, key: JobKey) -> Self {
        Self { listeners, key, waiting: VecDeque::new() }
    }

    pub fn add(&mut self, listener: Uninherited) {
        self.listeners.push(listener);
    }

    /// The connections that have proved the key since the last call. An error means that this process can
    /// accept no more, as when it is out of descriptors.
    pub fn accept(&mut self) -> io::Result<Vec<OwnedFd>> {
        let mut accepted = Vec::new();
        for pending in std::mem::take(&mut self.waiting) {
            self.advance(pending, &mut accepted);
        }
        for listener in 0..self.listeners.len() {
            // Bounded, so that a flood of connections cannot keep the caller here.
            for _ in 0..MAX_WAITING {
                if !self.has_room() {
                    break;
                }
                let socket = match accept_with(&self.listeners[listener], FLAGS) {
                    Ok(socket) => socket,
                    Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                        if self.evict() {
                            continue;
                        } else if accepted.is_empty() && self.waiting.is_empty() {
                            return Err(cause.into());
                        }
                        break;
                    }
                    // Nobody is there, or the error is that connection's own.
                    Err(_) => break,
                };
                if self.waiting.len() >= MAX_WAITING {
                    self.evict();
                }
                let pending =
                    Pending { socket, handshake: Handshake::new(Role::Server)?, since: Instant::now() };
                self.advance(pending, &mut accepted);
            }
        }
        Ok(accepted)
    }

    /// What to wait for before the next [`accept`](Self::admit).
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listeners = if self.has_room() { &self.listeners[..] } else { &[] };
        let pending = self.waiting.iter().map(|pending| pending.socket.as_fd());
        listeners
            .iter()
            .map(AsFd::as_fd)
            .chain(pending)
            .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN))
    }

    /// How long that wait may last, if there is a limit.
    pub fn timeout(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(GRACE)
    }

    fn advance(&mut self, mut pending: Pending, accepted: &mut Vec<OwnedFd>) {
        match pending.handshake.advance(&pending.socket, &self.key) {
            Ok(true) => accepted.push(pending.socket),
            Ok(false) if pending.since.elapsed() < MAX_STAY => self.waiting.push_back(pending),
            Ok(false) => log!(Debug, "dropped a connection that stayed silent"),
            Err(cause) => log!(Debug, "dropped a connection: {cause}"),
        }
    }

    fn has_room(&self) -> bool {
        self.waiting.len() < MAX_WAITING || self.evictable().is_some()
    }

    fn evictable(&self) -> Option<usize> {
        self.waiting
            .iter()
            .position(|pending| !pending.handshake.heard_hello() || pending.since.elapsed() > GRACE)
    }

    /// A rank that was only slow dials again.
    fn evict(&mut self) -> bool {
        self.evictable().and_then(|evictable| self.waiting.remove(evictable)).is_some()
    }
}
