//! The [`Network`] over TCP.
//!
//! A pair of processes shares one connection for headers and eager messages. Long bodies are striped over further
//! connections, each of which goes one way, since clouds cap every flow well below the link's rate.

use super::{
    Connection, ConnectionManager, Purpose, Unreachable,
    readiness::Readiness,
    stream::{EAGER_BYTES, Reader, Receive, Receives, Writer},
};
use crate::net::{
    Completion, Limits, Loss, MAX_STRIPES, Network, NodeId, Peer, Posted, Sending, Span, Token, set_entry,
};
use crate::socket::{Stream, reset_on_close};
use ccl_core::{Error, Result, error, transport::NETWORK_MESSAGE_BYTES};
use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io,
    sync::Arc,
    time::Instant,
};

/// A peer's connections, by slot: the shared one, one for credit, and one for each stripe after the first.
const DATA: usize = 0;
const CREDIT: usize = 1;
const FIRST_STRIPE: usize = 2;
const SLOTS: usize = 1 + MAX_STRIPES as usize;

/// Clouds cap a flow at 5 Gbit/s or more, so five fill the usual link of 25. Many more only fill the queues of a link
/// that has no cap, and are lost there.
const DEFAULT_FLOWS: u32 = 5;
/// The peers of so many long bodies count as being served at the same time, and share the flows.
const RECENT_BODIES: usize = 16;
/// It bounds the sockets.
const MAX_STRIPED_PEERS: usize = 16;

#[derive(Default)]
struct Sender {
    socket: Option<Arc<Stream>>,
    writer: Writer,
    connecting: bool,
}

struct Receiver {
    socket: Arc<Stream>,
    reader: Reader,
}

/// Everything about one peer that has been used.
#[derive(Default)]
struct PeerState {
    senders: [Sender; SLOTS],
    receivers: [Option<Receiver>; SLOTS],
    pieces: Vec<Receive>,
    is_striped: bool,
    loss: Option<Loss>,
    /// When the shared connection ended, if stripes outlasted it.
    closed_at: Option<Instant>,
    /// Whether it is in `Tcp::pending`.
    listed: bool,
}

