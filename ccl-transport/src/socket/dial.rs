//! The connecting end: it tries a peer's addresses, backing off, until one proves the key.

use super::{
    Credential, Stream, Uninherited, disable_loopback_pacing, family,
    handshake::{Handshake, OverLimit, Role},
    has_unacknowledged, random, stream_socket,
};
use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
    net::{AddressFamily, SocketAddrAny, SocketAddrUnix, connect},
};
use std::{
    fmt, io,
    net::SocketAddr,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

/// The head start of each address over the next, unless it fails sooner.
const STAGGER: Duration = Duration::from_millis(100);
/// A connection that the other host ignores is made anew after a time between these. The kernel's own retries
/// come in waves, all ranks at once, and grow a minute apart.
const UNANSWERED: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(3));

/// A lack of descriptors that passes sooner than this fails nothing.
const SHORTAGE_GRACE: Duration = Duration::from_secs(2);

/// Where a listener is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    /// An abstract Unix socket, which only this network namespace sees.
    Local(String),
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(out),
            Self::Local(name) => write!(out, "@{name}"),
        }
    }
}

impl Address {
    /// Begins to connect. The socket becomes writable when that has worked or failed.
    pub fn connect(&self) -> io::Result<Uninherited> {
        self.connect_with(None)
    }

    fn connect_with(&self, max_segment: Option<u16>) -> io::Result<Uninherited> {
        let (family, address): (_, SocketAddrAny) = match self {
            Self::Tcp(address) => (family(*address), (*address).into()),
            Self::Local(name) => {
                (AddressFamily::UNIX, SocketAddrUnix::new_abstract_name(name.as_bytes())?.into())
            }
        };
        let socket = stream_socket(family)?;
        if let Self::Tcp(address) = self {
            disable_loopback_pacing(&socket, *address);
        }
        if let Some(bytes) = max_segment.map(libc::c_int::from) {
            let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
            // SAFETY: the kernel reads one int. If it refuses, the connection works with its usual segments.
            unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MAXSEG, value, len) };
        }
        match connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(cause) => Err(cause.into()),
        }
    }
}

struct Attempt {
    address: Address,
    max_segment: Option<u16>,
    link: Option<(Uninherited, Handshake)>,
    /// When to connect, or when to give up on the connection in progress.
    due: Instant,
    failure: Option<io::Error>,
}

/// Attempts to reach one listener. It never gives up: the caller reads [`failures`](Self::failures) and decides.
pub struct Dialer {
    attempts: Vec<Attempt>,
    credential: Credential,
    since: Instant,
    /// Between two attempts on one address, before jitter.
    pub(crate) max_pause: Duration,
}

/// Which end of a connection lacks the descriptor for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("this process is {0}")]
    Here(OverLimit),
    #[error("the process at the other end is {0}")]
    There(OverLimit),
}

impl Dialer {
    /// `addresses` all lead to the same listener, the most promising first.
    pub fn new(addresses: impl IntoIterator<Item = Address>, credential: impl Into<Credential>) -> Self {
        let since = Instant::now();
        let attempt = |(address, place)| Attempt {
            address,
            max_segment: None,
            link: None,
            due: since + STAGGER * place,
            failure: None,
        };
        Self {
            attempts: addresses.into_iter().zip(0..).map(attempt).collect(),
            credential: credential.into(),
            since,
            max_pause: UNANSWERED.1,
        }
    }

    /// Limits the payload of the connection's packets, in both directions.
    pub fn with_max_segment(mut self, bytes: Option<u16>) -> Self {
        self.attempts.iter_mut().for_each(|attempt| attempt.max_segment = bytes);
        self
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.attempts.iter().map(|attempt| &attempt.address)
    }

    /// The connection, once there is one whose ends have both proved the key.
    pub fn advance(&mut self) -> Option<Stream> {
        let now = Instant::now();
        let mut earlier_failed = true;
        for attempt in &mut self.attempts {
            match attempt.advance(&self.credential, now, now - self.since, earlier_failed) {
                Ok(None) => {}
                Ok(connection) => return connection,
                Err(cause) => {
                    attempt.link = None;
                    attempt.failure = Some(cause);
                    attempt.due = now + pause(now - self.since).min(jittered(self.max_pause));
                }
            }
            earlier_failed &= attempt.failure.is_some();
        }
        None
    }

