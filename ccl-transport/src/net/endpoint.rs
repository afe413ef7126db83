//! A process's one door to a network, and the sorting of what comes through it.

use super::{
    Channel, ENVELOPE, Limits, Loss, Network, NodeId, Peer,
    header::{CREDIT, Header, MESSAGE, Seat},
    pool::Buffer,
    queue::{Inbound, Payload, Queue},
    traffic::{Job, Route, Traffic, Transfer},
};
use ccl_core::{Error, Result, fork::Generation, log, sync::lock};
use std::{
    collections::{BTreeMap, VecDeque},
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

/// Receives that are always posted for envelopes.
const LISTENERS: usize = 32;
/// Closed seats that are remembered, so that what still comes for them is dropped. A message for one that is
/// forgotten is kept as if it were early, and is never read, since no id is used twice.
const CLOSED_SEATS: usize = 1024;

/// What all communicators of a process share.
pub struct Endpoint {
    name: String,
    limits: Limits,
    pub(super) made_in: Generation,
    state: Mutex<State>,
}

impl Endpoint {
    pub fn new(node: NodeId, network: Box<dyn Network>) -> Result<Arc<Self>> {
        let (name, mut traffic) = (network.name(), Traffic::new(network));
        (0..LISTENERS).try_for_each(|_| traffic.listen())?;
        let limits = traffic.limits;
        let state = State {
            traffic,
            node,
            peers: Vec::new(),
            numbers: BTreeMap::new(),
            mailboxes: BTreeMap::new(),
            closed: VecDeque::new(),
            announced: Vec::new(),
            swept: Instant::now(),
            failure: None,
        };
        Ok(Arc::new(Self { name, limits, made_in: Generation::current(), state: Mutex::new(state) }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn address(&self) -> Vec<u8> {
        self.lock().traffic.network.address()
    }

    /// Learns of a process, which must happen before that process sends. Adding one again changes nothing.
    pub fn add_peer(&self, node: NodeId, address: &[u8]) -> Result<Peer> {
        let mut state = self.lock();
        if let Some(&peer) = state.numbers.get(&node) {
            return Ok(peer);
        }
        state.traffic.network.add_peer(address)?;
        let peer = state.peers.len();
        state.peers.push(Counts::default());
        state.numbers.insert(node, peer);
        Ok(peer)
    }

    /// The transport of `rank` in a communicator whose ranks live in `peers`. No `id` is ever used again, and
    /// `lane` tells a communicator's transports apart.
    pub fn transport(self: &Arc<Self>, id: u128, lane: u32, rank: usize, peers: Arc<[Peer]>) -> Channel {
        let seat = Seat { communicator: bytemuck::cast(id), lane, rank: rank as u32 };
        Channel::new(self.clone(), seat, peers)
    }

    /// Moves messages while the program is busy with something else, and tells whether any are under way.
    pub fn tend(&self, unless_polled_since: Instant) -> bool {
        let Ok(mut state) = self.state.try_lock() else { return false };
        if self.limits.callers_only || state.swept > unless_polled_since {
            return false;
        }
        let arrived = |state: &State| state.peers.iter().map(|counts| counts.arrived).sum::<u64>();
        let before = arrived(&state);
        // A failure sticks, and the next caller gets it.
        (0..3).try_for_each(|_| state.sweep()).is_ok() && arrived(&state) != before
    }

    /// How many messages this process has sent to that one.
    pub fn sent_to(&self, node: NodeId) -> u64 {
        let state = self.lock();
        state.numbers.get(&node).map_or(0, |&peer| state.peers[peer].sent)
    }

    /// Whether messages from a process are still on their way, if that can be told. `sent` is its own count;
    /// one that has ended gives none.
    pub fn expects_more(&self, node: NodeId, sent: Option<u64>) -> Option<bool> {
        let state = self.lock();
        let peer = *state.numbers.get(&node)?;
        let open = state.traffic.network.may_deliver(peer);
        sent.map_or(open, |sent| Some(state.peers[peer].arrived < sent && open != Some(false)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

#[derive(Default)]
struct Counts {
    sent: u64,
    arrived: u64,
    last_tag: u32,
}

/// The queues of one seat, by the other rank. Each is made when it is first used, from either end.
type Mailbox = BTreeMap<u32, Queue>;

pub(super) struct State {
    pub traffic: Traffic,
    pub mailboxes: BTreeMap<Seat, Mailbox>,
    /// When all peers were last polled.
    pub swept: Instant,
    node: NodeId,
    peers: Vec<Counts>,
    numbers: BTreeMap<NodeId, Peer>,
    closed: VecDeque<Seat>,
    /// Bodies left in the network in case their reader wants them in its own memory, and whether a sweep has
    /// passed them over already.
    announced: Vec<(usize, bool)>,
    failure: Option<Error>,
}

// SAFETY: the pointers inside are to buffers that it owns, or to memory that is lent to it.
unsafe impl Send for State {}

impl State {
    pub fn queue(&mut self, Route { seat, rank, peer }: Route) -> &mut Queue {
        self.mailboxes.entry(seat).or_default().entry(rank).or_insert_with(|| Queue::new(peer))
    }

    fn open_queue(&mut self, Route { seat, rank, .. }: Route) -> Option<&mut Queue> {
        self.mailboxes.get_mut(&seat)?.get_mut(&rank)
    }

    /// Sends a message whose payload is in `buffer` or else `direct`, or with no `message` only credit.
    pub fn send(
        &mut self,
        route: Route,
        message: Option<(usize, u64)>,
        buffer: Buffer,
        direct: Option<NonNull<u8>>,
    ) -> Result<()> {
        let (Route { seat, rank, peer }, limits) = (route, self.traffic.limits);
        let (len, stamp) = message.unwrap_or_default();
        let mut header = Header {
            sender: self.node,
            to: Seat { rank, ..seat },
            stamp,
            from: seat.rank,
            kind: CREDIT,
            sequence: 0,
            len: len as u32,
            tag: ENVELOPE,
            credit: 0,
        };
        let queue = self.queue(route);
        header.credit = queue.report();
        let mut is_ahead = false;
        if message.is_some() {
            (header.kind, header.sequence) = (MESSAGE, queue.spend(len));
            is_ahead = queue.is_ahead();
            queue.unsent += 1;
            self.peers[peer].sent += 1;
        }
        if direct.is_some() || !limits.fits_envelope(len) {
            let (last, pieces) = (&mut self.peers[peer].last_tag, limits.pieces(len));
            header.tag = if limits.max_tag - *last < pieces { 1 } else { *last + 1 };
            *last = header.tag + (pieces - 1);
        }
        let job = if message.is_some() { Job::Send } else { Job::Credit };
        self.traffic.send(Transfer::new(job, route, len, None), &header, buffer, direct, is_ahead);
        self.settle()
    }

    /// Polls the network for one peer, or for all.
    pub fn advance(&mut self, only: Option<Peer>) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.traffic.poll(only).err();
        }
        self.settle()
    }

    /// Polls all peers, and stages the bodies that nobody has asked for since the last sweep.
    pub fn sweep(&mut self) -> Result<()> {
        self.swept = Instant::now();
        self.stage(|_, passed_over| passed_over)?;
        self.announced.iter_mut().for_each(|(_, passed_over)| *passed_over = true);
        self.advance(None)
    }

    /// Stages the bodies announced by `peer`, which may be in the way of a message that is wanted.
    pub fn stage_from(&mut self, peer: Peer) -> Result<()> {
        self.stage(|transfer, _| transfer.route.peer == peer)
    }

    fn stage(&mut self, wanted: impl Fn(&Transfer, bool) -> bool) -> Result<()> {
        while let Some(&(index, _)) =
            self.announced.iter().find(|it| wanted(&self.traffic.transfers[it.0], it.1))
        {
            self.fetch(index, None)?;
        }
        Ok(())
    }

    /// Starts to receive a body, and tells whether it had not been started before.
    pub fn fetch(&mut self, index: usize, direct: Option<NonNull<u8>>) -> Result<bool> {
        let Some(place) = self.announced.iter().position(|it| it.0 == index) else { return Ok(false) };
        self.traffic.fetch(index, direct)?;
        self.announced.swap_remove(place);
        self.settle().map(|()| true)
    }

    pub fn close(&mut self, seat: Seat) {
        let queues = self.mailboxes.remove(&seat).unwrap_or_default();
        self.traffic.recycle(queues.into_values().flat_map(Queue::into_buffers));
        if self.closed.len() == CLOSED_SEATS {
            self.closed.pop_front();
        }
        self.closed.push_back(seat);
    }

    /// Tells the queues what the network has finished.
    fn settle(&mut self) -> Result<()> {
        while let Some(mut transfer) = self.traffic.finished.pop_front() {
            let failure = transfer.failure.take();
            match transfer.job {
                Job::Listen => {
                    match failure {
                        None => self.sort(&mut transfer),
                        Some(cause) => log!(Debug, "dropped an envelope: {cause}"),
                    }
                    self.traffic.recycle(transfer.buffer.take());
                    if self.failure.is_none() {
                        self.failure = self.traffic.listen().err();
                    }
                }
                // A peer that has finished needs no credit, and may be gone.
                Job::Credit => {}
                Job::Send => match (self.open_queue(transfer.route), failure) {
                    (Some(queue), None) => queue.unsent -= 1,
                    (Some(queue), Some(cause)) => _ = queue.loss.get_or_insert(Loss::now(cause)),
                    (None, _) => {}
                },
                Job::Fetch { sequence, .. } => {
                    self.peers[transfer.route.peer].arrived += 1;
                    if let Some(queue) = self.open_queue(transfer.route) {
                        if let Some(Some(message)) = queue.slot(sequence) {
                            message.payload = match failure {
                                None => transfer.buffer.take().map_or(Payload::Delivered, Payload::Staged),
                                Some(_) => Payload::Lost,
                            };
                        }
                        queue.loss = queue.loss.take().or(failure.map(Loss::now));
                    }
                }
            }
            self.traffic.recycle(transfer.buffer);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Puts an envelope in its queue. One that makes no sense is dropped.
    fn sort(&mut self, envelope: &mut Transfer) {
        let Some(span) = envelope.buffer.as_ref().map(|buffer| buffer.span(0, envelope.len)) else { return };
        // SAFETY: the network has written this much, and is done with the buffer.
        let bytes = unsafe { std::slice::from_raw_parts(span.data.as_ptr(), span.len) };
        let Some(header) = Header::parse(bytes, &self.traffic.limits) else { return };
        let Some(&peer) = self.numbers.get(&header.sender) else { return };
        let (route, len) = (Route { seat: header.to, rank: header.from, peer }, header.len as usize);
        if header.kind == CREDIT {
            return self.open_queue(route).map_or((), |queue| queue.refund(header.credit));
        }
        let body = (header.tag != ENVELOPE).then(|| self.traffic.transfers.vacant_key());
        if self.mailboxes.contains_key(&header.to) || !self.closed.contains(&header.to) {
            let queue = self.queue(route);
            queue.refund(header.credit);
            let from_its_process = queue.peer == peer;
            let Some(slot @ None) = queue.slot(header.sequence).filter(|_| from_its_process) else { return };
            let payload = body.map(Payload::Coming).or_else(|| envelope.buffer.take().map(Payload::Staged));
            *slot = payload.map(|payload| Inbound { len, stamp: header.stamp, payload });
        }
        if body.is_some() {
            let job = Job::Fetch { sequence: header.sequence, tag: header.tag };
            self.announced.push((self.traffic.transfers.insert(Transfer::new(job, route, len, None)), false));
        } else {
            self.peers[peer].arrived += 1;
        }
    }
}
