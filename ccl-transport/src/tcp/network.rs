//! The [`Network`] over TCP.

use super::{
    Link, Purpose, Switchboard, Unreachable,
    stream::{ENVELOPE_BYTES, Inbox, Outbox, Receive, Receives},
};
use crate::net::{Completion, Limits, Loss, Network, NodeId, Peer, Posted, Sending, Span, Token};
use crate::socket::{Fence, Uninherited};
use ccl_core::{Error, ErrorExt, Result, error, transport::NETWORK_MESSAGE_BYTES};
use rustix::event::{Timespec, epoll};
use std::{collections::HashMap, io, mem::MaybeUninit, os::fd::AsFd, sync::Arc};

/// A peer's connections, as indices. Each direction has the one for data, and one aside.
const DATA: usize = 0;
const ASIDE: usize = 1;
/// A sweep simply reads this many connections. Being in the epoll set slows each packet's arrival.
const MAX_UNWATCHED: usize = 4;

#[derive(Default)]
struct Sender {
    socket: Option<Arc<Uninherited>>,
    outbox: Outbox,
    calling: bool,
}

struct Receiver {
    socket: Arc<Uninherited>,
    inbox: Inbox,
}

/// Everything about one peer that has been used.
#[derive(Default)]
struct Line {
    senders: [Sender; 2],
    receivers: [Option<Receiver>; 2],
    pieces: Vec<Receive>,
    loss: Option<Loss>,
    /// Whether it is in `Tcp::behind`.
    listed: bool,
}

pub struct Tcp {
    board: Arc<Switchboard>,
    epoll: Uninherited,
    /// The receivers that are not in the epoll set.
    unwatched: Vec<(Peer, usize)>,
    /// Whether the set has ever been needed.
    watching: bool,
    lines: Vec<(NodeId, Option<Box<Line>>)>,
    peers: HashMap<NodeId, Peer>,
    envelopes: Vec<Receive>,
    /// Peers with work that no new byte announces: something to send, or a message that lacked a receive.
    behind: Vec<Peer>,
    completions: Vec<Completion>,
}

// SAFETY: its pointers are to memory that is lent to the network, not to a thread.
unsafe impl Send for Tcp {}

impl Tcp {
    /// A switchboard serves one of these. Peers have to be introduced to it as well.
    pub fn new(board: Arc<Switchboard>) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::system("make an epoll set"))?;
        Ok(Self {
            board,
            epoll: Fence::raise().keep(epoll),
            unwatched: Vec::new(),
            watching: false,
            lines: Vec::new(),
            peers: HashMap::new(),
            envelopes: Vec::new(),
            behind: Vec::new(),
            completions: Vec::new(),
        })
    }

    fn line(&mut self, peer: Peer) -> &mut Line {
        self.lines[peer].1.get_or_insert_default()
    }

    /// A process that calls itself holds both ends, so it uses the one-way connection for everything.
    fn usual_way(&self, peer: Peer) -> usize {
        if self.lines[peer].0 == self.board.node { ASIDE } else { DATA }
    }

    fn connect(&mut self, Link { node, purpose, outgoing, socket }: Link) {
        let Some(&peer) = self.peers.get(&node) else { return };
        let way = if purpose == Purpose::Data { DATA } else { ASIDE };
        let socket = match socket {
            Ok(socket) => Arc::new(socket),
            // A process that has ended needs no credit, and its data may still be on the way.
            Err(Unreachable::Ended(cause)) => {
                return self.stop_sending(peer, way, &error!(System, "{cause}"));
            }
            Err(Unreachable::Silent(cause)) => {
                let cause = error!(System, "{cause}");
                self.stop_sending(peer, way, &cause);
                return self.line(peer).loss = Some(Loss::now(cause));
            }
        };
        if way == DATA || !outgoing {
            if self.line(peer).receivers[way].is_some() {
                self.hang_up(peer, way, io::ErrorKind::ConnectionReset.into());
            }
            if let Err(cause) = self.watch(peer, way, &socket) {
                return self.hang_up(peer, way, cause.into());
            }
            self.line(peer).receivers[way] = Some(Receiver { socket: socket.clone(), inbox: Inbox::new() });
        }
        if way == DATA || outgoing {
            let sender = &mut self.line(peer).senders[way];
            (sender.socket, sender.calling) = (Some(socket), false);
            self.write(peer, way);
        }
    }

    /// Has sweeps read a connection.
    fn watch(&mut self, peer: Peer, way: usize, socket: &Uninherited) -> rustix::io::Result<()> {
        if self.unwatched.len() < MAX_UNWATCHED {
            self.unwatched.push((peer, way));
            return Ok(());
        }
        self.watching = true;
        epoll::add(
            &self.epoll,
            socket,
            epoll::EventData::new_u64((2 * peer + way) as u64),
            epoll::EventFlags::IN,
        )
    }

    fn stop_sending(&mut self, peer: Peer, way: usize, cause: &Error) {
        std::mem::take(&mut self.line(peer).senders[way]).outbox.fail(cause, &mut self.completions);
    }

    /// Ends a connection that has nothing more to read. The next send makes a new one.
    fn hang_up(&mut self, peer: Peer, way: usize, cause: io::Error) {
        let carries_data = way == self.usual_way(peer);
        let ended = cause.kind() == io::ErrorKind::UnexpectedEof;
        let cause = error!(System, "{cause}");
        let line = self.lines[peer].1.get_or_insert_default();
        if let Some(Receiver { socket, inbox }) = line.receivers[way].take() {
            let _ = epoll::delete(&self.epoll, &socket);
            self.unwatched.retain(|&other| other != (peer, way));
            let pieces = if carries_data { std::mem::take(&mut line.pieces) } else { Vec::new() };
            let failed = pieces.into_iter().chain(inbox.filling.map(|(receive, _)| receive));
            self.completions
                .extend(failed.map(|it| Completion { token: it.token, outcome: Err(cause.clone()) }));
        }
        if carries_data || !ended {
            line.loss = Some(Loss::now(cause.clone()));
        }
        if way == DATA {
            self.stop_sending(peer, way, &cause);
        }
    }

    fn write(&mut self, peer: Peer, way: usize) {
        let Some(line) = &mut self.lines[peer].1 else { return };
        let Sender { socket: Some(socket), outbox, .. } = &mut line.senders[way] else { return };
        match outbox.flush(socket.as_fd(), &mut self.completions) {
            Ok(()) if outbox.is_empty() => {}
            Ok(()) => self.fall_behind(peer),
            // What the peer sent before it went is still there to be read.
            Err(cause) if way == DATA => outbox.fail(&error!(System, "{cause}"), &mut self.completions),
            Err(cause) => self.stop_sending(peer, way, &error!(System, "{cause}")),
        }
    }

    fn read(&mut self, peer: Peer, way: usize) {
        let Some(line) = &mut self.lines[peer].1 else { return };
        let Some(Receiver { socket, inbox }) = &mut line.receivers[way] else { return };
        let receives = Receives { envelopes: &mut self.envelopes, pieces: &mut line.pieces };
        match inbox.read(socket.as_fd(), receives, &mut self.completions) {
            Ok(()) if inbox.stalled => self.fall_behind(peer),
            Ok(()) => {}
            Err(cause) => self.hang_up(peer, way, cause),
        }
    }

    fn fall_behind(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.line(peer).listed, true) {
            self.behind.push(peer);
        }
    }

    fn sweep(&mut self) -> Result<()> {
        for _ in 0..self.behind.len() {
            let peer = self.behind.remove(0);
            self.line(peer).listed = false;
            for way in [DATA, ASIDE] {
                self.write(peer, way);
                if self.line(peer).receivers[way].as_ref().is_some_and(|receiver| receiver.inbox.stalled) {
                    self.read(peer, way);
                }
            }
        }
        // Backwards, since a read may take its connection off the list.
        for place in (0..self.unwatched.len()).rev() {
            let (peer, way) = self.unwatched[place];
            self.read(peer, way);
        }
        if !self.watching {
            return Ok(());
        }
        let mut room = [MaybeUninit::uninit(); 64];
        let ready = match epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            Err(rustix::io::Errno::INTR) => return Ok(()),
            ready => ready.map_err(Error::system("poll the connections"))?.0,
        };
        ready.iter().map(|event| event.data.u64() as usize).for_each(|key| self.read(key / 2, key % 2));
        Ok(())
    }
}

