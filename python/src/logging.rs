//! Log lines for `ccl_rs._logging`. They go through a socket, since a thread that holds one of the library's locks
//! must not wait for the interpreter.

use ccl_core::log;
use pyo3::prelude::*;
use std::os::{
    fd::{FromRawFd, RawFd},
    unix::net::UnixDatagram,
};

/// Takes over a non-blocking socket, and sends each line to it behind the byte of its `logging` level.
/// A line that the socket does not take goes to stderr.
#[pyfunction]
pub fn log_to_socket(descriptor: RawFd) {
    // SAFETY: the package has detached the descriptor from its own socket.
    let socket = unsafe { UnixDatagram::from_raw_fd(descriptor) };
    log::set_sink(Some(Box::new(move |level, text| {
        let level = match level {
            log::Level::Error => 40,
            log::Level::Warn => 30,
            log::Level::Info => 20,
            log::Level::Debug | log::Level::Trace => 10,
        };
        socket.send(&[&[level], text.as_bytes()].concat()).is_ok()
    })));
}
