//! The Level Zero back end, for Intel's GPUs.
//!
//! Its shape follows from `ze_api.h` and from Intel's compute-runtime at commit `e37c60bf2a`:
//!
//! - Immediate lists of one engine share a ring. Max has one compute engine by default, on which low priority may
//!   starve. So a call runs on the caller's list, and a list of ours serves only for setting up.
//! - A barrier waits for earlier commands only if it names no event. Such barriers also spare us `IN_ORDER`, which old
//!   loaders reject.
//! - Only a kernel's direct arguments are made resident. Ours reads its addresses from its program, and so asks for
//!   indirect access to all memory.
//! - `zeMemFree` and `zeMemCloseIpcHandle` then wait for every such kernel, so ending a call never needs the driver.
//! - `zeMemGetAllocProperties` ignores the context. A pointer of another one cannot be told apart, and works.
//! - `zeMemGetIpcHandle` keeps the handle's descriptor, and on Xe2 decompresses the memory and waits for its last
//!   use. So memory is exported only while setting up, or while making a window.
//! - `zeMemOpenIpcHandle` uses `pidfd_getfd` unless the descriptor's number was changed. A handle names one buffer
//!   object, and memory on a composite card may have one for each tile.
//! - `zeDeviceCanAccessPeer` and `zeDeviceGetGlobalTimestamps` may run a command and wait for it, so they are asked
//!   only while none of our calls can be waiting.
//! - `zeVirtualMemMap` makes each piece an allocation of its own, so a range is checked piece by piece.
//! - `zeModuleCreate` divides approximately by default, and on Arc fails a whole module for one `f64` instruction. So
//!   we ask for exact division, and build a module for each element format.

mod abi;
#[macro_use]
mod api;
mod clock;
mod discovery;
mod ipc;
mod memory;
mod module;
mod queue;

pub use module::BUILD_FLAGS;

use crate::driver::{Live, find_or_make};
use crate::{Allocation, Device, DeviceInfo, Execution, Handle, KernelDevice, MemoryKind, Place, RawQueue};
use crate::{kernel::Format, program::Launch};
use api::Raw;
use ccl_core::sync::Mutex;
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Result, error};
use discovery::Gpu;
use queue::{Queue, barrier, immediate_list_of};
use std::{
    ffi::c_void,
    sync::{Arc, OnceLock},
};

/// All that is ours in one `ze_context_handle_t`, for one device. The handle outlives it.
struct Context {
    raw: Raw,
    gpu: &'static Gpu,
    /// The devices whose memory this one reaches, itself included. Asked early, as asking may run a copy.
    peers: Vec<&'static Gpu>,
    kernels: [OnceLock<Result<module::Kernel>>; Format::ALL.len()],
}

impl Context {
    fn kernel(&self, format: Format) -> Result<&module::Kernel> {
        self.kernels[format as usize]
            .get_or_init(|| module::Kernel::build(self, format))
            .as_ref()
            .map_err(Clone::clone)
    }
}

/// The context, and its timestamps once a call is traced.
struct LevelZero(Arc<Context>, OnceLock<Result<Arc<clock::Stamps>>>);

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(discovery::listed()?.map(|gpu| gpu.info.clone()).collect())
}

/// A listed device, in a context of our own that lasts as long as the process.
pub(crate) fn open(index: usize) -> Result<Arc<dyn Device>> {
    static CONTEXTS: Mutex<Vec<(Raw, Raw)>> = Mutex::new(Vec::new());
    let gpu =
        discovery::listed()?.nth(index).ok_or_else(|| error!(Device, "Level Zero has no device {index}"))?;
    let mut contexts = CONTEXTS.lock();
    let mut context = contexts.iter().find(|entry| entry.0 == gpu.driver).map_or(Raw::NULL, |entry| entry.1);
    // SAFETY: the handles are the driver's own.
    unsafe {
        if context == Raw::NULL {
            call!(zeContextCreate(gpu.driver, &Default::default(), &mut context))?;
            contexts.push((gpu.driver, context));
        }
        adopt(context.pointer(), gpu.device.pointer())
    }
}