impl Network for Tcp {
    fn name(&self) -> String {
        "tcp".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            envelope_bytes: ENVELOPE_BYTES,
            piece_bytes: NETWORK_MESSAGE_BYTES,
            max_tag: u32::MAX,
            direct_from: Some(0),
            callers_only: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.board.node.to_le_bytes().into()
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<()> {
        let node = address.try_into().map_err(|_| error!(Startup, "its address is not one for tcp"))?;
        self.peers.insert(NodeId::from_le_bytes(node), self.lines.len());
        self.lines.push((NodeId::from_le_bytes(node), None));
        Ok(())
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted> {
        let way = if how == Sending::Aside { ASIDE } else { self.usual_way(to) };
        let sender = &mut self.line(to).senders[way];
        let copied = sender.outbox.push(tag, span, token, how == Sending::More);
        if sender.socket.is_none() && !std::mem::replace(&mut sender.calling, true) {
            self.board.call(self.lines[to].0, if way == DATA { Purpose::Data } else { Purpose::Aside });
        }
        if how == Sending::More {
            return Ok(if copied { Posted::Done } else { Posted::Pending });
        }
        self.write(to, way);
        let own = self.completions.pop_if(|last| last.token == token);
        own.map_or(Ok(Posted::Pending), |own| own.outcome.map(|_| Posted::Done))
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let receive = Receive { token, tag, data: Some(span.data), len: span.len };
        match from {
            Some(peer) => self.line(peer).pieces.push(receive),
            None => self.envelopes.push(receive),
        }
        Ok(Posted::Pending)
    }

    fn poll(&mut self, only: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        self.board.collect().into_iter().for_each(|link| self.connect(link));
        match only.map(|peer| (peer, self.usual_way(peer))) {
            Some((peer, way)) => {
                self.write(peer, way);
                self.read(peer, way);
            }
            None => self.sweep()?,
        }
        completions.append(&mut self.completions);
        Ok(())
    }

    fn cancel(&mut self, token: Token) {
        for line in self.lines.iter_mut().filter_map(|(_, line)| line.as_deref_mut()) {
            line.senders.iter_mut().for_each(|sender| sender.outbox.cancel(token));
            let filling =
                line.receivers.iter_mut().flatten().filter_map(|it| Some(&mut it.inbox.filling.as_mut()?.0));
            filling.chain(&mut line.pieces).filter(|it| it.token == token).for_each(|it| it.data = None);
        }
    }

    fn may_deliver(&self, from: Peer) -> Option<bool> {
        let (node, line) = &self.lines[from];
        let open = line.as_ref().is_some_and(|line| line.receivers[self.usual_way(from)].is_some());
        Some(open || self.board.desk().mail.iter().any(|link| link.node == *node))
    }

    fn loss(&self, peer: Peer) -> Option<&Loss> {
        self.lines[peer].1.as_ref()?.loss.as_ref()
    }
}
