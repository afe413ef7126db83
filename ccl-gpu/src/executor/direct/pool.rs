//! Small blocks of pinned memory, each with a twin on the device. A block that is dropped calls no driver.

use super::control::words_at;
use crate::{KernelDevice, Memory, MemoryKind};
use ccl_core::Result;
use ccl_core::sync::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, atomic::AtomicU64};

const MIN_WORDS: usize = 128;
const PAGE_WORDS: usize = 32 << 10;

/// The addresses of the free blocks of each size.
type FreeLists = Mutex<HashMap<usize, Vec<[u64; 2]>>>;

pub struct Block {
    pub pinned: u64,
    pub on_device: u64,
    words: usize,
    free: Arc<FreeLists>,
}

impl Block {
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the pool's pages are kept for as long as any call, and so any block, is in use.
        unsafe { words_at(self.pinned, self.words) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.free.lock().entry(self.words).or_default().push([self.pinned, self.on_device]);
    }
}

#[derive(Default)]
pub struct Pool {
    pages: Mutex<Vec<[Box<dyn Memory>; 2]>>,
    free: Arc<FreeLists>,
}

impl Pool {
    pub fn take(&self, device: &dyn KernelDevice, words: usize) -> Result<Block> {
        let words = words.next_power_of_two().max(MIN_WORDS);
        loop {
            if let Some([pinned, on_device]) = self.free.lock().entry(words).or_default().pop() {
                return Ok(Block { pinned, on_device, words, free: self.free.clone() });
            }
            let bytes = 8 * words.max(PAGE_WORDS);
            let page =
                [device.allocate(MemoryKind::Pinned, bytes)?, device.allocate(MemoryKind::Device, bytes)?];
            let block_at = |offset| page.each_ref().map(|half| half.place().at(offset).address());
            self.free.lock().entry(words).or_default().extend((0..bytes).step_by(8 * words).map(block_at));
            self.pages.lock().push(page);
        }
    }
}
