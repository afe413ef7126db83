//! What an endpoint keeps behind its lock: every queue, and the sorting of what comes into them.

use super::{
    EAGER_TAG, Loss, Network, NodeId, Peer,
    header::{CREDIT, Header, MESSAGE, TransportId},
    pool::Buffer,
    queue::{Inbound, Payload, Queue},
    transfers::{Route, Transfer, TransferKind, Transfers},
};
use ccl_core::{Error, Result, log};
use std::{
    collections::{BTreeMap, VecDeque},
    ptr::NonNull,
    time::Instant,
};

/// Receives that are always posted for eager messages.
const EAGER_RECEIVES: usize = 32;
/// Closed transports that are remembered, so that what still comes for them is dropped. A message for one that is
/// forgotten is kept as if it were early, and is never read, since no id is used twice.
const MAX_CLOSED: usize = 1024;

/// The messages to and from one process.
#[derive(Default)]
pub struct Counts {
    pub sent: u64,
    pub arrived: u64,
    last_tag: u32,
}

/// The queues of one transport, by the other rank. Each is made when it is first used, from either end.
type Queues = BTreeMap<u32, Queue>;

/// A body that is left in the network, in case its reader wants it in its own memory.
struct Announced {
    transfer: usize,
    /// Whether a full poll has left it there already.
    passed_over: bool,
}

pub struct State {
    pub transfers: Transfers,
    pub queues: BTreeMap<TransportId, Queues>,
    /// When all peers were last polled.
    pub polled_at: Instant,
    pub peers: Vec<Counts>,
    pub numbers: BTreeMap<NodeId, Peer>,
    node: NodeId,
    closed: VecDeque<TransportId>,
    announced: Vec<Announced>,
    failure: Option<Error>,
}

// SAFETY: the pointers inside are to buffers that it owns, or to memory that is lent to it.
unsafe impl Send for State {}

impl State {
    pub fn new(node: NodeId, network: Box<dyn Network>) -> Result<Self> {
        let mut transfers = Transfers::new(network);
        (0..EAGER_RECEIVES).try_for_each(|_| transfers.post_eager_receive())?;
        let (queues, peers, numbers, closed, announced, failure) = Default::default();
        Ok(Self {
            transfers,
            queues,
            polled_at: Instant::now(),
            peers,
            numbers,
            node,
            closed,
            announced,
            failure,
        })
    }

    pub fn add_peer(&mut self, node: NodeId, address: &[u8]) -> Result<Peer> {
        if let Some(&peer) = self.numbers.get(&node) {
            return Ok(peer);
        }
        self.transfers.network.add_peer(address)?;
        let peer = self.peers.len();
        self.peers.push(Counts::default());
        self.numbers.insert(node, peer);
        Ok(peer)
    }

    pub fn queue(&mut self, Route { owner, rank, peer }: Route) -> &mut Queue {
        self.queues.entry(owner).or_default().entry(rank).or_insert_with(|| Queue::new(peer))
    }

    fn open_queue(&mut self, Route { owner, rank, .. }: Route) -> Option<&mut Queue> {
        self.queues.get_mut(&owner)?.get_mut(&rank)
    }

    /// The header of an eager message that only returns credit, which that of a message does too.
    #[inline]
    fn credit_header(sender: NodeId, Route { owner, rank, .. }: Route, queue: &mut Queue) -> Header {
        let (to, from, credit) = (TransportId { rank, ..owner }, owner.rank, queue.report());
        Header { sender, to, from, credit, kind: CREDIT, tag: EAGER_TAG, stamp: 0, sequence: 0, len: 0 }
    }

    pub fn send_credit(&mut self, route: Route) -> Result<()> {
        let buffer = self.transfers.take_buffer(0)?;
        let header = Self::credit_header(self.node, route, self.queue(route));
        self.transfers.send(Transfer::new(TransferKind::Credit, route, 0), &header, buffer, None, false);
        self.handle_completions()
    }

    /// Sends a message whose payload is in `buffer` or else `direct`.
    pub fn send(
        &mut self,
        route: Route,
        len: usize,
        stamp: u64,
        buffer: Buffer,
        direct: Option<NonNull<u8>>,
    ) -> Result<()> {
        let (node, limits) = (self.node, self.transfers.limits);
        let queue = self.queue(route);
        let mut header = Self::credit_header(node, route, queue);
        (header.kind, header.sequence, header.len, header.stamp) =
            (MESSAGE, queue.spend(len), len as u32, stamp);
        queue.unsent += 1;
        let is_ahead = queue.is_ahead();
        let Counts { sent, last_tag, .. } = &mut self.peers[route.peer];
        *sent += 1;
        if direct.is_some() || !limits.is_eager(len) {
            let pieces = limits.pieces(len);
            header.tag = if limits.max_tag - *last_tag < pieces { 1 } else { *last_tag + 1 };
            *last_tag = header.tag + (pieces - 1);
        }
        self.transfers.send(Transfer::new(TransferKind::Send, route, len), &header, buffer, direct, is_ahead);
        self.handle_completions()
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
        self.stage(|_, passed_over| passed_over)?;
        self.announced.iter_mut().for_each(|body| body.passed_over = true);
        self.advance(None)
    }

