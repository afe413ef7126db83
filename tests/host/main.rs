//! Healthy jobs on one host, through the public API.

mod arithmetic;
mod awaiting;
mod bad_input;
mod channels;
#[path = "../collective_check/mod.rs"]
mod collective_check;
mod communicators;
mod embedding;
mod logging;
mod nonblocking;
mod plain_data;
mod point_to_point;
mod properties;
mod settings;
mod shapes;
mod windows;

use ccl::{Communicator, Options, Result};

/// Options under which a stuck test fails instead of hanging.
fn options() -> Options {
    Options::new().set("CCL_TIMEOUT", "120")
}

/// Runs `body` on threads as ranks, and closes their communicator.
fn ranks<T: Send>(options: Options, size: usize, body: impl Fn(&Communicator) -> Result<T> + Sync) -> Vec<T> {
    options.local(size, |comm| body(&comm).and_then(|value| comm.close().map(|()| value))).unwrap()
}
