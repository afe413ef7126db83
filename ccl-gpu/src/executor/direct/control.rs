//! The words through which the host and a communicator's kernels talk.

use crate::executor::failure::Holder;
use crate::streams::RELEASED;
use crate::{KernelDevice, Memory, MemoryKind, Place, Streams};
use ccl_core::Result;
use ccl_core::sync::Mutex;
use ccl_transport::shm::{Mapping, memory_file};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};

/// Collectives share two statuses, and each group of sends and receives that is queued or captured has its own.
pub const MAX_STATUSES: usize = 4096;
const STATUS_WORDS: usize = 16;

/// The first words, before the statuses.
const CANCELLED: usize = 0;
const IS_RELEASED: usize = 1;
const HOLDING: usize = 2;

/// On the device: the word that a failed kernel sets, and then two counters for each status.
pub const DEVICE_BYTES: usize = 8 + 8 * MAX_STATUSES;

/// A peer rings all of a lane's doorbells, and each stream waits for one of them.
pub const DOORBELLS: usize = 4;
const DOORBELL_PAGE_BYTES: usize = 4096;

/// The two sets of FIFOs between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Collectives,
    Transfers,
}

/// Words of host memory that a device reads and writes too.
///
/// # Safety
/// `address` is aligned to 8 bytes, and `count` words from there are valid for `'a`.
pub unsafe fn words_at<'a>(address: u64, count: usize) -> &'a [AtomicU64] {
    // SAFETY: the caller vouches for the memory, and any bits are a word.
    unsafe { std::slice::from_raw_parts(address as *const AtomicU64, count) }
}

/// Host memory that several processes map, and whose start each has pinned for its device.
pub struct SharedPage {
    /// Dropped before the mapping.
    pinned: Box<dyn Memory>,
    mapping: Mapping,
    bytes: usize,
}

impl SharedPage {
    pub fn map(streams: &dyn Streams, file: &OwnedFd, bytes: usize, pinned_bytes: usize) -> Result<Self> {
        let mapping = Mapping::new(file, bytes)?;
        mapping.reserve(0..bytes)?;
        // SAFETY: the page keeps the mapping for longer than the registration.
        let pinned = unsafe { streams.register(mapping.at(0).as_ptr(), pinned_bytes) }?;
        Ok(Self { pinned, mapping, bytes })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is that long, and starts a page.
        unsafe { words_at(self.mapping.at(0).as_ptr() as u64, self.bytes / 8) }
    }

    /// A pinned word's address on the device.
    pub fn address(&self, word: usize) -> u64 {
        self.pinned.place().at(8 * word).address()
    }
}

/// Processes that share a GPU take turns on it, so a kernel must not wait there for another's. It leaves, and its
/// stream waits for a doorbell, which whoever next signals that rank rings.
pub struct Doorbells(SharedPage);

impl Doorbells {
    pub fn map(streams: &dyn Streams, file: &OwnedFd) -> Result<Self> {
        SharedPage::map(streams, file, DOORBELL_PAGE_BYTES, DOORBELL_PAGE_BYTES).map(Self)
    }

    /// That of the lane's first.
    pub fn address(&self, lane: Lane) -> u64 {
        self.0.address(lane as usize * DOORBELLS)
    }
}

pub struct Control {
    pinned: Box<dyn Memory>,
    pub on_device: Box<dyn Memory>,
    free_statuses: Mutex<Vec<usize>>,
    last_number: AtomicU64,
    doorbells: OnceLock<Result<(Doorbells, OwnedFd)>>,
}

impl Control {
    /// The caller has yet to clear the words on the device.
    pub fn new(device: &dyn KernelDevice) -> Result<Arc<Self>> {
        let control = Self {
            pinned: device.allocate(MemoryKind::Pinned, 8 * STATUS_WORDS * (1 + MAX_STATUSES))?,
            on_device: device.allocate(MemoryKind::Device, DEVICE_BYTES)?,
            free_statuses: Mutex::new((0..MAX_STATUSES).rev().collect()),
            last_number: AtomicU64::new(0),
            doorbells: OnceLock::new(),
        };
        control.words().iter().for_each(|word| word.store(0, Relaxed));
        Ok(Arc::new(control))
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the allocation is pinned memory of that size.
        unsafe { words_at(self.pinned.place().address(), STATUS_WORDS * (1 + MAX_STATUSES)) }
    }

