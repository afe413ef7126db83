//! Requests and groups.

use super::{attempt, ccl_rs_request, ccl_rs_status};
use crate::{
    arguments::required,
    dispatch::{self, REQUESTS, handle},
};
use ccl::Result;
use ccl_core::error;
use std::ffi::{c_int, c_void};

fn not_started() -> ccl::Error {
    error!(InvalidUsage, "the call cannot start before its group has ended")
}

fn finish(
    request: *mut ccl_rs_request,
    outcome: Result<Option<usize>>,
    source: Option<&mut c_int>,
) -> Result<()> {
    REQUESTS.remove(handle(request))?;
    let sender = outcome?;
    if let Some(source) = source {
        *source = sender.map_or(-1, |rank| rank as c_int);
    }
    Ok(())
}

/// Waits for the call to end, frees the request, and returns the call's status.
/// source is NULL, or gets the rank that sent for a receive and -1 for other calls.
/// Inside the call's open group, or an operator of its communicator, it returns CCL_RS_INVALID_USAGE and frees nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_request_wait(
    request: *mut ccl_rs_request,
    source: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_request_wait", || {
        let held = REQUESTS.get(handle(request))?;
        let started = held.get().ok_or_else(not_started)?;
        let outcome = started.as_ref().map_err(Clone::clone).and_then(|started| started.wait());
        if outcome.is_err() && started.as_ref().is_ok_and(|started| started.test().is_none()) {
            // Only the wait was refused.
            return outcome.map(drop);
        }
        finish(request, outcome, source)
    })
}

/// Sets *done to 0 if the call has not ended. Else it sets it to 1 and does what ccl_rs_request_wait does.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_request_test(
    request: *mut ccl_rs_request,
    done: Option<&mut c_int>,
    source: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_request_test", || {
        let (held, done) = (REQUESTS.get(handle(request))?, required(done, "done")?);
        let outcome = held.get().and_then(|started| match started {
            Ok(started) => started.test(),
            Err(error) => Some(Err(error.clone())),
        });
        *done = outcome.is_some().into();
        outcome.map_or(Ok(()), |outcome| finish(request, outcome, source))
    })
}

/// Is told that a call has ended. It must return soon, and must not call this library.
pub type ccl_rs_notify = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Calls its function when it is dropped.
struct Notification(unsafe extern "C" fn(*mut c_void), *mut c_void);

// SAFETY: the function may be called on any thread, by the C caller's promise.
unsafe impl Send for Notification {}

impl Drop for Notification {
    fn drop(&mut self) {
        // SAFETY: the function takes this argument, by the C caller's promise.
        unsafe { self.0(self.1) }
    }
}

/// Has notify called once, on any thread, when the call has ended; at once if it has. The request stays as it is.
/// Inside the call's open group it returns CCL_RS_INVALID_USAGE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_request_notify(
    request: *mut ccl_rs_request,
    notify: ccl_rs_notify,
    context: *mut c_void,
) -> ccl_rs_status {
    attempt("ccl_rs_request_notify", || {
        let (held, notify) = (REQUESTS.get(handle(request))?, required(notify, "notify")?);
        let started = held.get().ok_or_else(not_started)?;
        let notification = Notification(notify, context);
        if let Ok(started) = started {
            ccl::internal::keep(started, Box::new(notification));
        }
        Ok(())
    })
}

/// Frees the request without waiting. The call goes on, and its buffers stay in use.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_request_free(request: *mut ccl_rs_request) -> ccl_rs_status {
    attempt("ccl_rs_request_free", || REQUESTS.remove(handle(request)).map(drop))
}

/// From here this thread's calls, on any communicators, are only checked and kept. Groups nest.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_group_start() -> ccl_rs_status {
    attempt("ccl_rs_group_start", dispatch::start_group)
}

/// The outermost end starts the kept calls together, and waits for the host calls that have no request.
/// It returns the first error of those. If a call was refused, none starts and it returns that error.
/// Small allreduces travel as one.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_group_end() -> ccl_rs_status {
    attempt("ccl_rs_group_end", || dispatch::end_group(false))
}
