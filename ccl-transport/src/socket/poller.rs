//! The event loop that the bootstrap root, the descriptor server and the connection manager each run.

use ccl_core::{Error, ErrorExt, Result};
use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use std::{
    collections::BTreeSet,
    io::ErrorKind,
    os::fd::{AsFd, AsRawFd, RawFd},
    time::Duration,
};

/// More events wait for the next call.
const MAX_EVENTS: usize = 256;
/// How often to try a socket that the kernel would not watch, or one that lacked a resource.
pub const RETRY: Duration = Duration::from_millis(10);

/// Sleeps on a set of sockets, at a cost that does not grow with their number.
///
/// Events are edges: a socket is reported again only once it has been read, or written, until it would block.
/// Closing a socket removes it.
pub struct Poller {
    poll: Poll,
    events: Events,
    /// Sockets that the kernel had no memory to watch. Every wait reports them.
    unwatched: BTreeSet<RawFd>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let poll = Poll::new().map_err(Error::system("make an epoll set"))?;
        Ok(Self { poll, events: Events::with_capacity(MAX_EVENTS), unwatched: BTreeSet::new() })
    }

    /// Watches `socket` in both directions, unless it is watched already.
    pub fn add(&mut self, socket: impl AsFd) {
        let number = socket.as_fd().as_raw_fd();
        let interest = Interest::READABLE | Interest::WRITABLE;
        match self.poll.registry().register(&mut SourceFd(&number), Token(number as usize), interest) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => self.unwatched.insert(number),
            _ => self.unwatched.remove(&number),
        };
    }

    /// Stops watching a socket that stays open.
    pub fn remove(&mut self, socket: impl AsFd) {
        let number = socket.as_fd().as_raw_fd();
        self.unwatched.remove(&number);
        let _ = self.poll.registry().deregister(&mut SourceFd(&number));
    }

    /// Sleeps until a socket is ready, a signal comes or `limit` has passed. It gives the sockets to try.
    pub fn wait(&mut self, limit: Option<Duration>) -> BTreeSet<RawFd> {
        let retry = (!self.unwatched.is_empty()).then_some(RETRY);
        // It fails only when a signal comes, and then has no events.
        let _ = self.poll.poll(&mut self.events, limit.into_iter().chain(retry).min());
        let ready = self.events.iter().map(|event| event.token().0 as RawFd);
        ready.chain(self.unwatched.iter().copied()).collect()
    }
}
