//! Makes and takes a process's calls. After the proof of the key, the caller says who it is and what it wants,
//! and is told whether the connection stands.

use super::{
    Connection, ConnectionManager, Keepalive, Purpose, SilenceTimer, Unreachable, Verdict, peer_address,
};
use crate::{
    net::NodeId,
    socket::{Acceptor, Address, Dialer, Frames, Poller, Shortage, Stream, Uninherited},
};
use ccl_core::{Result, log};
use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::Arc,
    time::{Duration, Instant},
};

const MAX_REQUEST: usize = 16;
const ACCEPTED: &[u8] = &[1];
/// Both ends called at once, and the other call stands.
const CROSSED: &[u8] = &[0];
/// A connection that breaks before it stands is most often a death, which the next attempt shows.
const ATTEMPTS: u32 = 4;
/// Control messages travel in packets that every path carries, so that they can report a path that drops larger ones.
const CONTROL_SEGMENT_BYTES: u16 = 536;

enum Stage {
    Dialing(Dialer),
    Requesting(Stream, Frames),
}

struct Outgoing {
    node: NodeId,
    purpose: Purpose,
    stage: Stage,
    attempts: u32,
    timer: SilenceTimer,
}

struct Incoming {
    socket: Stream,
    frames: Frames,
    request: Option<(NodeId, Purpose)>,
}

/// What a round brought.
#[derive(Default)]
pub struct Outcome {
    /// The sockets that have woken the poller, among them the control connections of earlier rounds.
    pub ready: BTreeSet<RawFd>,
    /// The processes that cannot be called, because one end is out of descriptors.
    pub shortages: Vec<(NodeId, Shortage)>,
    pub control: Vec<Connection>,
    /// Whether the data network has a new connection, or something for a rank that sleeps.
    pub delivered: bool,
}

pub struct Connector {
    manager: Arc<ConnectionManager>,
    keepalive: Keepalive,
    acceptor: Acceptor,
    poller: Poller,
    wakeups: Vec<Arc<Uninherited>>,
    calls: Vec<Outgoing>,
    accepted: Vec<Incoming>,
    checked: Instant,
}

impl Connector {
    pub fn new(manager: Arc<ConnectionManager>, keepalive: Keepalive) -> Result<Self> {
        let mut poller = Poller::new()?;
        poller.add(&manager.waker);
        Ok(Self {
            acceptor: Acceptor::new(manager.credential(manager.secret.clone())),
            manager,
            keepalive,
            poller,
            wakeups: Vec::new(),
            calls: Vec::new(),
            accepted: Vec::new(),
            checked: Instant::now(),
        })
    }

    /// Sleeps until there is something to do or `limit` has passed, and does it.
    pub fn poll(&mut self, limit: Duration) -> Outcome {
        let dialers = self.calls.iter().filter_map(Outgoing::dialer).map(Dialer::timeout);
        let limit = dialers.chain(self.acceptor.timeout()).chain([limit, Keepalive::CHECK_EVERY]).min();
        let mut outcome = Outcome { ready: self.poller.wait(limit), ..Outcome::default() };
        let _ = rustix::io::read(&self.manager.waker, &mut [0; 8]);
        let mut requests = self.manager.requests();
        let (listeners, wanted) =
            (std::mem::take(&mut requests.new_listeners), std::mem::take(&mut requests.calls));
        for set in requests.new_wakeups.drain(..) {
            self.poller.add(&set);
            self.wakeups.push(set);
        }
        drop(requests);
        outcome.delivered = self.wakeups.iter().any(|set| outcome.ready.contains(&set.as_raw_fd()));
        listeners.into_iter().for_each(|listener| self.acceptor.add(listener, &mut self.poller));
        for (node, purpose) in wanted {
            if !self.calls.iter().any(|call| (call.node, call.purpose) == (node, purpose)) {
                self.calls.push(Outgoing {
                    node,
                    purpose,
                    stage: self.dial(node, purpose),
                    attempts: 1,
                    timer: SilenceTimer::default(),
                });
            }
        }
        let passed = Keepalive::tick(&mut self.checked);
        for call in std::mem::take(&mut self.calls) {
            self.advance_outgoing(call, passed, &mut outcome);
        }
        for socket in self.acceptor.accept(&mut self.poller).sockets {
            self.accepted.push(Incoming { socket, frames: Frames::new(MAX_REQUEST), request: None });
        }
        for incoming in std::mem::take(&mut self.accepted) {
            self.advance_incoming(incoming, &mut outcome);
        }
        for call in &self.calls {
            let Some(dialer) = call.dialer() else { continue };
            dialer.poll_fds().for_each(|socket| self.poller.add(socket));
            outcome.shortages.extend(dialer.shortage().map(|shortage| (call.node, shortage)));
        }
        outcome
    }

    fn dial(&self, node: NodeId, purpose: Purpose) -> Stage {
        let known = self.manager.requests().address_book.get(node);
        let (addresses, secret) = known.unwrap_or_else(|| (Vec::new(), self.manager.secret.clone()));
        let dialer = Dialer::new(addresses.into_iter().map(Address::Tcp), self.manager.credential(secret));
        Stage::Dialing(
            dialer.with_max_segment((purpose == Purpose::Control).then_some(CONTROL_SEGMENT_BYTES)),
        )
    }

    fn complete(&mut self, connection: Connection, outcome: &mut Outcome) {
        if matches!(connection.purpose, Purpose::Control | Purpose::Monitor) {
            outcome.control.push(connection);
        } else {
            connection.socket.iter().for_each(|socket| self.poller.remove(socket));
            self.manager.deliver(connection);
            outcome.delivered = true;
        }
    }

