//! CUDA, through its driver API alone.

mod api;
pub mod current;
mod event;
mod filler;
mod graph;
mod memory;
mod module;
mod stream;

use crate::kernel::Format;
use crate::{Allocation, Backend, Device, DeviceInfo, Memory, MemoryKind, Place, Queue, RawQueue};
use crate::{Execution, Handle, KernelDevice, Mark, Streams, driver, program::Launch};
use api::*;
use ccl_core::sync::Mutex;
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Result, error};
use std::{ffi::c_void, sync::Arc};
use stream::Stream;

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
}

struct CudaDevice {
    context: Context,
    ordinal: i32,
    info: DeviceInfo,
    multiprocessors: usize,
    /// One for each format.
    kernels: Vec<module::Kernel>,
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

/// The PCI address of the GPU that this thread works on, if the program has begun to use CUDA. It starts no driver.
pub fn pci_address_in_use() -> Option<String> {
    // SAFETY: only a library that is loaded already is opened.
    unsafe { libloading::os::unix::Library::open(Some("libcuda.so.1"), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }
        .ok()?;
    let (api, action) = (api().ok()?, "find the GPU in use");
    // SAFETY: each call fills a place of the size that it expects. The first fails unless a context is current.
    let address: [u8; 32] = unsafe {
        let device = api.get(action, |device| (api.cuCtxGetDevice)(device)).ok()?;
        api.get(action, |text: *mut [u8; 32]| (api.cuDeviceGetPCIBusId)(text.cast(), 32, device)).ok()?
    };
    Some(driver::text(&address).to_lowercase())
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
    device_of(Context { api, id: unsafe { api.context_of(stream) }? as usize })
}

fn device_of(context: Context) -> Result<Arc<dyn Device>> {
    static LIVE: driver::Live<CudaDevice> = Mutex::new(Vec::new());
    let make = || {
        let (api, action) = (context.api, "query the context's device");
        // SAFETY: each call only writes a number.
        let ordinal = context.enter(|_| api.get(action, |device| unsafe { (api.cuCtxGetDevice)(device) }))?;
        // SAFETY: as above.
        let count =
            |count| unsafe { (api.cuDeviceGetAttribute)(count, DEVICE_MULTIPROCESSOR_COUNT, ordinal) };
        Ok(Arc::new(CudaDevice {
            context,
            ordinal,
            info: describe(api, ordinal)?,
            multiprocessors: api.get(action, count)?.max(1) as usize,
            kernels: module::load_all(context)?,
            clock: Mutex::default(),
        }))
    };
    driver::find_or_make(&LIVE, |device| device.context.id == context.id, make)
}

// SAFETY: pinned memory is mapped for the device, and `locate` asks the driver for kind and size.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn context(&self) -> usize {
        self.context.id
    }

    unsafe fn owns(&self, queue: RawQueue) -> Result<bool> {
        let RawQueue::Cuda(stream) = queue else { return Ok(false) };
        // SAFETY: the caller vouches for the stream.
        Ok(self.context.enter(|api| unsafe { api.context_of(stream) })? as usize == self.context.id)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn Memory>> {
        self.context.allocate(kind, bytes)
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        let Place::Pointer(address) = place else {
            return Err(error!(InvalidArgument, "CUDA takes a device pointer, not a cl_mem"));
        };
        memory::locate(self.context, self.ordinal, address, bytes)
    }

    fn prepare(&self, _format: Format) -> Result<()> {
        Ok(())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Stream::new(self.context)?))
    }

    fn execution(self: Arc<Self>) -> Execution {
        Execution::Kernels(self)
    }
}

// SAFETY: an IPC handle maps the whole allocation.
unsafe impl KernelDevice for CudaDevice {
    fn resident_blocks(&self) -> usize {
        self.multiprocessors
    }

    unsafe fn launch(&self, queue: RawQueue, launch: &Launch) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.kernels[launch.format as usize].launch(stream_of(queue)?, launch) }
    }

    fn native_kernel(&self, _format: Format) -> Result<[*mut c_void; 2]> {
        Err(error!(Unsupported, "a CUDA call takes a stream, and no other runtime's queue"))
    }

    unsafe fn mark(&self, queue: RawQueue) -> Result<Box<dyn Mark>> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.clock.lock().mark(self.context, stream_of(queue)?) }
    }

    fn may_reach(&self, uuid: [u8; 16]) -> bool {
        self.has_peer_access(uuid)
    }

    fn borrow(&self, context: usize) -> bool {
        self.enable_peer_access(context)
    }

    fn export(&self, base: u64) -> Result<Handle> {
        self.ipc_handle(base)
    }

    fn import(&self, handle: Handle, _bytes: u64) -> Result<Box<dyn Memory>> {
        self.open_ipc_handle(handle)
    }

    fn interface(&self) -> DeviceInterface {
        DeviceInterface::Cuda
    }

    fn describe_for_network(&self, address: u64, bytes: usize) -> DeviceMemory {
        let dmabuf = self.dmabuf(address, bytes).ok();
        DeviceMemory { interface: self.interface(), ordinal: self.ordinal as u32, address, bytes, dmabuf }
    }

    fn streams(self: Arc<Self>) -> Option<Arc<dyn Streams>> {
        Some(self)
    }
}
