//! Log lines for the host program.

use ccl_core::log;
use std::ffi::{CString, c_char, c_int, c_void};

pub const CCL_RS_LOG_ERROR: c_int = 1;
pub const CCL_RS_LOG_WARN: c_int = 2;
pub const CCL_RS_LOG_INFO: c_int = 3;
pub const CCL_RS_LOG_DEBUG: c_int = 4;

/// Gets a message of any CCL_RS_LOG_ level, without a final newline. It is called from any thread, possibly from
/// several at once, and must not call this library.
pub type ccl_rs_log_fn =
    Option<unsafe extern "C" fn(level: c_int, message: *const c_char, context: *mut c_void)>;

/// Sends all log lines to callback instead of stderr, whatever CCL_LOG_LEVEL says. NULL sends them to stderr again.
/// A call of the former callback that has begun on another thread may end after this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_set_log_callback(callback: ccl_rs_log_fn, context: *mut c_void) {
    let context = context.expose_provenance();
    log::set_sink(callback.map(|callback| -> log::Sink {
        Box::new(move |level, text| {
            let level = match level {
                log::Level::Error => CCL_RS_LOG_ERROR,
                log::Level::Warn => CCL_RS_LOG_WARN,
                log::Level::Info => CCL_RS_LOG_INFO,
                log::Level::Debug | log::Level::Trace => CCL_RS_LOG_DEBUG,
            };
            let Ok(message) = CString::new(text) else { return false };
            // SAFETY: the caller has given a function that takes its context on any thread.
            unsafe { callback(level, message.as_ptr(), std::ptr::with_exposed_provenance_mut(context)) };
            true
        })
    }));
}
