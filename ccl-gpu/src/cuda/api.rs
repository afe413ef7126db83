//! The part of CUDA's driver API that we call. It needs a driver for CUDA 11.7 or later.

use crate::{Backend, RawQueue, driver::driver_api};
use ccl_core::{Result, error};
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;

pub type Id = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// `CUstreamBatchMemOpParams`, as a wait or a write.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MemoryOperation {
    pub operation: u32,
    pub address: u64,
    pub value: u64,
    /// With no flags, a wait is for "at least" and a write has a memory barrier.
    pub unused: [u64; 3],
}

/// One end of a [`Copy2d`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Copy2dEnd {
    pub origin: [usize; 2],
    pub memory_type: u32,
    pub host: u64,
    pub device: u64,
    pub array: usize,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct Copy2d {
    pub from: Copy2dEnd,
    pub to: Copy2dEnd,
    pub width: usize,
    pub height: usize,
}

driver_api! { Backend::Cuda, "libcuda.so.1";
    fn cuInit(u32) -> i32;
    fn cuGetErrorString(i32, *mut *const c_char) -> i32;
    fn cuDeviceGetCount(*mut i32) -> i32;
    fn cuDeviceGet(*mut i32, i32) -> i32;
    fn cuDeviceGetName(*mut u8, i32, i32) -> i32;
    fn cuDeviceGetUuid_v2(*mut [u8; 16], i32) -> i32;
    fn cuDeviceGetPCIBusId(*mut u8, i32, i32) -> i32;
    fn cuDeviceTotalMem_v2(*mut usize, i32) -> i32;
    fn cuDeviceGetAttribute(*mut i32, u32, i32) -> i32;
    fn cuDeviceCanAccessPeer(*mut i32, i32, i32) -> i32;
    fn cuDevicePrimaryCtxRetain(*mut Id, i32) -> i32;
    fn cuCtxCreate_v2(*mut Id, u32, i32) -> i32;
    fn cuCtxDestroy_v2(Id) -> i32;
    fn cuCtxPopCurrent_v2(*mut Id) -> i32;
    fn cuCtxGetCurrent(*mut Id) -> i32;
    fn cuCtxSetCurrent(Id) -> i32;
    fn cuCtxGetDevice(*mut i32) -> i32;
    fn cuCtxEnablePeerAccess(Id, u32) -> i32;
    fn cuThreadExchangeStreamCaptureMode(*mut u32) -> i32;
    fn cuMemAlloc_v2(*mut u64, usize) -> i32;
    fn cuMemFree_v2(u64) -> i32;
    fn cuMemHostAlloc(*mut u64, usize, u32) -> i32;
    fn cuMemFreeHost(u64) -> i32;
    fn cuMemHostRegister_v2(u64, usize, u32) -> i32;
    fn cuMemHostUnregister(u64) -> i32;
    fn cuMemHostGetDevicePointer_v2(*mut u64, u64, u32) -> i32;
    fn cuPointerGetAttributes(u32, *const u32, *const *mut u64, u64) -> i32;
    fn cuMemGetHandleForAddressRange(*mut i32, u64, usize, u32, u64) -> i32;
    fn cuIpcGetMemHandle(*mut IpcHandle, u64) -> i32;
    fn cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, u32) -> i32;
    fn cuIpcCloseMemHandle(u64) -> i32;
    fn cuModuleLoadDataEx(*mut Id, *const u8, u32, *const u32, *const usize) -> i32;
    fn cuModuleUnload(Id) -> i32;
    fn cuModuleGetFunction(*mut Id, Id, *const c_char) -> i32;
    fn cuFuncGetAttribute(*mut i32, u32, Id) -> i32;
    fn cuStreamCreate(*mut Id, u32) -> i32;
    fn cuStreamDestroy_v2(Id) -> i32;
    fn cuStreamGetCtx(Id, *mut Id) -> i32;
    fn cuStreamIsCapturing(Id, *mut u32) -> i32;
    fn cuStreamGetCaptureInfo_v2(Id, *mut u32, *mut u64, *mut Id, *mut *const Id, *mut usize) -> i32;
    fn cuStreamWaitEvent(Id, Id, u32) -> i32;
    fn cuStreamSynchronize(Id) -> i32;
    fn cuStreamBatchMemOp_v2(Id, u32, *const MemoryOperation, u32) -> i32;
    fn cuEventCreate(*mut Id, u32) -> i32;
    fn cuEventDestroy_v2(Id) -> i32;
    fn cuEventRecord(Id, Id) -> i32;
    fn cuEventQuery(Id) -> i32;
    fn cuEventElapsedTime(*mut f32, Id, Id) -> i32;
    fn cuGraphAddEventRecordNode(*mut Id, Id, *const Id, usize, Id) -> i32;
    fn cuGraphAddDependencies(Id, *const Id, *const Id, usize) -> i32;
    fn cuGraphRemoveDependencies(Id, *const Id, *const Id, usize) -> i32;
    fn cuUserObjectCreate(*mut Id, Id, unsafe extern "C" fn(Id), u32, u32) -> i32;
    fn cuGraphRetainUserObject(Id, Id, u32, u32) -> i32;
    fn cuMemsetD8Async(u64, u8, usize, Id) -> i32;
    fn cuMemcpyAsync(u64, u64, usize, Id) -> i32;
    fn cuMemcpy2DAsync_v2(*const Copy2d, Id) -> i32;
    fn cuLaunchKernel(Id, u32, u32, u32, u32, u32, u32, u32, Id, *const *const c_void, *const c_void) -> i32;
}

