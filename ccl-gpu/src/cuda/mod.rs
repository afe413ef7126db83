//! CUDA, through its driver API alone.

mod api;
mod event;
mod stream;

use crate::kernel::{self, Format};
use crate::{Allocation, Backend, Device, DeviceInfo, Handle, Memory, MemoryKind, Place, Queue, RawQueue};
use crate::{Sharing, Streams, driver};
use api::*;
use ccl_core::{Result, error};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock, Weak};
use stream::{BLOCK, Stream};

/// A `CUcontext`, which any thread can enter.
#[derive(Clone, Copy)]
struct Context {
    api: &'static Api,
    id: usize,
}

impl Context {
    /// Runs `work` in this context, also while the thread captures a graph, and leaves the thread as it was.
    fn enter<T>(self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let (api, action, mut mode) = (self.api, "enter the CUDA context", CAPTURE_MODE_RELAXED);
        // SAFETY: these calls only swap settings of this thread.
        unsafe {
            let before: Id = api.get(action, |context| (api.cuCtxGetCurrent)(context))?;
            let differs = before as usize != self.id;
            if differs {
                api.check((api.cuCtxSetCurrent)(self.id as Id), action)?;
            }
            (api.cuThreadExchangeStreamCaptureMode)(&mut mode);
            let result = work(api);
            (api.cuThreadExchangeStreamCaptureMode)(&mut mode);
            if differs {
                (api.cuCtxSetCurrent)(before);
            }
            result
        }
    }

    /// Memory at `place` that `release(key)` gives back.
    fn memory(self, place: Place, release: unsafe extern "C" fn(u64) -> i32, key: u64) -> Box<dyn Memory> {
        Box::new(CudaMemory { context: self, place, release, key })
    }
}

struct CudaMemory {
    context: Context,
    place: Place,
    release: unsafe extern "C" fn(u64) -> i32,
    key: u64,
}

impl Memory for CudaMemory {
    fn place(&self) -> Place {
        self.place
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours and unused. If the context has gone, so has the memory.
        let _ = self.context.enter(|_| Ok(unsafe { (self.release)(self.key) }));
    }
}

#[derive(Clone, Copy)]
struct Kernel {
    module: usize,
    function: usize,
    most_threads: u32,
    /// As many as the device runs at once.
    most_blocks: usize,
}

struct CudaDevice {
    this: Weak<Self>,
    context: Context,
    ordinal: i32,
    info: DeviceInfo,
    kernels: [OnceLock<Result<Kernel>>; Format::ALL.len()],
    clock: Mutex<event::Clock>,
}

fn start() -> Result<&'static Api> {
    let api = api()?;
    // SAFETY: it may be called any number of times.
    api.check(unsafe { (api.cuInit)(0) }, "start CUDA").map(|()| api)
}

fn describe(api: &Api, ordinal: i32) -> Result<DeviceInfo> {
    let action = "query a CUDA device";
    // SAFETY: each call fills a place of the size that it expects.
    unsafe {
        let device = api.get(action, |device| (api.cuDeviceGet)(device, ordinal))?;
        let name: [u8; 256] =
            api.get(action, |name: *mut [u8; 256]| (api.cuDeviceGetName)(name.cast(), 256, device))?;
        Ok(DeviceInfo {
            backend: Backend::Cuda,
            name: driver::text(&name),
            memory: api.get(action, |bytes| (api.cuDeviceTotalMem_v2)(bytes, device))? as u64,
            uuid: api.get(action, |uuid| (api.cuDeviceGetUuid_v2)(uuid, device))?,
        })
    }
}

pub fn devices() -> Result<Vec<DeviceInfo>> {
    let api = start()?;
    // SAFETY: the call only writes the count.
    let count = api.get("count CUDA devices", |count| unsafe { (api.cuDeviceGetCount)(count) })?;
    (0..count).map(|ordinal| describe(api, ordinal)).collect()
}

