//! One rank's [`Transport`] over the shared endpoint.

use super::{
    Endpoint, Peer, Span,
    header::{HEADER, TransportId},
    queue::{Inbound, Payload, PostedReceive, Queue},
    state::State,
    transfers::Route,
};
use ccl_core::{
    ErrorExt, Result, error,
    transport::{Delivery, DeviceNetwork, MAX_POSTED_RECEIVES, Message, Token, Transport},
};
use std::{
    cell::Cell,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

/// A waiter polls the peer that it waits for all the time, and the others this often.
const POLL_ALL_EVERY: Duration = Duration::from_micros(100);
/// A broken connection is most often a death, which the membership reports sooner and better.
const MEMBERSHIP_HEAD_START: Duration = Duration::from_secs(3);
/// A longer gap between two polls means that the process did not run, and so neither did the membership.
const MAX_GAP: Duration = Duration::from_millis(100);
/// How often a transport that has failed asks for the caller's memory back.
const RECLAIM_PAUSE: Duration = Duration::from_micros(200);

pub struct NetTransport {
    endpoint: Arc<Endpoint>,
    owner: TransportId,
    peers: Arc<[Peer]>,
    /// How many times the usual bytes may be in flight to a peer.
    windows: u32,
    opened: Instant,
    /// For how long the caller has polled a broken way, and when it last did.
    failed_polling: Cell<(Duration, Instant)>,
    /// Whether a message has come or gone since the last poll, so that the caller is not stuck.
    moving: bool,
    /// Whether the network may be behind with what this transport sent.
    sending: bool,
}

impl Endpoint {
    /// The transport of `rank` in a communicator whose ranks live in `peers`. No `id` is ever used again, and
    /// `lane` tells a communicator's transports apart.
    pub fn transport(self: &Arc<Self>, id: u128, lane: u32, rank: usize, peers: Arc<[Peer]>) -> NetTransport {
        let owner = TransportId { communicator: bytemuck::cast(id), lane, rank: rank as u32 };
        NetTransport::new(self.clone(), owner, peers)
    }
}

impl NetTransport {
    fn new(endpoint: Arc<Endpoint>, owner: TransportId, peers: Arc<[Peer]>) -> Self {
        let opened = Instant::now();
        let failed_polling = Cell::new((Duration::ZERO, opened));
        Self { endpoint, owner, peers, windows: 1, opened, failed_polling, moving: false, sending: false }
    }

    /// For a long link. All ranks of the communicator give the same number.
    pub fn with_windows(mut self, windows: u32) -> Self {
        self.windows = windows;
        self
    }

    /// The queue, for counting credit. A message that came before this transport was made may have opened it.
    fn counted_queue<'a>(&self, state: &'a mut State, route: Route) -> &'a mut Queue {
        let queue = state.queue(route);
        queue.set_windows(self.windows, self.endpoint.limits());
        queue
    }

    fn route(&self, rank: usize) -> Route {
        Route { owner: self.owner, rank: rank as u32, peer: self.peers[rank] }
    }

    /// A forked child must leave the endpoint alone: its lock may be held by a thread that is not there.
    fn is_inherited(&self) -> bool {
        self.endpoint.made_in.is_inherited()
    }

    fn count_failed_poll(&self) -> Duration {
        let ((so_far, last), now) = (self.failed_polling.get(), Instant::now());
        let total = so_far + (now - last).min(MAX_GAP);
        self.failed_polling.set((total, now));
        total
    }

    /// Gives `nothing` to a caller that has to wait, unless it would wait for ever.
    fn stuck<T>(&self, state: &mut State, route: Route, nothing: T) -> Result<T> {
        let own = state.queue(route).loss.clone();
        let shared = state.transfers.network.loss(route.peer).filter(|loss| loss.when > self.opened);
        match own.as_ref().or(shared) {
            Some(loss) if self.count_failed_poll() > MEMBERSHIP_HEAD_START => {
                let Route { rank, owner: TransportId { rank: me, .. }, .. } = route;
                let network = self.endpoint.name();
                Err(error!(RankLost, "rank {me} cannot reach rank {rank} over {network}: {}", loss.cause)
                    .blaming(rank as usize))
            }
            _ => Ok(nothing),
        }
    }

    fn has_credit(&self, state: &mut State, route: Route, len: usize) -> Result<bool> {
        if len > self.endpoint.limits().message_bytes {
            return Err(error!(InvalidArgument, "a message of {len} bytes is too long for a network"));
        }
        if !self.counted_queue(state, route).can_send(len) {
            state.poll_all()?;
        }
        if state.queue(route).can_send(len) { Ok(true) } else { self.stuck(state, route, false) }
    }

    /// The length and stamp of the oldest message, once it is at least announced.
    fn announcement(state: &mut State, route: Route) -> Result<Option<(usize, u64)>> {
        if state.queue(route).oldest().is_none() {
            state.stage_from(route.peer)?;
            state.advance(Some(route.peer))?;
        }
        Ok(state.queue(route).oldest().map(|message| (message.len, message.stamp)))
    }

    /// Works on the oldest message's body, which is staged unless its receive has begun.
    fn body(state: &mut State, route: Route) -> Result<Option<&Inbound>> {
        if let Some(&Inbound { payload: Payload::Coming(transfer), .. }) = state.queue(route).oldest() {
            state.stage(transfer)?;
            state.advance(Some(route.peer))?;
        }
        Ok(state.queue(route).oldest())
    }

    /// Drops the oldest message, and tells whether that sent credit.
    fn finish(&self, state: &mut State, route: Route) -> Result<bool> {
        let queue = self.counted_queue(state, route);
        let message =
            queue.release().ok_or_else(|| error!(InvalidUsage, "there is no message to release"))?;
        let owes_credit = queue.owes_credit();
        if let Payload::Staged(buffer) = message.payload {
            state.transfers.recycle([buffer]);
        }
        if owes_credit {
            state.send_credit(route)?;
        }
        Ok(owes_credit)
    }

    fn unsent(&self, state: &State) -> Option<u32> {
        let queues = state.queues.get(&self.owner)?;
        queues.iter().find(|(_, queue)| queue.unsent > 0).map(|(&rank, _)| rank)
    }
}