pub const ERROR_NOT_READY: i32 = 600;
pub const ERROR_PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
pub const DEVICE_MULTIPROCESSOR_COUNT: u32 = 16;
pub const FUNCTION_MAX_THREADS_PER_BLOCK: u32 = 0;
/// Portable and mapped, for an allocation as for a registration.
pub const HOST_MAPPED: u32 = 3;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
pub const RANGE_HANDLE_DMA_BUF: u32 = 1;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const CAPTURE_MODE_RELAXED: u32 = 2;
pub const MEMORY_TYPE_HOST: u64 = 1;
pub const MEMORY_TYPE_DEVICE: u64 = 2;
pub const JIT_MAX_REGISTERS: u32 = 0;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const EVENT_WAIT_EXTERNAL: u32 = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub const GRAPH_USER_OBJECT_MOVE: u32 = 1;
pub const WRITE_VALUE_32: u32 = 2;
pub const WAIT_VALUE_64: u32 = 4;
pub const WRITE_VALUE_64: u32 = 5;
pub const MAX_BATCH: usize = 255;

/// What `cuPointerGetAttributes` says of an address: all zeros if CUDA does not know it.
pub struct Pointer {
    pub memory_type: u64,
    pub buffer_id: u64,
    pub is_managed: bool,
    pub ordinal: i32,
    pub is_exportable: bool,
    /// The allocation, or for mapped virtual memory the reservation.
    pub range: std::ops::Range<u64>,
    /// Where the physical memory behind the address ends.
    pub mapping_end: u64,
}

impl Api {
    pub fn check(&self, status: i32, action: impl Display) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = c"unknown error".as_ptr();
        // SAFETY: the driver gives a static string, or null for a code that it does not know.
        let cause = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        Err(error!(Device, "cannot {action}: {cause} (CUDA error {status})"))
    }

    /// What `call` writes to its first argument.
    pub fn get<T: bytemuck::Zeroable>(
        &self,
        action: impl Display,
        call: impl FnOnce(*mut T) -> i32,
    ) -> Result<T> {
        let mut value = T::zeroed();
        self.check(call(&mut value), action).map(|()| value)
    }

    /// A stream of the current context, which does not wait for the default one.
    pub fn new_stream(&self) -> Result<Id> {
        // SAFETY: the call only writes the handle.
        self.get("create a stream", |id| unsafe { (self.cuStreamCreate)(id, STREAM_NON_BLOCKING) })
    }

    /// The default streams are those of the current context.
    ///
    /// # Safety
    /// The stream is valid.
    pub unsafe fn context_of(&self, stream: Id) -> Result<Id> {
        // SAFETY: by the caller's promise.
        self.get("find the stream's CUDA context", |found| unsafe { (self.cuStreamGetCtx)(stream, found) })
    }

    pub fn pointer(&self, address: u64) -> Result<Pointer> {
        // The `CUpointer_attribute` of each name that takes `values` apart below.
        const ATTRIBUTES: [u32; 9] = [2, 7, 8, 9, 10, 11, 12, 18, 19];
        let mut values = [0u64; ATTRIBUTES.len()];
        let places = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: no attribute is wider than its word, and a narrower one fills the word's low end.
        let status =
            unsafe { (self.cuPointerGetAttributes)(9, ATTRIBUTES.as_ptr(), places.as_ptr(), address) };
        self.check(status, "look up a pointer")?;
        let [memory_type, buffer_id, managed, ordinal, exportable, start, size, mapping_size, mapping] =
            values;
        Ok(Pointer {
            memory_type,
            buffer_id,
            is_managed: managed != 0,
            ordinal: ordinal as i32,
            is_exportable: exportable != 0,
            range: start..start + size,
            mapping_end: mapping + mapping_size,
        })
    }
}

pub fn stream_of(queue: RawQueue) -> Result<Id> {
    let RawQueue::Cuda(stream) = queue else {
        return Err(error!(InvalidArgument, "queue: not a CUDA stream"));
    };
    Ok(stream)
}
