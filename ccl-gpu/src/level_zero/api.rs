//! Intel's loader, opened at run time, and the functions of it that are used.

use super::abi::*;
use crate::{Backend, driver::load_driver};
use ccl_core::{Error, Result, error};
use std::{ffi::c_void, ptr, sync::OnceLock};

/// Any of the driver's handles.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Raw(usize);

impl Raw {
    pub const NULL: Self = Self(0);

    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer as usize)
    }

    pub fn pointer(self) -> *mut c_void {
        self.0 as _
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// A function that an older loader lacks is `None`, and answers as one that the driver lacks.
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: Option<unsafe extern "C" fn($($parameter),*) -> Status>,)*
            _library: libloading::Library,
        }

        fn load() -> Result<Api> {
            let library = load_driver(Backend::LevelZero, "libze_loader.so.1")?;
            Ok(Api {
                // SAFETY: the signature is that of ze_api.h, and the library is never closed.
                $($name: unsafe { library.get(stringify!($name).as_bytes()) }.ok().map(|found| *found),)*
                _library: library,
            })
        }
    };
}

functions! {
    zeInit(u32);
    zeDriverGet(*mut u32, *mut Raw);
    zeDeviceGet(Raw, *mut u32, *mut Raw);
    zeDeviceGetSubDevices(Raw, *mut u32, *mut Raw);
    zeDeviceGetProperties(Raw, *mut DeviceProperties);
    zeDeviceGetModuleProperties(Raw, *mut ModuleProperties);
    zeDeviceGetMemoryProperties(Raw, *mut u32, *mut MemoryProperties);
    zeDeviceGetCommandQueueGroupProperties(Raw, *mut u32, *mut QueueGroupProperties);
    zeDeviceGetGlobalTimestamps(Raw, *mut u64, *mut u64);
    zeDeviceCanAccessPeer(Raw, Raw, *mut u8);
    zeContextCreate(Raw, *const ContextDesc, *mut Raw);
    zeMemAllocDevice(Raw, *const DeviceMemoryDesc, usize, usize, Raw, *mut u64);
    zeMemAllocHost(Raw, *const HostMemoryDesc, usize, usize, *mut u64);
    zeMemFree(Raw, u64);
    zeMemGetAllocProperties(Raw, u64, *mut AllocationProperties, *mut Raw);
    zeMemGetAddressRange(Raw, u64, *mut u64, *mut u64);
    zeMemGetIpcHandle(Raw, u64, *mut IpcHandle);
    zeMemPutIpcHandle(Raw, IpcHandle);
    zeMemOpenIpcHandle(Raw, Raw, IpcHandle, u32, *mut u64);
    zeMemCloseIpcHandle(Raw, u64);
    zeVirtualMemGetAccessAttribute(Raw, u64, usize, *mut u32, *mut usize);
    zeEventPoolCreate(Raw, *const EventPoolDesc, u32, *const Raw, *mut Raw);
    zeEventPoolDestroy(Raw);
    zeEventCreate(Raw, *const EventDesc, *mut Raw);
    zeEventDestroy(Raw);
    zeEventHostReset(Raw);
    zeEventHostSynchronize(Raw, u64);
    zeModuleCreate(Raw, Raw, *const ModuleDesc, *mut Raw, *mut Raw);
    zeModuleDestroy(Raw);
    zeModuleBuildLogGetString(Raw, *mut usize, *mut u8);
    zeModuleBuildLogDestroy(Raw);
    zeKernelCreate(Raw, *const KernelDesc, *mut Raw);
    zeKernelDestroy(Raw);
    zeKernelSetGroupSize(Raw, u32, u32, u32);
    zeKernelSetIndirectAccess(Raw, u32);
    zeKernelSetArgumentValue(Raw, u32, usize, *const u8);
    zeCommandListCreateImmediate(Raw, Raw, *const QueueDesc, *mut Raw);
    zeCommandListIsImmediate(Raw, *mut u8);
    zeCommandListReset(Raw);
    zeCommandListDestroy(Raw);
    zeCommandListAppendBarrier(Raw, Raw, u32, *const Raw);
    zeCommandListAppendMemoryCopy(Raw, u64, u64, usize, Raw, u32, *const Raw);
    zeCommandListAppendLaunchKernel(Raw, Raw, *const [u32; 3], Raw, u32, *const Raw);
    zeCommandListAppendWriteGlobalTimestamp(Raw, u64, Raw, u32, *const Raw);
}

static API: OnceLock<Result<Api>> = OnceLock::new();

pub fn api() -> Result<&'static Api> {
    API.get_or_init(load).as_ref().map_err(Error::clone)
}

/// Calls a function of the loader, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        match $crate::level_zero::api::api().ok().and_then(|api| api.$name) {
            Some(function) => function($($argument),*),
            None => $crate::level_zero::abi::UNSUPPORTED_FEATURE,
        }
    };
}

/// Calls a function of the loader, and turns a failure into an error that names it.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::level_zero::api::check(stringify!($name), status!($name($($argument),*)))
    };
}

pub fn check(function: &str, status: Status) -> Result<()> {
    let cause = match status {
        SUCCESS => return Ok(()),
        DEVICE_LOST => "the device is lost",
        OUT_OF_HOST_MEMORY => "out of host memory",
        OUT_OF_DEVICE_MEMORY => "out of device memory",
        UNSUPPORTED_SIZE => "the device has no memory of that size",
        MODULE_BUILD_FAILURE => "the kernel does not compile",
        UNINITIALIZED => "no driver has a GPU",
        UNSUPPORTED_FEATURE => "the driver does not support it",
        INVALID_ARGUMENT => "invalid argument",
        _ => "see ze_result_t",
    };
    Err(error!(Device, "Level Zero: {function} failed with {status:#x}: {cause}"))
}

/// Asks `query` for a count, and then for that many.
pub fn collect<T: Clone>(blank: T, query: impl Fn(*mut u32, *mut T) -> Result<()>) -> Result<Vec<T>> {
    let mut count = 0;
    query(&mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        query(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// A handle of ours, destroyed on drop. Its owner sees to it that the device has finished with it.
pub struct Owned {
    pub raw: Raw,
    destroy: Option<unsafe extern "C" fn(Raw) -> Status>,
}

impl Owned {
    /// # Safety
    /// `destroy` is the function for the handles that `create` makes.
    pub unsafe fn new(
        destroy: Option<unsafe extern "C" fn(Raw) -> Status>,
        create: impl FnOnce(*mut Raw) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = Raw::NULL;
        create(&mut raw)?;
        Ok(Self { raw, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: by the contract of `new`.
            unsafe { destroy(self.raw) };
        }
    }
}