    fn advance_outgoing(&mut self, mut call: Outgoing, passed: Option<Duration>, outcome: &mut Outcome) {
        let Outgoing { node, purpose, .. } = call;
        let failure = match call.advance(self.manager.node, self.keepalive, &mut self.poller) {
            Ok(Some(accepted)) => {
                if let (true, Stage::Requesting(socket, _)) = (accepted, call.stage) {
                    self.complete(Connection { node, purpose, outgoing: true, socket: Ok(socket) }, outcome);
                }
                return;
            }
            Ok(None) => call.refusal().or_else(|| call.measure_silence(passed?, self.keepalive)),
            Err(cause) if call.attempts == ATTEMPTS => {
                Some(Unreachable::Silent(format!("every connection to it breaks: {cause}")))
            }
            Err(_) => {
                (call.stage, call.attempts) = (self.dial(node, purpose), call.attempts + 1);
                None
            }
        };
        let Some(failure) = failure else { return self.calls.push(call) };
        self.complete(Connection { node, purpose, outgoing: true, socket: Err(failure) }, outcome);
    }

    fn advance_incoming(&mut self, mut incoming: Incoming, outcome: &mut Outcome) {
        if incoming.request.is_none() {
            match incoming.frames.receive(&incoming.socket) {
                Ok(None) => return self.accepted.push(incoming),
                frame => {
                    incoming.request =
                        frame.ok().flatten().and_then(|frame| postcard::from_bytes(&frame).ok())
                }
            }
        }
        let Some((node, purpose)) = incoming.request else {
            return log!(Debug, "dropped a connection that did not say what it wants");
        };
        let mut reply = ACCEPTED;
        let crossing = |call: &Outgoing| purpose.is_shared() && (call.node, call.purpose) == (node, purpose);
        // Of two calls that cross, that of the lower number stands.
        match self.calls.iter().position(crossing) {
            None => {}
            Some(_) if self.manager.node < node => reply = CROSSED,
            // The caller has to see our request while its own call is still open.
            Some(own) if matches!(self.calls[own].stage, Stage::Requesting(..)) => {
                return self.accepted.push(incoming);
            }
            Some(own) => drop(self.calls.swap_remove(own)),
        }
        incoming.frames.queue(Frames::encode(reply));
        // If the reply fails, so does the link's first use.
        let _ = incoming.frames.flush(&incoming.socket);
        if reply == ACCEPTED {
            self.keepalive.start(&incoming.socket);
            self.complete(
                Connection { node, purpose, outgoing: false, socket: Ok(incoming.socket) },
                outcome,
            );
        }
    }
}

impl Outgoing {
    fn dialer(&self) -> Option<&Dialer> {
        if let Stage::Dialing(dialer) = &self.stage { Some(dialer) } else { None }
    }

    /// Whether the call was accepted, once it has been answered.
    fn advance(
        &mut self,
        caller: NodeId,
        keepalive: Keepalive,
        poller: &mut Poller,
    ) -> io::Result<Option<bool>> {
        if let Stage::Dialing(dialer) = &mut self.stage {
            let Some(socket) = dialer.advance() else { return Ok(None) };
            poller.add(&socket);
            keepalive.start(&socket);
            let mut frames = Frames::new(ACCEPTED.len());
            frames.queue(Frames::encode(
                &postcard::to_stdvec(&(caller, self.purpose)).map_err(io::Error::other)?,
            ));
            self.stage = Stage::Requesting(socket, frames);
        }
        let Stage::Requesting(socket, frames) = &mut self.stage else { return Ok(None) };
        frames.flush(&*socket)?;
        Ok(frames.receive(&*socket)?.map(|reply| reply == ACCEPTED))
    }

    /// A process listens until it ends, so trying again is of no use if every address that we can reach turns us away.
    fn refusal(&self) -> Option<Unreachable> {
        use ErrorKind::*;
        let Stage::Dialing(dialer) = &self.stage else { return None };
        let no_route = |failure| matches!(failure, Some(NetworkUnreachable | AddrNotAvailable));
        if !dialer.failures().any(is_refusal) || !dialer.failures().all(|it| is_refusal(it) || no_route(it)) {
            return None;
        }
        Some(Unreachable::Refused(format!(
            "its port refuses connections ({dialer}), so it has died or exited, or a firewall rejects them"
        )))
    }

    fn measure_silence(&mut self, passed: Duration, keepalive: Keepalive) -> Option<Unreachable> {
        let verdict = match &self.stage {
            Stage::Dialing(dialer) => {
                dialer.poll_fds().for_each(|socket| keepalive.start(socket.as_fd()));
                let silence = dialer.poll_fds().filter_map(Keepalive::silence).min();
                // An address that has turned us away leads to another host.
                let open = dialer.addresses().zip(dialer.failures()).filter_map(|attempt| match attempt {
                    (Address::Tcp(address), failure) if !is_refusal(failure) => Some(*address),
                    _ => None,
                });
                self.timer.check(keepalive, silence, passed, open)
            }
            Stage::Requesting(socket, _) => {
                self.timer.check(keepalive, Keepalive::silence(socket), passed, peer_address(socket))
            }
        };
        match (verdict, &self.stage) {
            (Verdict::Silent(why), Stage::Dialing(dialer)) => {
                Some(Unreachable::Silent(format!("{why} ({dialer})")))
            }
            (Verdict::Silent(why), _) => Some(Unreachable::Silent(why)),
            _ => None,
        }
    }
}

fn is_refusal(failure: Option<ErrorKind>) -> bool {
    matches!(
        failure,
        Some(ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied | ErrorKind::InvalidData)
    )
}
