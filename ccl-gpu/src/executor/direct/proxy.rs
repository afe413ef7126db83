//! The host's end of a FIFO in pinned memory. It carries a kernel's messages to and from ranks whose memory the
//! device cannot reach, as the host's own sends and receives. It calls no driver.

use super::control::words_at;
use crate::program::compile::Edge;
use crate::program::{Area, FIFO_BYTES, Fifo, Operand, SLOTS, Step};
use ccl_core::comm::{Comm, OwnedCall, Request, Ring};
use ccl_core::signature::mix;
use ccl_core::{Call, Collective, DataType, ErrorExt, Result, error};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// Words of a FIFO's end, as in the kernel.
const CREDIT: usize = 8;
const SENT: usize = 16;
const RECEIVED: usize = 17;

/// One channel of a FIFO, from the host's side. The numbers of messages wrap.
#[derive(Clone, Copy)]
struct HostEnd {
    own: &'static [AtomicU64],
    kernel: &'static [AtomicU64],
}

impl HostEnd {
    /// # Safety
    /// Both ends are pinned memory that outlives the result.
    unsafe fn new(fifo: &Fifo, channel: usize) -> Self {
        // SAFETY: by the caller's promise.
        let end = |start: u64| unsafe { words_at(start + (channel * FIFO_BYTES) as u64, FIFO_BYTES / 8) };
        Self { own: end(fifo.theirs), kernel: end(fifo.own) }
    }

    fn count(self, word: usize) -> u32 {
        self.own[word].load(Acquire) as u32
    }

    fn has_arrived(self, number: u32) -> bool {
        self.count(number as usize % SLOTS) == number.wrapping_add(1)
    }

    /// Gives the slot of the oldest message back to the kernel.
    fn release(self) {
        let count = self.count(RECEIVED).wrapping_add(1).into();
        self.own[RECEIVED].store(count, Relaxed);
        self.kernel[CREDIT].store(count, Release);
    }

    /// How many of our messages the kernel has yet to take.
    fn unread(self) -> usize {
        self.count(SENT).wrapping_sub(self.count(CREDIT)) as usize
    }

    fn publish(self, stamp: u32) {
        let number = self.count(SENT);
        let count = u64::from(number.wrapping_add(1));
        self.own[SENT].store(count, Relaxed);
        self.kernel[number as usize % SLOTS].store(u64::from(stamp) << 32 | count, Release);
    }
}

/// The step by which a kernel waits until the proxy has sent everything, so that its memory is free for the next call.
pub fn await_proxy(fifo: usize, stage: usize, block: usize) -> Step {
    let token = Operand::new(Area::Message { fifo, salt: 0, length: 0 }, 0);
    Step { stage, channels: block..block + 1, ..Step::copy(vec![token], Vec::new(), 0) }
}

/// What the proxy does for one call, each time that it runs.
pub enum Proxy {
    Collective {
        comm: Arc<Comm>,
        edges: Vec<(Edge, Fifo)>,
        channels: usize,
        rounds: usize,
        token: Fifo,
    },
    /// Each with its place in its group.
    Transfers(Vec<(usize, ProxiedTransfer)>),
}

/// A send or receive that is a single message of the host's, so it is matched by tag and its other end may be anywhere.
#[derive(Clone)]
pub struct ProxiedTransfer {
    pub comm: Arc<Comm>,
    pub call: OwnedCall,
    pub fifo: Fifo,
}

/// One pass of a call through the proxy.
pub struct ProxyRun {
    flows: Vec<Flow>,
    /// Told once all flows have ended.
    token: Option<(HostEnd, u32)>,
    transfers: Vec<RunningTransfer>,
}

impl ProxyRun {
    /// # Safety
    /// The call's kernel has begun. Its FIFOs outlive this, and the host's calls that it posts.
    pub unsafe fn new(proxy: &Proxy, digest: u64) -> Self {
        let mut run = Self { flows: Vec::new(), token: None, transfers: Vec::new() };
        match proxy {
            Proxy::Collective { comm, edges, channels, rounds, token } => {
                for (edge, fifo) in edges {
                    // SAFETY: by the caller's promise.
                    let flow =
                        |channel| unsafe { Flow::new(comm, edge, fifo, channel, *channels, *rounds, digest) };
                    run.flows.extend((0..*channels).map(flow).filter(|flow| !flow.lengths.is_empty()));
                }
                // SAFETY: by the caller's promise.
                run.token = Some((unsafe { HostEnd::new(token, 0) }, digest as u32));
            }
            Proxy::Transfers(transfers) => {
                // SAFETY: by the caller's promise.
                run.transfers
                    .extend(transfers.iter().map(|(place, it)| unsafe { RunningTransfer::new(*place, it) }));
            }
        }
        run
    }

