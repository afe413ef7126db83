//! The lane of sends and receives. They stay out of the digest: a message is matched by source and tag, and
//! then its count and type are checked.

mod matching;
mod ring;
mod wire;

pub use ring::Ring;

use super::{Comm, Turn, diagnosis::Watch, request::Outcome};
use crate::signature::{Purpose, Signature};
use crate::transport::{Delivery, Message, NETWORK_MESSAGE_BYTES, Transport};
use crate::{Call, Collective, DataType, Error, Result, error, journal::Lane, kernel};
use matching::Waiting;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use wire::{ENVELOPE_BYTES, Envelope, Kind};

/// The largest send that does not wait for its receive.
const WHOLE_BYTES: usize = 32 << 10;

/// Messages for one peer in a turn, each way, so that others are served and the lock is let go.
const MESSAGES_IN_A_TURN: usize = 8;

/// A send or a receive that has not ended.
struct Exchange {
    signature: Signature,
    envelope: Envelope,
    peer: usize,
    data: *mut u8,
    bytes: usize,
    moved: usize,
    ring: Option<Arc<Ring>>,
    /// Its age, and the number of its offer.
    number: u64,
    outcome: Arc<Outcome>,
}

// SAFETY: whoever starts a call lends its buffer until it ends, to whichever thread drives it.
unsafe impl Send for Exchange {}

impl Exchange {
    /// The next piece of at most `most` bytes, unless its ring is not ready.
    fn piece(&self, most: usize, sends: bool) -> Option<(*mut u8, usize)> {
        let len = most.min(self.bytes - self.moved);
        let offset = self.ring.as_ref().map_or(Some(self.moved), |ring| ring.offset(len, most, sends))?;
        Some((self.data.wrapping_add(offset), len))
    }

    fn advance(&mut self, bytes: usize) {
        self.moved += bytes;
        self.ring.iter().for_each(|ring| ring.advance(bytes));
    }
}

/// A message that came before its receive.
enum Early {
    Whole(Vec<u8>),
    Offer(u64),
}

/// What is under way with one peer.
#[derive(Default)]
struct Link {
    unsent: VecDeque<Exchange>,
    offered: BTreeMap<u64, Exchange>,
    streaming: VecDeque<Exchange>,
    /// Sends that the transport has, but may still need polling for.
    leaving: Vec<Exchange>,
    to_accept: VecDeque<u64>,
    filling: VecDeque<Exchange>,
    /// Receives from this peer that no message has matched yet.
    posted: usize,
}

impl Link {
    fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        let queued = [&self.unsent, &self.streaming, &self.filling].into_iter().flatten();
        queued.chain(self.offered.values()).chain(&self.leaving)
    }

    fn is_idle(&self) -> bool {
        self.posted == 0 && self.to_accept.is_empty() && self.exchanges().next().is_none()
    }
}

