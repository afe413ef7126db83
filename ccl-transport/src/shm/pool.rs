//! The slots of a rank's send buffer. The rank writes a message into a slot once, and lends the slot to any number
//! of readers. It is free again when each of them has acknowledged that message.
//!
//! This file knows only numbers of slots and messages, not where they lie.

/// A reader's hold on a slot.
#[derive(Clone, Copy)]
struct Reader {
    slot: u32,
    peer: usize,
    message: u32,
}

pub struct Pool {
    capacity: usize,
    /// For each slot that has ever been taken, how many readers hold it.
    reader_counts: Vec<u32>,
    readers: Vec<Reader>,
    /// The last is taken first, since it is the likeliest to be in a cache.
    free: Vec<u32>,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, reader_counts: Vec::new(), readers: Vec::new(), free: Vec::new() }
    }

    /// A slot to write, or `None` while readers hold all. A new slot costs pages, so it is the last resort.
    ///
    /// `is_released` tells whether a peer has acknowledged a message.
    pub fn take(&mut self, mut is_released: impl FnMut(usize, u32) -> bool) -> Option<u32> {
        if self.free.is_empty() {
            self.readers.retain(|reader| {
                if !is_released(reader.peer, reader.message) {
                    return true;
                }
                let count = &mut self.reader_counts[reader.slot as usize];
                *count -= 1;
                if *count == 0 {
                    self.free.push(reader.slot);
                }
                false
            });
        }
        if self.free.is_empty() && self.reader_counts.len() < self.capacity {
            self.free.push(self.reader_counts.len() as u32);
            self.reader_counts.push(0);
        }
        self.free.pop()
    }

    /// All of a slot's readers are entered before the next `take`.
    #[inline]
    pub fn lend(&mut self, slot: u32, peer: usize, message: u32) {
        self.reader_counts[slot as usize] += 1;
        self.readers.push(Reader { slot, peer, message });
    }

    /// For a slot that was taken, and is not sent after all.
    pub fn give_back(&mut self, slot: u32) {
        self.free.push(slot);
    }
}
