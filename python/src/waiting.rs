//! Calls into the library run without the GIL, and Python's signal handlers run while they wait.

use crate::errors::exception;
use ccl::{Error, ErrorKind};
use pyo3::prelude::*;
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
    if DOING.get() != Doing::Call {
        return false;
    }
    DOING.set(Doing::SignalHandler);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    DOING.set(Doing::Call);
    raised.map(raise_later).is_some()
}
