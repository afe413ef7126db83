//! The control connections. Only the caller ever closes one, so its end means that the other process has ended.

use super::{message::Message, plane::Plane};
use crate::{
    net::NodeId,
    socket::{Frames, Uninherited},
    tcp::{Link, Pulse, Purpose, Switchboard, Unreachable},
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

struct Line {
    /// `None` while the call is being made.
    socket: Option<Arc<Uninherited>>,
    frames: Frames,
}

impl Line {
    fn new() -> Self {
        Self { socket: None, frames: Frames::new(MAX_MESSAGE) }
    }

    fn is_flushed(&self) -> bool {
        !self.frames.interest().contains(PollFlags::OUT)
    }
}

#[derive(Default)]
pub struct Links(HashMap<LinkId, Line>);

impl Links {
    /// Sends what the plane has to say, as far as the sockets take it.
    pub fn send(&mut self, plane: &mut Plane, board: &Switchboard) {
        while !plane.outbox.is_empty() {
            for (node, message) in std::mem::take(&mut plane.outbox) {
                if node == board.node {
                    plane.receive(node, message, Instant::now());
                    continue;
                }
                let outgoing = !matches!(message, Message::Answer(..));
                if outgoing {
                    self.call(node, board);
                }
                if let (Some(line), Ok(bytes)) =
                    (self.0.get_mut(&LinkId { node, outgoing }), postcard::to_stdvec(&message))
                {
                    line.frames.queue(Frames::encode(&bytes));
                    if let Some(socket) = &line.socket
                        && !matches!(line.frames.flush(socket), Ok(true))
                    {
                        board.ring();
                    }
                }
            }
        }
    }

    /// Makes a link to a process unless there is one, and tells whether it is up.
    pub fn call(&mut self, node: NodeId, board: &Switchboard) -> bool {
        let line = self.0.entry(LinkId { node, outgoing: true }).or_insert_with(|| {
            board.call(node, Purpose::Control);
            Line::new()
        });
        line.socket.is_some()
    }

    pub fn add(&mut self, Link { node, outgoing, socket, .. }: Link, plane: &mut Plane) {
        // A caller that calls again has given up its last link.
        let waiting = self.0.remove(&LinkId { node, outgoing }).filter(|line| line.socket.is_none());
        match socket {
            Ok(socket) => {
                let line = Line { socket: Some(Arc::new(socket)), ..waiting.unwrap_or_else(Line::new) };
                self.0.insert(LinkId { node, outgoing }, line);
            }
            Err(why) => plane.lose(node, why, Instant::now()),
        }
    }

    pub fn interests(&self) -> Vec<(LinkId, Arc<Uninherited>, PollFlags)> {
        // An asker gets its next answer once it has taken the last.
        let interest = |outgoing: bool, line: &Line| match line.is_flushed() || outgoing {
            true => line.frames.interest(),
            false => PollFlags::OUT,
        };
        self.0
            .iter()
            .filter_map(|(&id, line)| Some((id, line.socket.clone()?, interest(id.outgoing, line))))
            .collect()
    }

    pub fn serve(&mut self, id @ LinkId { node, outgoing }: LinkId, plane: &mut Plane, board: &Switchboard) {
        let Some(Line { socket: Some(socket), frames }) = self.0.get_mut(&id) else { return };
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
            self.call(node, board);
        }
    }

    /// Closes our links that are idle, or whose hosts have been silent for too long.
    pub fn check(&mut self, plane: &mut Plane, pulse: Pulse) {
        let now = Instant::now();
        plane.forget_idle(now);
        self.0.retain(|&LinkId { node, outgoing }, line| {
            let Some(socket) = line.socket.as_ref().filter(|_| outgoing) else { return true };
            match Pulse::silence(socket).and_then(|silence| pulse.verdict(silence)) {
                Some(verdict) => plane.lose(node, Unreachable::Silent(verdict), now),
                None if plane.wants(node) || !line.is_flushed() => return true,
                None => plane.reset(node),
            }
            false
        });
    }

    /// Whether nothing waits to go out on our link to a process.
    pub fn is_flushed(&self, node: NodeId) -> bool {
        self.0.get(&LinkId { node, outgoing: true }).is_none_or(Line::is_flushed)
    }
}
