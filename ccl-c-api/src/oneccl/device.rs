//! All that concerns devices: SYCL queues, the thread's device, windows and the device-side API.

use super::{attempt, onecclResult_t};
use crate::{
    dispatch::{self, Comm},
    handles::Held,
};
use ccl::{
    Error, Result,
    raw::{Call, error},
};
use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

thread_local!(static CURRENT: Cell<c_int> = const { Cell::new(0) });

/// The index that this thread's next communicator gets.
pub fn current() -> c_int {
    CURRENT.get()
}

/// A call whose `stream`, a `sycl::queue *`, is not null.
#[inline(never)]
pub fn enqueue(comm: &Held<Comm>, call: &Call, _stream: *mut c_void) -> Result<()> {
    let reason =
        error!(Unsupported, "SYCL queues are not supported; a null stream makes a call on host memory");
    Err(dispatch::refuse(comm, call.collective, reason))
}

pub fn scalars_are_unsupported() -> Error {
    error!(Unsupported, "a scalar in device memory is not supported; use onecclScalarHostImmediate")
}

#[unsafe(no_mangle)]
extern "C" fn onecclSetDevice(index: u32) -> onecclResult_t {
    attempt("onecclSetDevice", || {
        let index = index.try_into().map_err(|_| error!(InvalidArgument, "there is no device {index}"))?;
        CURRENT.set(index);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowDeregister(_comm: *mut c_void, window: *mut c_void) -> onecclResult_t {
    attempt("onecclCommWindowDeregister", || if window.is_null() { Ok(()) } else { Err(no_windows()) })
}

fn no_windows() -> Error {
    error!(Unsupported, "device windows and the device-side API are not implemented; use the collectives")
}

/// In C's calling convention a function may ignore its arguments.
macro_rules! not_implemented {
    ($($function:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function() -> onecclResult_t {
            attempt(stringify!($function), || Err(no_windows()))
        }
    )*};
}

not_implemented!(
    onecclCommWindowRegister onecclDevCommCreate onecclDevCommDestroy
    onecclGetPeerDevicePointer onecclGetLsaDevicePointer onecclGetLocalDevicePointer
);
