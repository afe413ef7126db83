//! The caller's queue, for calls on device memory.

use crate::{
    arguments::{non_null, sized},
    sycl,
};
use ccl::{
    Result,
    raw::{On, RawQueue},
};
use ccl_core::error;
use std::ffi::c_void;

/// The family of drivers that a queue belongs to.
pub type ccl_rs_backend = u32;
pub const CCL_RS_CUDA: ccl_rs_backend = 1;
pub const CCL_RS_LEVEL_ZERO: ccl_rs_backend = 2;
pub const CCL_RS_OPENCL: ccl_rs_backend = 3;
pub const CCL_RS_SYCL: ccl_rs_backend = 4;

/// The caller's own queue, on which a call on device memory is ordered like a kernel. It is read during the call
/// only. Start from CCL_RS_CUDA_QUEUE, CCL_RS_LEVEL_ZERO_QUEUE, CCL_RS_OPENCL_QUEUE or CCL_RS_SYCL_QUEUE.
#[repr(C)]
pub struct ccl_rs_queue {
    /// sizeof(ccl_rs_queue).
    pub size: usize,
    pub backend: ccl_rs_backend,
    /// A CUstream or cudaStream_t, which may be NULL; an immediate ze_command_list_handle_t; a cl_command_queue;
    /// or a pointer to a sycl::queue.
    pub handle: *mut c_void,
    /// On Level Zero, the context and the device that the list was made for.
    pub context: *mut c_void,
    pub device: *mut c_void,
    /// Where the buffers start, in bytes from input and output. Those are device pointers, or on OpenCL cl_mem.
    pub input_offset: usize,
    pub output_offset: usize,
}

/// # Safety
/// `queue` is null or as its type describes.
pub unsafe fn read_queue(queue: *const ccl_rs_queue) -> Result<Option<On>> {
    if queue.is_null() {
        return Ok(None);
    }
    // SAFETY: by the caller's promise.
    let queue = unsafe { sized(queue, "queue") }?;
    let raw = match queue.backend {
        CCL_RS_CUDA => RawQueue::Cuda(queue.handle),
        CCL_RS_LEVEL_ZERO => RawQueue::LevelZero {
            context: non_null(queue.context, "queue->context")?,
            device: non_null(queue.device, "queue->device")?,
            list: non_null(queue.handle, "queue->handle")?,
        },
        CCL_RS_OPENCL => RawQueue::OpenCl(non_null(queue.handle, "queue->handle")?),
        CCL_RS_SYCL => {
            // SAFETY: by the caller's promise.
            let on = unsafe { sycl::on_queue(non_null(queue.handle, "queue->handle")?, None) }?;
            return Ok(Some(on.with_offsets(queue.input_offset, queue.output_offset)));
        }
        other => {
            return Err(error!(InvalidArgument, "queue->backend is {other}, which is no ccl_rs_backend"));
        }
    };
    Ok(Some(On::new(raw).with_offsets(queue.input_offset, queue.output_offset)))
}