/// The primary context, which is the runtime API's too. It is kept until the process ends, as there.
pub fn open(index: usize) -> Result<Arc<dyn Device>> {
    let api = start()?;
    // SAFETY: the index is that of a device.
    let retain = |context| unsafe { (api.cuDevicePrimaryCtxRetain)(context, index as i32) };
    device_of(Context { api, id: api.get::<Id>("open the CUDA device", retain)? as usize })
}

/// # Safety
/// The stream is valid.
pub unsafe fn adopt(stream: Id) -> Result<Arc<dyn Device>> {
    let api = start()?;
    // SAFETY: the caller vouches for the stream.
    let find = |context| unsafe { (api.cuStreamGetCtx)(stream, context) };
    device_of(Context { api, id: api.get::<Id>("find the stream's CUDA context", find)? as usize })
}

fn device_of(context: Context) -> Result<Arc<dyn Device>> {
    static LIVE: driver::Live<CudaDevice> = Mutex::new(Vec::new());
    let make = || {
        let ordinal = context.enter(|api| {
            // SAFETY: the call only writes the ordinal.
            api.get("find the context's device", |device| unsafe { (api.cuCtxGetDevice)(device) })
        })?;
        let (info, (kernels, clock)) = (describe(context.api, ordinal)?, Default::default());
        Ok(Arc::new_cyclic(|this| CudaDevice { this: this.clone(), context, ordinal, info, kernels, clock }))
    };
    driver::find_or_make(&LIVE, |device| device.context.id == context.id, make)
}

