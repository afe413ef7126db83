//! The lane of sends and receives. They stay out of the digest: a message is matched by source and tag, and
//! then its count and type are checked.

mod exchange;
mod link;
mod matching;
mod pairing;
mod ring;
mod wire;

pub use ring::Ring;

use super::{Comm, Turn, diagnosis::Watch, request::Outcome};
use crate::transport::{Delivery, Message, NETWORK_MESSAGE_BYTES, Transport};
use crate::{Call, Collective, Error, ErrorExt, Result, flight_recorder::Lane, kernel};
use exchange::Exchange;
use link::Link;
use matching::Waiting;
use std::collections::BTreeMap;
use std::sync::Arc;
use wire::{Body, Envelope, Kind, garbled};

/// Messages for one peer in a turn, each way, so that others are served and the lock is let go.
const MESSAGES_IN_A_TURN: usize = 8;

pub(super) struct PointToPoint {
    transport: Box<dyn Transport>,
    links: BTreeMap<usize, Link>,
    receives: Waiting<Exchange>,
    /// How many of them take any source.
    open_receives: usize,
    /// Messages that came before their receives.
    early: Waiting<(Envelope, Body<Vec<u8>>)>,
    /// Rises with every call and message.
    clock: u64,
    watch: Watch,
}

impl PointToPoint {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let (links, receives, early) = Default::default();
        Self {
            transport,
            links,
            receives,
            open_receives: 0,
            early,
            clock: 0,
            watch: Watch::new(Lane::PointToPoint),
        }
    }

    /// # Safety
    /// The call is valid, and its buffer stays so until `outcome` is set.
    pub unsafe fn post(&mut self, comm: &Comm, call: &Call, ring: Option<Arc<Ring>>, outcome: Arc<Outcome>) {
        self.clock += 1;
        let exchange = Exchange::new(call, ring, self.clock, outcome);
        comm.flight_recorder().note_exchange(exchange.signature, call.tag);
        let posted = match (call.collective == Collective::Send, call.root == comm.rank) {
            (true, true) => self.send_to_self(comm, exchange),
            (true, false) => {
                self.links.entry(call.root).or_default().unsent.push_back(exchange);
                Ok(())
            }
            (false, _) => self.post_receive(comm, exchange),
        };
        if let Err(error) = posted {
            self.fail(comm, error);
        }
    }

    pub fn drive(&mut self, comm: &Comm) -> Turn {
        let before = self.clock;
        let result = self.serve_peers(comm).and_then(|()| {
            if self.clock != before {
                self.watch.rest(comm);
                return Ok(());
            }
            self.watch.inspect_exchanges(comm, before, || {
                let mut all: Vec<_> =
                    self.links.values().flat_map(Link::exchanges).chain(self.receives.values()).collect();
                all.sort_by_key(|exchange| exchange.number);
                let needs =
                    |exchange: &Exchange| Some(exchange.peer).filter(|&peer| peer != Call::ANY_SOURCE);
                all.iter()
                    .map(|exchange| (exchange.signature, exchange.envelope.tag, needs(exchange)))
                    .collect()
            })
        });
        if let Err(error) = result {
            self.fail(comm, error);
        }
        if self.clock == before { Turn::Stuck } else { Turn::Moved }
    }

    fn serve_peers(&mut self, comm: &Comm) -> Result<()> {
        if self.open_receives > 0
            && let Some(peer) = self.transport.any_waiting(self.clock as usize % comm.size())?
        {
            self.links.entry(peer).or_default();
        }
        let mut next = 0;
        while let Some((&peer, _)) = self.links.range(next..).next() {
            next = peer + 1;
            if peer != comm.rank {
                let mut turns = 0..MESSAGES_IN_A_TURN;
                while turns.next().is_some() && self.send_one(comm, peer)? | self.receive_one(comm, peer)? {
                    self.clock += 1;
                }
            }
        }
        let flushed = self.transport.poll()?.is_none();
        for send in self.links.values_mut().filter(|_| flushed).flat_map(|link| link.leaving.drain(..)) {
            comm.finish(Lane::PointToPoint, &send.outcome, Ok(None));
            self.clock += 1;
        }
        self.links.retain(|_, link| !link.is_idle());
        Ok(())
    }

    fn send_one(&mut self, comm: &Comm, peer: usize) -> Result<bool> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(false) };
        link.send_one(&mut *self.transport, peer, message_bytes(comm, peer))
    }

    fn receive_one(&mut self, comm: &Comm, peer: usize) -> Result<bool> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(false) };
        let mut expected = None;
        if let Some(receive) = link.filling.front() {
            let Some((data, len)) = receive.piece(message_bytes(comm, peer)) else { return Ok(false) };
            expected = Some((data, len, Kind::Piece.stamp(receive.number)));
        }
        let direct = match expected.filter(|&(_, len, _)| self.transport.prefers_direct(peer, len)) {
            Some((data, len, stamp)) => {
                // SAFETY: promised to `post`; this is repeated until it is done or the transport is revoked.
                Some((unsafe { self.transport.receive_direct(peer, data, len, stamp) }?, len))
            }
            None => None,
        };
        let filled = match direct {
            Some((Delivery::Pending, _)) => return Ok(false),
            Some((Delivery::Done, len)) => len,
            _ => {
                let Some(message) = self.transport.peek(peer)? else { return Ok(false) };
                let piece = expected.filter(|&(_, len, stamp)| (len, stamp) == (message.len, message.stamp));
                match piece {
                    // SAFETY: the buffer was promised to `post`, and the message has that length.
                    Some((data, len, _)) => unsafe { kernel::fetch_one(message.data.as_ptr(), data, len) },
                    None => self.take_control_message(comm, peer, message)?,
                }
                self.transport.release(peer)?;
                piece.map_or(0, |(_, len, _)| len)
            }
        };
        let filling = &mut self.links.entry(peer).or_default().filling;
        if let Some(receive) = filling.front_mut() {
            receive.advance(filled);
            if receive.moved == receive.bytes {
                comm.finish(Lane::PointToPoint, &receive.outcome, Ok(Some(peer)));
                filling.pop_front();
            }
        }
        Ok(true)
    }

    fn take_control_message(&mut self, comm: &Comm, peer: usize, message: Message) -> Result<()> {
        // SAFETY: the caller releases the message afterwards.
        match (Kind::of(message.stamp), unsafe { wire::open(message) }) {
            ((Kind::Whole, _), Some((envelope, data))) => {
                self.arrive(comm, peer, envelope, Body::Whole(data))
            }
            ((Kind::Offer, number), Some((envelope, _))) => {
                self.arrive(comm, peer, envelope, Body::Offer(number))
            }
            ((Kind::Accept, number), _) => {
                let link = self.links.entry(peer).or_default();
                link.streaming.push_back(link.offered.remove(&number).ok_or_else(|| garbled(peer))?);
                Ok(())
            }
            _ => Err(garbled(peer)),
        }
    }

    /// Ends every exchange with the communicator's failure.
    fn fail(&mut self, comm: &Comm, error: Error) {
        let error = comm.fail(if error.rank().is_some() {
            error
        } else {
            error.within(format_args!("rank {}", comm.rank)).blaming(comm.rank)
        });
        self.transport.cancel();
        self.watch.rest(comm);
        let (links, receives) = (std::mem::take(&mut self.links), std::mem::take(&mut self.receives));
        (self.open_receives, self.early) = Default::default();
        for exchange in links.values().flat_map(Link::exchanges).chain(receives.values()) {
            comm.finish(Lane::PointToPoint, &exchange.outcome, Err(error.clone()));
            self.clock += 1;
        }
    }
}

fn message_bytes(comm: &Comm, peer: usize) -> usize {
    let topology = &comm.topology;
    if topology.host_of(peer) == topology.host_of(comm.rank) {
        topology.local_message_bytes
    } else {
        NETWORK_MESSAGE_BYTES
    }
}
