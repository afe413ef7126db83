//! The lane of sends and receives. They stay out of the digest: a message is matched by source and tag, and
//! then its count and type are checked. This layer only matches: the executor moves the data of all but eager messages.

mod matching;
mod pairing;
mod peer;
mod protocol;
mod ring;
mod transfer;

pub use ring::Ring;

use super::{Comm, PollStatus, diagnosis::Watchdog, request::Outcome};
use crate::signature::UserCall;
use crate::transport::{Message, NETWORK_MESSAGE_BYTES, Transport};
use crate::{Call, Collective, Error, ErrorExt, Result, flight_recorder::Lane};
use matching::{MatchQueue, UnexpectedQueue};
use peer::PeerState;
use protocol::{Body, Kind, protocol_error};
use std::collections::BTreeMap;
use std::sync::Arc;
use transfer::{DataPath, Transfer};

/// Messages for one peer in a poll, each way, so that others are served and the lock is let go.
const MESSAGES_IN_A_POLL: usize = 8;

pub(super) struct PointToPoint {
    data_path: DataPath,
    peers: BTreeMap<usize, PeerState>,
    receives: MatchQueue<Transfer>,
    /// How many of them take any source.
    any_source_receives: usize,
    unexpected: UnexpectedQueue,
    /// The peers whose next message found no room there, in the last poll.
    held_back: Vec<usize>,
    /// Rises with every call and message.
    clock: u64,
    watchdog: Watchdog,
}