/// The caller's device in the caller's context. Communicators on the same pair share kernels.
///
/// # Safety
/// The handles are null or valid, and the context outlives the result.
pub(crate) unsafe fn adopt(context: *mut c_void, device: *mut c_void) -> Result<Arc<dyn Device>> {
    static LIVE: Live<LevelZero> = Mutex::new(Vec::new());
    let (raw, device, gpus) = (Raw::new(context), Raw::new(device), discovery::all()?);
    let gpu = gpus.iter().find(|gpu| gpu.device == device).filter(|_| raw != Raw::NULL);
    let gpu = gpu.ok_or_else(|| {
        error!(InvalidArgument, "queue: its context is null, or its device is not a Level Zero GPU")
    })?;
    let reaches = |peer: &&Gpu| {
        let mut answer = 0;
        // SAFETY: both devices are of one driver.
        let mut ask = || unsafe { status!(zeDeviceCanAccessPeer(device, peer.device, &mut answer)) };
        peer.device == device || peer.driver == gpu.driver && ask() == abi::SUCCESS && answer != 0
    };
    let context =
        || Context { raw, gpu, peers: gpus.iter().filter(reaches).collect(), kernels: Default::default() };
    let same = |known: &LevelZero| (known.0.raw, known.0.gpu.device) == (raw, device);
    find_or_make(&LIVE, same, || Ok(Arc::new(LevelZero(Arc::new(context()), OnceLock::new()))))
}

// SAFETY: host allocations are reached by the device, and `locate` asks the driver for kind and size.
unsafe impl Device for LevelZero {
    fn info(&self) -> &DeviceInfo {
        &self.0.gpu.info
    }

    fn context(&self) -> usize {
        self.0.raw.pointer() as usize
    }

    unsafe fn owns(&self, queue: RawQueue) -> Result<bool> {
        let ours = (self.0.raw.pointer(), self.0.gpu.device.pointer());
        if !matches!(queue, RawQueue::LevelZero { context, device, .. } if (context, device) == ours) {
            return Ok(false);
        }
        // SAFETY: by the caller's promise.
        unsafe { immediate_list_of(queue) }.map(|_| true)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn crate::Memory>> {
        Ok(Box::new(self.0.allocate(kind, bytes)?))
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        self.0.locate(place, bytes)
    }

    fn prepare(&self, format: Format) -> Result<()> {
        self.0.kernel(format).map(drop)
    }

    fn queue(&self) -> Result<Box<dyn crate::Queue>> {
        Ok(Box::new(Queue::new(&self.0)?))
    }

    fn execution(self: Arc<Self>) -> Execution {
        Execution::Kernels(self)
    }
}

// SAFETY: `open_ipc_handle` checks the size of what it has mapped.
unsafe impl KernelDevice for LevelZero {
    fn resident_blocks(&self) -> usize {
        self.0.gpu.subslices
    }

    unsafe fn launch(&self, queue: RawQueue, launch: &Launch) -> Result<()> {
        let kernel = self.0.kernel(launch.format)?;
        // SAFETY: by the caller's promise. The list may be out of order, hence the barriers.
        unsafe {
            let list = immediate_list_of(queue)?;
            barrier(list, Raw::NULL)?;
            kernel.append(list, launch)?;
            barrier(list, Raw::NULL)
        }
    }

    fn native_kernel(&self, format: Format) -> Result<[*mut c_void; 2]> {
        let kernel = self.0.kernel(format)?;
        Ok([kernel.module.raw.pointer(), kernel.lent.raw.pointer()])
    }

    unsafe fn mark(&self, queue: RawQueue) -> Result<Box<dyn crate::Mark>> {
        let stamps = self.1.get_or_init(|| clock::Stamps::new(&self.0)).as_ref().map_err(Clone::clone)?;
        // SAFETY: by the caller's promise.
        Ok(Box::new(unsafe { stamps.mark(immediate_list_of(queue)?) }?))
    }

    fn may_reach(&self, uuid: [u8; 16]) -> bool {
        let is_visible = discovery::all().is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.info.uuid == uuid));
        !is_visible || self.0.peers.iter().any(|peer| peer.info.uuid == uuid)
    }

    fn interface(&self) -> DeviceInterface {
        DeviceInterface::LevelZero
    }

    /// libfabric exports the dma-buf itself.
    fn describe_for_network(&self, address: u64, bytes: usize) -> DeviceMemory {
        DeviceMemory {
            interface: self.interface(),
            ordinal: self.0.gpu.ordinal,
            address,
            bytes,
            dmabuf: None,
        }
    }

    fn export(&self, base: u64) -> Result<Handle> {
        self.ipc_handle(base)
    }

    fn import(&self, handle: Handle, bytes: u64) -> Result<Box<dyn crate::Memory>> {
        self.open_ipc_handle(handle, bytes)
    }
}
