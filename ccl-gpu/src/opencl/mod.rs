//! OpenCL: the caller's context, queue and buffers. Processes cannot share a `cl_mem`, so data always moves
//! through mapped buffers, and is reduced on the device.

mod api;
mod queue;
mod usm;

use crate::driver::{Live, find_or_make, text};
use crate::kernel::{self, Format, Grid};
use crate::{
    Allocation, Backend, Device, DeviceInfo, Gate, Latch, Memory, MemoryKind, Place, Queue, RawQueue,
};
use api::*;
use ccl_core::{Result, error};
use parking_lot::Mutex;
use queue::{ClGate, ClLatch, ClQueue};
use std::collections::hash_map::{Entry, HashMap};
use std::{ffi::CString, ptr::null, ptr::null_mut, sync::Arc, sync::Weak};

struct Kernel {
    object: Owned,
    grid: Grid,
}

struct ClDevice {
    this: Weak<Self>,
    api: &'static Api,
    id: usize,
    info: DeviceInfo,
    kernels: Mutex<HashMap<Format, Kernel>>,
    context: Owned,
    usm: Option<usm::Usm>,
    /// Whether the context is our own, made for [`open`].
    is_opened: bool,
}

static LIVE: Live<ClDevice> = Mutex::new(Vec::new());

/// `list` is a call that fills an array and gives its length.
fn ids(list: impl FnOnce(u32, *mut Id, *mut u32) -> i32) -> Vec<Id> {
    let (mut ids, mut count) = (vec![null_mut(); 64], 0);
    let status = list(ids.len() as u32, ids.as_mut_ptr(), &mut count);
    ids.truncate(if status == 0 { count as usize } else { 0 });
    ids
}

fn device_ids(api: &Api) -> Result<Vec<Id>> {
    // Some drivers start up inside these calls, and not safely on two threads at once.
    static LISTING: Mutex<()> = Mutex::new(());
    let _alone = LISTING.lock();
    // SAFETY: each call gets the length of its array, and ids that the driver has just given.
    let mut devices: Vec<Id> = unsafe {
        let of = |platform| {
            ids(|room, ids, count| (api.clGetDeviceIDs)(platform, DEVICE_TYPE_ALL, room, ids, count))
        };
        ids(|room, ids, count| (api.clGetPlatformIDs)(room, ids, count)).into_iter().flat_map(of).collect()
    };
    devices.sort_by_key(|&device| is_cpu(api, device));
    if devices.is_empty() {
        return Err(error!(Device, "no OpenCL driver offers a device"));
    }
    Ok(devices)
}

fn is_cpu(api: &Api, device: Id) -> bool {
    // SAFETY: the id is the driver's.
    unsafe { info::<u64>(api.clGetDeviceInfo, device, DEVICE_TYPE) }
        .is_ok_and(|kind| kind & DEVICE_TYPE_CPU != 0)
}

fn describe(api: &Api, device: Id) -> Result<DeviceInfo> {
    // SAFETY: the id is the driver's.
    unsafe {
        Ok(DeviceInfo {
            backend: Backend::OpenCl,
            name: text(&info::<[u8; 1024]>(api.clGetDeviceInfo, device, DEVICE_NAME)?),
            memory: info(api.clGetDeviceInfo, device, DEVICE_GLOBAL_MEM_SIZE)?,
            uuid: info(api.clGetDeviceInfo, device, DEVICE_UUID_KHR).unwrap_or_default(),
        })
    }
}

pub fn devices() -> Result<Vec<DeviceInfo>> {
    let api = api()?;
    device_ids(api)?.into_iter().map(|device| describe(api, device)).collect()
}

pub fn open(index: usize) -> Result<Arc<dyn Device>> {
    let api = api()?;
    let id = device_ids(api)?[index];
    // SAFETY: the id is the driver's.
    let create =
        |status: &mut _| unsafe { (api.clCreateContext)(null(), 1, &id, null(), null_mut(), status) };
    find_or_make(
        &LIVE,
        |device| device.is_opened && device.id == id as usize,
        || {
            ClDevice::new(
                api,
                id,
                Owned::new(api.clReleaseContext, "create an OpenCL context", create)?,
                true,
            )
        },
    )
}

/// The context and the device of a queue.
unsafe fn owners(api: &Api, queue: Id) -> Result<[usize; 2]> {
    if queue.is_null() {
        return Err(error!(InvalidArgument, "queue: the OpenCL queue is null"));
    }
    // SAFETY: the caller vouches for the queue.
    let ask = |name| unsafe { info(api.clGetCommandQueueInfo, queue, name) };
    Ok([ask(QUEUE_CONTEXT)?, ask(QUEUE_DEVICE)?])
}

