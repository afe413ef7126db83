//! A stream block for devices with [`Streams`](crate::Streams). Behind it a few launches of the kernel wait on the
//! caller's own stream, and run the lists that the host writes to pinned memory.
//!
//! Each launch but the last runs one list, so that small calls never spin on the device. The stream resets a
//! relay as it leaves, which lets a captured one run again.

use crate::kernel::Format;
use crate::streams::{self, LEAVE, LIST_FRAME, Lists, Order, RELEASED};
use crate::{Command, Device, Memory, MemoryKind, Place, Queue, RawQueue, StreamBlock};
use ccl_core::Result;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

const MAX_LAUNCHES: usize = 32;

/// The ring of lists that the host keeps ahead of the kernel.
const SLOTS: usize = 16;
const SLOT_WORDS: usize = 120;

/// The words before the lists.
const REACHED: usize = 0;
const OPEN: usize = 1;
const PROGRESS: usize = 2;
const CANCELLED: usize = 3;
/// Set by the host, and cleared as the stream leaves. A captured relay is kept by its recipe instead.
const IN_USE: usize = 4;
const HEAD_WORDS: usize = 16;

const WORDS: usize = HEAD_WORDS + SLOTS * SLOT_WORDS;
const RELAYS_IN_A_BLOCK: usize = 64;

/// A failed call gives its launched lists this long, and then leaves them to be cancelled.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// One relay's pinned memory.
pub struct Cell {
    block: Arc<dyn Memory>,
    index: usize,
}

impl Cell {
    fn place(&self, word: usize) -> Place {
        self.block.place().at(8 * (self.index * WORDS + word))
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the block is pinned memory with room for this cell.
        unsafe { streams::words_at(self.place(0), WORDS) }
    }

    pub fn is_reached(&self) -> bool {
        self.words()[REACHED].load(Acquire) != 0
    }

    /// Lets the stream through now and at every replay.
    pub fn release_for_ever(&self) {
        [CANCELLED, OPEN].into_iter().for_each(|word| _ = self.words()[word].fetch_or(RELEASED, SeqCst));
    }
}

/// Cells are used in turn, and more are made while the oldest is still in use.
#[derive(Default)]
pub struct Relays(VecDeque<Arc<Cell>>);

impl Relays {
    /// Whether no stream will touch a cell any more.
    pub fn is_idle(&self) -> bool {
        self.0.iter().all(|cell| cell.words()[IN_USE].load(Acquire) == 0)
    }

    fn take(&mut self, device: &dyn Device) -> Result<Arc<Cell>> {
        let is_free =
            |cell: &Arc<Cell>| Arc::strong_count(cell) == 1 && cell.words()[IN_USE].load(Acquire) == 0;
        let cell = match self.0.iter().position(is_free).and_then(|free| self.0.remove(free)) {
            Some(cell) => cell,
            None => {
                let block = Arc::<dyn Memory>::from(
                    device.allocate(MemoryKind::Pinned, 8 * WORDS * RELAYS_IN_A_BLOCK)?,
                );
                for index in 0..RELAYS_IN_A_BLOCK {
                    let cell = Cell { block: block.clone(), index };
                    cell.words()[IN_USE].store(0, Relaxed);
                    self.0.push_front(Arc::new(cell));
                }
                return self.take(device);
            }
        };
        cell.words()[..HEAD_WORDS].iter().for_each(|word| word.store(0, Relaxed));
        self.0.push_back(cell.clone());
        Ok(cell)
    }

