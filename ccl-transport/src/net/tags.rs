//! The tags of bodies.
//!
//! Most come from one counter for each peer. Where receives can be preposted, the upper half of the tags is
//! instead given out to queues in *blocks*, in which a message's tag follows from its sequence number. A receiver
//! that has seen one header of such a queue knows the tags of all later bodies. Flow control keeps a tag from being
//! used again while its message is open, and no block is given out twice.

use super::{Limits, queue::WINDOW};

/// The tags that have been given out for one peer.
#[derive(Default)]
pub struct Tags {
    last: u32,
    blocks: u32,
}

impl Tags {
    /// The first tag of a body. `block` is that of its queue, which gets one here if it can.
    pub fn next(&mut self, limits: &Limits, block: &mut Option<u32>, sequence: u32, pieces: u32) -> u32 {
        let (counted, block_len) = (limits.max_counted_tag(), WINDOW * limits.max_pieces());
        if block.is_none() && self.blocks < (limits.max_tag - counted) / block_len {
            *block = Some(counted + 1 + self.blocks * block_len);
            self.blocks += 1;
        }
        if let Some(block) = block.filter(|_| pieces <= limits.max_pieces()) {
            return limits.tag_in_block(block, sequence);
        }
        let first = if counted - self.last < pieces { 1 } else { self.last + 1 };
        self.last = first + (pieces - 1);
        first
    }
}

impl Limits {
    fn max_pieces(&self) -> u32 {
        self.pieces(self.message_bytes)
    }

    fn max_counted_tag(&self) -> u32 {
        if self.preposted_receives > 0 { self.max_tag / 2 } else { self.max_tag }
    }

    pub(super) fn tag_in_block(&self, block: u32, sequence: u32) -> u32 {
        block + sequence % WINDOW * self.max_pieces()
    }

    /// The block that a message's tag lies in, if any.
    pub(super) fn block_of(&self, tag: u32, sequence: u32) -> Option<u32> {
        let block = tag.checked_sub(self.tag_in_block(0, sequence))?;
        let last = block.checked_add(WINDOW * self.max_pieces() - 1)?;
        (block > self.max_counted_tag() && last <= self.max_tag).then_some(block)
    }
}
