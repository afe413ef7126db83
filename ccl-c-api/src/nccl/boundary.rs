//! NCCL's result codes, and the message of the last error.

use crate::{
    boundary::{self, Logging},
    status::ccl_rs_status::{self, *},
    translation::Face,
};
use ccl::{Error, Result};
use ccl_core::{fork::PerProcess, sync::Mutex};
use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_int},
};

pub const FACE: Face = Face { prefix: "nccl", types: 12 };

/// The version of NCCL whose ABI this is: 2.32.3.
pub const VERSION: c_int = 23203;

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum ncclResult_t {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7,
    Timeout = 8,
}

const RESULT_NAMES: [&CStr; 9] = [
    c"no error",
    c"CUDA error",
    c"system error",
    c"internal error",
    c"invalid argument",
    c"invalid usage",
    c"another rank died, left or aborted",
    c"in progress",
    c"timeout",
];

/// How a function that has not failed returns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Done,
    /// It goes on in the background, and `ncclCommGetAsyncError` tells when it has ended.
    InProgress,
}

/// NCCL keeps one for the process, and its callers ask for it on any thread.
static LAST_ERROR: PerProcess<Mutex<CString>> = PerProcess::new();

/// Errors are printed too, since many callers show only the code.
#[inline(always)]
pub fn attempt(function: &str, body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    result(boundary::attempt(function, Logging::ToStderr, body))
}

/// As [`attempt`], for a function that may go on in the background.
pub fn attempt_async(function: &str, body: impl FnOnce() -> Result<Progress>) -> ncclResult_t {
    let mut progress = Progress::Done;
    let result = attempt(function, || body().map(|reached| progress = reached));
    if progress == Progress::InProgress { ncclResult_t::InProgress } else { result }
}

/// The code of an error that has been printed already. It becomes the last error.
pub fn report(function: &str, error: Error) -> ncclResult_t {
    result(boundary::attempt(function, Logging::Silent, || Err(error)))
}

#[inline]
fn result(status: ccl_rs_status) -> ncclResult_t {
    let result = match status {
        CCL_RS_OK => return ncclResult_t::Success,
        CCL_RS_INVALID_ARGUMENT => ncclResult_t::InvalidArgument,
        CCL_RS_INVALID_USAGE | CCL_RS_BAD_SETTING | CCL_RS_MISMATCH | CCL_RS_UNSUPPORTED => {
            ncclResult_t::InvalidUsage
        }
        CCL_RS_STARTUP_FAILED | CCL_RS_SYSTEM_ERROR => ncclResult_t::SystemError,
        CCL_RS_RANK_LOST | CCL_RS_ABORTED => ncclResult_t::RemoteError,
        CCL_RS_TIMEOUT => ncclResult_t::Timeout,
        CCL_RS_DEVICE_ERROR => ncclResult_t::UnhandledCudaError,
        CCL_RS_INTERNAL_ERROR => ncclResult_t::InternalError,
    };
    // SAFETY: the message is valid until this thread's next error.
    *LAST_ERROR.get().lock() = unsafe { CStr::from_ptr(boundary::last_message()) }.to_owned();
    result
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    RESULT_NAMES.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
}

/// The text is valid until this thread asks again. As in NCCL, the communicator is not looked at.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    thread_local!(static COPY: RefCell<CString> = RefCell::default());
    let refresh = |copy: &RefCell<CString>| {
        let (mut copy, last) = (copy.borrow_mut(), LAST_ERROR.get().lock());
        if *copy != *last {
            *copy = last.clone();
        }
        copy.as_ptr()
    };
    COPY.try_with(refresh).unwrap_or(c"".as_ptr())
}