    /// Puts a relay on the stream, with a launch for each of so many submissions if there are few.
    ///
    /// # Safety
    /// The device has streams and owns the queue, and the format is prepared.
    pub unsafe fn enqueue(
        &mut self,
        device: &dyn Device,
        queue: RawQueue,
        format: Format,
        submissions: usize,
        is_captured: bool,
    ) -> Result<Recipe> {
        let (cell, launches) = (self.take(device)?, submissions.clamp(1, MAX_LAUNCHES));
        let at = |word| cell.place(word).address();
        let (first, words, slots) = (at(HEAD_WORDS), SLOT_WORDS as u32, SLOTS as u32);
        let run = Order::Run(Lists {
            format,
            first,
            words,
            slots,
            progress: at(PROGRESS),
            cancelled: at(CANCELLED),
            bytes: 0,
            mirror: 0,
        });
        let mut orders = vec![Order::raise(at(REACHED))];
        orders.extend((1..=launches as u64).flat_map(|value| [Order::Wait { word: at(OPEN), value }, run]));
        // The host sets `CANCELLED` and then `OPEN` for the last time, and only then may they be reset.
        orders.push(Order::Wait { word: at(OPEN), value: launches as u64 + 1 });
        orders.extend([OPEN, PROGRESS, CANCELLED].map(|word| Order::lower(at(word))));
        orders.push(Order::Write { word: at(IN_USE), value: 0 });
        cell.words()[IN_USE].store((!is_captured).into(), Release);
        // SAFETY: by the caller's promise; a cell is not freed while it is in use.
        unsafe { super::streams_of(device)?.enqueue(queue, &orders) }
            .inspect_err(|_| cell.release_for_ever())?;
        Ok(Recipe { cell, queue, launches })
    }
}

/// A relay that is on a stream, or in a graph.
#[derive(Clone)]
pub struct Recipe {
    pub cell: Arc<Cell>,
    queue: RawQueue,
    launches: usize,
}

impl Recipe {
    /// The stream block for one pass of the stream.
    pub fn block(&self) -> Box<dyn StreamBlock> {
        // Numbers from an earlier pass must not pass for new lists.
        (0..SLOTS).for_each(|slot| self.cell.words()[HEAD_WORDS + slot * SLOT_WORDS].store(0, Relaxed));
        Box::new(Relay {
            recipe: self.clone(),
            unwritten: VecDeque::new(),
            written: 0,
            ends: VecDeque::new(),
        })
    }
}

struct Relay {
    recipe: Recipe,
    /// Lists that have no slot yet.
    unwritten: VecDeque<Vec<u64>>,
    written: u64,
    /// The number of each unfinished submission's last list.
    ends: VecDeque<u64>,
}

impl StreamBlock for Relay {
    fn reached(&mut self) -> Result<bool> {
        Ok(self.recipe.cell.is_reached())
    }

    fn queue(&mut self) -> Option<&mut dyn Queue> {
        Some(self)
    }
}

impl Queue for Relay {
    fn raw(&self) -> RawQueue {
        self.recipe.queue
    }

    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let mut list = Vec::new();
        for command in commands {
            let before = list.len();
            streams::encode(command, &mut list);
            if list.len() + LIST_FRAME > SLOT_WORDS {
                self.unwritten.push_back(list.drain(..before).collect());
            }
        }
        self.unwritten.push_back(list);
        self.ends.push_back(self.written + self.unwritten.len() as u64);
        self.pending().map(drop)
    }

    fn pending(&mut self) -> Result<usize> {
        let (words, launches) = (self.recipe.cell.words(), self.recipe.launches as u64);
        let done = words[PROGRESS].load(Acquire);
        while self.written < done + SLOTS as u64
            && let Some(steps) = self.unwritten.pop_front()
        {
            let slot = &words[HEAD_WORDS + self.written as usize % SLOTS * SLOT_WORDS..][..SLOT_WORDS];
            self.written += 1;
            streams::write_list(slot, self.written, if self.written < launches { LEAVE } else { 0 }, &steps);
            words[OPEN].store(self.written.min(launches), Release);
        }
        while self.ends.front().is_some_and(|&end| end <= done) {
            self.ends.pop_front();
        }
        Ok(self.ends.len())
    }

    fn finish(&mut self) -> Result<()> {
        let start = Instant::now();
        while self.pending()? > 0 && start.elapsed() < DRAIN_TIME {
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let words = self.recipe.cell.words();
        words[REACHED].store(0, Relaxed);
        words[CANCELLED].fetch_or(1, SeqCst);
        words[OPEN].fetch_max(self.recipe.launches as u64 + 1, SeqCst);
    }
}
