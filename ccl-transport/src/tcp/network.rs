//! The [`Network`] over TCP.

use super::{
    Connection, ConnectionManager, Purpose, Unreachable,
    stream::{EAGER_BYTES, Reader, Receive, Receives, Writer},
};
use crate::net::{Completion, Limits, Loss, Network, NodeId, Peer, Posted, Sending, Span, Token, set_entry};
use crate::socket::Uninherited;
use ccl_core::{Error, ErrorExt, Result, error, transport::NETWORK_MESSAGE_BYTES};
use rustix::event::{Timespec, epoll};
use std::{collections::HashMap, io, mem::MaybeUninit, os::fd::AsFd, sync::Arc};

/// A peer's connections, as indices. Each direction has the one for data, and one aside.
const DATA: usize = 0;
const CREDIT: usize = 1;
/// A full poll simply reads this many connections. Being in the epoll set slows each packet's arrival.
const MAX_UNWATCHED: usize = 4;

#[derive(Default)]
struct Sender {
    socket: Option<Arc<Uninherited>>,
    writer: Writer,
    connecting: bool,
}

struct Receiver {
    socket: Arc<Uninherited>,
    reader: Reader,
}

/// Everything about one peer that has been used.
#[derive(Default)]
struct PeerState {
    senders: [Sender; 2],
    receivers: [Option<Receiver>; 2],
    pieces: Vec<Receive>,
    loss: Option<Loss>,
    /// Whether it is in `Tcp::pending`.
    listed: bool,
}

pub struct Tcp {
    manager: Arc<ConnectionManager>,
    epoll: Uninherited,
    /// The receivers that are not in the epoll set.
    unwatched: Vec<(Peer, usize)>,
    /// Whether the set has ever been needed.
    watching: bool,
    states: Vec<(NodeId, Option<Box<PeerState>>)>,
    peers: HashMap<NodeId, Peer>,
    eager_receives: Vec<Receive>,
    /// Peers with work that no new byte announces: something to send, or a message that lacked a receive.
    pending: Vec<Peer>,
    completions: Vec<Completion>,
}

// SAFETY: its pointers are to memory that is lent to the network, not to a thread.
unsafe impl Send for Tcp {}

impl Tcp {
    /// A connection manager serves one of these. Peers have to be introduced to it as well.
    pub fn new(manager: Arc<ConnectionManager>) -> Result<Self> {
        let epoll = Uninherited::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
            .map_err(Error::system("make an epoll set"))?;
        Ok(Self {
            manager,
            epoll,
            unwatched: Vec::new(),
            watching: false,
            states: Vec::new(),
            peers: HashMap::new(),
            eager_receives: Vec::new(),
            pending: Vec::new(),
            completions: Vec::new(),
        })
    }

    fn state(&mut self, peer: Peer) -> &mut PeerState {
        self.states[peer].1.get_or_insert_default()
    }

    /// A process that calls itself holds both ends, so it uses the one-way connection for everything.
    fn data_slot(&self, peer: Peer) -> usize {
        if self.states[peer].0 == self.manager.node { CREDIT } else { DATA }
    }

    fn connect(&mut self, Connection { node, purpose, outgoing, socket }: Connection) {
        let Some(&peer) = self.peers.get(&node) else { return };
        let slot = if purpose == Purpose::Data { DATA } else { CREDIT };
        let socket = match socket {
            Ok(socket) => Arc::new(socket),
            // A process that has ended needs no credit, and its data may still be on the way.
            Err(Unreachable::Refused(cause)) => {
                return self.stop_sending(peer, slot, &error!(System, "{cause}"));
            }
            Err(cause) => {
                let cause = error!(System, "{cause}");
                self.stop_sending(peer, slot, &cause);
                return self.state(peer).loss = Some(Loss::now(cause));
            }
        };
        if slot == DATA || !outgoing {
            if self.state(peer).receivers[slot].is_some() {
                self.disconnect(peer, slot, io::ErrorKind::ConnectionReset.into());
            }
            if let Err(cause) = self.watch(peer, slot, &socket) {
                return self.disconnect(peer, slot, cause.into());
            }
            self.state(peer).receivers[slot] =
                Some(Receiver { socket: socket.clone(), reader: Reader::new() });
        }
        if slot == DATA || outgoing {
            self.manager.detect_stalls(node, &socket);
            let sender = &mut self.state(peer).senders[slot];
            (sender.socket, sender.connecting) = (Some(socket), false);
            self.write(peer, slot);
        }
    }

