//! Calls into the library run without the GIL, and Python's signal handlers run while they wait.

use crate::errors::exception;
use ccl::{Error, ErrorKind};
use pyo3::{ffi, prelude::*};
use std::cell::{Cell, RefCell};

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    Python,
    Call,
    SignalHandler,
}

thread_local! {
    static DOING: Cell<Doing> = const { Cell::new(Doing::Python) };
    /// What a signal handler or a store raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `body` without the GIL. It has to, as another thread may hold a lock while it waits for the GIL.
pub fn without_gil<T: Send>(py: Python, body: impl FnOnce() -> T + Send) -> PyResult<T> {
    let before = DOING.get();
    if before == Doing::SignalHandler {
        // The interrupted call holds its communicator's lock.
        let message = "a signal handler cannot make a call while the one that it interrupted is waiting";
        return Err(exception(Error::new(ErrorKind::InvalidUsage, message)));
    }
    DOING.set(Doing::Call);
    let value = py.detach(body);
    DOING.set(before);
    RAISED.take().map_or(Ok(value), Err)
}

/// Has the running [`without_gil`] raise `raised`, whatever its body gives.
pub fn raise_later(raised: PyErr) {
    RAISED.set(Some(raised));
}

pub fn is_interrupted() -> bool {
    match DOING.get() {
        Doing::Call => {}
        Doing::Python => return is_main_thread() && Python::try_attach(is_ctrl_c_pending).unwrap_or(false),
        Doing::SignalHandler => return false,
    }
    DOING.set(Doing::SignalHandler);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    DOING.set(Doing::Call);
    raised.map(raise_later).is_some()
}

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// For the PyTorch backend, which calls through the C API. There handlers run once the call has returned, so that
/// they can use its group. Only a `KeyboardInterrupt` that is about to be raised ends the wait.
fn is_ctrl_c_pending(py: Python) -> bool {
    let raises = || -> PyResult<bool> {
        // The functions of `signal` are Python code, which would run the handlers that are due.
        let signal = py.import("sys")?.getattr("modules")?.get_item("_signal")?;
        let handler = signal.call_method1("getsignal", (signal.getattr("SIGINT")?,))?;
        Ok(handler.is(signal.getattr("default_int_handler")?))
    };
    // SAFETY: this thread holds the GIL.
    if unsafe { ffi::PyOS_InterruptOccurred() } == 0 {
        return false;
    }
    let raises = raises().unwrap_or(false);
    // SAFETY: it only marks the signal as due again, which asking had undone.
    unsafe { ffi::PyErr_SetInterrupt() };
    raises
}
