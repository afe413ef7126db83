//! All that concerns devices: SYCL queues, the thread's device and the device-side API.

use super::{attempt, onecclResult_t};
use crate::{
    dispatch::{self, Comm},
    handles::Ref,
    sycl,
};
use ccl::{Result, raw::Call};
use ccl_core::{Settings, error};
use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

thread_local!(static CHOSEN: Cell<Option<usize>> = const { Cell::new(None) });

/// What this thread gave `onecclSetDevice`.
pub fn chosen() -> Option<usize> {
    CHOSEN.get()
}

/// The index that this thread's next communicator gets.
pub fn current() -> c_int {
    chosen().unwrap_or(0) as c_int
}

/// A call with a `stream`, or with a factor in device memory.
///
/// # Safety
/// `stream` is null or points to a `sycl::queue`, and the buffers are valid until that has passed the call.
#[inline(never)]
pub unsafe fn enqueue(
    comm: &Ref<Comm>,
    call: &Call,
    stream: *mut c_void,
    factor_at: Option<usize>,
) -> Result<()> {
    let refuse = |error| dispatch::refuse(comm, call.collective, error);
    if stream.is_null() {
        return Err(refuse(error!(
            InvalidArgument,
            "stream: it is null, but the operator has onecclScalarDevice"
        )));
    }
    // SAFETY: by the caller's promise.
    unsafe { dispatch::enqueue(comm, call, &sycl::on_queue(stream, factor_at).map_err(refuse)?) }?;
    if is_synchronous() && !dispatch::in_group() {
        ccl::internal::finish_queued(&comm.communicator)?;
    }
    Ok(())
}

/// Programs that set `CCL_OP_SYNC` may read a result without waiting for their queue.
pub fn is_synchronous() -> bool {
    Settings::global().is_ok_and(|settings| settings.op_sync)
}

#[unsafe(no_mangle)]
extern "C" fn onecclSetDevice(index: u32) -> onecclResult_t {
    attempt("onecclSetDevice", || {
        c_int::try_from(index).map_err(|_| error!(InvalidArgument, "there is no device {index}"))?;
        sycl::check_device(index as usize)?;
        CHOSEN.set(Some(index as usize));
        Ok(())
    })
}

fn no_device_side_api() -> Result<()> {
    Err(error!(
        Unsupported,
        "the device-side API is not implemented; give a kernel the pointers from onecclGetPeerDevicePointer"
    ))
}

// In C's calling convention a function may ignore its arguments.
#[unsafe(no_mangle)]
extern "C" fn onecclDevCommCreate() -> onecclResult_t {
    attempt("onecclDevCommCreate", no_device_side_api)
}

#[unsafe(no_mangle)]
extern "C" fn onecclDevCommDestroy() -> onecclResult_t {
    attempt("onecclDevCommDestroy", no_device_side_api)
}
