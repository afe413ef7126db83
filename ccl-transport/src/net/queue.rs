//! The order and the flow control of messages between two ranks.

use super::{Limits, Loss, Peer, Port, pool::Buffer};
use ccl_core::transport::QUEUE_DEPTH;
use std::{collections::VecDeque, ptr::NonNull};

/// What the longest message costs. Even an empty one costs a credit, so that no rank runs further ahead of its peer
/// than its flight recorder remembers.
const MAX_COST: u32 = 8;
/// The receiver returns credit with its own messages, and by itself only once it owes half of this. The other
/// half keeps the promise of [`QUEUE_DEPTH`].
pub const WINDOW: u32 = 2 * QUEUE_DEPTH as u32 * MAX_COST;

/// Where a message's payload is.
pub enum Payload {
    /// Announced or on its way, in this transfer.
    Coming(usize),
    Staged(Buffer),
    /// In the caller's memory.
    Delivered,
    Lost,
}

pub struct Inbound {
    pub len: usize,
    pub stamp: u64,
    pub payload: Payload,
    /// Until its header has come: the tag with which its body is being received.
    pub predicted_tag: Option<u32>,
}

/// What the caller has said that a message will be, and where it wants it.
#[derive(Clone, Copy)]
pub struct PostedReceive {
    pub data: Option<NonNull<u8>>,
    pub len: usize,
    pub stamp: u64,
}

/// The place of one message in the order.
#[derive(Default)]
pub struct Slot {
    pub message: Option<Inbound>,
    pub posted: Option<PostedReceive>,
}

/// Both directions between one of this process's ranks and one other rank. All counters wrap.
#[derive(Default)]
pub struct Queue {
    pub peer: Peer,
    /// What `reserve` lent.
    pub room: Option<Buffer>,
    /// Messages that the network has yet to finish sending. One that failed counts for ever.
    pub unsent: u32,
    /// The sequence numbers of those that are read from the caller's memory.
    pub direct_sends: Vec<u32>,
    /// The first tag of this queue's [block](super::tags) in each direction, if it has one.
    pub own_tags: Option<u32>,
    pub peer_tags: Option<u32>,
    /// Where the last body from the peer went.
    pub last_port: Port,
    /// Whether the last receive that was posted is for device memory.
    pub receives_on_device: bool,
    /// That of the last header.
    pub last_stamp: Option<u64>,
    pub loss: Option<Loss>,
    /// The bytes that one credit stands for.
    credit_bytes: u32,
    sent: u32,
    spent: u32,
    refunded: u32,
    /// From the oldest message that has not been released, with gaps where one was overtaken.
    pub received: VecDeque<Slot>,
    /// Receives for messages that are known by their stamp, and not by their place.
    pub expected: Vec<PostedReceive>,
    /// The sequence number of the oldest.
    pub released: u32,
    earned: u32,
    reported: u32,
}

impl Queue {
    pub fn new(peer: Peer, limits: &Limits) -> Self {
        Self { peer, credit_bytes: limits.message_bytes as u32 / MAX_COST, ..Self::default() }
    }

    /// Has a credit stand for so many times its usual bytes. Both ends must do the same before they count any.
    pub fn set_windows(&mut self, windows: u32, limits: &Limits) {
        self.credit_bytes = windows * (limits.message_bytes as u32 / MAX_COST);
    }

    fn cost(&self, len: usize) -> u32 {
        len.saturating_sub(1) as u32 / self.credit_bytes + 1
    }

    pub fn can_send(&self, len: usize) -> bool {
        self.spent.wrapping_sub(self.refunded) + self.cost(len) <= WINDOW
    }

    /// Pays for the next message and gives its sequence number.
    pub fn spend(&mut self, len: usize) -> u32 {
        self.spent = self.spent.wrapping_add(self.cost(len));
        self.sent = self.sent.wrapping_add(1);
        self.sent.wrapping_sub(1)
    }

    pub fn refund(&mut self, credit: u32) {
        if credit.wrapping_sub(self.refunded) <= self.spent.wrapping_sub(self.refunded) {
            self.refunded = credit;
        }
    }

    pub fn owes_credit(&self) -> bool {
        self.earned.wrapping_sub(self.reported) >= WINDOW / 2
    }

    /// Whether the peer may come to owe so much for what was sent.
    pub fn is_ahead(&self) -> bool {
        self.spent.wrapping_sub(self.refunded) >= WINDOW / 2
    }

    /// The credit to put in the next header.
    pub fn report(&mut self) -> u32 {
        self.reported = self.earned;
        self.earned
    }

    /// The place of a message, unless no sender that keeps the rules could have given it this number.
    pub fn slot(&mut self, sequence: u32) -> Option<&mut Slot> {
        let place = sequence.wrapping_sub(self.released) as usize;
        if (self.received.len()..WINDOW as usize).contains(&place) {
            self.received.resize_with(place + 1, Slot::default);
        }
        self.received.get_mut(place)
    }

    /// The oldest message, once its header has come.
    pub fn oldest(&self) -> Option<&Inbound> {
        self.received.front()?.message.as_ref().filter(|message| message.predicted_tag.is_none())
    }

    /// Takes the oldest message, if it is all there.
    pub fn release(&mut self) -> Option<Inbound> {
        self.oldest().filter(|oldest| matches!(oldest.payload, Payload::Staged(_) | Payload::Delivered))?;
        let oldest = self.received.pop_front()?.message?;
        self.released = self.released.wrapping_add(1);
        self.earned = self.earned.wrapping_add(self.cost(oldest.len));
        Some(oldest)
    }

    pub fn into_buffers(self) -> impl Iterator<Item = Buffer> {
        let staged = self.received.into_iter().filter_map(|slot| match slot.message?.payload {
            Payload::Staged(buffer) => Some(buffer),
            _ => None,
        });
        staged.chain(self.room)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    #[test]
    fn withheld_credit_never_takes_the_promised_depth() {
        let near_wrap = u32::MAX - 1000;
        let start = || Queue {
            credit_bytes: 100,
            sent: near_wrap,
            spent: near_wrap,
            refunded: near_wrap,
            released: near_wrap,
            earned: near_wrap,
            reported: near_wrap,
            ..Queue::default()
        };
        let (mut sender, mut receiver, mut random) = (start(), start(), SmallRng::seed_from_u64(1));
        for _ in 0..100_000 {
            let len = [0, 1, 101, 100 * MAX_COST as usize][random.random_range(0..4)];
            assert!(sender.can_send(len) || receiver.received.len() >= QUEUE_DEPTH);
            if sender.can_send(len) && random.random_bool(0.5) {
                let message = Inbound { len, stamp: 0, payload: Payload::Delivered, predicted_tag: None };
                assert!(receiver.slot(sender.spend(len)).unwrap().message.replace(message).is_none());
            } else if receiver.release().is_some() && receiver.owes_credit() {
                let stale = receiver.reported;
                sender.refund(receiver.report());
                sender.refund(stale);
            }
        }
    }
}
