//! Makes and takes a process's calls. After the proof of the key, the caller says who it is and what it wants,
//! and is told whether the connection stands.

use super::{Link, Pulse, Purpose, Switchboard, Unreachable};
use crate::{
    net::NodeId,
    socket::{Address, Dialer, Fence, Frames, Gate, Uninherited},
};
use ccl_core::log;
use rustix::event::{PollFd, PollFlags};
use std::{
    io::{self, ErrorKind},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

const MAX_GREETING: usize = 16;
const ACCEPTED: &[u8] = &[1];
/// Both ends called at once, and the other call stands.
const CROSSED: &[u8] = &[0];
/// A connection that breaks before it stands is most often a death, which the next attempt shows.
const ATTEMPTS: u32 = 4;
/// How long the listeners rest when the process is out of descriptors.
const REST: Duration = Duration::from_millis(100);

enum Stage {
    Dialing(Dialer),
    Greeting(Uninherited, Frames),
}

struct Call {
    node: NodeId,
    purpose: Purpose,
    stage: Stage,
    attempts: u32,
    silence: Duration,
}

struct Visitor {
    socket: Uninherited,
    frames: Frames,
    greeting: Option<(NodeId, Purpose)>,
}

/// What a round brought.
#[derive(Default)]
pub struct Outcome {
    pub control_links: Vec<Link>,
    /// Whether the data network has mail.
    pub delivered: bool,
}

pub struct Operator {
    board: Arc<Switchboard>,
    pulse: Pulse,
    gate: Gate,
    /// When the gate last failed.
    resting_since: Option<Instant>,
    calls: Vec<Call>,
    visitors: Vec<Visitor>,
    checked: Instant,
}

impl Operator {
    pub fn new(board: Arc<Switchboard>, pulse: Pulse) -> Self {
        let gate = Gate::new(Vec::new(), board.secret.clone());
        Self {
            board,
            pulse,
            gate,
            resting_since: None,
            calls: Vec::new(),
            visitors: Vec::new(),
            checked: Instant::now(),
        }
    }

    /// What to wait for before the next [`advance`](Self::advance), and for how long at most.
    pub fn interests(&self) -> (Vec<PollFd<'_>>, Duration) {
        let mut sockets = vec![PollFd::new(&self.board.waker, PollFlags::IN)];
        let mut patience = Pulse::CHECK_EVERY;
        if self.is_resting() {
            patience = REST;
        } else {
            sockets.extend(self.gate.poll_fds());
        }
        for call in &self.calls {
            match &call.stage {
                Stage::Dialing(dialer) => {
                    sockets.extend(dialer.poll_fds());
                    patience = patience.min(dialer.patience());
                }
                Stage::Greeting(socket, frames) => sockets.push(PollFd::new(socket, frames.interest())),
            }
        }
        let unheard = self.visitors.iter().filter(|visitor| visitor.greeting.is_none());
        sockets.extend(unheard.map(|visitor| PollFd::new(&visitor.socket, PollFlags::IN)));
        (sockets, patience)
    }

    pub fn advance(&mut self) -> Outcome {
        let mut outcome = Outcome::default();
        let _ = rustix::io::read(&self.board.waker, &mut [0; 8]);
        let mut desk = self.board.desk();
        let (listeners, wanted) = (std::mem::take(&mut desk.new_listeners), std::mem::take(&mut desk.calls));
        drop(desk);
        listeners.into_iter().for_each(|listener| self.gate.add(listener));
        for (node, purpose) in wanted {
            if !self.calls.iter().any(|call| (call.node, call.purpose) == (node, purpose)) {
                self.calls.push(Call {
                    node,
                    purpose,
                    stage: self.dial(node),
                    attempts: 1,
                    silence: Duration::ZERO,
                });
            }
        }
        // Time for which this process itself was stopped is nobody's silence.
        let passed = Some(self.checked.elapsed()).filter(|&passed| passed >= Pulse::CHECK_EVERY);
        let passed = passed.map(|passed| passed.min(4 * Pulse::CHECK_EVERY));
        if passed.is_some() {
            self.checked = Instant::now();
        }
        for call in std::mem::take(&mut self.calls) {
            self.pursue(call, passed, &mut outcome);
        }
        self.admit();
        for visitor in std::mem::take(&mut self.visitors) {
            self.answer(visitor, &mut outcome);
        }
        outcome
    }

    fn is_resting(&self) -> bool {
        self.resting_since.is_some_and(|since| since.elapsed() < REST)
    }

    fn dial(&self, node: NodeId) -> Stage {
        let known = self.board.desk().book.get(&node).cloned();
        let (addresses, secret) = known.unwrap_or_else(|| (Vec::new(), self.board.secret.clone()));
        Stage::Dialing(Dialer::new(addresses.into_iter().map(Address::Tcp), secret))
    }

    fn hand_over(&self, link: Link, outcome: &mut Outcome) {
        if link.purpose == Purpose::Control {
            outcome.control_links.push(link);
        } else {
            self.board.deliver(link);
            outcome.delivered = true;
        }
    }

    fn pursue(&mut self, mut call: Call, passed: Option<Duration>, outcome: &mut Outcome) {
        let Call { node, purpose, .. } = call;
        let failure = match call.advance(self.board.node, self.pulse) {
            Ok(Some(accepted)) => {
                if let (true, Stage::Greeting(socket, _)) = (accepted, call.stage) {
                    self.hand_over(Link { node, purpose, outgoing: true, socket: Ok(socket) }, outcome);
                }
                return;
            }
            Ok(None) => call.refusal().or_else(|| call.measure_silence(passed?, self.pulse)),
            Err(cause) if call.attempts == ATTEMPTS => {
                Some(Unreachable::Silent(format!("every connection to it breaks: {cause}")))
            }
            Err(_) => {
                (call.stage, call.attempts) = (self.dial(node), call.attempts + 1);
                None
            }
        };
        let Some(failure) = failure else { return self.calls.push(call) };
        call.abandon();
        self.hand_over(Link { node, purpose, outgoing: true, socket: Err(failure) }, outcome);
    }

    fn admit(&mut self) {
        if self.is_resting() {
            return;
        }
        let mut fence = Fence::raise();
        fence.strike_off(self.gate.poll_fds());
        let admitted = self.gate.admit();
        fence.list(self.gate.poll_fds());
        match admitted {
            Ok(sockets) => self.visitors.extend(sockets.into_iter().map(|socket| Visitor {
                socket: fence.keep(socket),
                frames: Frames::new(MAX_GREETING),
                greeting: None,
            })),
            Err(cause) => {
                if self.resting_since.replace(Instant::now()).is_none() {
                    log!(Warn, "cannot accept a connection from another rank: {cause}; raise `ulimit -n`");
                }
            }
        }
    }

    fn answer(&mut self, mut visitor: Visitor, outcome: &mut Outcome) {
        if visitor.greeting.is_none() {
            match visitor.frames.receive(&visitor.socket) {
                Ok(None) => return self.visitors.push(visitor),
                frame => {
                    visitor.greeting =
                        frame.ok().flatten().and_then(|frame| postcard::from_bytes(&frame).ok())
                }
            }
        }
        let Some((node, purpose)) = visitor.greeting else {
            return log!(Debug, "dropped a connection that did not say what it wants");
        };
        let mut reply = ACCEPTED;
        let crossing = |call: &Call| purpose == Purpose::Data && (call.node, call.purpose) == (node, purpose);
        // Of two calls that cross, that of the lower number stands.
        match self.calls.iter().position(crossing) {
            None => {}
            Some(_) if self.board.node < node => reply = CROSSED,
            // The visitor has to see our greeting while its own call is still open.
            Some(own) if matches!(self.calls[own].stage, Stage::Greeting(..)) => {
                return self.visitors.push(visitor);
            }
            Some(own) => self.calls.swap_remove(own).abandon(),
        }
        visitor.frames.queue(Frames::encode(reply));
        // If the reply fails, so does the link's first use.
        let _ = visitor.frames.flush(&visitor.socket);
        if reply == ACCEPTED {
            self.pulse.start(&visitor.socket);
            self.hand_over(Link { node, purpose, outgoing: false, socket: Ok(visitor.socket) }, outcome);
        }
    }
}

impl Call {
    /// Whether the call was accepted, once it has been answered.
    fn advance(&mut self, caller: NodeId, pulse: Pulse) -> io::Result<Option<bool>> {
        if let Stage::Dialing(dialer) = &mut self.stage {
            let mut fence = Fence::raise();
            fence.strike_off(dialer.poll_fds());
            let Some(socket) = dialer.advance() else {
                fence.list(dialer.poll_fds());
                return Ok(None);
            };
            pulse.start(&socket);
            let mut frames = Frames::new(ACCEPTED.len());
            frames.queue(Frames::encode(
                &postcard::to_stdvec(&(caller, self.purpose)).map_err(io::Error::other)?,
            ));
            self.stage = Stage::Greeting(fence.keep(socket), frames);
        }
        let Stage::Greeting(socket, frames) = &mut self.stage else { return Ok(None) };
        frames.flush(&*socket)?;
        Ok(frames.receive(&*socket)?.map(|reply| reply == ACCEPTED))
    }

    /// A process listens until it ends, so it has ended if every address that we can reach turns us away.
    fn refusal(&self) -> Option<Unreachable> {
        use ErrorKind::*;
        let Stage::Dialing(dialer) = &self.stage else { return None };
        let turned_away =
            |failure| matches!(failure, Some(ConnectionRefused | PermissionDenied | InvalidData));
        let no_route = |failure| matches!(failure, Some(NetworkUnreachable | AddrNotAvailable));
        (dialer.failures().any(turned_away) && dialer.failures().all(|it| turned_away(it) || no_route(it)))
            .then(|| Unreachable::Ended(format!("its port refuses connections ({dialer})")))
    }

    fn measure_silence(&mut self, passed: Duration, pulse: Pulse) -> Option<Unreachable> {
        let (heard, tried) = match &self.stage {
            Stage::Dialing(dialer) => {
                dialer.poll_fds().for_each(|socket| pulse.start(socket.as_fd()));
                (dialer.poll_fds().filter_map(Pulse::silence).min(), format!(" ({dialer})"))
            }
            Stage::Greeting(socket, _) => (Pulse::silence(socket), String::new()),
        };
        self.silence = heard.unwrap_or(self.silence + passed);
        pulse.verdict(self.silence).map(|verdict| Unreachable::Silent(verdict + &tried))
    }

    fn abandon(self) {
        if let Stage::Dialing(dialer) = self.stage {
            let mut fence = Fence::raise();
            fence.strike_off(dialer.poll_fds());
            drop(dialer);
        }
    }
}