pub(super) struct PointToPoint {
    transport: Box<dyn Transport>,
    links: BTreeMap<usize, Link>,
    receives: Waiting<Exchange>,
    /// How many of them take any source.
    open_receives: usize,
    early: Waiting<(Envelope, Early)>,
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
        let sends = call.collective == Collective::Send;
        let exchange = Exchange {
            signature: Signature::new(call, Purpose::Plain),
            envelope: Envelope { tag: call.tag, count: call.count as u64, dtype: call.dtype.code().into() },
            peer: call.root,
            data: if sends { call.input.cast_mut() } else { call.output },
            bytes: call.count * call.dtype.size(),
            moved: 0,
            ring,
            number: self.clock,
            outcome,
        };
        comm.journal().note_exchange(exchange.signature, call.tag);
        let posted = match (sends, call.root == comm.rank) {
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

    fn send_to_self(&mut self, comm: &Comm, send: Exchange) -> Result<()> {
        let data = match send.bytes {
            0 => &[],
            // SAFETY: promised to `post`.
            bytes => unsafe { std::slice::from_raw_parts(send.data, bytes) },
        };
        let result = self.arrive(comm, comm.rank, send.envelope, Some(data), 0);
        comm.finish(Lane::PointToPoint, &send.outcome, result.clone().map(|()| None));
        result
    }

    fn post_receive(&mut self, comm: &Comm, receive: Exchange) -> Result<()> {
        let (tag, peer) = (receive.envelope.tag, receive.peer);
        match self.early.take_message(tag, peer) {
            Some((source, (envelope, Early::Whole(data)))) => {
                self.pair(comm, receive, source, envelope, Some(&data), 0)
            }
            Some((source, (envelope, Early::Offer(number)))) => {
                self.pair(comm, receive, source, envelope, None, number)
            }
            None => {
                *self.posted(peer) += 1;
                self.receives.insert(tag, peer, receive.number, receive);
                Ok(())
            }
        }
    }

    fn posted(&mut self, peer: usize) -> &mut usize {
        if peer == Call::ANY_SOURCE {
            &mut self.open_receives
        } else {
            &mut self.links.entry(peer).or_default().posted
        }
    }

    /// A whole message, or the offer of this number, has come.
    fn arrive(
        &mut self,
        comm: &Comm,
        source: usize,
        envelope: Envelope,
        whole: Option<&[u8]>,
        number: u64,
    ) -> Result<()> {
        if let Some(receive) = self.receives.take_receive(envelope.tag, source) {
            *self.posted(receive.peer) -= 1;
            return self.pair(comm, receive, source, envelope, whole, number);
        }
        let early = match whole {
            Some(data) => {
                let mut copy = Vec::new();
                copy.try_reserve_exact(data.len())
                    .map_err(Error::system("keep a message until it is received"))?;
                copy.extend_from_slice(data);
                Early::Whole(copy)
            }
            None => Early::Offer(number),
        };
        self.early.insert(envelope.tag, source, self.clock, (envelope, early));
        Ok(())
    }

    fn pair(
        &mut self,
        comm: &Comm,
        receive: Exchange,
        source: usize,
        sent: Envelope,
        whole: Option<&[u8]>,
        number: u64,
    ) -> Result<()> {
        let wanted = receive.envelope;
        let difference = if sent.dtype != wanted.dtype {
            Some((
                "type",
                [sent, wanted].map(|envelope| DataType::from_code(envelope.dtype as u32).to_string()),
            ))
        } else {
            (sent.count != wanted.count)
                .then(|| ("count", [sent, wanted].map(|envelope| envelope.count.to_string())))
        };
        let result = match (difference, whole) {
            (Some((name, [sent, wanted])), _) => {
                let (tag, rank) = (receive.envelope.tag, comm.rank);
                let text = format!("{name} is {sent} on rank {source} but {wanted} on rank {rank}");
                Err(error!(Mismatch, "recv with tag {tag}: {text}").blaming(source))
            }
            (None, Some(data)) if data.len() != receive.bytes => Err(garbled(source)),
            (None, Some(data)) if receive.ring.as_ref().is_some_and(|ring| ring.bytes < data.len()) => {
                Err(error!(Unsupported, "a large receive on a device from this very rank has to name it")
                    .blaming(source))
            }
            (None, Some(data)) => {
                // SAFETY: promised to `post`. A send to this rank may come from the very buffer.
                unsafe { std::ptr::copy(data.as_ptr(), receive.data, data.len()) };
                Ok(())
            }
            (None, None) => {
                let link = self.links.entry(source).or_default();
                link.to_accept.push_back(number);
                link.filling.push_back(Exchange { number, peer: source, ..receive });
                return Ok(());
            }
        };
        let result = result.map_err(|error| comm.fail(error));
        comm.finish(Lane::PointToPoint, &receive.outcome, result.clone().map(|()| Some(source)));
        result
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
        let (transport, most) = (&mut *self.transport, message_bytes(comm, peer));
        let Some(link) = self.links.get_mut(&peer) else { return Ok(false) };
        // A piece that goes direct may be half sent, and nothing may come between its halves.
        if let Some(send) = link.streaming.front_mut() {
            let Some((data, len)) = send.piece(most, true) else { return Ok(false) };
            let stamp = Kind::Piece.stamp(send.number);
            let sent = if transport.prefers_direct(peer, len) {
                // SAFETY: promised to `post`; this is repeated until it is sent or the transport is revoked.
                unsafe { transport.send_direct(peer, data, len, stamp) }?
            } else {
                // SAFETY: promised to `post`.
                unsafe { send_copy(transport, peer, stamp, &[], data, len) }?
            };
            send.advance(if sent { len } else { 0 });
            if send.moved == send.bytes {
                link.leaving.extend(link.streaming.pop_front());
            }
            return Ok(sent);
        }
        if let Some(&number) = link.to_accept.front() {
            // SAFETY: there is no data.
            let sent =
                unsafe { send_copy(transport, peer, Kind::Accept.stamp(number), &[], std::ptr::null(), 0) }?;
            return Ok(sent && link.to_accept.pop_front().is_some());
        }
        let Some(send) = link.unsent.front() else { return Ok(false) };
        let whole = send.bytes <= WHOLE_BYTES.min(most - ENVELOPE_BYTES);
        let (kind, len) = if whole { (Kind::Whole, send.bytes) } else { (Kind::Offer, 0) };
        // SAFETY: promised to `post`.
        let sent = unsafe {
            send_copy(
                transport,
                peer,
                kind.stamp(send.number),
                bytemuck::bytes_of(&send.envelope),
                send.data,
                len,
            )
        }?;
        match link.unsent.drain(..usize::from(sent)).next() {
            Some(send) if whole => link.leaving.push(send),
            Some(send) => drop(link.offered.insert(send.number, send)),
            None => {}
        }
        Ok(sent)
    }

    fn receive_one(&mut self, comm: &Comm, peer: usize) -> Result<bool> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(false) };
        let mut expected = None;
        if let Some(receive) = link.filling.front() {
            let Some((data, len)) = receive.piece(message_bytes(comm, peer), false) else { return Ok(false) };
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
            ((Kind::Whole, _), Some((envelope, data))) => self.arrive(comm, peer, envelope, Some(data), 0),
            ((Kind::Offer, number), Some((envelope, _))) => self.arrive(comm, peer, envelope, None, number),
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
        self.transport.revoke();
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

/// Sends `head` and then `len` bytes of `data` as one message, if there is room.
unsafe fn send_copy(
    transport: &mut dyn Transport,
    peer: usize,
    stamp: u64,
    head: &[u8],
    data: *const u8,
    len: usize,
) -> Result<bool> {
    let Some(room) = transport.reserve(peer, head.len() + len)? else { return Ok(false) };
    // SAFETY: the room has that length, and the caller vouches for `data`.
    unsafe {
        kernel::copy(head.as_ptr(), &[room.as_ptr()], head.len(), false);
        kernel::copy(data, &[room.as_ptr().add(head.len())], len, false);
    }
    transport.commit(peer, head.len() + len, stamp).map(|()| true)
}

fn garbled(peer: usize) -> Error {
    error!(Mismatch, "rank {peer} sent a message that fits no send or receive").blaming(peer)
}