    /// Has full polls read a connection.
    fn watch(&mut self, peer: Peer, slot: usize, socket: &Uninherited) -> rustix::io::Result<()> {
        if self.unwatched.len() < MAX_UNWATCHED {
            self.unwatched.push((peer, slot));
            return Ok(());
        }
        self.watching = true;
        epoll::add(
            &self.epoll,
            socket,
            epoll::EventData::new_u64((2 * peer + slot) as u64),
            epoll::EventFlags::IN,
        )
    }

    fn stop_sending(&mut self, peer: Peer, slot: usize, cause: &Error) {
        std::mem::take(&mut self.state(peer).senders[slot]).writer.fail(cause, &mut self.completions);
    }

    /// Ends a connection that has nothing more to read. The next send makes a new one.
    fn disconnect(&mut self, peer: Peer, slot: usize, cause: io::Error) {
        let carries_data = slot == self.data_slot(peer);
        let ended = cause.kind() == io::ErrorKind::UnexpectedEof;
        let cause = error!(System, "{cause}");
        let state = self.states[peer].1.get_or_insert_default();
        if let Some(Receiver { socket, reader }) = state.receivers[slot].take() {
            let _ = epoll::delete(&self.epoll, &socket);
            self.unwatched.retain(|&other| other != (peer, slot));
            let pieces = if carries_data { std::mem::take(&mut state.pieces) } else { Vec::new() };
            let failed = pieces.into_iter().chain(reader.filling.map(|(receive, _)| receive));
            self.completions
                .extend(failed.map(|it| Completion { token: it.token, outcome: Err(cause.clone()) }));
        }
        if carries_data || !ended {
            state.loss = Some(Loss::now(cause.clone()));
        }
        if slot == DATA {
            self.stop_sending(peer, slot, &cause);
        }
    }

    fn write(&mut self, peer: Peer, slot: usize) {
        let Some(state) = &mut self.states[peer].1 else { return };
        let Sender { socket: Some(socket), writer, .. } = &mut state.senders[slot] else { return };
        match writer.flush(socket.as_fd(), &mut self.completions) {
            Ok(()) if writer.is_empty() => {}
            Ok(()) => self.mark_pending(peer),
            // What the peer sent before it went is still there to be read.
            Err(cause) if slot == DATA => writer.fail(&error!(System, "{cause}"), &mut self.completions),
            Err(cause) => self.stop_sending(peer, slot, &error!(System, "{cause}")),
        }
    }

    fn read(&mut self, peer: Peer, slot: usize) {
        let Some(state) = &mut self.states[peer].1 else { return };
        let Some(Receiver { socket, reader }) = &mut state.receivers[slot] else { return };
        let receives = Receives { eager_receives: &mut self.eager_receives, pieces: &mut state.pieces };
        match reader.read(socket.as_fd(), receives, &mut self.completions) {
            Ok(()) if reader.stalled => self.mark_pending(peer),
            Ok(()) => {}
            Err(cause) => self.disconnect(peer, slot, cause),
        }
    }

