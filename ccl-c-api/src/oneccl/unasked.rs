//! Callers of the stream calls may drop return codes, as PyTorch's XCCL does, and would take a refused call's input for
//! its result. So one that goes on without asking for the error is ended, like one whose queue is held.

use crate::{dispatch, sycl};
use ccl::{Error, Result};
use ccl_core::{Settings, log, settings::OnDeviceError, sync::Condvar, sync::Mutex};
use std::ffi::{c_int, c_void};
use std::{cell::Cell, process, ptr, sync::Once};

unsafe extern "C" {
    /// glibc's `atexit` that also gives the status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

static UNASKED: Mutex<Option<Error>> = Mutex::new(None);
static ASKED: Condvar = Condvar::new();

thread_local! {
    /// A group's error is asked for after its end.
    static IS_REFUSED_IN_GROUP: Cell<bool> = const { Cell::new(false) };
    static IS_RECORDED_IN_GROUP: Cell<bool> = const { Cell::new(false) };
}

fn may_end_process() -> bool {
    Settings::global().is_ok_and(|settings| settings.on_device_error == OnDeviceError::Hold)
}

/// A graph is replayed without any call to the library, so there would be no later chance to stop the program.
fn stop_recording(error: &Error) {
    if may_end_process() {
        ccl_gpu::end_process(
            "a call cannot be recorded, and every replay of its SYCL graph would skip it",
            error,
        );
    }
}

fn note(error: &Error) {
    if dispatch::in_group() {
        IS_REFUSED_IN_GROUP.set(true);
    } else if may_end_process() {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| {
            // SAFETY: the library is never unloaded.
            _ = unsafe { on_exit(at_exit, ptr::without_provenance_mut(process::id() as usize)) }
        });
        UNASKED.lock().get_or_insert_with(|| error.clone());
    }
}

/// A program whose last call was refused must not report success. A forked child has made no such call.
extern "C" fn at_exit(status: c_int, process_id: *mut c_void) {
    if status != 0 || process_id.addr() != process::id() as usize {
        return;
    }
    let Some(error) = UNASKED.lock().take() else { return };
    log!(
        Error,
        "the program never asked for the error of a refused call, so its status is 1; CCL_ON_DEVICE_ERROR=release would leave it: {error}"
    );
    // SAFETY: glibc lets a handler call `exit`, and goes on with the remaining handlers.
    unsafe { libc::exit(1) }
}

/// Makes a call on a stream, once any earlier error has been asked for. Another thread may be about to do that.
///
/// # Safety
/// `stream` points to a `sycl::queue`.
pub unsafe fn stream_call(stream: *mut c_void, call: impl FnOnce() -> Result<()>) -> Result<()> {
    let (unasked, _) =
        ASKED.wait_timeout_while(UNASKED.lock(), ccl_gpu::ERROR_TIMEOUT, |unasked| unasked.is_some());
    if let Some(error) = &*unasked {
        ccl_gpu::end_process(
            "the program goes on past a refused call, and has not asked for the error within 10 s",
            error,
        );
    }
    drop(unasked);
    let outcome = call();
    // SAFETY: by the caller's promise.
    if (outcome.is_err() || dispatch::in_group()) && unsafe { sycl::is_recording(stream) } {
        match &outcome {
            Err(error) => stop_recording(error),
            Ok(()) => IS_RECORDED_IN_GROUP.set(true),
        }
    }
    outcome.inspect_err(note)
}

pub fn end_group(ended: Result<()>) -> Result<()> {
    if dispatch::in_group() {
        return ended;
    }
    let is_recorded = IS_RECORDED_IN_GROUP.take();
    let is_refused = IS_REFUSED_IN_GROUP.take();
    match &ended {
        Err(error) if is_recorded => stop_recording(error),
        Err(error) if is_refused => note(error),
        _ => {}
    }
    ended
}

/// The program shows that it looks at errors.
pub fn acknowledge() {
    if UNASKED.lock().take().is_some() {
        ASKED.notify_all();
    }
}
