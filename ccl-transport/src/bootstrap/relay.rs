//! What a host's leader runs while it waits: it passes requests up towards the root, and replies down.

use super::{
    server::{Event, Server},
    wire::{self, ClientId, MAX_REPLY, Reply, Request},
};
use crate::socket::{self, Frames, Stream};
use ccl_core::{Error, ErrorExt, ErrorKind};
use std::{io, time::Duration};

pub struct Relay {
    server: Server,
    /// The leader's own rank.
    rank: usize,
    /// To the root, or to another leader.
    parent: Stream,
    frames: Frames,
    /// Whom the next reply is for, and whether it has values.
    recipients: Option<(Vec<ClientId>, bool)>,
    is_cut_off: bool,
}

impl Relay {
    pub fn new(mut server: Server, rank: usize, parent: Stream) -> Self {
        server.wake_on(&parent);
        Self { server, rank, parent, frames: Frames::new(MAX_REPLY), recipients: None, is_cut_off: false }
    }

    /// Sleeps until there is something to do or `limit` has passed, and does it.
    pub fn poll(&mut self, limit: Option<Duration>) {
        for event in self.server.poll(limit) {
            match event {
                Event::Request(client, request) => {
                    self.frames.queue(wire::encode(&Request::From(client)));
                    self.frames.queue(wire::encode(&request));
                }
                Event::Left(client, cause) => self.frames.queue(wire::encode(&Request::Left(client, cause))),
                // Whoever is refused here goes to the root.
                Event::OverLimit(_) | Event::WrongKey(_) => {}
            }
        }
        // If sending fails, what the parent said before it went is still to be read.
        let _ = self.frames.flush(&self.parent);
        self.is_cut_off = self.is_cut_off || self.pass_down().is_err();
        self.server.flush();
        if self.is_cut_off {
            // The leader's own rank finds out whether it needed more, and then calls `abort`.
            self.server.close_own();
        }
    }

    fn pass_down(&mut self) -> io::Result<()> {
        while let Some(frame) = self.frames.receive(&self.parent)? {
            if let Some((clients, has_values)) = self.recipients.take() {
                self.server.send(&clients, &Frames::encode(&frame), has_values);
                continue;
            }
            match wire::decode(&frame)? {
                Reply::For { clients, has_values } => self.recipients = Some((clients, has_values)),
                // The parent is about to go.
                _ => self.server.send_to_all(&Frames::encode(&frame)),
            }
        }
        Ok(())
    }

    /// Tells the ranks below why the leader goes, or they would only see that it has.
    pub fn abort(&mut self, error: &Error) {
        self.poll(Some(Duration::ZERO));
        let error = match error.kind() {
            ErrorKind::Timeout | ErrorKind::Aborted => {
                error.clone().within(format_args!("rank {} gave up", self.rank))
            }
            _ => error.clone(),
        };
        self.server.send_to_all(&wire::encode(&Reply::Failed(error)));
        self.server.flush();
        self.server.linger();
        socket::linger([&self.parent]);
    }
}
