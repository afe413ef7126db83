//! What a back end has to do. It knows no collective, no rank and no transport.
//!
//! A call puts a [`StreamBlock`] on the caller's queue and returns. Once the queue has reached the stream block, the executor
//! does the call's work on a side [`Queue`], and opens the stream block when that has finished or the call has failed.
//! Any thread may make any of these calls, and only those that say so may wait for the device.

use crate::{Backend, RawQueue, Streams, kernel::Combine, kernel::Format};
use ccl_core::{Result, error};
use std::{ffi::c_void, ops::Range, os::fd::OwnedFd};

/// A device, as `ccl info` lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The back end that drives it.
    pub backend: Backend,
    /// The name that its driver gives.
    pub name: String,
    /// Bytes of memory.
    pub memory: u64,
    /// The same in every process that sees this device or chunk; zeros if the driver has none.
    pub uuid: [u8; 16],
}

/// The first byte of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Device memory that has an address.
    Pointer(u64),
    /// A `cl_mem` and an offset in bytes.
    Object(*mut c_void, usize),
    /// Host memory. In a call it is always [`MemoryKind::Pinned`], and only ever one end of a copy.
    Host(*mut u8),
}

// SAFETY: a place is a name for memory; whoever submits it vouches for the access.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

impl Place {
    /// The place that is `bytes` further on.
    pub fn at(self, bytes: usize) -> Self {
        match self {
            Self::Pointer(address) => Self::Pointer(address + bytes as u64),
            Self::Object(memory, offset) => Self::Object(memory, offset + bytes),
            Self::Host(address) => Self::Host(address.wrapping_add(bytes)),
        }
    }

    /// The address, or the offset in an object.
    pub fn address(self) -> u64 {
        match self {
            Self::Pointer(address) => address,
            Self::Object(_, offset) => offset as u64,
            Self::Host(address) => address as u64,
        }
    }
}

/// A piece of device work. None is empty, and no operand needs any alignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Command {
    /// At most one end is on the host, and the two do not overlap.
    Copy { from: Place, to: Place, bytes: usize },
    /// One launch of the kernel, on device memory alone.
    Combine(Combine),
}

impl Command {
    /// `None` if there is nothing to move.
    pub(crate) fn copy(from: Place, to: Place, bytes: usize) -> Option<Self> {
        (from != to && bytes > 0).then_some(Self::Copy { from, to, bytes })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// On the device, aligned to 64 bytes, and exportable if anything is.
    Device,
    /// On the host, where the device's copies reach it directly. Its place is a [`Place::Host`].
    Pinned,
}

/// An allocation or an imported mapping, given back on drop. Nothing unfinished uses it by then.
pub trait Memory: Send + Sync {
    fn place(&self) -> Place;
}

/// A whole allocation of the caller's. Two that are equal are the same memory, even after a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub base: u64,
    pub bytes: u64,
    pub id: u64,
}

/// What lets another process map an allocation.
#[derive(Debug)]
pub struct Handle {
    pub bytes: [u8; 64],
    /// The executor carries it over a Unix socket, so the importer gets one with another number.
    pub descriptor: Option<OwnedFd>,
}

/// One device in one context.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Equal for two devices of this process if their queues and memory can be mixed: the context's handle.
    fn context(&self) -> usize;

    /// Whether a call on `queue` is for this device and context. Asked at every call.
    ///
    /// # Safety
    /// The queue's handles are valid.
    unsafe fn owns(&self, queue: RawQueue) -> Result<bool>;

    /// `bytes` is not 0. A lack of memory is an error that says so.
    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Checks a caller's buffer of at least one byte: memory of the wrong kind or a range past its end is an
    /// `InvalidArgument`. Gives its allocation if it lies in a single one that can be exported.
    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>>;

    /// Keeps a caller's buffer alive, where its owner may release it while a call is queued.
    fn retain(&self, _place: Place) -> Option<Box<dyn Memory>> {
        None
    }

    /// Gets the kernel for `format` ready, on the caller's thread and before the stream block. It may wait.
    fn prepare(&self, format: Format) -> Result<()>;

    /// Makes all later work on the caller's queue wait for the stream block. Not asked of a device with [`Streams`].
    ///
    /// # Safety
    /// This device [`owns`](Self::owns) the queue, and no other thread is using it.
    unsafe fn hold(&self, _queue: RawQueue) -> Result<Box<dyn StreamBlock>> {
        Err(error!(Unsupported, "{} has no gates", self.info().backend))
    }

    /// An event with which to build a stream block on a queue that is not the driver's own, as SYCL's are.
    fn host_event(&self) -> Result<Box<dyn HostEvent>> {
        Err(error!(Unsupported, "{} has no events that the host signals", self.info().backend))
    }

    /// A new queue of the kind that callers bring, for programs that have none.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// A new queue that runs while callers' queues stand at stream blocks. `timed` asks for [`Queue::take_span`].
    fn side_queue(&self, timed: bool) -> Result<Box<dyn Queue>>;

    /// `None` if the back end cannot share memory between processes.
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }

    /// `None` if the caller's queues cannot wait for words in host memory.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }
}

/// Access to other ranks' memory. The executor caches mappings, and tries each peer before it trusts it.
pub trait Sharing: Send + Sync {
    /// Whether kernels here may use memory of the device with this UUID, which may be unknown, or this one.
    fn reaches(&self, uuid: [u8; 16]) -> bool;

    /// Opens the memory of another [`Device::context`] of this process at its own addresses, if that can be.
    fn borrow(&self, _context: usize) -> bool {
        false
    }

    fn export(&self, allocation: Allocation) -> Result<Handle>;

    /// Maps the base of an allocation of `bytes` that was exported in another context.
    fn import(&self, handle: Handle, bytes: u64) -> Result<Box<dyn Memory>>;
}

/// A point on the caller's queue that later work cannot pass. Dropping the stream block opens it, without waiting.
pub trait StreamBlock: Send {
    /// Whether all earlier work of the queue has finished, with its writes visible to other queues and peers.
    fn reached(&mut self) -> Result<bool>;

    /// Where a held queue would block a side queue, the stream block brings the queue for this call's work.
    fn queue(&mut self) -> Option<&mut dyn Queue> {
        None
    }
}

/// An event that the host signals. It is dropped only once no queue has to wait for it any more.
pub trait HostEvent: Send {
    /// The `ze_event_handle_t` or `cl_event`.
    fn raw(&self) -> *mut c_void;

    /// Signals it. Called once.
    fn open(&mut self);
}

/// Runs commands one after the other, each seeing what those before it wrote.
pub trait Queue: Send {
    /// The driver's handles.
    fn raw(&self) -> RawQueue;

    /// Starts at least one command, without waiting for earlier ones.
    ///
    /// # Safety
    /// Every operand is valid until the submission has finished.
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()>;

    /// How many submissions have yet to finish, with their writes visible to the host, other queues and peers.
    fn pending(&mut self) -> Result<usize>;

    /// Waits for everything on the queue, what others put there through [`raw`](Self::raw) too.
    fn finish(&mut self) -> Result<()>;

    /// On a timed queue, from the first start to the last end of what finished since this was last asked,
    /// by the device's own clock turned into nanoseconds of `CLOCK_MONOTONIC`.
    fn take_span(&mut self) -> Option<Range<u64>> {
        None
    }
}