impl CudaDevice {
    fn kernel(&self, format: Format) -> Result<Kernel> {
        let action = format_args!("load the {} kernel", format.name());
        // SAFETY: the PTX ends in a NUL, and the other handles come from the calls before.
        let load = |api: &Api| unsafe {
            let module: Id =
                api.get(action, |module| (api.cuModuleLoadData)(module, format.ptx().as_ptr()))?;
            let function: Id =
                api.get(action, |found| (api.cuModuleGetFunction)(found, module, kernel::NAME.as_ptr()))?;
            let number =
                |call: &dyn Fn(*mut i32) -> i32| api.get(action, call).map(|number| number.max(1) as usize);
            let most_threads =
                number(&|most| (api.cuFuncGetAttribute)(most, FUNCTION_MAX_THREADS_PER_BLOCK, function))?
                    as u32;
            let units = number(&|units| {
                (api.cuDeviceGetAttribute)(units, DEVICE_MULTIPROCESSOR_COUNT, self.ordinal)
            })?;
            let each = number(&|each| {
                (api.cuOccupancyMaxActiveBlocksPerMultiprocessor)(each, function, BLOCK as i32, 0)
            })?;
            Ok(Kernel {
                module: module as usize,
                function: function as usize,
                most_threads,
                most_blocks: units * each,
            })
        };
        self.kernels[format as usize].get_or_init(|| self.context.enter(load)).clone()
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        for kernel in self.kernels.iter().filter_map(OnceLock::get).flatten() {
            // SAFETY: whoever launched from the module has let go of the device.
            let _ = self.context.enter(|api| Ok(unsafe { (api.cuModuleUnload)(kernel.module as Id) }));
        }
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn context(&self) -> usize {
        self.context.id
    }

    unsafe fn owns(&self, queue: RawQueue) -> Result<bool> {
        let RawQueue::Cuda(stream) = queue else { return Ok(false) };
        let find = |api: &Api| {
            // SAFETY: the caller vouches for the stream. The default streams are those of our context.
            api.get::<Id>("find the stream's CUDA context", |context| unsafe {
                (api.cuStreamGetCtx)(stream, context)
            })
        };
        Ok(self.context.enter(find)? as usize == self.context.id)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: each call only writes the address.
        self.context.enter(|api| unsafe {
            Ok(if kind == MemoryKind::Device {
                let address =
                    api.get(format_args!("allocate {bytes} bytes"), |at| (api.cuMemAlloc_v2)(at, bytes))?;
                self.context.memory(Place::Pointer(address), api.cuMemFree_v2, address)
            } else {
                let address = api.get(format_args!("pin {bytes} bytes"), |at| {
                    (api.cuMemHostAlloc)(at, bytes, HOST_MAPPED)
                })?;
                self.context.memory(Place::Host(address as *mut u8), api.cuMemFreeHost, address)
            })
        })
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        let Place::Pointer(address) = place else {
            return Err(error!(InvalidArgument, "CUDA takes a device pointer, not a cl_mem"));
        };
        let (first, end) = (self.context.api.pointer(address)?, address.saturating_add(bytes as u64));
        if first.memory_type != MEMORY_TYPE_DEVICE && !first.is_managed {
            return Err(error!(InvalidArgument, "{address:#x} is not CUDA device memory"));
        }
        if first.ordinal != self.ordinal && !first.is_managed {
            let (theirs, ours) = (first.ordinal, self.ordinal);
            return Err(error!(
                InvalidArgument,
                "{address:#x} is on CUDA device {theirs}, the stream on {ours}"
            ));
        }
        let past = |left: u64| {
            error!(
                InvalidArgument,
                "{bytes} bytes from {address:#x} reach past its allocation, which has {left} left"
            )
        };
        if end > first.range.end {
            return Err(past(first.range.end - address));
        }
        if first.is_exportable {
            let (base, id) = (first.range.start, first.buffer_id);
            return Ok(Some(Allocation { base, bytes: first.range.end - base, id }));
        }
        // A reservation of virtual memory may be backed piece by piece, and only in part.
        let mut backed = first.mapping_end;
        while backed > address && backed < end {
            let next = self.context.api.pointer(backed)?.mapping_end;
            if next <= backed {
                return Err(past(backed - address));
            }
            backed = next;
        }
        Ok(None)
    }

    fn prepare(&self, format: Format) -> Result<()> {
        self.kernel(format).map(drop)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let device = self.this.upgrade().ok_or_else(|| error!(Device, "the CUDA device is closed"))?;
        Ok(Box::new(Stream::new(device)?))
    }

    fn side_queue(&self, _timed: bool) -> Result<Box<dyn Queue>> {
        self.queue()
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}

impl Sharing for CudaDevice {
    /// A device that `CUDA_VISIBLE_DEVICES` hides may still be in reach, which only the trial can tell.
    fn reaches(&self, uuid: [u8; 16]) -> bool {
        let api = self.context.api;
        let peer = devices().unwrap_or_default().iter().position(|device| device.uuid == uuid);
        peer.is_none_or(|peer| {
            // SAFETY: both ordinals are those of devices.
            let ask = |can| unsafe { (api.cuDeviceCanAccessPeer)(can, self.ordinal, peer as i32) };
            uuid == self.info.uuid || api.get("ask for peer access", ask) == Ok(1)
        })
    }

    fn borrow(&self, context: usize) -> bool {
        // SAFETY: a rank of this process is using that context.
        let status = self.context.enter(|api| Ok(unsafe { (api.cuCtxEnablePeerAccess)(context as Id, 0) }));
        matches!(status, Ok(0 | ERROR_PEER_ACCESS_ALREADY_ENABLED))
    }

    fn export(&self, allocation: Allocation) -> Result<Handle> {
        let mut handle = IpcHandle([0; 64]);
        self.context.enter(|api| {
            // SAFETY: the call only writes the handle.
            api.check(unsafe { (api.cuIpcGetMemHandle)(&mut handle, allocation.base) }, "export memory")
        })?;
        Ok(Handle { bytes: handle.0, descriptor: None })
    }

    fn import(&self, handle: Handle, _bytes: u64) -> Result<Box<dyn Memory>> {
        self.context.enter(|api| {
            // SAFETY: the driver checks the handle.
            let open = |at| unsafe {
                (api.cuIpcOpenMemHandle_v2)(at, IpcHandle(handle.bytes), IPC_LAZY_ENABLE_PEER_ACCESS)
            };
            let address = api.get("map a peer's memory", open)?;
            Ok(self.context.memory(Place::Pointer(address), api.cuIpcCloseMemHandle, address))
        })
    }
}