    /// Says whether anything moved.
    pub fn advance(&mut self) -> Result<bool> {
        let mut has_moved = false;
        for flow in &mut self.flows {
            has_moved |= flow.advance()?;
        }
        self.flows.retain(|flow| !flow.has_ended());
        if let Some((end, stamp)) = self.token.take_if(|_| self.flows.is_empty()) {
            end.publish(stamp);
            has_moved = true;
        }
        // Messages with one tag are matched in the order in which they are posted.
        let mut may_post = true;
        for transfer in &mut self.transfers {
            has_moved |= transfer.advance(may_post)?;
            may_post &= transfer.request.is_some();
        }
        Ok(has_moved)
    }

    /// A rank with which a collective has a message under way.
    pub fn awaited(&self) -> Option<usize> {
        self.flows
            .iter()
            .find(|flow| !flow.requests.is_empty() || flow.envelope.is_some())
            .map(|flow| flow.peer)
    }

    /// For the receive at this place of its group, the rank that sent.
    pub fn source(&self, place: usize) -> Option<usize> {
        self.transfers.iter().find(|transfer| transfer.place == place)?.request.as_ref()?.result()?.ok()?
    }
}

/// The messages of one channel on one edge of a collective.
struct Flow {
    comm: Arc<Comm>,
    peer: usize,
    sends: bool,
    end: HostEnd,
    slots: u64,
    slot_bytes: usize,
    /// It holds the digest, so the messages of ranks that disagree never meet.
    tag: u64,
    stamp: u32,
    /// Of the messages that have not been posted.
    lengths: VecDeque<usize>,
    requests: VecDeque<Request>,
    /// For alltoallv, the pair's length until it has been posted, and then the call that compares it.
    length: Option<u64>,
    envelope: Option<(Request, Arc<AtomicU64>, u64)>,
    envelope_tag: u64,
}

impl Flow {
    unsafe fn new(
        comm: &Arc<Comm>,
        edge: &Edge,
        fifo: &Fifo,
        channel: usize,
        channels: usize,
        rounds: usize,
        digest: u64,
    ) -> Self {
        let mut lengths = VecDeque::new();
        for round in 0..rounds {
            let due = edge.messages.iter().filter(|messages| {
                let turn = round.checked_sub(messages.stage);
                turn.is_some_and(|turn| messages.chunks.contains(&(turn * channels + channel)))
            });
            lengths.extend(due.map(|messages| messages.bytes));
        }
        Self {
            comm: comm.clone(),
            peer: edge.peer,
            sends: edge.sends,
            // SAFETY: promised to `ProxyRun::new`.
            end: unsafe { HostEnd::new(fifo, channel) },
            slots: fifo.slots + (channel * SLOTS * fifo.slot_bytes) as u64,
            slot_bytes: fifo.slot_bytes,
            tag: mix(mix(digest, channel as u64), edge.salt().into()),
            stamp: digest as u32 ^ edge.salt(),
            lengths,
            requests: VecDeque::new(),
            length: edge.length.filter(|_| channel == 0),
            envelope: None,
            envelope_tag: mix(digest, u64::MAX),
        }
    }

    fn has_ended(&self) -> bool {
        self.lengths.is_empty() && self.requests.is_empty() && self.envelope.is_none()
    }

    /// # Safety
    /// The bytes stay valid until the request has ended.
    unsafe fn post(&self, data: *mut u8, bytes: usize, tag: u64) -> Result<Request> {
        let call = match self.sends {
            true => Call::send(data, bytes, DataType::U8, self.peer, tag),
            false => Call::recv(data, bytes, DataType::U8, self.peer, tag),
        };
        // SAFETY: by the caller's promise.
        unsafe { self.comm.post_untraced(&call) }
    }