    fn mark_pending(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.state(peer).listed, true) {
            self.pending.push(peer);
        }
    }

    fn poll_all(&mut self) -> Result<()> {
        for _ in 0..self.pending.len() {
            let peer = self.pending.remove(0);
            self.state(peer).listed = false;
            for slot in [DATA, CREDIT] {
                self.write(peer, slot);
                if self.state(peer).receivers[slot].as_ref().is_some_and(|receiver| receiver.reader.stalled) {
                    self.read(peer, slot);
                }
            }
        }
        // Backwards, since a read may take its connection off the list.
        for place in (0..self.unwatched.len()).rev() {
            let (peer, slot) = self.unwatched[place];
            self.read(peer, slot);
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

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Tcp {
    fn name(&self) -> String {
        "tcp".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            eager_bytes: EAGER_BYTES,
            piece_bytes: NETWORK_MESSAGE_BYTES,
            max_tag: u32::MAX,
            direct_from: Some(0),
            early_receives: 0,
            callers_only: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.manager.node.to_le_bytes().into()
    }

    fn add_peer(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let node = address.try_into().map_err(|_| error!(Startup, "its address is not one for tcp"))?;
        self.peers.insert(NodeId::from_le_bytes(node), peer);
        set_entry(&mut self.states, peer, (NodeId::from_le_bytes(node), None));
        Ok(())
    }

    fn remove_peer(&mut self, peer: Peer) {
        let cause = error!(System, "its process has ended");
        for slot in [DATA, CREDIT] {
            self.disconnect(peer, slot, io::ErrorKind::ConnectionReset.into());
            self.stop_sending(peer, slot, &cause);
        }
        let (node, state) = &mut self.states[peer];
        self.peers.remove(node);
        self.pending.retain(|&other| other != peer);
        let pieces = state.take().into_iter().flat_map(|state| state.pieces);
        self.completions.extend(pieces.map(|it| Completion { token: it.token, outcome: Err(cause.clone()) }));
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted> {
        let slot = if how == Sending::Credit { CREDIT } else { self.data_slot(to) };
        let sender = &mut self.state(to).senders[slot];
        let copied = sender.writer.push(tag, span, token, how == Sending::More);
        if sender.socket.is_none() && !std::mem::replace(&mut sender.connecting, true) {
            self.manager
                .connect(self.states[to].0, if slot == DATA { Purpose::Data } else { Purpose::Credit });
        }
        if how == Sending::More {
            return Ok(if copied { Posted::Done } else { Posted::Pending });
        }
        self.write(to, slot);
        let own = self.completions.pop_if(|last| last.token == token);
        own.map_or(Ok(Posted::Pending), |own| own.outcome.map(|_| Posted::Done))
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let receive = Receive { token, tag, data: Some(span.data), len: span.len };
        match from {
            Some(peer) => self.state(peer).pieces.push(receive),
            None => self.eager_receives.push(receive),
        }
        Ok(Posted::Pending)
    }

    fn poll(&mut self, only: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        self.manager.collect().into_iter().for_each(|connection| self.connect(connection));
        match only.map(|peer| (peer, self.data_slot(peer))) {
            Some((peer, slot)) => {
                self.write(peer, slot);
                self.read(peer, slot);
            }
            None => self.poll_all()?,
        }
        completions.append(&mut self.completions);
        Ok(())
    }

    fn cancel(&mut self, token: Token) {
        for state in self.states.iter_mut().filter_map(|(_, state)| state.as_deref_mut()) {
            state.senders.iter_mut().for_each(|sender| sender.writer.cancel(token));
            let filling = state
                .receivers
                .iter_mut()
                .flatten()
                .filter_map(|it| Some(&mut it.reader.filling.as_mut()?.0));
            filling.chain(&mut state.pieces).filter(|it| it.token == token).for_each(|it| it.data = None);
        }
    }

    fn may_deliver(&self, from: Peer) -> Option<bool> {
        let (node, state) = &self.states[from];
        let open = state.as_ref().is_some_and(|state| state.receivers[self.data_slot(from)].is_some());
        Some(open || self.manager.requests().established.iter().any(|connection| connection.node == *node))
    }

    fn loss(&self, peer: Peer) -> Option<&Loss> {
        self.states[peer].1.as_ref()?.loss.as_ref()
    }
}
