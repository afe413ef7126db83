//! oneCCL's C ABI, as `include/oneapi/ccl.h` declares it.

mod calls;
mod communicator;
mod device;
mod host_memory;
mod memory;
mod operators;
mod unasked;
mod window;
mod windows;

use crate::{
    arguments::required,
    boundary::{self, Logging},
    dispatch::{COMMS, handle},
    status::ccl_rs_status::*,
    translation::Face,
};
use ccl::Result;
use std::ffi::{CStr, c_char, c_int, c_void};

type onecclComm_t = *mut c_void;

/// It has no fp8.
const FACE: Face = Face { prefix: "oneccl", types: 10 };

/// The version of oneCCL whose ABI this is: 2022.2.0.
const VERSION: c_int = 20220200;

#[repr(C)]
#[derive(Clone, Copy)]
enum onecclResult_t {
    Success = 0,
    Error = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    FailureGPU = 7,
    NotImplemented = 12,
}

/// For every `onecclResult_t`, also those that are never returned here.
const RESULT_NAMES: [&CStr; 13] = [
    c"no error",
    c"the communicator failed",
    c"system error",
    c"internal error",
    c"invalid argument",
    c"invalid usage",
    c"in progress",
    c"GPU failure",
    c"CPU failure",
    c"out of host memory",
    c"out of device memory",
    c"plug-in exception",
    c"not implemented",
];

/// Errors are printed too, since callers of this face often drop return codes.
#[inline(always)]
fn attempt(function: &str, body: impl FnOnce() -> Result<()>) -> onecclResult_t {
    match boundary::attempt(function, Logging::ToStderr, body) {
        CCL_RS_OK => onecclResult_t::Success,
        CCL_RS_INVALID_ARGUMENT => onecclResult_t::InvalidArgument,
        CCL_RS_INVALID_USAGE | CCL_RS_BAD_SETTING | CCL_RS_MISMATCH => onecclResult_t::InvalidUsage,
        CCL_RS_STARTUP_FAILED | CCL_RS_SYSTEM_ERROR => onecclResult_t::SystemError,
        CCL_RS_RANK_LOST | CCL_RS_TIMEOUT | CCL_RS_ABORTED => onecclResult_t::Error,
        CCL_RS_DEVICE_ERROR => onecclResult_t::FailureGPU,
        CCL_RS_UNSUPPORTED => onecclResult_t::NotImplemented,
        CCL_RS_INTERNAL_ERROR => onecclResult_t::InternalError,
    }
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetVersion(version: Option<&mut c_int>) -> onecclResult_t {
    attempt("onecclGetVersion", || required(version, "version").map(|version| *version = VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn onecclExtractVersionComponents(
    code: c_int,
    major: Option<&mut c_int>,
    minor: Option<&mut c_int>,
    patch: Option<&mut c_int>,
) -> onecclResult_t {
    attempt("onecclExtractVersionComponents", || {
        *required(major, "major")? = code / 10000;
        *required(minor, "minor")? = code / 100 % 100;
        *required(patch, "patch")? = code % 100;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetErrorString(result: c_int) -> *const c_char {
    unasked::acknowledge();
    RESULT_NAMES.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
}

/// What ended `comm`, which another thread may have met; else the last error of this thread.
#[unsafe(no_mangle)]
extern "C" fn onecclGetLastError(comm: onecclComm_t) -> *const c_char {
    unasked::acknowledge();
    if let Ok(comm) = COMMS.get(handle(comm)) {
        // SAFETY: the message is valid until this thread's next error.
        let last = unsafe { CStr::from_ptr(boundary::last_message()) }.to_string_lossy().into_owned();
        boundary::attempt("oneccl", Logging::Silent, || {
            comm.communicator
                .check()
                .or_else(|error| last.ends_with(&error.to_string()).then_some(()).ok_or(error))
        });
    }
    boundary::last_message()
}

/// `CCL_LOG_LEVEL` is read once, by itself, so this has nothing to do.
#[unsafe(no_mangle)]
extern "C" fn onecclDebugInit() {}

#[unsafe(no_mangle)]
extern "C" fn onecclResetDebugInit() {}
