//! The listening end: it lets in whoever proves the key, and lets nobody else hold them up.

use super::{
    Credential, Poller, RETRY, Reserve, Stream, Uninherited,
    handshake::{Handshake, OverLimit, Role},
};
use ccl_core::log;
use std::{
    collections::VecDeque,
    io::ErrorKind,
    time::{Duration, Instant},
};

/// Connections that may be unproved at once. More wait in the listener's backlog.
const MAX_PENDING: usize = 64;
/// How long one that greeted us keeps its place while others want it.
const GRACE: Duration = Duration::from_secs(1);
const MAX_STAY: Duration = Duration::from_secs(30);

struct Pending {
    socket: Uninherited,
    handshake: Handshake,
    since: Instant,
}

/// What one call of [`Acceptor::accept`] brought.
#[derive(Default)]
pub struct Accepted {
    /// They have proved the key. They stay in the poller, and may have more to read already.
    pub sockets: Vec<Stream>,
    /// A caller proved the key, and was told that this process is out of descriptors.
    pub over_limit: Option<OverLimit>,
    /// Who was refused for their key, and why.
    pub wrong_key: Option<String>,
}

/// Listeners, and the connections to them that have yet to prove the key.
pub struct Acceptor {
    listeners: Vec<Uninherited>,
    credential: Credential,
    pending: VecDeque<Pending>,
    reserve: Reserve,
    /// Whether callers were left in a backlog, of which no new event will tell.
    has_backlog: bool,
}

impl Acceptor {
    pub fn new(credential: impl Into<Credential>) -> Self {
        Self {
            listeners: Vec::new(),
            credential: credential.into(),
            pending: VecDeque::new(),
            reserve: Reserve::new(),
            has_backlog: false,
        }
    }

    pub fn add(&mut self, listener: Uninherited, poller: &mut Poller) {
        poller.add(&listener);
        self.listeners.push(listener);
    }

    /// Takes new callers, and advances all handshakes. Call it after every wait of `poller`.
    pub fn accept(&mut self, poller: &mut Poller) -> Accepted {
        let mut accepted = Accepted::default();
        for pending in std::mem::take(&mut self.pending) {
            self.advance(pending, &mut accepted);
        }
        self.has_backlog = false;
        for listener in 0..self.listeners.len() {
            self.has_backlog |= !self.drain(listener, poller, &mut accepted);
        }
        self.reserve.restore();
        accepted
    }

    /// How long the next wait may last, if there is a limit.
    pub fn timeout(&self) -> Option<Duration> {
        if self.has_backlog { Some(RETRY) } else { (!self.pending.is_empty()).then_some(GRACE) }
    }

    /// Tells whether the listener's backlog is empty now. A flood of connections cannot keep it here.
    fn drain(&mut self, listener: usize, poller: &mut Poller, accepted: &mut Accepted) -> bool {
        for _ in 0..MAX_PENDING {
            let is_full = self.pending.len() >= MAX_PENDING;
            let is_idle = |it: &Pending| !it.handshake.heard_hello() || it.since.elapsed() > GRACE;
            let idle = self.pending.iter().position(is_idle).filter(|_| is_full);
            if is_full && idle.is_none() {
                return false;
            }
            // Descriptors that unproved callers hold come back soon, so they are no reason to refuse a rank.
            let socket = match self.reserve.accept(&self.listeners[listener], self.pending.is_empty()) {
                Ok(Some(socket)) => socket,
                Ok(None) => return true,
                Err(_) => {
                    self.pending.retain(|pending| pending.since.elapsed() <= GRACE);
                    return false;
                }
            };
            if let Some(idle) = idle {
                // A rank that was only slow dials again.
                self.pending.remove(idle);
            }
            if let Ok(handshake) = Handshake::new(Role::Server, self.credential.encrypts_on(&socket)) {
                poller.add(&socket);
                self.advance(Pending { socket, handshake, since: Instant::now() }, accepted);
            }
        }
        false
    }

    fn advance(&mut self, mut pending: Pending, accepted: &mut Accepted) {
        pending.handshake.over_limit = (!self.reserve.restore()).then(OverLimit::own);
        match pending.handshake.advance(&pending.socket, &self.credential) {
            Ok(true) => accepted.sockets.extend(pending.handshake.finish(pending.socket)),
            Ok(false) if pending.since.elapsed() < MAX_STAY => self.pending.push_back(pending),
            Ok(false) => log!(Debug, "dropped a connection that stayed silent"),
            Err(cause) => {
                log!(Debug, "dropped a connection: {cause}");
                accepted.over_limit = accepted.over_limit.or(OverLimit::of(&cause));
                if cause.kind() == ErrorKind::PermissionDenied {
                    accepted.wrong_key = Some(format!("{}: {cause}", caller(&pending.socket)));
                }
            }
        }
    }
}

fn caller(socket: &Uninherited) -> String {
    super::peer_ip(socket).map_or("a caller".into(), |ip| format!("a caller from {ip}"))
}