    fn compare_lengths(&mut self) -> Result<()> {
        if let Some(length) = self.length.take() {
            let word = Arc::new(AtomicU64::new(length));
            // SAFETY: the request keeps the word.
            let request = unsafe { self.post(word.as_ptr().cast(), 8, self.envelope_tag) }?;
            request.keep(Box::new(word.clone()));
            self.envelope = Some((request, word, length));
        }
        let Some((request, word, own)) = self.envelope.take_if(|(request, ..)| request.test().is_some())
        else {
            return Ok(());
        };
        request.wait()?;
        let (theirs, peer, rank) = (word.load(Acquire), self.peer, self.comm.rank);
        if theirs != own {
            let error =
                error!(Mismatch, "rank {peer} sends {theirs} bytes to rank {rank}, which expects {own}");
            return Err(error.blaming(peer));
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<bool> {
        self.compare_lengths()?;
        let before = (self.lengths.len(), self.requests.len());
        while let Some(&bytes) = self.lengths.front() {
            let number = self
                .end
                .count(if self.sends { RECEIVED } else { SENT })
                .wrapping_add(self.requests.len() as u32);
            let is_due = if self.sends {
                self.end.has_arrived(number)
            } else {
                self.end.unread() + self.requests.len() < SLOTS
            };
            if !is_due {
                break;
            }
            let slot = self.slots as usize + number as usize % SLOTS * self.slot_bytes;
            // SAFETY: the slot is the host's until it is released or published below.
            self.requests.push_back(unsafe { self.post(slot as *mut u8, bytes, self.tag) }?);
            self.lengths.pop_front();
        }
        while let Some(result) = self.requests.front().and_then(Request::test) {
            result?;
            self.requests.pop_front();
            if self.sends { self.end.release() } else { self.end.publish(self.stamp) }
        }
        Ok(before != (self.lengths.len(), self.requests.len()))
    }
}

struct RunningTransfer {
    place: usize,
    transfer: ProxiedTransfer,
    end: HostEnd,
    bytes: usize,
    chunks: usize,
    /// For a message that is longer than the FIFO's slots together.
    ring: Option<Arc<Ring>>,
    request: Option<Request>,
    /// Chunks that the kernel has written or read, and those that the host has sent or received.
    by_kernel: usize,
    by_host: usize,
}

impl RunningTransfer {
    unsafe fn new(place: usize, transfer: &ProxiedTransfer) -> Self {
        let call = transfer.call.get();
        let (bytes, slot_bytes) = (call.count * call.dtype.size(), transfer.fifo.slot_bytes);
        Self {
            place,
            transfer: transfer.clone(),
            // SAFETY: promised to `ProxyRun::new`.
            end: unsafe { HostEnd::new(&transfer.fifo, 0) },
            bytes,
            chunks: bytes.div_ceil(slot_bytes).max(1),
            ring: (bytes > SLOTS * slot_bytes).then(|| Ring::new(SLOTS * slot_bytes)),
            request: None,
            by_kernel: 0,
            by_host: 0,
        }
    }

    fn advance(&mut self, may_post: bool) -> Result<bool> {
        if self.by_host == self.chunks {
            return Ok(false);
        }
        let before = (self.by_kernel, self.by_host, self.request.is_some());
        let ProxiedTransfer { comm, call, fifo } = &self.transfer;
        let mut call = call.get();
        let sends = call.collective == Collective::Send;
        if sends {
            let next = |taken: usize| self.end.count(RECEIVED).wrapping_add((taken - self.by_host) as u32);
            while self.by_kernel < self.chunks && self.end.has_arrived(next(self.by_kernel)) {
                self.by_kernel += 1;
            }
        } else {
            self.by_kernel = self.by_host - self.end.unread();
        }
        if let Some(ring) = &self.ring {
            ring.set_ready(self.bytes.min(self.by_kernel * fifo.slot_bytes));
        }
        let has_data = !sends || self.ring.is_some() || self.by_kernel == self.chunks;
        if self.request.is_none() && may_post && has_data {
            (call.input, call.output) = (fifo.slots as *const u8, fifo.slots as *mut u8);
            // SAFETY: the slots are this transfer's, and the kernel stays until the request has ended.
            self.request = Some(unsafe { comm.post(&call, self.ring.clone()) }?);
        }
        let moved = match self.request.as_ref().and_then(Request::test).transpose()? {
            Some(_) => self.chunks,
            None => self.ring.as_ref().map_or(0, |ring| ring.moved() / fifo.slot_bytes).min(self.chunks - 1),
        };
        while self.by_host < moved {
            self.by_host += 1;
            if sends { self.end.release() } else { self.end.publish(0) }
        }
        if sends && self.by_host == self.chunks {
            self.end.publish(0);
        }
        Ok(before != (self.by_kernel, self.by_host, self.request.is_some()))
    }
}