    pub fn place(&self) -> Place {
        self.pinned.place()
    }

    /// Calls are numbered from 1, in the order in which they are made.
    pub fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    pub fn take_status(self: &Arc<Self>) -> Option<Arc<Status>> {
        let status = Status { control: self.clone(), index: self.free_statuses.lock().pop()? };
        // `Finished` only rises, since a queue may still be waiting for an earlier call's number.
        status.words()[1..].iter().for_each(|word| word.store(0, Relaxed));
        Some(Arc::new(status))
    }

    /// This rank's doorbells, and the file by which a peer maps them.
    pub fn doorbells(&self, streams: &dyn Streams) -> Result<&(Doorbells, OwnedFd)> {
        let make = || {
            let file = memory_file(DOORBELL_PAGE_BYTES)?;
            Ok((Doorbells::map(streams, &file)?, file))
        };
        self.doorbells.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    fn set_doorbells(&self, bits: u64) {
        if let Some(Ok((doorbells, _))) = self.doorbells.get() {
            doorbells.0.words()[..2 * DOORBELLS].iter().for_each(|word| _ = word.fetch_or(bits, SeqCst));
        }
    }

    /// Has every suspended call look at its FIFOs again.
    pub fn ring(&self) {
        self.set_doorbells(1);
    }

    /// Fails every call that has to wait, now or later.
    pub fn cancel(&self) {
        self.words()[CANCELLED].store(1, SeqCst);
        self.set_doorbells(RELEASED);
    }

    pub fn is_cancelled(&self) -> bool {
        self.words()[CANCELLED].load(Acquire) != 0
    }

    pub fn is_released(&self) -> bool {
        self.words()[IS_RELEASED].load(Acquire) != 0
    }

    /// For a failed call that the host holds in the place of a kernel.
    pub fn note_holding(&self) {
        self.words()[HOLDING].store(1, Release);
    }
}

impl Holder for Control {
    fn is_holding(&self) -> bool {
        self.words()[HOLDING].load(Acquire) != 0
    }

    fn release(&self) {
        self.words()[IS_RELEASED].store(1, SeqCst);
    }
}

/// The words of a [`Status`].
#[derive(Clone, Copy)]
pub enum Word {
    /// The number of the last call that has left the device, and of the first that has failed.
    Finished,
    Failed,
    /// The number of a call that has begun, until the host takes it.
    Entered,
    /// These two hold a FIFO's name plus one.
    Waiting,
    Refused,
    /// Of the message that was refused, and of the one that was expected.
    TheirLength,
    OwnLength,
    Stamps,
    /// Set as a replay ends, until the host takes it.
    Replayed,
    /// On a shared GPU, the number of the captured call that the stream is in.
    Replaying,
    /// Set by a test that has found no signal.
    Missed,
}

/// Where the kernel reports on calls that run one after the other.
pub struct Status {
    pub control: Arc<Control>,
    index: usize,
}

impl Status {
    fn words(&self) -> &[AtomicU64] {
        &self.control.words()[STATUS_WORDS * (1 + self.index)..][..STATUS_WORDS]
    }

    pub fn word(&self, word: Word) -> &AtomicU64 {
        &self.words()[word as usize]
    }

    pub fn load(&self, word: Word) -> u64 {
        self.word(word).load(Acquire)
    }

    /// Reads a word and clears it.
    pub fn take(&self, word: Word) -> u64 {
        if self.load(word) == 0 { 0 } else { self.word(word).swap(0, AcqRel) }
    }

    pub fn address(&self, word: Word) -> u64 {
        self.word(word).as_ptr() as u64
    }

    pub fn counter(&self) -> u64 {
        self.control.on_device.place().at(8 + 8 * self.index).address()
    }

    /// Whether the call of this number has left the device, for better or worse.
    pub fn has_finished(&self, number: u64) -> bool {
        self.load(Word::Finished) >= number
    }

    /// Whether a test that has succeeded has taken a signal.
    pub fn has_found_signal(&self) -> bool {
        self.load(Word::Missed) == 0
    }

    pub fn has_succeeded(&self, number: u64) -> bool {
        self.has_finished(number) && !(1..=number).contains(&self.load(Word::Failed))
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        self.control.free_statuses.lock().push(self.index);
    }
}
