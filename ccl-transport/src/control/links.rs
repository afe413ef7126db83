//! The control connections. Each is made by the process that has a question or a failure to pass on.

use super::{message::Message, plane::Plane};
use crate::{
    net::NodeId,
    socket::{Frames, Stream},
    tcp::{
        Connection, ConnectionManager, Keepalive, Purpose, SilenceTimer, Unreachable, Verdict, peer_address,
    },
};
use ccl_core::log;
use rustix::event::PollFlags;
use std::{
    collections::{BTreeSet, HashMap},
    io,
    os::fd::{AsRawFd, RawFd},
    time::{Duration, Instant},
};

/// Room for an error with its flight record, or the ballots of a million ranks.
const MAX_MESSAGE: usize = 64 << 20;

/// The other process, and whether this one made the connection.
type LinkId = (NodeId, bool);

struct Link {
    /// `None` while the connection is being made.
    socket: Option<Stream>,
    frames: Frames,
    timer: SilenceTimer,
    /// A write that fails takes the socket's error, after which a reset reads like an orderly close.
    has_failed: bool,
}

impl Link {
    fn new() -> Self {
        Self {
            socket: None,
            frames: Frames::new(MAX_MESSAGE),
            timer: SilenceTimer::default(),
            has_failed: false,
        }
    }

    fn flush(&mut self) {
        if let Some(socket) = &self.socket {
            self.has_failed |= self.frames.flush(socket).is_err();
        }
    }

    fn is_flushed(&self) -> bool {
        !self.frames.interest().contains(PollFlags::OUT)
    }
}

#[derive(Default)]
pub struct Links(HashMap<LinkId, Link>);

impl Links {
    /// Sends what the plane has to say, as far as the sockets take it.
    pub fn send(&mut self, plane: &mut Plane, manager: &ConnectionManager) {
        while !plane.outbox.is_empty() {
            for (node, message) in std::mem::take(&mut plane.outbox) {
                if node == manager.node {
                    plane.receive(node, message, Instant::now());
                    continue;
                }
                let outgoing = !matches!(message, Message::Answer(..));
                if outgoing {
                    self.connect(node, manager);
                }
                let Some(link) = self.0.get_mut(&(node, outgoing)) else { continue };
                let Ok(bytes) = postcard::to_stdvec(&message) else { continue };
                link.frames.queue(Frames::encode(&bytes));
                link.flush();
                if link.socket.is_some() && !link.is_flushed() {
                    manager.wake();
                }
            }
        }
    }

    fn connect(&mut self, node: NodeId, manager: &ConnectionManager) {
        self.0.entry((node, true)).or_insert_with(|| {
            manager.connect(node, Purpose::Control);
            Link::new()
        });
    }

    pub fn add(&mut self, Connection { node, outgoing, socket, .. }: Connection, plane: &mut Plane) {
        // A process that connects again has given up its last link.
        let waiting = self.0.remove(&(node, outgoing)).filter(|link| link.socket.is_none());
        match socket {
            Ok(socket) => {
                let link = Link { socket: Some(socket), ..waiting.unwrap_or_else(Link::new) };
                self.0.insert((node, outgoing), link);
            }
            Err(why) => plane.lose(node, why, Instant::now()),
        }
    }

    /// Serves the links whose sockets are among `ready`.
    pub fn serve_ready(&mut self, ready: &BTreeSet<RawFd>, plane: &mut Plane) {
        let is_ready = |socket: &Stream| ready.contains(&socket.as_raw_fd());
        let links = self.0.iter().filter(|(_, link)| link.socket.as_ref().is_some_and(is_ready));
        for (node, outgoing) in links.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.serve(node, outgoing, plane);
        }
    }

    fn serve(&mut self, node: NodeId, outgoing: bool, plane: &mut Plane) {
        let Some(link) = self.0.get_mut(&(node, outgoing)) else { return };
        link.flush();
        if !outgoing && !link.is_flushed() && !link.has_failed {
            // An asker gets its next answer once it has taken the last.
            return;
        }
        let Some(socket) = &link.socket else { return };
        let cause = loop {
            match link.frames.receive(socket).map(|frame| frame.map(|bytes| postcard::from_bytes(&bytes))) {
                Ok(None) => return,
                Ok(Some(Ok(message))) => plane.receive(node, message, Instant::now()),
                Ok(Some(Err(junk))) => break io::Error::other(junk),
                Err(cause) => break cause,
            }
        };
        log!(Debug, "a control link ended: {cause}");
        let is_closed = cause.kind() == io::ErrorKind::UnexpectedEof && !link.has_failed;
        self.0.remove(&(node, outgoing));
        if outgoing && is_closed {
            // Only the end that made a link ever closes it.
            plane.lose(node, Unreachable::Exited(cause.to_string()), Instant::now());
        } else if outgoing {
            // A firewall can reset a connection too. The next question makes a new one.
            plane.reset(node);
        }
    }

    /// Closes our links that are idle, or whose hosts have been silent for too long.
    pub fn check(&mut self, plane: &mut Plane, keepalive: Keepalive, passed: Duration) {
        self.0.retain(|&(node, outgoing), link| {
            let Some(socket) = link.socket.as_ref().filter(|_| outgoing) else { return true };
            match link.timer.check(keepalive, Keepalive::silence(socket), passed, peer_address(socket)) {
                Verdict::Alive if plane.wants(node) || !link.is_flushed() => return true,
                Verdict::Alive | Verdict::Reconnect => plane.reset(node),
                Verdict::Silent(why) => plane.lose(node, Unreachable::Silent(why), Instant::now()),
            }
            false
        });
    }

    /// For how long the host of a process has sent nothing on our link to it.
    pub fn silence(&self, node: NodeId) -> Option<Duration> {
        Keepalive::silence(self.0.get(&(node, true))?.socket.as_ref()?)
    }

    /// Whether nothing waits to go out on our link to a process.
    pub fn is_flushed(&self, node: NodeId) -> bool {
        self.0.get(&(node, true)).is_none_or(Link::is_flushed)
    }
}