// SAFETY: rooms and messages lie in memory that it holds until they are committed or released.
unsafe impl Transport for NetTransport {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        if !self.has_credit(&mut state, route, len)? {
            return Ok(None);
        }
        let room = match state.queue(route).room.take() {
            Some(room) if room.capacity() >= len => room,
            too_small => {
                state.transfers.recycle(too_small);
                state.transfers.take_buffer(len)?
            }
        };
        Ok(Some(state.queue(route).room.insert(room).payload()))
    }

    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        let room = state.queue(route).room.take_if(|room| room.capacity() >= len);
        let room = room.ok_or_else(|| error!(InvalidUsage, "no room of {len} bytes was reserved"))?;
        state.send(route, len, stamp, room, None)?;
        self.sending |= state.queue(route).unsent > 0;
        self.moving = true;
        Ok(())
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        if Self::announcement(&mut state, route)?.is_some()
            && let Some(&Inbound { len, stamp, payload: Payload::Staged(ref buffer), .. }) =
                Self::body(&mut state, route)?
        {
            return Ok(Some(Message { data: buffer.payload(), len, stamp }));
        }
        self.stuck(&mut state, route, None)
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.sending |= self.finish(&mut self.endpoint.lock(), self.route(peer))?;
        self.moving = true;
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        if std::mem::take(&mut self.moving) && !self.sending {
            return Ok(None);
        }
        let mut state = self.endpoint.lock();
        if self.sending || state.polled_at.elapsed() >= POLL_ALL_EVERY {
            state.poll_all()?;
        }
        // Credit holds up no call: a network may refuse it for ever once the peer has gone.
        let behind = self.sending.then(|| self.unsent(&state));
        let Some(rank) = behind.flatten().map(|rank| rank as usize) else {
            self.sending = false;
            return Ok(None);
        };
        self.stuck(&mut state, self.route(rank), Some(rank))
    }

    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>> {
        let mut state = self.endpoint.lock();
        state.poll_all()?;
        let Some(queues) = state.queues.get(&self.owner) else { return Ok(None) };
        let mut round = queues.range(first as u32..).chain(queues.range(..first as u32));
        let waiting =
            round.find(|&(&rank, queue)| (rank as usize) < self.peers.len() && queue.oldest().is_some());
        Ok(waiting.map(|(&rank, _)| rank as usize))
    }

    fn cancel(&mut self) {
        if self.is_inherited() {
            return;
        }
        let mut state = self.endpoint.lock();
        state.cancel(self.owner);
        // The process's other communicators go on meanwhile.
        while !state.transfers.reclaim(self.owner) {
            // A failure sticks, and the next caller gets it.
            let _ = state.poll_all();
            drop(state);
            std::thread::sleep(RECLAIM_PAUSE);
            state = self.endpoint.lock();
        }
    }

    fn device_network(&self) -> Option<Arc<dyn DeviceNetwork>> {
        self.endpoint.takes_any_device_memory().then(|| self.endpoint.clone() as _)
    }

    fn prefers_direct(&self, _peer: usize, len: usize) -> bool {
        let limits = self.endpoint.limits();
        limits.direct_from.is_some_and(|from| len >= from) && !limits.is_eager(len)
    }

    unsafe fn post_send(
        &mut self,
        peer: usize,
        data: *const u8,
        len: usize,
        stamp: u64,
    ) -> Result<Option<Token>> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        if !self.has_credit(&mut state, route, len)? {
            return Ok(None);
        }
        let header = state.transfers.take_buffer(0)?;
        let direct = NonNull::new(data.cast_mut()).filter(|_| len > 0);
        let token = state.send(route, len, stamp, header, direct)?;
        self.sending |= state.queue(route).unsent > 0;
        self.moving = true;
        Ok(Some(token))
    }

    fn test_send(&mut self, peer: usize, token: Token) -> Result<bool> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        if state.queue(route).direct_sends.contains(&token) {
            state.advance(Some(route.peer))?;
        }
        if state.queue(route).direct_sends.contains(&token) {
            return self.stuck(&mut state, route, false);
        }
        Ok(true)
    }

    unsafe fn post_receive(
        &mut self,
        peer: usize,
        ahead: usize,
        data: Option<NonNull<u8>>,
        len: usize,
        stamp: u64,
    ) -> Result<()> {
        let limits = self.endpoint.limits();
        // A body that is staged only when it is wanted is still in the cache when it is used.
        if data.is_none() && (limits.preposted_receives == 0 || limits.is_eager(len)) {
            return Ok(());
        }
        if ahead >= MAX_POSTED_RECEIVES || len > self.endpoint.limits().message_bytes {
            return Err(error!(InvalidArgument, "cannot post for {len} bytes, {ahead} messages ahead"));
        }
        self.endpoint.lock().post_receive(self.route(peer), ahead, PostedReceive { data, len, stamp })
    }

    unsafe fn expect(&mut self, peer: usize, data: NonNull<u8>, len: usize, stamp: u64) {
        self.endpoint.lock().queue(self.route(peer)).expected.push(PostedReceive {
            data: Some(data),
            len,
            stamp,
        });
    }

    fn test_receive(&mut self, peer: usize) -> Result<Delivery> {
        let (route, mut state) = (self.route(peer), self.endpoint.lock());
        let posted = state.queue(route).received.front().and_then(|slot| slot.posted);
        let Some(PostedReceive { data: Some(data), len, stamp }) = posted else {
            return Err(error!(InvalidUsage, "no receive was posted for the next message"));
        };
        match Self::announcement(&mut state, route)? {
            None => return self.stuck(&mut state, route, Delivery::Pending),
            Some(found) if found != (len, stamp) => {
                return Ok(Delivery::Unexpected { len: found.0, stamp: found.1 });
            }
            Some(_) => {}
        }
        match Self::body(&mut state, route)?.map(|message| &message.payload) {
            Some(Payload::Delivered) => {}
            Some(Payload::Staged(buffer)) => {
                let staged = buffer.span(HEADER, len);
                // SAFETY: the message is `len` long, and the caller lends as much.
                unsafe { state.transfers.copy(staged, Span { data, len, region: None }) }?;
            }
            _ => return self.stuck(&mut state, route, Delivery::Pending),
        }
        self.sending |= self.finish(&mut state, route)?;
        self.moving = true;
        Ok(Delivery::Done)
    }
}

impl Drop for NetTransport {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.cancel();
            self.endpoint.lock().close(self.owner);
        }
    }
}
