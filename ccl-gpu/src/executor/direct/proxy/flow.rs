//! The messages of one of a kernel's channels on one edge of a collective.

use super::ProxiedCollective;
use super::host_end::{HostEnd, RECEIVED, SENT};
use crate::program::compile::Edge;
use crate::program::{Fifo, SLOTS};
use ccl_core::comm::{Comm, Request};
use ccl_core::executor::NarrowedMessage;
use ccl_core::signature::{UserCall, mix};
use ccl_core::{Call, DataType, ErrorExt, Result, error};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// A message that has not been posted.
struct Message {
    bytes: usize,
    narrowed: Option<Arc<NarrowedMessage>>,
}

struct Posted {
    request: Request,
    slot: u64,
    /// For a receive that has yet to be decoded into its slot.
    encoded: Option<(Arc<NarrowedMessage>, Arc<Encoded>)>,
}

/// A narrowed message as it travels. Its request keeps it.
struct Encoded(Vec<AtomicU64>);

impl Encoded {
    fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self((0..bytes.div_ceil(8)).map(|_| AtomicU64::new(0)).collect()))
    }

    fn start(&self) -> *mut u8 {
        self.0.as_ptr().cast_mut().cast()
    }
}

pub struct Flow {
    comm: Arc<Comm>,
    user_call: UserCall,
    /// The communicator's channel that carries it.
    pub host_channel: usize,
    peer: usize,
    sends: bool,
    end: HostEnd,
    slots: u64,
    slot_bytes: usize,
    /// It holds the digest, so the messages of ranks that disagree never meet.
    tag: u64,
    stamp: u32,
    unposted: VecDeque<Message>,
    posted: VecDeque<Posted>,
    /// For alltoallv, the pair's length until it has been posted, and then the call that compares it.
    length: Option<u64>,
    envelope: Option<(Request, Arc<AtomicU64>, u64)>,
    envelope_tag: u64,
}

impl Flow {
    /// # Safety
    /// As for `ProxyRun::new`.
    pub unsafe fn new(
        call: &ProxiedCollective,
        edge: &Edge,
        fifo: &Fifo,
        channel: usize,
        digest: u64,
    ) -> Self {
        let ProxiedCollective { ref comm, user_call, channels, rounds, .. } = *call;
        let mut unposted = VecDeque::new();
        for round in 0..rounds {
            let due = edge.messages.iter().filter(|messages| {
                let turn = round.checked_sub(messages.stage);
                turn.is_some_and(|turn| messages.chunks.contains(&(turn * channels + channel)))
            });
            unposted.extend(due.map(|due| Message { bytes: due.bytes, narrowed: due.narrowed.clone() }));
        }
        Self {
            comm: comm.clone(),
            user_call,
            host_channel: channel % comm.channels_to(edge.peer),
            peer: edge.peer,
            sends: edge.sends,
            // SAFETY: promised to `ProxyRun::new`.
            end: unsafe { HostEnd::new(fifo, channel) },
            slots: fifo.slots + (channel * SLOTS * fifo.slot_bytes) as u64,
            slot_bytes: fifo.slot_bytes,
            tag: mix(mix(digest, channel as u64), edge.salt().into()),
            stamp: digest as u32 ^ edge.salt(),
            unposted,
            posted: VecDeque::new(),
            length: edge.length.filter(|_| channel == 0),
            envelope: None,
            envelope_tag: mix(digest, u64::MAX),
        }
    }

    pub fn bytes_to_post(&self) -> usize {
        self.unposted.iter().map(|message| message.bytes).sum()
    }

    /// Its peer, while a message is under way.
    pub fn awaited(&self) -> Option<usize> {
        let is_under_way = !self.posted.is_empty() || self.envelope.is_some();
        (is_under_way && self.peer != self.comm.rank).then_some(self.peer)
    }

    pub fn has_ended(&self) -> bool {
        self.unposted.is_empty() && self.posted.is_empty() && self.envelope.is_none()
    }

    /// # Safety
    /// The bytes stay valid until the request has ended.
    unsafe fn post(&self, data: *mut u8, bytes: usize, tag: u64) -> Result<Request> {
        let call = match self.sends {
            true => Call::send(data, bytes, DataType::U8, self.peer, tag),
            false => Call::recv(data, bytes, DataType::U8, self.peer, tag),
        };
        // SAFETY: by the caller's promise.
        unsafe { self.comm.post_for(self.user_call, self.host_channel, &call) }
    }

    fn compare_lengths(&mut self) -> Result<()> {
        if let Some(length) = self.length.take() {
            let word = Arc::new(AtomicU64::new(length));
            // SAFETY: the request keeps the word.
            let request = unsafe { self.post(word.as_ptr().cast(), 8, self.envelope_tag) }?;
            request.keep(Box::new(word.clone()));
            self.envelope = Some((request, word, length));
        }
        let Some((request, word, own)) = self.envelope.take_if(|(request, ..)| request.result().is_some())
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

    /// The slot of the next message to post, once the kernel has written it or made room.
    fn next_slot(&self) -> Option<u64> {
        let oldest = self.end.count(if self.sends { RECEIVED } else { SENT });
        let number = oldest.wrapping_add(self.posted.len() as u32);
        let is_due = match self.sends {
            true => self.end.has_arrived(number),
            false => self.end.unread() + self.posted.len() < SLOTS,
        };
        is_due.then(|| self.slots + (number as usize % SLOTS * self.slot_bytes) as u64)
    }

    /// # Safety
    /// The slot is the host's until the request has ended, and is host memory if the message is narrowed.
    unsafe fn post_message(&self, message: Message, slot: u64) -> Result<Posted> {
        let Some(narrowed) = message.narrowed else {
            // SAFETY: by the caller's promise.
            let request = unsafe { self.post(slot as *mut u8, message.bytes, self.tag) }?;
            return Ok(Posted { request, slot, encoded: None });
        };
        let encoded = Encoded::new(narrowed.bytes());
        // SAFETY: the slot holds the message, and the request keeps its encoding.
        let request = unsafe {
            if self.sends {
                narrowed.encode(slot as *const u8, encoded.start());
            }
            self.post(encoded.start(), narrowed.bytes(), self.tag)
        }?;
        request.keep(Box::new(encoded.clone()));
        Ok(Posted { request, slot, encoded: (!self.sends).then_some((narrowed, encoded)) })
    }

    /// Gives how many slots have gone to the kernel. The caller drives the channel.
    pub fn advance(&mut self) -> Result<usize> {
        self.compare_lengths()?;
        while let Some(slot) = self.next_slot()
            && let Some(message) = self.unposted.pop_front()
        {
            // SAFETY: the slot is the host's until it is released or published below.
            self.posted.push_back(unsafe { self.post_message(message, slot) }?);
        }
        let mut returned = 0;
        while let Some(oldest) = self.posted.front()
            && let Some(result) = oldest.request.result()
        {
            result?;
            if let Some((narrowed, encoded)) = &oldest.encoded {
                // SAFETY: the whole encoding has come, and the slot has room for the message.
                unsafe { narrowed.decode(encoded.start(), oldest.slot as *mut u8) };
            }
            self.posted.pop_front();
            if self.sends {
                self.end.release()
            } else {
                self.end.publish(self.stamp)
            }
            returned += 1;
        }
        Ok(returned)
    }
}
