//! Stands in for `libcuda.so.1`, so that the paths on streams are tested without a GPU. It is as unkind as the
//! real driver is at its worst:
//!
//! - All streams of a process share one queue, as with `CUDA_DEVICE_MAX_CONNECTIONS=1`.
//! - Freeing or unmapping memory waits for that queue, and a call from the progress thread aborts.
//! - Device addresses mean nothing on the host, and are given out again at once.
//! - A handle cannot be opened while a mapping of its address is still open.
//!
//! It has four devices. With `CUDA_TEST_DRIVER_LINK=broken`, another device's memory maps but holds rubbish.
//! The kernel is played by the host's own; only a GPU runs the PTX.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod engine;
mod kernel;
mod memory;

use ccl_gpu::kernel::Format;
use engine::{Launch, Work};
use std::cell::Cell;
use std::ffi::{CStr, c_char};

/// It is recorded once, and never freed.
type Event = &'static std::sync::OnceLock<std::time::Instant>;

const DEVICES: u64 = 4;
const FIRST_CONTEXT: u64 = 0x1000;

type Status = Result<(), i32>;
const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const INVALID_CONTEXT: i32 = 201;
const ALREADY_MAPPED: i32 = 208;
const NOT_READY: i32 = 600;

thread_local!(static CONTEXT: Cell<u64> = const { Cell::new(0) });

fn current_device() -> Result<u64, i32> {
    CONTEXT.get().checked_sub(FIRST_CONTEXT).ok_or(INVALID_CONTEXT)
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

entries! {
    fn cuInit(_flags: u32) {}
    fn cuGetErrorString(status: i32, text: *mut *const c_char) {
        *text = if status == OUT_OF_MEMORY { c"out of memory" } else { c"refused" }.as_ptr();
    }
    fn cuDeviceGetCount(count: *mut i32) { *count = DEVICES as i32 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: *mut [u8; 12], _room: i32, _device: i32) { *name = *b"test driver\0" }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) { *uuid = [device as u8 + 1; 16] }
    fn cuDeviceTotalMem_v2(bytes: *mut u64, _device: i32) { *bytes = memory::TOTAL }
    fn cuDeviceGetAttribute(value: *mut i32, _attribute: u32, _device: i32) { *value = 1 }
    fn cuDeviceCanAccessPeer(can: *mut i32, _device: i32, _peer: i32) { *can = 1 }
    fn cuDevicePrimaryCtxRetain(context: *mut u64, device: i32) { *context = FIRST_CONTEXT + device as u64 }
    fn cuCtxGetCurrent(context: *mut u64) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: u64) { CONTEXT.set(context) }
    fn cuCtxGetDevice(device: *mut i32) { *device = current_device()? as i32 }
    fn cuCtxEnablePeerAccess(_peer: u64, _flags: u32) {}
    fn cuThreadExchangeStreamCaptureMode(_mode: *mut u32) {}

    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        let is_it = |format: &Format| format.ptx().as_bytes() == CStr::from_ptr(image).to_bytes_with_nul();
        *module = Format::ALL.iter().position(is_it).ok_or(INVALID_VALUE)?;
    }
    fn cuModuleUnload(_module: usize) { engine::drain() }
    fn cuModuleGetFunction(function: *mut usize, module: usize, _name: *const c_char) { *function = module }
    fn cuFuncGetAttribute(value: *mut i32, _attribute: u32, _function: usize) { *value = 256 }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut i32, _function: usize, _threads: i32, _shared: usize) {
        *blocks = 1;
    }

    fn cuStreamCreate(stream: *mut u64, _flags: u32) { *stream = engine::new_stream(current_device()?) }
    fn cuStreamDestroy_v2(_stream: u64) {}
    fn cuStreamGetCtx(stream: u64, context: *mut u64) {
        *context = FIRST_CONTEXT + engine::device_of(stream).map_or_else(current_device, Ok)?;
    }
    fn cuStreamIsCapturing(stream: u64, status: *mut u32) { *status = engine::is_capturing(stream).into() }
    fn cuStreamQuery(stream: u64) { engine::has_finished(stream).then_some(()).ok_or(NOT_READY)? }
    fn cuStreamSynchronize(stream: u64) { engine::wait_until(|| engine::has_finished(stream)) }
    fn cuStreamBeginCapture_v2(stream: u64, _mode: u32) { engine::begin_capture(stream) }
    fn cuStreamEndCapture(stream: u64, graph: *mut *mut Vec<Work>) {
        *graph = Box::into_raw(Box::new(engine::end_capture(stream)));
    }
    fn cuGraphInstantiateWithFlags(executable: *mut u64, graph: u64, _flags: u64) { *executable = graph }
    fn cuGraphLaunch(graph: *const Vec<Work>, stream: u64) { (*graph).iter().for_each(|&work| engine::push(stream, work)) }

    fn cuEventCreate(event: *mut Event, _flags: u32) { *event = Box::leak(Box::default()) }
    fn cuEventDestroy_v2(_event: Event) {}
    fn cuEventRecord(event: Event, stream: u64) { engine::push(stream, Work::Stamp(event)) }
    fn cuEventQuery(event: Event) { event.get().ok_or(NOT_READY)? }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: Event, end: Event) {
        *milliseconds = (*end.get().ok_or(NOT_READY)? - *start.get().ok_or(NOT_READY)?).as_secs_f32() * 1e3;
    }

    fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: u64) { engine::push(stream, Work::Copy { from, to, bytes }) }
    fn cuStreamBatchMemOp_v2(stream: u64, count: u32, operations: *const MemoryOperation, _flags: u32) {
        for &MemoryOperation { operation, address, value, .. } in std::slice::from_raw_parts(operations, count as usize) {
            let work = match operation {
                _ if count >= 256 => return Err(INVALID_VALUE),
                2 => Work::WriteHalf(address, value as u32),
                4 => Work::Wait(address, value),
                5 => Work::Write(address, value),
                _ => return Err(INVALID_VALUE),
            };
            engine::push(stream, work);
        }
    }
    fn cuLaunchKernel(function: usize, _x: u32, _y: u32, _z: u32, _threads_x: u32, _threads_y: u32, _threads_z: u32,
        _shared: u32, stream: u64, arguments: *const [*const u64; 6], _extra: u64) {
        let [lists, words, slots, progress, cancelled, mirror] = *arguments;
        let [words, slots] = [words, slots].map(|number| *number.cast::<u32>() as usize);
        let format = Format::ALL[function];
        let [lists, progress, cancelled, mirror] = [lists, progress, cancelled, mirror].map(|address| *address);
        engine::push(stream, Work::Run(Launch { format, lists, words, slots, progress, cancelled, mirror }));
    }
}
