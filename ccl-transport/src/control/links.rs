//! The control connections. Only the caller ever closes one, so its end means that the other process has ended.

use super::{message::Message, plane::Plane};
use crate::{
    net::NodeId,
    socket::{Frames, Uninherited},
    tcp::{Connection, ConnectionManager, Keepalive, Purpose, Unreachable},
};
use ccl_core::log;
use rustix::event::PollFlags;
use std::{collections::HashMap, io, sync::Arc, time::Instant};

/// Room for an error with its flight record, or the ballots of a million ranks.
const MAX_MESSAGE: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkId {
    /// The other process.
    node: NodeId,
    /// Whether we are the caller.
    outgoing: bool,
}

struct Link {
    /// `None` while the call is being made.
    socket: Option<Arc<Uninherited>>,
    frames: Frames,
}

impl Link {
    fn new() -> Self {
        Self { socket: None, frames: Frames::new(MAX_MESSAGE) }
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
                if let (Some(link), Ok(bytes)) =
                    (self.0.get_mut(&LinkId { node, outgoing }), postcard::to_stdvec(&message))
                {
                    link.frames.queue(Frames::encode(&bytes));
                    if let Some(socket) = &link.socket
                        && !matches!(link.frames.flush(socket), Ok(true))
                    {
                        manager.wake();
                    }
                }
            }
        }
    }

    /// Makes a link to a process unless there is one, and tells whether it is up.
    pub fn connect(&mut self, node: NodeId, manager: &ConnectionManager) -> bool {
        let link = self.0.entry(LinkId { node, outgoing: true }).or_insert_with(|| {
            manager.connect(node, Purpose::Control);
            Link::new()
        });
        link.socket.is_some()
    }

    pub fn add(&mut self, Connection { node, outgoing, socket, .. }: Connection, plane: &mut Plane) {
        // A caller that calls again has given up its last link.
        let waiting = self.0.remove(&LinkId { node, outgoing }).filter(|link| link.socket.is_none());
        match socket {
            Ok(socket) => {
                let link = Link { socket: Some(Arc::new(socket)), ..waiting.unwrap_or_else(Link::new) };
                self.0.insert(LinkId { node, outgoing }, link);
            }
            Err(why) => plane.lose(node, why, Instant::now()),
        }
    }

    pub fn interests(&self) -> Vec<(LinkId, Arc<Uninherited>, PollFlags)> {
        // An asker gets its next answer once it has taken the last.
        let interest = |outgoing: bool, link: &Link| match link.is_flushed() || outgoing {
            true => link.frames.interest(),
            false => PollFlags::OUT,
        };
        self.0
            .iter()
            .filter_map(|(&id, link)| Some((id, link.socket.clone()?, interest(id.outgoing, link))))
            .collect()
    }

    pub fn serve(
        &mut self,
        id @ LinkId { node, outgoing }: LinkId,
        plane: &mut Plane,
        manager: &ConnectionManager,
    ) {
        let Some(Link { socket: Some(socket), frames }) = self.0.get_mut(&id) else { return };
        // A failure shows again in reading, after whatever the peer said last.
        let _ = frames.flush(&*socket);
        let cause = loop {
            match frames.receive(&*socket).map(|frame| frame.map(|bytes| postcard::from_bytes(&bytes))) {
                Ok(None) => return,
                Ok(Some(Ok(message))) => plane.receive(node, message, Instant::now()),
                Ok(Some(Err(junk))) => break io::Error::other(junk),
                Err(cause) => break cause,
            }
        };
        log!(Debug, "a control link ended: {cause}");
        self.0.remove(&id);
        if outgoing && cause.kind() == io::ErrorKind::UnexpectedEof {
            plane.lose(node, Unreachable::Ended(cause.to_string()), Instant::now());
        } else if outgoing {
            // A firewall can reset a connection too. Only a new call tells.
            plane.reset(node);
            self.connect(node, manager);
        }
    }

    /// Closes our links that are idle, or whose hosts have been silent for too long.
    pub fn check(&mut self, plane: &mut Plane, keepalive: Keepalive) {
        let now = Instant::now();
        plane.forget_idle(now);
        self.0.retain(|&LinkId { node, outgoing }, link| {
            let Some(socket) = link.socket.as_ref().filter(|_| outgoing) else { return true };
            match Keepalive::silence(socket).and_then(|silence| keepalive.verdict(silence)) {
                Some(verdict) => plane.lose(node, Unreachable::Silent(verdict), now),
                None if plane.wants(node) || !link.is_flushed() => return true,
                None => plane.reset(node),
            }
            false
        });
    }

    /// Whether nothing waits to go out on our link to a process.
    pub fn is_flushed(&self, node: NodeId) -> bool {
        self.0.get(&LinkId { node, outgoing: true }).is_none_or(Link::is_flushed)
    }
}
