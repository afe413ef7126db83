//! Stands in for `libcuda.so.1`, so that the CUDA back end is tested without a GPU. It is as unkind as the real
//! driver is at its worst:
//!
//! - With `CUDA_DEVICE_MAX_CONNECTIONS=1`, all streams of a process share one queue.
//! - Freeing or unmapping memory and loading a module wait for the device, and a call from the progress thread aborts.
//! - Meanwhile those calls hold their context's lock, which a fill in that context needs.
//! - Addresses are given out again at once, and fresh memory holds rubbish.
//! - A handle cannot be opened while a mapping of an earlier allocation at its address is still open.
//!
//! It has four devices. With `CUDA_TEST_DRIVER_LINK=broken`, another device's memory maps but holds rubbish. With
//! `stale`, a process's first allocation of each size is refused, as if an old mapping of its addresses were open.
//! With `CUDA_TEST_DRIVER_CONTEXTS=1`, there is no memory for a context besides the primary one.
//! It runs the kernel's source on the CPU; only a GPU runs the PTX.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod engine;
mod graph;
mod kernel;
mod memory;

use ccl_gpu::{kernel::Format, program::Arguments};
use engine::Work;
use std::cell::Cell;
use std::ffi::{CStr, c_char};

const DEVICES: u64 = 4;
const MULTIPROCESSORS: i32 = 4;
const FIRST_CONTEXT: u64 = 0x1000;

type Status = Result<(), i32>;
const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const INVALID_CONTEXT: i32 = 201;
const ALREADY_MAPPED: i32 = 208;
const NOT_READY: i32 = 600;
const NOT_SUPPORTED: i32 = 801;

thread_local! {
    static CONTEXT: Cell<u64> = const { Cell::new(0) };
    /// The one below it on the thread's stack.
    static PUSHED_CONTEXT: Cell<u64> = const { Cell::new(0) };
}

fn current_device() -> Result<u64, i32> {
    CONTEXT.get().checked_sub(FIRST_CONTEXT).map(|index| index % DEVICES).ok_or(INVALID_CONTEXT)
}

fn is_in_primary_context() -> bool {
    CONTEXT.get() < FIRST_CONTEXT + DEVICES
}

/// Defines entry points whose bodies give a [`Status`].
macro_rules! entries {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::too_many_arguments)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let is_progress = rustix::thread::name().is_ok_and(|name| name.as_bytes() == b"ccl-progress");
            assert!(!is_progress, "{} could wait for a lock that a stuck thread holds", stringify!($name));
            // SAFETY: the caller passes what CUDA's header asks for.
            let body = || -> $crate::Status { unsafe { $body; Ok(()) } };
            body().err().unwrap_or(0)
        }
    )*};
}
use entries;

