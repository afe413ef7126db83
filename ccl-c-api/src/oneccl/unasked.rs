//! Callers of the stream calls may drop return codes, as PyTorch's XCCL does, and would take a refused call's input for
//! its result. So one that goes on without asking for the error is ended, like one whose queue is held.

use crate::dispatch;
use ccl::{Error, Result};
use ccl_core::{Settings, settings::OnDeviceError, sync::Condvar, sync::Mutex};
use std::cell::Cell;

static UNASKED: Mutex<Option<Error>> = Mutex::new(None);
static ASKED: Condvar = Condvar::new();

thread_local! {
    /// A group's error is asked for after its end.
    static IS_REFUSED_IN_GROUP: Cell<bool> = const { Cell::new(false) };
}

fn note(error: &Error) {
    if dispatch::in_group() {
        IS_REFUSED_IN_GROUP.set(true);
    } else if Settings::global().is_ok_and(|settings| settings.on_device_error == OnDeviceError::Hold) {
        UNASKED.lock().get_or_insert_with(|| error.clone());
    }
}

/// Makes a call on a stream, once any earlier error has been asked for. Another thread may be about to do that.
pub fn stream_call(call: impl FnOnce() -> Result<()>) -> Result<()> {
    let (unasked, _) =
        ASKED.wait_timeout_while(UNASKED.lock(), ccl_gpu::ERROR_TIMEOUT, |unasked| unasked.is_some());
    if let Some(error) = &*unasked {
        ccl_gpu::end_process(
            "the program goes on past a refused call, and has not asked for the error within 10 s",
            error,
        );
    }
    drop(unasked);
    call().inspect_err(note)
}

pub fn end_group(ended: Result<()>) -> Result<()> {
    if !dispatch::in_group() && IS_REFUSED_IN_GROUP.take() {
        ended.as_ref().err().into_iter().for_each(note);
    }
    ended
}

/// The program shows that it looks at errors.
pub fn acknowledge() {
    if UNASKED.lock().take().is_some() {
        ASKED.notify_all();
    }
}