impl PointToPoint {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let (peers, receives, unexpected) = Default::default();
        Self {
            data_path: DataPath::new(transport),
            peers,
            receives,
            any_source_receives: 0,
            unexpected,
            held_back: Vec::new(),
            clock: 0,
            watchdog: Watchdog::new(Lane::PointToPoint),
        }
    }

    /// # Safety
    /// The call is valid, and its buffer stays so until `outcome` is set.
    pub unsafe fn post(
        &mut self,
        comm: &Comm,
        call: &Call,
        ring: Option<Arc<Ring>>,
        is_on_device: bool,
        user_call: Option<UserCall>,
        outcome: Arc<Outcome>,
    ) {
        self.clock += 1;
        let mut transfer = Transfer::new(call, ring, self.clock, outcome);
        transfer.is_on_device = is_on_device;
        transfer.user_call = user_call.unwrap_or(transfer.user_call);
        if transfer.user_call.signature.collective().is_point_to_point() {
            comm.note_transfer(transfer.user_call);
        }
        let posted = match (call.collective == Collective::Send, call.root == comm.rank) {
            (true, true) => self.send_to_self(comm, transfer),
            (true, false) => {
                self.peers.entry(call.root).or_default().unsent.push_back(transfer);
                Ok(())
            }
            (false, _) => self.post_receive(comm, transfer),
        };
        if let Err(error) = posted {
            self.fail(comm, error);
        }
    }

    pub fn drive(&mut self, comm: &Comm) -> PollStatus {
        let before = self.clock;
        let result = self.serve_peers(comm).and_then(|()| {
            if self.clock != before {
                self.watchdog.reset(comm);
                return Ok(());
            }
            self.watchdog.inspect_transfers(comm, before, || {
                let mut all: Vec<_> = self
                    .peers
                    .values()
                    .flat_map(PeerState::transfers)
                    .chain(self.receives.values())
                    .collect();
                all.sort_by_key(|transfer| transfer.number);
                let needs =
                    |transfer: &Transfer| Some(transfer.peer).filter(|&peer| peer != Call::ANY_SOURCE);
                all.iter()
                    .map(|transfer| (transfer.user_call.signature, transfer.user_call.tag, needs(transfer)))
                    .collect()
            })
        });
        if let Err(error) = result {
            self.fail(comm, error);
        }
        if self.clock == before { PollStatus::Stuck } else { PollStatus::Moved }
    }

    fn serve_peers(&mut self, comm: &Comm) -> Result<()> {
        if self.any_source_receives > 0 {
            self.find_sender(comm)?;
        }
        let was_holding_back = !self.held_back.is_empty();
        self.held_back.clear();
        let mut next = 0;
        while let Some((&peer, _)) = self.peers.range(next..).next() {
            next = peer + 1;
            if peer != comm.rank {
                let mut budget = 0..MESSAGES_IN_A_POLL;
                while budget.next().is_some() && self.send_one(comm, peer)? | self.receive_one(comm, peer)? {
                    self.clock += 1;
                }
            }
        }
        if was_holding_back || !self.held_back.is_empty() {
            comm.flight_recorder().note_held_back(self.held_back.first().copied());
        }
        for state in self.peers.values_mut() {
            while let Some(send) = state.take_complete_send(self.data_path.transport())? {
                comm.finish(Lane::PointToPoint, &send.outcome, Ok(None));
                self.clock += 1;
            }
        }
        let flushed = self.data_path.transport().poll()?.is_none();
        for send in self.peers.values_mut().filter(|_| flushed).flat_map(|state| state.flushing.drain(..)) {
            comm.finish(Lane::PointToPoint, &send.outcome, Ok(None));
            self.clock += 1;
        }
        self.peers.retain(|_, state| !state.is_idle());
        Ok(())
    }

    /// For a receive from any source: has this poll serve a peer that has sent, beside those that are held back.
    fn find_sender(&mut self, comm: &Comm) -> Result<()> {
        let mut first = self.clock as usize;
        for _ in 0..=self.held_back.len() {
            let Some(peer) = self.data_path.transport().any_waiting(first % comm.size())? else { break };
            self.peers.entry(peer).or_default();
            first = peer + 1;
        }
        Ok(())
    }

    fn send_one(&mut self, comm: &Comm, peer: usize) -> Result<bool> {
        let Some(state) = self.peers.get_mut(&peer) else { return Ok(false) };
        state.send_one(&mut self.data_path, peer, message_bytes(comm, peer))
    }

    fn receive_one(&mut self, comm: &Comm, peer: usize) -> Result<bool> {
        let Some(state) = self.peers.get_mut(&peer) else { return Ok(false) };
        if let Some(receive) = state.receiving.front_mut()
            && let Some(moved) = self.data_path.advance(receive, message_bytes(comm, peer))?
        {
            if receive.is_complete() {
                comm.finish(Lane::PointToPoint, &receive.outcome, Ok(Some(peer)));
                state.receiving.pop_front();
            }
            return Ok(moved);
        }
        let Some(message) = self.data_path.transport().peek(peer)? else { return Ok(false) };
        if self.must_hold_back(peer, message) {
            if self.held_back.last() != Some(&peer) {
                self.held_back.push(peer);
            }
            return Ok(false);
        }
        self.take_control_message(comm, peer, message)?;
        self.data_path.transport().release(peer)?;
        Ok(true)
    }

    /// Whether a message has neither a receive nor room to wait for one. It then stays in the transport's queue,
    /// which fills and makes the sender wait.
    fn must_hold_back(&self, peer: usize, message: Message) -> bool {
        // SAFETY: the message is not released meanwhile.
        let Some((header, data)) = (unsafe { protocol::open(message) }) else { return false };
        !self.unexpected.has_room(peer, data.len()) && !self.receives.has_receive(header.tag, peer)
    }

    fn take_control_message(&mut self, comm: &Comm, peer: usize, message: Message) -> Result<()> {
        // SAFETY: the caller releases the message afterwards.
        match (Kind::of(message.stamp), unsafe { protocol::open(message) }) {
            ((Kind::Eager, _), Some((header, data))) => self.arrive(comm, peer, header, Body::Eager(data)),
            ((Kind::Rts, number), Some((header, _))) => self.arrive(comm, peer, header, Body::Rts(number)),
            ((Kind::Cts, number), _) => {
                let state = self.peers.entry(peer).or_default();
                state
                    .sending
                    .push_back(state.awaiting_cts.remove(&number).ok_or_else(|| protocol_error(peer))?);
                Ok(())
            }
            _ => Err(protocol_error(peer)),
        }
    }

    /// Ends every transfer with the communicator's failure.
    pub fn fail(&mut self, comm: &Comm, error: Error) {
        let error = comm.fail(if error.rank().is_some() {
            error
        } else {
            error.within(format_args!("rank {}", comm.rank)).blaming(comm.rank)
        });
        self.data_path.transport().cancel();
        self.watchdog.reset(comm);
        let (peers, receives) = (std::mem::take(&mut self.peers), std::mem::take(&mut self.receives));
        (self.any_source_receives, self.unexpected) = Default::default();
        for transfer in peers.values().flat_map(PeerState::transfers).chain(receives.values()) {
            comm.finish(Lane::PointToPoint, &transfer.outcome, Err(error.clone()));
            self.clock += 1;
        }
    }
}

fn message_bytes(comm: &Comm, peer: usize) -> usize {
    let topology = &comm.topology;
    if topology.host_of(peer) == topology.host_of(comm.rank) {
        topology.local_message_bytes()
    } else {
        NETWORK_MESSAGE_BYTES
    }
}
