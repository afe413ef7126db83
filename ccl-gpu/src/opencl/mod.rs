//! OpenCL: the caller's context, queue and buffers. Processes cannot share a `cl_mem`, so data always moves
//! through mapped buffers, and is reduced on the device.

mod api;
mod event;
mod memory;
mod program;
mod queue;
mod usm;

pub use program::OPERANDS;

use crate::driver::{Live, find_or_make, text};
use crate::kernel::Format;
use crate::{
    Allocation, Backend, Device, DeviceInfo, HostEvent, Memory, MemoryKind, Place, Queue, RawQueue,
    StreamBlock,
};
use crate::{Execution, SideQueue, StagedDevice};
use api::*;
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use event::{ClHostEvent, ClStreamBlock};
use memory::Buffer;
use program::Kernel;
use queue::ClQueue;
use std::{collections::HashMap, ptr::null, ptr::null_mut, sync::Arc, sync::Weak};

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
    let make = || {
        let context = Owned::new(api.clReleaseContext, "create an OpenCL context", create)?;
        ClDevice::new(api, id, context, true)
    };
    find_or_make(&LIVE, |device| device.is_opened && device.id == id as usize, make)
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
    let make = || {
        let action = "use the queue's context";
        // SAFETY: the queue keeps its context alive.
        let context =
            unsafe { Owned::retain(context as Id, api.clRetainContext, api.clReleaseContext, action) }?;
        ClDevice::new(api, id as Id, context, false)
    };
    find_or_make(&LIVE, |device| device.id == id && device.context() == context, make)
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
}

// SAFETY: pinned memory is a mapped buffer, and `locate` asks the driver for kind and size.
unsafe impl Device for ClDevice {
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
        Ok(Box::new(Buffer::new(self, kind, bytes)?))
    }

    fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        let checked = match (place, &self.usm) {
            (Place::Object(object, offset), _) => memory::check_object(self, object, offset, bytes),
            (Place::Pointer(address), Some(usm)) => usm.check(&self.context, address, bytes),
            _ => {
                Err(error!(InvalidArgument, "OpenCL takes a cl_mem, not the pointer {:#x}", place.address()))
            }
        };
        checked.map(|()| None)
    }

    fn retain(&self, place: Place) -> Option<Box<dyn Memory>> {
        let Place::Object(object, _) = place else { return None };
        // SAFETY: `locate` has accepted the object.
        Some(Box::new(unsafe { Buffer::retain(self.api, object) }.ok()?))
    }

    fn prepare(&self, format: Format) -> Result<()> {
        self.with_kernel(format, |_| Ok(()))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(ClQueue::new(self, false)?))
    }

    fn execution(self: Arc<Self>) -> Execution {
        Execution::Staged(self)
    }
}

impl StagedDevice for ClDevice {
    unsafe fn block(&self, queue: RawQueue) -> Result<Box<dyn StreamBlock>> {
        let RawQueue::OpenCl(queue) = queue else {
            return Err(error!(InvalidArgument, "queue: not of OpenCL"));
        };
        // SAFETY: the caller vouches for the queue.
        Ok(Box::new(unsafe { ClStreamBlock::new(self, queue) }?))
    }

    fn host_event(&self) -> Result<Box<dyn HostEvent>> {
        Ok(Box::new(ClHostEvent::new(self)?))
    }

    fn side_queue(&self, timed: bool) -> Result<Box<dyn SideQueue>> {
        Ok(Box::new(ClQueue::new(self, timed)?))
    }
}