    /// What to wait for before the next [`advance`](Self::advance).
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.attempts.iter().flat_map(|attempt| &attempt.link).map(|(socket, handshake)| {
            PollFd::new(socket, if handshake.wants_to_write() { PollFlags::OUT } else { PollFlags::IN })
        })
    }

    /// How long that wait may last.
    pub fn timeout(&self) -> Duration {
        let due = self.attempts.iter().map(|attempt| attempt.due).min();
        due.map_or(UNANSWERED.1, |due| due.saturating_duration_since(Instant::now()))
    }

    /// Whether the attempts keep failing because one end is out of descriptors.
    pub fn shortage(&self) -> Option<Shortage> {
        if self.since.elapsed() < SHORTAGE_GRACE {
            return None;
        }
        let mut failures = self.attempts.iter().map(|attempt| attempt.failure.as_ref());
        let theirs = failures.clone().flatten().find_map(OverLimit::of).map(Shortage::There);
        let is_own = |cause| matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE));
        let is_here = self.poll_fds().next().is_none() && failures.any(|failure| failure.is_some_and(is_own));
        theirs.or_else(|| is_here.then(|| Shortage::Here(OverLimit::own())))
    }

    /// Whether a connection stands, on which the other end has yet to greet us.
    pub fn awaits_greeting(&self) -> bool {
        let mut handshakes = self.attempts.iter().flat_map(|attempt| &attempt.link);
        handshakes.any(|(_, handshake)| !handshake.wants_to_write() && !handshake.heard_hello())
    }

    /// Whether some address last failed in one of these ways.
    pub fn has_failed(&self, kinds: &[io::ErrorKind]) -> bool {
        self.failures().flatten().any(|kind| kinds.contains(&kind))
    }

    /// How each address last failed, if it has. `PermissionDenied` means that the keys differ.
    pub fn failures(&self) -> impl Iterator<Item = Option<io::ErrorKind>> {
        self.attempts.iter().map(|attempt| attempt.failure.as_ref().map(io::Error::kind))
    }
}

/// Each address, with what came of it.
impl fmt::Display for Dialer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (place, Attempt { address, link, failure, .. }) in self.attempts.iter().enumerate() {
            write!(out, "{}{address}: ", if place == 0 { "" } else { ", " })?;
            match (link, failure) {
                (Some((_, handshake)), _) if !handshake.wants_to_write() => {
                    out.write_str("connected, but no answer")
                }
                (_, Some(cause)) => cause.fmt(out),
                (_, None) => out.write_str("no answer"),
            }?;
        }
        Ok(())
    }
}

impl Attempt {
    fn advance(
        &mut self,
        credential: &Credential,
        now: Instant,
        waited: Duration,
        earlier_failed: bool,
    ) -> io::Result<Option<Stream>> {
        let limit = || now + jittered((waited / 4).clamp(UNANSWERED.0, UNANSWERED.1));
        if self.link.is_none() && (now >= self.due || earlier_failed && self.failure.is_none()) {
            // A firewall's refusal must not read as a wrong key.
            let denied = |cause: &io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
            let socket = self
                .address
                .connect_with(self.max_segment)
                .map_err(|cause| if denied(&cause) { io::Error::other(cause) } else { cause })?;
            let handshake = Handshake::new(Role::Client, credential.encrypts_on(&socket))?;
            self.link = Some((socket, handshake));
            self.due = limit();
        }
        let Some((socket, handshake)) = &mut self.link else { return Ok(None) };
        if handshake.advance(&socket, credential)? {
            return self.link.take().map(|(socket, handshake)| handshake.finish(socket)).transpose();
        }
        if now >= self.due {
            // A listener that is only busy has acknowledged the hello, and a new connection would queue behind.
            let tcp = matches!(self.address, Address::Tcp(_));
            if handshake.wants_to_write() || tcp && !handshake.heard_hello() && has_unacknowledged(socket) {
                return Err(Errno::TIMEDOUT.into());
            }
            self.due = limit();
        }
        Ok(None)
    }
}

/// How long to wait before trying again: a small part of the time waited so far, so little is added to it.
pub fn pause(waited: Duration) -> Duration {
    jittered((waited / 8).clamp(Duration::from_micros(500), Duration::from_millis(250)))
}

/// Up to twice as long, so that ranks do not come in waves.
fn jittered(time: Duration) -> Duration {
    let [jitter] = random().unwrap_or([0]);
    time * (256 + u32::from(jitter)) / 256
}