/// # Safety
/// `queue` is a valid `cl_command_queue`.
pub unsafe fn adopt(queue: Id) -> Result<Arc<dyn Device>> {
    let api = api()?;
    // SAFETY: the caller vouches for the queue.
    let [context, id] = unsafe { owners(api, queue) }?;
    let retain = |status: &mut i32| {
        // SAFETY: the queue keeps its context alive.
        *status = unsafe { (api.clRetainContext)(context as Id) };
        context as Id
    };
    find_or_make(
        &LIVE,
        |device| device.id == id && device.context() == context,
        || {
            ClDevice::new(
                api,
                id as Id,
                Owned::new(api.clReleaseContext, "use the queue's context", retain)?,
                false,
            )
        },
    )
}

impl ClDevice {
    fn new(api: &'static Api, id: Id, context: Owned, is_opened: bool) -> Result<Arc<Self>> {
        let usm = usm::Usm::load(api, id);
        let (info, id, kernels) = (describe(api, id)?, id as usize, Mutex::default());
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            api,
            id,
            info,
            kernels,
            context,
            usm,
            is_opened,
        }))
    }

    fn property<T: bytemuck::Pod>(&self, name: u32) -> Result<T> {
        // SAFETY: the context keeps its device alive.
        unsafe { info(self.api.clGetDeviceInfo, self.id as Id, name) }
    }

    /// Refuses a device whose arithmetic would not give the host's bits.
    fn build_options(&self, format: Format) -> Result<CString> {
        let (needed, property, what) = match format {
            Format::Bytes | Format::Int8 | Format::Int16 | Format::Int32 | Format::Int64 => {
                (0, DEVICE_TYPE, "")
            }
            Format::F64 => (FP_DENORM, DEVICE_DOUBLE_FP_CONFIG, "f64"),
            // Intel's CPU runtime divides with the processor's exact instruction, but does not say so.
            _ if is_cpu(self.api, self.id as Id) => (FP_DENORM, DEVICE_SINGLE_FP_CONFIG, "subnormals"),
            _ => (
                FP_DENORM | FP_CORRECTLY_ROUNDED_DIVIDE_SQRT,
                DEVICE_SINGLE_FP_CONFIG,
                "subnormals or exact division",
            ),
        };
        if self.property::<u64>(property)? & needed != needed {
            return Err(error!(
                Unsupported,
                "{} cannot reduce {}: it has no {what}",
                self.info.name,
                format.name()
            ));
        }
        let exact = if needed > FP_DENORM { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
        Ok(CString::new(format!("-w -DFORMAT_{} {exact}", format.name().to_uppercase())).unwrap_or_default())
    }

    fn build(&self, format: Format) -> Result<Kernel> {
        let (api, id, options) = (self.api, self.id as Id, self.build_options(format)?);
        let (source, length) = (kernel::SOURCE.as_ptr(), kernel::SOURCE.len());
        // SAFETY: the handles are ours, and each array is passed with its length.
        unsafe {
            let create = |status: &mut _| {
                (api.clCreateProgramWithSource)(self.context.id, 1, &source, &length, status)
            };
            let program = Owned::new(api.clReleaseProgram, "load the kernel's source", create)?;
            let status = (api.clBuildProgram)(program.id, 1, &id, options.as_ptr(), null(), null_mut());
            if status != 0 {
                let mut log = vec![0u8; 1 << 16];
                let place = log.as_mut_ptr().cast();
                (api.clGetProgramBuildInfo)(program.id, id, PROGRAM_BUILD_LOG, log.len(), place, null_mut());
                check(status, format_args!("build the {} kernel ({})", format.name(), text(&log)))?;
            }
            let create = |status: &mut _| (api.clCreateKernel)(program.id, kernel::NAME.as_ptr(), status);
            let object = Owned::new(api.clReleaseKernel, "create the kernel", create)?;
            let largest: usize = answer(|size, place| {
                (api.clGetKernelWorkGroupInfo)(object.id, id, KERNEL_WORK_GROUP_SIZE, size, place, null_mut())
            })?;
            let (units, is_cpu) = (self.property::<u32>(DEVICE_MAX_COMPUTE_UNITS)? as usize, is_cpu(api, id));
            let (group_size, most_groups) = if is_cpu { (1, units) } else { (largest.min(256), 8 * units) };
            Ok(Kernel { object, grid: Grid { group_size, most_groups, is_cpu } })
        }
    }

    fn with_kernel<T>(&self, format: Format, action: impl FnOnce(&Kernel) -> Result<T>) -> Result<T> {
        match self.kernels.lock().entry(format) {
            Entry::Occupied(entry) => action(entry.get()),
            Entry::Vacant(entry) => action(entry.insert(self.build(format)?)),
        }
    }
}

