//! Where results and panics become status codes, and their messages stay behind for the thread.

use crate::status::ccl_rs_status::{self, *};
use ccl::{ErrorKind, Result};
use std::{
    any::Any,
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Logging {
    Silent,
    /// Errors go to stderr too, except for one that repeats the thread's last.
    ToStderr,
}

thread_local! {
    /// The message, and the rank that it blames.
    static LAST_ERROR: RefCell<(CString, Option<usize>)> = RefCell::default();
}

/// Runs the body of the exported `function`.
#[inline(always)]
pub fn attempt(function: &str, logging: Logging, body: impl FnOnce() -> Result<()>) -> ccl_rs_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => CCL_RS_OK,
        Ok(Err(error)) => failed(function, logging, error),
        Err(panic) => panicked(function, logging, panic),
    }
}

/// Valid until the thread's next error, and empty before its first.
pub fn last_message() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn last_blamed_rank() -> Option<usize> {
    LAST_ERROR.try_with(|last| last.borrow().1).ok()?
}

#[cold]
fn failed(function: &str, logging: Logging, error: ccl::Error) -> ccl_rs_status {
    remember(format!("{function}: {error}"), error.rank(), logging);
    match error.kind() {
        ErrorKind::InvalidArgument => CCL_RS_INVALID_ARGUMENT,
        ErrorKind::InvalidUsage => CCL_RS_INVALID_USAGE,
        ErrorKind::Setting => CCL_RS_BAD_SETTING,
        ErrorKind::Startup => CCL_RS_STARTUP_FAILED,
        ErrorKind::Mismatch => CCL_RS_MISMATCH,
        ErrorKind::RankLost => CCL_RS_RANK_LOST,
        ErrorKind::Timeout => CCL_RS_TIMEOUT,
        ErrorKind::Aborted => CCL_RS_ABORTED,
        ErrorKind::System => CCL_RS_SYSTEM_ERROR,
        ErrorKind::Device => CCL_RS_DEVICE_ERROR,
        ErrorKind::Unsupported => CCL_RS_UNSUPPORTED,
        _ => CCL_RS_INTERNAL_ERROR,
    }
}

#[cold]
fn panicked(function: &str, logging: Logging, panic: Box<dyn Any + Send>) -> ccl_rs_status {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    remember(format!("{function}: a bug in ccl-rs: {}", text.unwrap_or("no message")), None, logging);
    CCL_RS_INTERNAL_ERROR
}

fn remember(message: String, rank: Option<usize>, logging: Logging) {
    let text = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // Destructors of C++ statics call in after the thread's own variables are gone.
    let before = LAST_ERROR.try_with(|last| last.replace((text, rank)).0);
    if logging == Logging::ToStderr && !before.is_ok_and(|before| before.as_bytes() == message.as_bytes()) {
        ccl_core::log!(Error, "{message}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert!(attempt("call", Logging::Silent, || panic!("planted")) == CCL_RS_INTERNAL_ERROR);
        // SAFETY: the message is valid until this thread's next error.
        assert_eq!(unsafe { std::ffi::CStr::from_ptr(last_message()) }, c"call: a bug in ccl-rs: planted");
    }
}