pub struct Tcp {
    manager: Arc<ConnectionManager>,
    channel: u8,
    flows: Option<u32>,
    /// The peers of the last long bodies.
    recent: VecDeque<Peer>,
    striped_peers: usize,
    readiness: Readiness,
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
    /// A connection manager serves one of these for each `channel`, which talks to the same channel of its peers.
    /// The manager needs the peers' contacts. `flows` overrides the number of connections that long bodies share.
    pub fn new(manager: Arc<ConnectionManager>, channel: u8, flows: Option<u32>) -> Result<Self> {
        Ok(Self {
            readiness: Readiness::new(&manager)?,
            manager,
            channel,
            flows,
            recent: VecDeque::new(),
            striped_peers: 0,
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

    /// A process that connects to itself holds both ends, so it uses the one-way connection for everything.
    fn main_slot(&self, peer: Peer) -> usize {
        if self.states[peer].0 == self.manager.node { CREDIT } else { DATA }
    }

    fn data_slots(&self, peer: Peer) -> impl Iterator<Item = usize> + Clone + use<> {
        [self.main_slot(peer)].into_iter().chain(FIRST_STRIPE..SLOTS)
    }

    /// Asks for a connection, if something waits to be sent on it. Stripes come after the shared connection, so that
    /// a peer which replaces that one, and all its stripes with it, does not drop new ones.
    fn request(&mut self, peer: Peer, slot: usize) {
        let (node, Some(state)) = &mut self.states[peer] else { return };
        let is_ready = slot < FIRST_STRIPE || state.senders[DATA].socket.is_some();
        let sender = &mut state.senders[slot];
        if is_ready && sender.socket.is_none() && !sender.connecting && !sender.writer.is_empty() {
            sender.connecting = true;
            self.manager.connect(*node, Purpose::Data { channel: self.channel, slot: slot as u8 });
        }
    }

    fn connect(&mut self, Connection { node, purpose, outgoing, socket }: Connection) {
        let (Some(&peer), Purpose::Data { slot, .. }) = (self.peers.get(&node), purpose) else { return };
        let slot = usize::from(slot);
        let socket = match socket {
            _ if slot >= SLOTS => return,
            Ok(socket) => Arc::new(socket),
            Err(why) => {
                let cause = error!(System, "{why}");
                self.stop_sending(peer, slot, &cause);
                // A process that has ended needs no credit, and its data may still be on the way.
                if !matches!(why, Unreachable::Refused(_)) {
                    self.state(peer).loss = Some(Loss::now(cause));
                }
                return;
            }
        };
        if slot == DATA || !outgoing {
            if self.state(peer).receivers[slot].is_some() {
                self.disconnect(peer, slot, io::ErrorKind::ConnectionReset.into());
            } else if slot == DATA
                && let Some(when) = self.state(peer).closed_at.take()
            {
                // The close was a break after all. Communicators that were made since have lost nothing.
                let cause = error!(System, "the connection was lost");
                (FIRST_STRIPE..SLOTS).for_each(|stripe| self.stop_receiving(peer, stripe, &cause));
                self.fail_pieces(peer, &cause);
                self.state(peer).loss = Some(Loss { when, cause });
            }
            if let Err(cause) = self.readiness.add(peer * SLOTS + slot, &socket, slot < FIRST_STRIPE) {
                return self.disconnect(peer, slot, cause);
            }
            self.state(peer).receivers[slot] =
                Some(Receiver { socket: socket.clone(), reader: Reader::new() });
        }
        if slot == DATA || outgoing {
            self.manager.detect_stalls(node, &socket);
            let sender = &mut self.state(peer).senders[slot];
            sender.socket = Some(socket);
            sender.connecting = false;
            self.write(peer, slot);
            (FIRST_STRIPE..SLOTS).for_each(|stripe| self.request(peer, stripe));
        }
    }

    /// Fails what waits to be sent on a connection, and on the stripes if it is the shared one.
    fn stop_sending(&mut self, peer: Peer, slot: usize, cause: &Error) {
        let stripes = (FIRST_STRIPE..SLOTS).filter(|_| slot == DATA);
        for slot in stripes.chain([slot]) {
            std::mem::take(&mut self.state(peer).senders[slot]).writer.fail(cause, &mut self.completions);
        }
    }

    fn stop_receiving(&mut self, peer: Peer, slot: usize, cause: &Error) {
        let Some(Receiver { socket, reader }) = self.state(peer).receivers[slot].take() else { return };
        self.readiness.remove(peer * SLOTS + slot, &socket);
        let failed = reader.filling.map(|(receive, _)| receive.token);
        self.completions.extend(failed.map(|token| Completion { token, outcome: Err(cause.clone()) }));
    }

    /// Ends a connection that has nothing more to read. The next send makes a new one.
    fn disconnect(&mut self, peer: Peer, slot: usize, cause: io::Error) {
        let is_broken = cause.kind() != io::ErrorKind::UnexpectedEof;
        let cause = error!(System, "{cause}");
        let data_slots = self.data_slots(peer);
        let carries_data = data_slots.clone().any(|other| other == slot);
        // A piece whose header was lost would block its stripe for good, so both ends drop all of them together.
        for slot in data_slots.clone().filter(|_| is_broken && carries_data) {
            self.state(peer).receivers[slot].iter().for_each(|receiver| reset_on_close(&receiver.socket));
            self.stop_receiving(peer, slot, &cause);
        }
        self.stop_receiving(peer, slot, &cause);
        if slot == DATA || is_broken && slot >= FIRST_STRIPE {
            self.stop_sending(peer, DATA, &cause);
        }
        let state = self.states[peer].1.get_or_insert_default();
        let is_last = carries_data && data_slots.into_iter().all(|slot| state.receivers[slot].is_none());
        if slot == DATA || is_last {
            state.closed_at = (!is_last).then(Instant::now);
        }
        if is_last || is_broken {
            state.loss = Some(Loss::now(cause.clone()));
        }
        if is_last {
            self.fail_pieces(peer, &cause);
        }
    }

    fn fail_pieces(&mut self, peer: Peer, cause: &Error) {
        for Receive { token, .. } in std::mem::take(&mut self.state(peer).pieces) {
            self.completions.push(Completion { token, outcome: Err(cause.clone()) });
        }
    }

    fn write(&mut self, peer: Peer, slot: usize) {
        let Some(state) = &mut self.states[peer].1 else { return };
        let Sender { socket: Some(socket), writer, .. } = &mut state.senders[slot] else { return };
        match writer.flush(socket, &mut self.completions) {
            Ok(()) if writer.is_empty() => {}
            Ok(()) => self.mark_pending(peer),
            // What the peer sent before it went is still there to be read.
            Err(cause) if slot == DATA => writer.fail(&error!(System, "{cause}"), &mut self.completions),
            Err(cause) if slot == CREDIT => self.stop_sending(peer, slot, &error!(System, "{cause}")),
            Err(cause) => self.disconnect(peer, slot, cause),
        }
    }

    fn read(&mut self, peer: Peer, slot: usize) {
        let Some(state) = &mut self.states[peer].1 else { return };
        let Some(Receiver { socket, reader }) = &mut state.receivers[slot] else { return };
        let receives = Receives { eager_receives: &mut self.eager_receives, pieces: &mut state.pieces };
        match reader.read(socket, receives, &mut self.completions) {
            Ok(()) if reader.stalled || socket.has_buffered() => self.mark_pending(peer),
            Ok(()) => {}
            Err(cause) => self.disconnect(peer, slot, cause),
        }
    }

    fn mark_pending(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.state(peer).listed, true) {
            self.pending.push(peer);
        }
    }

    fn poll_peer(&mut self, peer: Peer) {
        let main = self.main_slot(peer);
        self.write(peer, main);
        self.read(peer, main);
        let state = self.state(peer);
        if state.listed
            || !state.pieces.is_empty()
            || state.receivers.iter().flatten().any(Receiver::is_filling)
        {
            for stripe in FIRST_STRIPE..SLOTS {
                self.write(peer, stripe);
                self.read(peer, stripe);
            }
        }
    }

    fn poll_all(&mut self) -> Result<()> {
        for _ in 0..self.pending.len() {
            let peer = self.pending.remove(0);
            self.state(peer).listed = false;
            for slot in 0..SLOTS {
                self.write(peer, slot);
                if self.state(peer).receivers[slot].as_ref().is_some_and(Receiver::needs_polling) {
                    self.read(peer, slot);
                }
            }
        }
        self.readiness.poll()?;
        while let Some(key) = self.readiness.next() {
            self.read(key / SLOTS, key % SLOTS);
        }
        Ok(())
    }
}

impl Receiver {
    /// Whether it has work of which the socket's readiness does not tell.
    fn needs_polling(&self) -> bool {
        self.reader.stalled || self.socket.has_buffered()
    }

    fn is_filling(&self) -> bool {
        self.reader.filling.is_some()
    }
}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Tcp {
    fn name(&self) -> String {
        "tcp".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            message_bytes: NETWORK_MESSAGE_BYTES,
            eager_bytes: EAGER_BYTES,
            piece_bytes: NETWORK_MESSAGE_BYTES,
            max_tag: u32::MAX,
            ports: 1,
            direct_from: Some(0),
            preposted_receives: 0,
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
        for slot in [DATA, CREDIT] {
            self.disconnect(peer, slot, io::ErrorKind::ConnectionReset.into());
            self.stop_sending(peer, slot, &error!(System, "its process has ended"));
        }
        let (node, state) = &mut self.states[peer];
        self.peers.remove(node);
        self.pending.retain(|&other| other != peer);
        self.striped_peers -= usize::from(state.take().is_some_and(|state| state.is_striped));
    }

    fn stripes(&mut self, to: Peer) -> u32 {
        self.recent.truncate(RECENT_BODIES - 1);
        self.recent.push_front(to);
        let peers = self.recent.iter().collect::<BTreeSet<_>>().len() as u32;
        let stripes = (self.flows.unwrap_or(DEFAULT_FLOWS) / peers).clamp(1, MAX_STRIPES);
        if stripes == 1 || self.state(to).is_striped {
            return stripes;
        }
        let is_loopback = self.manager.addresses(self.states[to].0).iter().all(|it| it.ip().is_loopback());
        let is_needless = self.main_slot(to) != DATA || is_loopback && self.flows.is_none();
        if is_needless || self.striped_peers == MAX_STRIPED_PEERS {
            return 1;
        }
        self.striped_peers += 1;
        self.state(to).is_striped = true;
        stripes
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted> {
        let slot = match how {
            Sending::Credit => CREDIT,
            Sending::Stripe(piece @ 1..MAX_STRIPES) => FIRST_STRIPE + piece as usize - 1,
            _ => self.main_slot(to),
        };
        let copied = self.state(to).senders[slot].writer.push(tag, span, token, how == Sending::More);
        self.request(to, slot);
        if how == Sending::More {
            return Ok(if copied { Posted::Done } else { Posted::Pending });
        }
        // The first piece has just failed, and nothing would ever send the others.
        if slot >= FIRST_STRIPE && self.state(to).senders[DATA].socket.is_none() {
            self.request(to, DATA);
            if !self.state(to).senders[DATA].connecting {
                self.stop_sending(to, slot, &error!(System, "the connection was lost"));
            }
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
        self.manager.collect(self.channel).into_iter().for_each(|connection| self.connect(connection));
        match only {
            Some(peer) => self.poll_peer(peer),
            None => self.poll_all()?,
        }
        completions.append(&mut self.completions);
        Ok(())
    }

    fn arm(&mut self) -> bool {
        let pending = || self.pending.iter().filter_map(|&peer| self.states[peer].1.as_deref());
        if pending().flat_map(|state| &state.receivers).flatten().any(Receiver::needs_polling) {
            return false;
        }
        let blocked = pending().flat_map(|state| &state.senders).filter(|sender| !sender.writer.is_empty());
        self.readiness.arm(blocked.filter_map(|sender| sender.socket.clone()))
    }

    fn disarm(&mut self) {
        self.readiness.disarm();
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
        let is_open = |state: &PeerState| self.data_slots(from).any(|slot| state.receivers[slot].is_some());
        Some(state.as_deref().is_some_and(is_open) || self.manager.has_uncollected(*node, self.channel))
    }

    fn loss(&self, peer: Peer) -> Option<&Loss> {
        self.states[peer].1.as_ref()?.loss.as_ref()
    }
}
