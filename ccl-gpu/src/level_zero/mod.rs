//! The Level Zero back end, for Intel's GPUs.

mod abi;
#[macro_use]
mod api;
mod block;
mod clock;
mod discovery;
mod engines;
mod event;
mod ipc;
mod list;
mod memory;
mod module;
mod queue;
mod replay;

pub use module::BUILD_FLAGS;

use crate::driver::{Live, find_or_make};
use crate::{Allocation, Device, DeviceInfo, MemoryKind, Place, RawQueue, Sharing, kernel::Format};
use api::Raw;
use ccl_core::{Result, error};
use discovery::Gpu;
use parking_lot::Mutex;
use queue::{Purpose, Queue};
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
    /// The compute engine of side queues, once it has been tried.
    side: Mutex<Option<engines::Engine>>,
    gates: block::Gates,
    events: event::Events,
    releaser: memory::Releaser,
    kernels: [OnceLock<Result<module::Kernel>>; Format::ALL.len()],
    /// Present once a queue is timed.
    clock: Mutex<Option<clock::Clock>>,
}

impl Context {
    /// Without a clock a trace lacks the device's times, which is no reason to fail a call.
    fn read_clock(&self) {
        let clock = clock::Clock::read(self).ok();
        *self.clock.lock() = clock;
    }

    fn kernel(&self, format: Format) -> Result<&module::Kernel> {
        self.kernels[format as usize]
            .get_or_init(|| module::Kernel::build(self, format))
            .as_ref()
            .map_err(Clone::clone)
    }
}

struct LevelZero(Arc<Context>);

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

/// The caller's device in the caller's context. Communicators on the same pair share kernels and events.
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
    let context = || Context {
        raw,
        gpu,
        peers: gpus.iter().filter(reaches).collect(),
        side: Mutex::default(),
        gates: Default::default(),
        events: event::Events::new(raw),
        releaser: Default::default(),
        kernels: Default::default(),
        clock: Mutex::default(),
    };
    let same = |known: &LevelZero| (known.0.raw, known.0.gpu.device) == (raw, device);
    find_or_make(&LIVE, same, || Ok(Arc::new(LevelZero(Arc::new(context())))))
}

impl Device for LevelZero {
    fn info(&self) -> &DeviceInfo {
        &self.0.gpu.info
    }

    fn context(&self) -> usize {
        self.0.raw.pointer() as usize
    }

    unsafe fn owns(&self, queue: RawQueue) -> Result<bool> {
        let ours = (self.0.raw.pointer(), self.0.gpu.device.pointer());
        Ok(matches!(queue, RawQueue::LevelZero { context, device, .. } if (context, device) == ours))
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn crate::Memory>> {
        Ok(Box::new(self.0.allocate(kind, bytes)?))
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        self.0.locate(place, bytes)
    }

    fn prepare(&self, format: Format) -> Result<()> {
        if self.0.clock.lock().is_some_and(|clock| clock.is_old()) && !self.0.gates.any_closed() {
            self.0.read_clock();
        }
        self.0.kernel(format).map(drop)
    }

    unsafe fn hold(&self, queue: RawQueue) -> Result<Box<dyn crate::StreamBlock>> {
        let RawQueue::LevelZero { list, .. } = queue else {
            return Err(error!(InvalidArgument, "queue: it is of {}, not of Level Zero", queue.backend()));
        };
        // SAFETY: by this function's contract.
        Ok(Box::new(unsafe { block::StreamBlock::new(&self.0, Raw::new(list)) }?))
    }

    fn host_event(&self) -> Result<Box<dyn crate::HostEvent>> {
        Ok(Box::new(block::HostEvent::new(&self.0)?))
    }

    fn queue(&self) -> Result<Box<dyn crate::Queue>> {
        Ok(Box::new(Queue::new(&self.0, Purpose::Caller)?))
    }

    fn side_queue(&self, timed: bool) -> Result<Box<dyn crate::Queue>> {
        if timed && self.0.clock.lock().is_none() {
            self.0.read_clock();
        }
        Ok(Box::new(Queue::new(&self.0, if timed { Purpose::TimedSide } else { Purpose::Side })?))
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}
