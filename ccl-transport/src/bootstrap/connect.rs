//! A rank's way to the root, and its waiting on the way.

use super::{relay::Relay, root::Root, wire::SessionId};
use crate::socket::{self, Credential, Dialer, Stream, Uninherited};
use ccl_core::{Deadline, Error, ErrorExt, Result, Settings, error, log};
use rustix::event::{PollFd, PollFlags};
use std::{
    fmt::Display,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

/// As [`Rendezvous::exchange`](super::Rendezvous::exchange) takes it.
pub type OnWait<'a> = &'a mut dyn FnMut(&[usize]) -> Result<()>;

/// What a client runs at its first exchange.
pub type Connect = Box<dyn FnOnce(&mut Waiter) -> Result<Connection>>;

/// A connection to the root.
pub struct Connection {
    pub socket: Stream,
    pub session: SessionId,
    /// What the connection proved.
    pub credential: Credential,
    /// The rank whose process holds the root, where the way there tells it.
    pub root_rank: Option<usize>,
    /// As [`Rendezvous::round_trip`](super::Rendezvous::round_trip).
    pub round_trip: Option<Duration>,
    pub service: Option<Service>,
    /// Rank 0 calls it while it waits for the others to join.
    pub poll_kvs: Option<PollKvs>,
}

/// What a rank runs for others while it waits.
pub enum Service {
    Root(Box<Root>),
    Relay(Box<Relay>),
}

impl Service {
    pub fn poll(&mut self, limit: Option<Duration>) {
        match self {
            Self::Root(root) => root.poll(limit),
            Self::Relay(relay) => relay.poll(limit),
        }
    }
}

type PollKvs = Box<dyn FnMut(&mut Waiter) -> Result<()>>;

impl Connection {
    pub fn remote(
        socket: Stream,
        session: SessionId,
        credential: Credential,
        root_rank: Option<usize>,
    ) -> Self {
        let round_trip = crate::tcp::min_round_trip(&socket);
        Self { socket, session, credential, root_rank, round_trip, service: None, poll_kvs: None }
    }

    /// Makes this rank, which is rank 0, the root.
    pub fn with_root(
        listeners: Vec<Uninherited>,
        session: SessionId,
        credential: Credential,
        settings: &Settings,
    ) -> Result<Self> {
        let mut root = Root::new(listeners, credential.clone(), settings)?;
        let own = Self::remote(root.server.connect()?, session, credential, Some(0));
        Ok(Self { service: Some(Service::Root(root.into())), ..own })
    }
}

/// Waits in steps short enough to keep calling `on_wait`.
pub struct Waiter<'a> {
    pub settings: &'a Settings,
    pub rank: usize,
    pub size: usize,
    /// Who is awaited, as far as is known.
    pub missing: Vec<usize>,
    on_wait: OnWait<'a>,
    /// The longest time between calls of `on_wait`.
    interval: Duration,
    /// Only warns: `on_wait` has the timeout.
    deadline: Deadline,
    called_at: Instant,
}

impl<'a> Waiter<'a> {
    pub fn new(settings: &'a Settings, rank: usize, size: usize, on_wait: OnWait<'a>) -> Self {
        // Many ranks may share few cores with the root that they wait for.
        let interval = Duration::from_millis((size as u64 / 2).clamp(25, 500));
        let deadline = Deadline::new(None, settings.warn_after);
        Self {
            settings,
            rank,
            size,
            missing: Vec::new(),
            on_wait,
            interval,
            deadline,
            called_at: Instant::now(),
        }
    }

    /// How long to wait before asking again.
    pub fn pause(&mut self) -> Duration {
        socket::pause(self.deadline.waited())
    }

    /// Calls `on_wait` if that is due, and returns how long it is until the next time.
    pub fn tick(&mut self) -> Result<Duration> {
        if self.called_at.elapsed() >= self.interval {
            (self.on_wait)(&self.missing)?;
            self.called_at = Instant::now();
        }
        Ok(self.interval.saturating_sub(self.called_at.elapsed()))
    }

    /// Sleeps until one of `sockets` is ready, or for `limit` at most. Errors say what was `tried`.
    pub fn wait(&mut self, sockets: &mut [PollFd], limit: Duration, tried: impl Display) -> Result<()> {
        let tick =
            self.tick().map_err(|error| error.within(format_args!("start-up failed (tried {tried})")))?;
        if self.deadline.take_warning() {
            log!(Warn, "start-up is still trying {tried}");
        }
        socket::wait(sockets, Some(limit.min(tick)));
        Ok(())
    }

    pub fn sleep(&mut self, time: Duration, tried: impl Display) -> Result<()> {
        let due = Instant::now() + time;
        while let Some(rest) = due.checked_duration_since(Instant::now()) {
            self.wait(&mut [], rest, &tried)?;
        }
        Ok(())
    }

    /// Asks `look` ever more rarely until it finds something.
    pub fn poll<T>(
        &mut self,
        tried: impl Display,
        mut look: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(found) = look(self)? {
                return Ok(found);
            }
            let pause = self.pause();
            self.sleep(pause, &tried)?;
        }
    }

    /// Sends all of `bytes` to `peer`, a launcher.
    pub fn send(&mut self, socket: BorrowedFd, mut bytes: &[u8], peer: &str) -> Result<()> {
        loop {
            bytes = &bytes[socket::send_some(socket, bytes).map_err(|cause| lost(peer, cause))?..];
            if bytes.is_empty() {
                return Ok(());
            }
            self.wait(&mut [PollFd::new(&socket, PollFlags::OUT)], self.interval, peer)?;
        }
    }

    /// Fills `room` from `peer`, a launcher.
    pub fn receive(&mut self, socket: BorrowedFd, mut room: &mut [u8], peer: &str) -> Result<()> {
        loop {
            let length = socket::receive_some(socket, room).map_err(|cause| lost(peer, cause))?;
            room = &mut room[length..];
            if room.is_empty() {
                return Ok(());
            }
            self.wait(&mut [PollFd::new(&socket, PollFlags::IN)], self.interval, peer)?;
        }
    }

    /// Dials until it is connected, or until `should_stop`, which gives `None`.
    pub fn dial(
        &mut self,
        dialer: &mut Dialer,
        mut should_stop: impl FnMut(&Dialer) -> bool,
    ) -> Result<Option<Stream>> {
        // A small job can afford to ask often, and so finds a new rank 0 at once.
        dialer.max_pause = self.interval / 2;
        loop {
            let socket = dialer.advance();
            if socket.is_some() || should_stop(dialer) {
                return Ok(socket);
            }
            if let Some(shortage) = dialer.shortage() {
                return Err(error!(System, "cannot connect to where the ranks meet: {shortage}"));
            }
            self.wait(&mut dialer.poll_fds().collect::<Vec<_>>(), dialer.timeout(), &dialer)?;
        }
    }
}

fn lost(peer: &str, cause: std::io::Error) -> Error {
    error!(Startup, "cannot talk to {peer}: {cause}")
}
