//! What an endpoint keeps behind its lock: every queue, and the sorting of what comes into them.

use super::{
    EAGER_TAG, Loss, Network, NodeId, Peer,
    header::{CREDIT, Header, MESSAGE, OFFER, TransportId},
    pool::Buffer,
    queue::Queue,
    set_entry,
    tags::Tags,
    transfers::{Route, Transfer, TransferKind, Transfers},
};
use bytemuck::Zeroable;
use ccl_core::{Error, Result, log};
use std::{
    collections::{BTreeMap, VecDeque},
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

/// Receives that are always posted for eager messages.
const EAGER_RECEIVES: usize = 32;
/// Closed transports that are remembered, so that what still comes for them is dropped. A message for one that is
/// forgotten is kept as if it were unexpected, and is never read, since no id is used twice.
const MAX_CLOSED: usize = 1024;

/// The control thread polls more often than this.
const MAX_TIME_UNPOLLED: Duration = Duration::from_millis(100);

/// A shorter stripe would cost more in system calls than it gains.
const MIN_STRIPE_BYTES: usize = 64 << 10;

/// The messages to and from one process.
#[derive(Default)]
pub struct Counts {
    pub sent: u64,
    /// The headers of messages, whose bodies may still be on their way.
    pub headers: u64,
    tags: Tags,
}

/// The queues of one transport, by the other rank. Each is made when it is first used, from either end.
type Queues = BTreeMap<u32, Queue>;

/// A rank's threads that sleep until the network has something for them.
pub trait Sleeper: Send + Sync {
    fn wake(&self);
}

pub struct State {
    pub transfers: Transfers,
    pub queues: BTreeMap<TransportId, Queues>,
    /// When all peers were last polled.
    pub polled_at: Instant,
    pub peers: Vec<Counts>,
    pub numbers: BTreeMap<NodeId, Peer>,
    /// The numbers of processes that have ended.
    removed: Vec<Peer>,
    node: NodeId,
    pub closed: VecDeque<TransportId>,
    pub announced: Vec<Announced>,
    /// The network is armed while there are any.
    pub sleepers: Vec<Arc<dyn Sleeper>>,
    /// How many transfers have ended.
    pub completed: u64,
    failure: Option<Error>,
}

// SAFETY: the pointers inside are to buffers that it owns, or to memory that is lent to it.
unsafe impl Send for State {}

impl State {
    pub fn new(node: NodeId, network: Box<dyn Network>) -> Result<Self> {
        let mut transfers = Transfers::new(network);
        (0..EAGER_RECEIVES).try_for_each(|_| transfers.post_eager_receive())?;
        Ok(Self {
            transfers,
            queues: BTreeMap::new(),
            polled_at: Instant::now(),
            peers: Vec::new(),
            numbers: BTreeMap::new(),
            removed: Vec::new(),
            node,
            closed: VecDeque::new(),
            announced: Vec::new(),
            sleepers: Vec::new(),
            completed: 0,
            failure: None,
        })
    }

    /// Whoever changes what the sleepers wait for wakes them, since the network has no more reason to.
    pub fn wake_sleepers(&mut self) {
        if !self.sleepers.is_empty() {
            self.transfers.network.disarm();
            self.sleepers.drain(..).for_each(|sleeper| sleeper.wake());
        }
    }

    pub fn add_peer(&mut self, node: NodeId, address: &[u8]) -> Result<Peer> {
        if let Some(&peer) = self.numbers.get(&node) {
            return Ok(peer);
        }
        let reusable = self.removed.iter().copied().find(|&peer| self.transfers.of_peer(peer).is_empty());
        let peer = reusable.unwrap_or(self.peers.len());
        self.transfers.network.add_peer(peer, address)?;
        self.removed.retain(|&removed| removed != peer);
        set_entry(&mut self.peers, peer, Counts::default());
        self.numbers.insert(node, peer);
        Ok(peer)
    }

    pub fn remove_peer(&mut self, node: NodeId) {
        let Some(peer) = self.numbers.remove(&node) else { return };
        // Every transfer then has operations, and ends with them. A failure sticks, and the next caller gets it.
        self.announced.iter_mut().for_each(|body| body.kept_until = None);
        let _ = self.stage_from(peer);
        self.transfers.remove_peer(peer);
        let _ = self.advance(None);
        self.removed.push(peer);
    }

    /// How many messages from `peer` are here before the first that is not. Later ones can overtake a body, and must
    /// not make up for it.
    pub fn arrived(&self, peer: Peer) -> u64 {
        let open = self.transfers.open.iter().map(|(_, transfer)| transfer);
        let awaited = open.filter(|it| it.route.peer == peer && self.queues.contains_key(&it.route.owner));
        awaited.filter_map(|transfer| transfer.earlier_headers).fold(self.peers[peer].headers, u64::min)
    }

    pub fn queue(&mut self, Route { owner, rank, peer }: Route) -> &mut Queue {
        let queues = self.queues.entry(owner).or_default();
        queues.entry(rank).or_insert_with(|| Queue::new(peer, &self.transfers.limits))
    }

    pub fn open_queue(&mut self, Route { owner, rank, .. }: Route) -> Option<&mut Queue> {
        self.queues.get_mut(&owner)?.get_mut(&rank)
    }

    /// The header of an eager message that only returns credit, which that of a message does too.
    #[inline]
    fn credit_header(sender: NodeId, Route { owner, rank, .. }: Route, queue: &mut Queue) -> Header {
        let (to, from, credit) = (TransportId { rank, ..owner }, owner.rank, queue.report());
        Header { sender, to, from, credit, kind: CREDIT, tag: EAGER_TAG, ..Header::zeroed() }
    }

    pub fn send_credit(&mut self, route: Route) -> Result<()> {
        self.wake_sleepers();
        let buffer = self.transfers.take_buffer(0)?;
        let header = Self::credit_header(self.node, route, self.queue(route));
        self.transfers.send(Transfer::new(TransferKind::Control, route, 0), &header, buffer, None, false);
        self.handle_completions()
    }

    /// A peer whose offer is lost goes on using the port that it knows.
    fn send_offers(&mut self) {
        while let Some((peer, offer)) = self.transfers.network.next_offer() {
            self.wake_sleepers();
            let Ok(buffer) = self.transfers.take_buffer(offer.len()) else { continue };
            // SAFETY: the buffer has that much room.
            unsafe { buffer.payload().as_ptr().copy_from_nonoverlapping(offer.as_ptr(), offer.len()) };
            let header = Header { sender: self.node, kind: OFFER, tag: EAGER_TAG, ..Header::zeroed() };
            let transfer =
                Transfer::new(TransferKind::Control, Route { peer, ..Route::zeroed() }, offer.len());
            self.transfers.send(transfer, &header, buffer, None, false);
        }
    }

    /// Sends a message whose payload is in `buffer` or else `direct`, and gives its sequence number.
    pub fn send(
        &mut self,
        route: Route,
        len: usize,
        stamp: u64,
        buffer: Buffer,
        direct: Option<NonNull<u8>>,
    ) -> Result<u32> {
        self.wake_sleepers();
        let limits = self.transfers.limits;
        let has_body = direct.is_some() || !limits.is_eager(len);
        // A process that was stopped may have an offer waiting, for a peer's port that has closed since.
        if has_body && self.polled_at.elapsed() > MAX_TIME_UNPOLLED {
            // A failure sticks, and is given below.
            let _ = self.poll_all();
        }
        let queues = self.queues.entry(route.owner).or_default();
        let queue = queues.entry(route.rank).or_insert_with(|| Queue::new(route.peer, &limits));
        let sequence = queue.spend(len);
        let credit = Self::credit_header(self.node, route, queue);
        let mut header = Header { kind: MESSAGE, sequence, len: len as u32, stamp, ..credit };
        queue.unsent += 1;
        queue.direct_sends.extend(direct.map(|_| sequence));
        let Counts { sent, tags, .. } = &mut self.peers[route.peer];
        *sent += 1;
        if has_body {
            let max_stripes = (len / MIN_STRIPE_BYTES) as u32;
            let stripes = if max_stripes > 1 { self.transfers.network.stripes(route.peer) } else { 1 };
            let pieces = limits.pieces(len).max(stripes.min(max_stripes));
            header.pieces = pieces as u16;
            header.port = self.transfers.network.port(route.peer) as u8;
            header.tag = tags.next(&limits, &mut queue.own_tags, sequence, pieces);
        }
        let transfer = Transfer::new(TransferKind::Send { sequence }, route, len);
        self.transfers.send(transfer, &header, buffer, direct, queue.is_ahead());
        self.handle_completions().map(|()| sequence)
    }

    /// Polls the network for one peer, or for all.
    pub fn advance(&mut self, only: Option<Peer>) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.transfers.poll(only).err();
        }
        self.handle_completions()
    }

    /// Polls all peers, and stages the bodies that nobody has asked for since the last full poll.
    pub fn poll_all(&mut self) -> Result<()> {
        self.polled_at = Instant::now();
        self.stage_passed_over()?;
        self.advance(None)
    }

    pub fn close(&mut self, owner: TransportId) {
        // A sleeper keeps its communicator's memory.
        self.wake_sleepers();
        let queues = self.queues.remove(&owner).unwrap_or_default();
        self.transfers.recycle(queues.into_values().flat_map(Queue::into_buffers));
        if self.closed.len() == MAX_CLOSED {
            self.closed.pop_front();
        }
        self.closed.push_back(owner);
    }

    /// Tells the queues what the network has finished.
    pub fn handle_completions(&mut self) -> Result<()> {
        self.send_offers();
        while let Some(mut transfer) = self.transfers.finished.pop_front() {
            self.wake_sleepers();
            self.completed += 1;
            let failure = transfer.failure.take();
            match transfer.kind {
                TransferKind::ReceiveEager => {
                    match failure {
                        // A receive that cannot begin now is tried again by its caller, which gets the error.
                        None => _ = self.dispatch(&mut transfer),
                        Some(cause) => log!(Debug, "dropped an eager message: {cause}"),
                    }
                    self.transfers.recycle(transfer.buffer.take());
                    if self.failure.is_none() {
                        self.failure = self.transfers.post_eager_receive().err();
                    }
                }
                // A peer that has finished needs no credit, and may be gone.
                TransferKind::Control | TransferKind::Abandoned => {}
                TransferKind::Send { sequence } => match (self.open_queue(transfer.route), failure) {
                    (Some(queue), None) => {
                        queue.unsent -= 1;
                        queue.direct_sends.retain(|&open| open != sequence);
                    }
                    (Some(queue), Some(cause)) => _ = queue.loss.get_or_insert(Loss::now(cause)),
                    (None, _) => {}
                },
                TransferKind::ReceiveBody { sequence, .. } => {
                    self.finish_body(&mut transfer, sequence, failure)
                }
            }
            self.transfers.recycle(transfer.buffer);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

/// A body whose header has come, and whose receive has not begun.
pub struct Announced {
    pub transfer: usize,
    /// Whether a full poll has left it in the network already.
    pub passed_over: bool,
    /// Until then it is staged only if the caller asks for it.
    pub kept_until: Option<Instant>,
}

impl Announced {
    pub fn is_kept(&self) -> bool {
        self.kept_until.is_some_and(|until| Instant::now() < until)
    }
}
