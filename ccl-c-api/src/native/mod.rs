//! Our own C API. `include/ccl_rs.h` is generated from this module, comments included.

mod calls;
mod communicator;
mod device_windows;
mod joining;
mod logging;
mod operators;
mod queue;
mod ranges;
mod recovery;
mod requests;
mod windows;

use crate::boundary::{self, Logging};
use crate::status::ccl_rs_status::{self, CCL_RS_INTERNAL_ERROR};
use ccl::Result;
use std::ffi::{CStr, c_char, c_int};

/// Some ranks that make calls together.
pub struct ccl_rs_comm;

/// A call that was started and has not been seen to end.
pub struct ccl_rs_request;

#[inline(always)]
fn attempt(function: &str, body: impl FnOnce() -> Result<()>) -> ccl_rs_status {
    boundary::attempt(function, Logging::Silent, body)
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// A few words for a status.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_status_name(status: c_int) -> *const c_char {
    const NAMES: [&CStr; CCL_RS_INTERNAL_ERROR as usize + 1] = [
        c"ok",
        c"invalid argument",
        c"invalid usage",
        c"bad setting",
        c"start-up failed",
        c"mismatch",
        c"rank lost",
        c"timeout",
        c"aborted",
        c"system error",
        c"device error",
        c"unsupported",
        c"internal error",
    ];
    NAMES.get(status as usize).unwrap_or(&c"unknown status").as_ptr()
}

/// The whole message of this thread's last error, or "". It is valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_last_error() -> *const c_char {
    boundary::last_message()
}

/// The rank that this thread's last error blames, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_last_error_rank() -> c_int {
    boundary::last_blamed_rank().map_or(-1, |rank| rank as c_int)
}