    /// Stages the bodies announced by `peer`, which may be in the way of a message that is wanted.
    pub fn stage_from(&mut self, peer: Peer) -> Result<()> {
        self.stage(|transfer, _| transfer.route.peer == peer)
    }

    fn stage(&mut self, wanted: impl Fn(&Transfer, bool) -> bool) -> Result<()> {
        while let Some(body) =
            self.announced.iter().find(|it| wanted(&self.transfers.open[it.transfer], it.passed_over))
        {
            self.fetch(body.transfer, None)?;
        }
        Ok(())
    }

    /// Starts to receive a body, unless that has been done.
    pub fn fetch(&mut self, index: usize, direct: Option<NonNull<u8>>) -> Result<()> {
        let Some(place) = self.announced.iter().position(|it| it.transfer == index) else { return Ok(()) };
        self.transfers.fetch(index, direct)?;
        self.announced.swap_remove(place);
        self.handle_completions()
    }

    pub fn close(&mut self, owner: TransportId) {
        let queues = self.queues.remove(&owner).unwrap_or_default();
        self.transfers.recycle(queues.into_values().flat_map(Queue::into_buffers));
        if self.closed.len() == MAX_CLOSED {
            self.closed.pop_front();
        }
        self.closed.push_back(owner);
    }

    /// Tells the queues what the network has finished.
    fn handle_completions(&mut self) -> Result<()> {
        while let Some(mut transfer) = self.transfers.finished.pop_front() {
            let failure = transfer.failure.take();
            match transfer.kind {
                TransferKind::ReceiveEager => {
                    match failure {
                        None => self.dispatch(&mut transfer),
                        Some(cause) => log!(Debug, "dropped an envelope: {cause}"),
                    }
                    self.transfers.recycle(transfer.buffer.take());
                    if self.failure.is_none() {
                        self.failure = self.transfers.post_eager_receive().err();
                    }
                }
                // A peer that has finished needs no credit, and may be gone.
                TransferKind::Credit => {}
                TransferKind::Send => match (self.open_queue(transfer.route), failure) {
                    (Some(queue), None) => queue.unsent -= 1,
                    (Some(queue), Some(cause)) => _ = queue.loss.get_or_insert(Loss::now(cause)),
                    (None, _) => {}
                },
                TransferKind::ReceiveBody { sequence, .. } => {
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
            self.transfers.recycle(transfer.buffer);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Puts an eager message in its queue. One that makes no sense is dropped.
    fn dispatch(&mut self, eager: &mut Transfer) {
        let Some(span) = eager.buffer.as_ref().map(|buffer| buffer.span(0, eager.len)) else { return };
        // SAFETY: the network has written this much, and is done with the buffer.
        let bytes = unsafe { std::slice::from_raw_parts(span.data.as_ptr(), span.len) };
        let Some(header) = Header::parse(bytes, &self.transfers.limits) else { return };
        let Some(&peer) = self.numbers.get(&header.sender) else { return };
        let (route, len) = (Route { owner: header.to, rank: header.from, peer }, header.len as usize);
        if header.kind == CREDIT {
            return self.open_queue(route).map_or((), |queue| queue.refund(header.credit));
        }
        let body = (header.tag != EAGER_TAG).then(|| self.transfers.open.vacant_key());
        if self.queues.contains_key(&header.to) || !self.closed.contains(&header.to) {
            let queue = self.queue(route);
            queue.refund(header.credit);
            let from_its_process = queue.peer == peer;
            let Some(slot @ None) = queue.slot(header.sequence).filter(|_| from_its_process) else { return };
            let payload = body.map(Payload::Coming).or_else(|| eager.buffer.take().map(Payload::Staged));
            *slot = payload.map(|payload| Inbound { len, stamp: header.stamp, payload });
        }
        if body.is_some() {
            let kind = TransferKind::ReceiveBody { sequence: header.sequence, tag: header.tag };
            let transfer = self.transfers.open.insert(Transfer::new(kind, route, len));
            self.announced.push(Announced { transfer, passed_over: false });
        } else {
            self.peers[peer].arrived += 1;
        }
    }
}
