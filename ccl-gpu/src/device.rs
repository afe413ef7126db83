//! What a back end has to do. It knows no collective, no rank and no transport.
//!
//! A [`KernelDevice`] runs a whole call as a kernel on the caller's own queue. A [`StagedDevice`] blocks that queue,
//! while the host does the call's work on a queue of its own. Only the functions that say so may wait for the device.

use crate::kernel::{Combine, Format};
use crate::program::Launch;
use crate::{Allocation, Backend, Handle, Memory, MemoryKind, Place, RawQueue, Streams};
use ccl_core::Result;
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use std::{ffi::c_void, ops::Range, sync::Arc};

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

pub enum Execution {
    Kernels(Arc<dyn KernelDevice>),
    Staged(Arc<dyn StagedDevice>),
}

/// One device in one context.
///
/// # Safety
/// Pinned memory is read and written by the host, and whatever `locate` accepts by the device, so both have to be
/// what their functions say.
pub unsafe trait Device: Send + Sync {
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

    /// Gets the kernel for `format` ready. It may compile, but does not wait for the device.
    fn prepare(&self, format: Format) -> Result<()>;

    /// A new queue of the kind that callers bring.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    fn execution(self: Arc<Self>) -> Execution;
}

/// Runs what is put on it in order.
///
/// # Safety
/// Nothing touches an operand once `finish` has returned.
pub unsafe trait Queue: Send {
    /// The driver's handles.
    fn raw(&self) -> RawQueue;

    /// Starts a copy of at least one byte. At most one end is on the host, and the two do not overlap.
    ///
    /// # Safety
    /// Both ends are valid until the queue has finished.
    unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()>;

    /// Waits for everything on the queue, what others put there through [`raw`](Self::raw) too.
    fn finish(&mut self) -> Result<()>;
}

/// A point on a queue, such as a CUDA event. Only callers' threads may use or drop it.
pub trait Mark: Send {
    /// When the queue passed it, if it has, in nanoseconds of `CLOCK_MONOTONIC`.
    fn time(&self) -> Result<Option<u64>>;
}

/// A device that runs kernels/program.cl.
///
/// # Safety
/// An import is the exported memory, or memory of at least its size.
pub unsafe trait KernelDevice: Device {
    /// How many blocks of the kernel the device runs at once.
    fn resident_blocks(&self) -> usize;

    /// Puts the kernel on the queue, after all earlier work and before all later work.
    ///
    /// # Safety
    /// The device owns the queue, and the launch's memory is valid until it has run.
    unsafe fn launch(&self, queue: RawQueue, launch: &Launch) -> Result<()>;

    /// For a runtime that launches kernels itself: the driver's module, and a kernel of it that nothing else uses.
    fn native_kernel(&self, format: Format) -> Result<[*mut c_void; 2]>;

    /// # Safety
    /// The device owns the queue, which is not capturing.
    unsafe fn mark(&self, queue: RawQueue) -> Result<Box<dyn Mark>>;

    /// `false` only if the driver says that the device with this UUID is out of reach. One that is hidden from this
    /// process may still be in reach, which only trying can tell.
    fn may_reach(&self, uuid: [u8; 16]) -> bool;

    /// Opens the memory of another [`Device::context`] of this process at its own addresses, if that can be.
    fn borrow(&self, _context: usize) -> bool {
        false
    }

    /// `base` is the start of an allocation that can be exported.
    fn export(&self, base: u64) -> Result<Handle>;

    /// Maps an allocation of `bytes` that was exported in another context.
    fn import(&self, handle: Handle, bytes: u64) -> Result<Box<dyn Memory>>;

    /// How a network knows this back end's memory.
    fn interface(&self) -> DeviceInterface;

    /// What a network needs to register a whole allocation of ours.
    fn describe_for_network(&self, base: u64, bytes: usize) -> DeviceMemory;

    /// `None` unless its queues are streams.
    fn streams(self: Arc<Self>) -> Option<Arc<dyn Streams>> {
        None
    }
}

/// A device whose memory no other process can map, and whose kernels cannot wait.
pub trait StagedDevice: Device {
    /// Makes all later work on the caller's queue wait.
    ///
    /// # Safety
    /// This device [`owns`](Device::owns) the queue, and no other thread is using it.
    unsafe fn block(&self, queue: RawQueue) -> Result<Box<dyn StreamBlock>>;

    /// An event with which to block a queue that is not the driver's own, as SYCL's are.
    fn host_event(&self) -> Result<Box<dyn HostEvent>>;

    /// A new queue that runs while callers' queues are blocked. `timed` asks for [`SideQueue::take_span`].
    fn side_queue(&self, timed: bool) -> Result<Box<dyn SideQueue>>;
}

/// A point on the caller's queue that later work cannot pass. Dropping it lets the queue go on, without waiting.
pub trait StreamBlock: Send {
    /// Whether all earlier work of the queue has finished, with its writes visible to other queues.
    fn reached(&mut self) -> Result<bool>;
}

/// An event that the host signals. It is dropped only once no queue has to wait for it any more.
pub trait HostEvent: Send {
    /// The `cl_event`.
    fn raw(&self) -> *mut c_void;

    /// Signals it. Called once.
    fn open(&mut self);
}

/// A queue that can be polled. Each command sees what those before it wrote.
///
/// # Safety
/// Nothing touches an operand once `pending` no longer counts its submission.
pub unsafe trait SideQueue: Queue {
    /// Starts at least one command, without waiting for earlier ones.
    ///
    /// # Safety
    /// Every operand is valid until the submission has finished.
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()>;

    /// How many submissions have yet to finish, with their writes visible to the host and other queues.
    fn pending(&mut self) -> Result<usize>;

    /// On a timed queue, from the first start to the last end of what finished since this was last asked,
    /// by the device's own clock turned into nanoseconds of `CLOCK_MONOTONIC`.
    fn take_span(&mut self) -> Option<Range<u64>>;
}
