//! What CUDA's streams can do beyond running kernels: wait for and write words without taking a turn on the GPU, and
//! record graphs.
//!
//! A waiting stream may block any other of its context, and a thread that frees memory holds the driver's lock until
//! all streams have drained. So a thread that has to let a stream go on only ever writes memory, or uses a
//! [`Filler`].

use crate::{Memory, Place, RawQueue};
use ccl_core::Result;

/// Set by the host in the high half of a word, it ends all waits on it, whatever is written to the low half.
pub(crate) const RELEASED: u64 = 1 << 60;

/// Addresses are the device's own.
#[derive(Clone, Copy, Debug)]
pub enum StreamOp {
    /// Waits until the word is at least `value`, which is below `RELEASED`.
    Wait { word: u64, value: u64 },
    /// Writes the word, once all earlier work is visible everywhere.
    Write { word: u64, value: u64 },
    /// The same for the low half of the word.
    WriteLow { word: u64, value: u32 },
    /// Between two places on the device.
    Copy { from: u64, to: u64, bytes: usize },
}

/// Orders the calls of one lane against each other, whether they are queued, captured or replayed.
pub trait GraphOrder: Send {
    /// Makes the stream wait for the lane's calls so far; in a graph, for those before each replay.
    ///
    /// # Safety
    /// The device owns the queue.
    unsafe fn before_call(&mut self, queue: RawQueue) -> Result<()>;

    /// # Safety
    /// As above.
    unsafe fn after_call(&mut self, queue: RawQueue) -> Result<()>;

    /// Whether all calls and replays so far have finished.
    fn is_idle(&self) -> bool;
}

/// Writes device memory while the program's streams wait, whatever they have queued and whichever of its threads is
/// inside the driver.
pub trait Filler: Send {
    /// Sets the bytes to `value`, and waits for that.
    ///
    /// # Safety
    /// They are device memory that nothing else uses meanwhile.
    unsafe fn fill(&mut self, place: Place, bytes: usize, value: u8) -> Result<()>;
}

pub trait Streams: Send + Sync {
    /// Pins a mapping that processes share. The place is its address on the device.
    ///
    /// # Safety
    /// The mapping outlives the result.
    unsafe fn register(&self, host: *mut u8, bytes: usize) -> Result<Box<dyn Memory>>;

    /// # Safety
    /// The device owns the queue, and the memory is valid until the operations have run.
    unsafe fn enqueue(&self, queue: RawQueue, operations: &[StreamOp]) -> Result<()>;

    /// Starts a copy from pinned memory by a copy engine, which a stream that only waits does not hold up.
    ///
    /// # Safety
    /// As for `enqueue`.
    unsafe fn upload(&self, queue: RawQueue, from: Place, to: Place, bytes: usize) -> Result<()>;

    /// Whether the queue is recording a graph, to be run any number of times.
    ///
    /// # Safety
    /// The device owns the queue.
    unsafe fn is_capturing(&self, queue: RawQueue) -> Result<bool>;

    /// Keeps `owned` until the graph and all that were made from it are destroyed. Its drop must not call the driver.
    ///
    /// # Safety
    /// The device owns the queue, which is capturing.
    unsafe fn keep_with_graph(&self, queue: RawQueue, owned: Box<dyn Send>) -> Result<()>;

    /// It takes a while and much memory, so it is made only when it is needed.
    fn filler(&self) -> Box<dyn Filler>;

    fn graph_order(&self) -> Result<Box<dyn GraphOrder>>;
}