struct Buffer {
    object: Owned,
    /// The address of a pinned buffer, and the queue that mapped it.
    mapping: Option<(Place, ClQueue)>,
}

impl Memory for Buffer {
    fn place(&self) -> Place {
        self.mapping.as_ref().map_or(Place::Object(self.object.id, 0), |mapping| mapping.0)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((place, queue)) = &mut self.mapping {
            queue.unmap(self.object.id, place.address() as *mut u8);
        }
    }
}

impl Device for ClDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn context(&self) -> usize {
        self.context.id as usize
    }

    unsafe fn owns(&self, queue: RawQueue) -> Result<bool> {
        let RawQueue::OpenCl(queue) = queue else { return Ok(false) };
        // SAFETY: the caller vouches for the queue.
        Ok(unsafe { owners(self.api, queue) }? == [self.context(), self.id])
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn Memory>> {
        let is_pinned = kind == MemoryKind::Pinned;
        // NVIDIA's driver accepts any size, and looks for the memory only at its first use.
        if bytes as u64 > self.info.memory {
            let DeviceInfo { name, memory, .. } = &self.info;
            return Err(error!(Device, "cannot allocate {bytes} bytes: {name} has {memory} bytes of memory"));
        }
        let flags = MEM_READ_WRITE | if is_pinned { MEM_ALLOC_HOST_PTR } else { 0 };
        // SAFETY: the context is ours.
        let create = |status: &mut _| unsafe {
            (self.api.clCreateBuffer)(self.context.id, flags, bytes, null_mut(), status)
        };
        let object = Owned::new(self.api.clReleaseMemObject, format_args!("allocate {bytes} bytes"), create)?;
        let map = || ClQueue::new(self, false).and_then(|queue| Ok((queue.map(object.id, bytes)?, queue)));
        let mapping = is_pinned.then(map).transpose()?;
        Ok(Box::new(Buffer { object, mapping }))
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        if let (Place::Pointer(address), Some(usm)) = (place, &self.usm) {
            return usm.check(&self.context, address, bytes).map(|()| None);
        }
        let Place::Object(memory, offset) = place else {
            return Err(error!(
                InvalidArgument,
                "OpenCL takes a cl_mem, not the pointer {:#x}",
                place.address()
            ));
        };
        let query = self.api.clGetMemObjectInfo;
        // SAFETY: the caller of the collective vouches for the object.
        let (context, flags, size): (usize, u64, usize) = unsafe {
            if memory.is_null() || info(query, memory, MEM_TYPE) != Ok(MEM_OBJECT_BUFFER) {
                return Err(error!(InvalidArgument, "{memory:?} is not an OpenCL buffer"));
            }
            (
                info(query, memory, MEM_CONTEXT)?,
                info(query, memory, MEM_FLAGS)?,
                info(query, memory, MEM_SIZE)?,
            )
        };
        if context != self.context() {
            Err(error!(InvalidArgument, "the cl_mem belongs to another context than the queue"))
        } else if flags & MEM_HOST_RESTRICTED != 0 {
            Err(error!(InvalidArgument, "the cl_mem has a CL_MEM_HOST_* flag, so it cannot be staged"))
        } else if offset.checked_add(bytes).is_none_or(|end| end > size) {
            Err(error!(
                InvalidArgument,
                "{bytes} bytes from offset {offset} reach past its allocation of {size}"
            ))
        } else {
            Ok(None)
        }
    }

    fn retain(&self, place: Place) -> Option<Box<dyn Memory>> {
        let Place::Object(memory, _) = place else { return None };
        let retain = |status: &mut i32| {
            // SAFETY: `locate` has accepted the object.
            *status = unsafe { (self.api.clRetainMemObject)(memory) };
            memory
        };
        let object = Owned::new(self.api.clReleaseMemObject, "retain a buffer", retain).ok()?;
        Some(Box::new(Buffer { object, mapping: None }))
    }

    fn prepare(&self, format: Format) -> Result<()> {
        self.with_kernel(format, |_| Ok(()))
    }

    unsafe fn hold(&self, queue: RawQueue) -> Result<Box<dyn Gate>> {
        let RawQueue::OpenCl(queue) = queue else {
            return Err(error!(InvalidArgument, "queue: not of OpenCL"));
        };
        // SAFETY: the caller vouches for the queue.
        Ok(Box::new(unsafe { ClGate::new(self, queue) }?))
    }

    fn latch(&self) -> Result<Box<dyn Latch>> {
        Ok(Box::new(ClLatch::new(self)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.side_queue(false)
    }

    fn side_queue(&self, timed: bool) -> Result<Box<dyn Queue>> {
        Ok(Box::new(ClQueue::new(self, timed)?))
    }
}