#[repr(C)]
pub struct MemoryOperation {
    operation: u32,
    address: u64,
    value: u64,
    reserved: [u64; 3],
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2dEnd {
    origin: [usize; 2],
    memory_type: u32,
    host: u64,
    device: u64,
    unused: [usize; 2],
}

#[repr(C)]
pub struct Copy2d {
    from: Copy2dEnd,
    to: Copy2dEnd,
    width: usize,
    height: usize,
}

entries! {
    fn cuInit(_flags: u32) {}
    fn cuGetErrorString(status: i32, text: *mut *const c_char) {
        *text = if status == OUT_OF_MEMORY { c"out of memory" } else { c"refused" }.as_ptr();
    }
    fn cuDeviceGetCount(count: *mut i32) { *count = DEVICES as i32 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: *mut [u8; 12], _room: i32, _device: i32) { *name = *b"test driver\0" }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) { *uuid = [device as u8 + 1; 16] }
    fn cuDeviceGetPCIBusId(text: *mut [u8; 13], _room: i32, device: i32) {
        *text = *b"0000:0A:00.0\0";
        (*text)[5] += device as u8;
    }
    fn cuDeviceTotalMem_v2(bytes: *mut u64, _device: i32) { *bytes = memory::TOTAL }
    fn cuDeviceGetAttribute(value: *mut i32, _attribute: u32, _device: i32) { *value = MULTIPROCESSORS }
    fn cuDeviceCanAccessPeer(can: *mut i32, _device: i32, _peer: i32) { *can = 1 }
    fn cuDevicePrimaryCtxRetain(context: *mut u64, device: i32) { *context = FIRST_CONTEXT + device as u64 }
    fn cuCtxCreate_v2(context: *mut u64, _flags: u32, device: i32) {
        if std::env::var("CUDA_TEST_DRIVER_CONTEXTS").is_ok_and(|count| count == "1") {
            return Err(OUT_OF_MEMORY);
        }
        *context = FIRST_CONTEXT + DEVICES + device as u64;
        PUSHED_CONTEXT.set(CONTEXT.replace(*context));
    }
    fn cuCtxPopCurrent_v2(context: *mut u64) { *context = CONTEXT.replace(PUSHED_CONTEXT.take()) }
    fn cuCtxDestroy_v2(_context: u64) {}
    fn cuCtxGetCurrent(context: *mut u64) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: u64) { CONTEXT.set(context) }
    fn cuCtxGetDevice(device: *mut i32) { *device = current_device()? as i32 }
    fn cuCtxEnablePeerAccess(_peer: u64, _flags: u32) {}
    fn cuThreadExchangeStreamCaptureMode(_mode: *mut u32) {}

    fn cuModuleLoadDataEx(module: *mut usize, image: *const c_char, _count: u32, _options: u64, _values: u64) {
        let is_it = |format: &&Format| format.ptx().as_bytes() == CStr::from_ptr(image).to_bytes_with_nul();
        *module = kernel::load(*Format::ALL.iter().find(is_it).ok_or(INVALID_VALUE)?) as usize;
        engine::drain(current_device()?);
    }
    fn cuModuleUnload(_module: usize) { engine::drain(current_device()?) }
    fn cuModuleGetFunction(function: *mut usize, module: usize, _name: *const c_char) { *function = module }
    fn cuFuncGetAttribute(value: *mut i32, _attribute: u32, _function: usize) { *value = 512 }

    fn cuStreamCreate(stream: *mut u64, _flags: u32) { *stream = engine::new_stream(current_device()?, is_in_primary_context()) }
    fn cuStreamDestroy_v2(stream: u64) { engine::destroy(stream) }
    fn cuStreamGetCtx(stream: u64, context: *mut u64) {
        *context = FIRST_CONTEXT + engine::device_of(stream).map_or_else(current_device, Ok)?;
    }
    fn cuStreamQuery(stream: u64) { engine::has_finished(stream).then_some(()).ok_or(NOT_READY)? }
    fn cuStreamSynchronize(stream: u64) { engine::wait_until(|| engine::has_finished(stream)) }

    fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: u64) { engine::push(stream, Work::Copy { from, to, bytes }) }
    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: u64) {
        if is_in_primary_context() {
            engine::wait_for_lock();
        } else if memory::is_imported(to) {
            return Err(INVALID_VALUE);
        }
        engine::push(stream, Work::Fill { to, value, bytes });
    }
    fn cuMemGetHandleForAddressRange(_file: *mut i32, _address: u64, _bytes: usize, _kind: u32, _flags: u64) {
        Err(NOT_SUPPORTED)?
    }
    fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: u64) {
        let ([1, 2], 1) = ([copy.from.memory_type, copy.to.memory_type], copy.height) else { return Err(INVALID_VALUE) };
        engine::push_apart(stream, Work::Copy { from: copy.from.host, to: copy.to.device, bytes: copy.width });
    }
    fn cuStreamBatchMemOp_v2(stream: u64, count: u32, operations: *const MemoryOperation, _flags: u32) {
        for &MemoryOperation { operation, address, value, reserved } in std::slice::from_raw_parts(operations, count as usize) {
            let work = match operation {
                _ if count >= 256 || reserved != [0; 3] => return Err(INVALID_VALUE),
                2 => Work::WriteHalf(address, value as u32),
                4 => Work::Wait(address, value),
                5 => Work::Write(address, value),
                _ => return Err(INVALID_VALUE),
            };
            engine::push(stream, work);
        }
    }
    fn cuLaunchKernel(entry: kernel::Entry, blocks: u32, _y: u32, _z: u32, _threads_x: u32, _threads_y: u32,
        _threads_z: u32, _shared: u32, stream: u64, arguments: &&Arguments, _extra: u64) {
        engine::push(stream, Work::Run { entry, blocks, arguments: **arguments });
    }
}
