//! What the command, the C and Python bindings and the tests need beyond the public interface.
//!
//! Nothing here is promised: any release may change or remove it.

use crate::options::Precedence;
use crate::{Communicator, Options, Result, UniqueId};
use ccl_core::{Settings, comm::Comm};

pub use crate::lengths::{Span, apart, in_place, used_buffers};

#[cfg(feature = "command")]
pub use crate::command::main as command;

pub fn core(comm: &Communicator) -> &Comm {
    comm.core()
}

/// A window without the slices, whose aliasing rules a binding's arrays do not keep.
pub fn window<T>(window: &crate::Window<T>) -> &ccl_core::comm::Window {
    &window.inner
}

/// [`Communicator::close`], for bindings that drop the communicator apart.
pub fn finalize(comm: &Communicator) -> Result<()> {
    comm.finalize()
}

/// For NCCL's shrink: a communicator of `members`, in rising order, who alone call this. `comm` may have failed.
/// `repetition` counts the earlier calls with the same members.
pub fn subset(comm: &Communicator, members: &[usize], repetition: u64) -> Result<Communicator> {
    comm.member.subset(members, repetition).map(Communicator::new)
}

/// Drops `value` when the call of `request` has ended, on whichever thread ends it.
pub fn keep(request: &crate::raw::Request, value: Box<dyn Send>) {
    request.0.keep(value);
}

/// Waits for every call that [`Communicator::start_on`] has queued.
pub fn finish_queued(comm: &Communicator) -> Result<()> {
    comm.devices.finish()
}

/// The communicator's device side.
pub fn devices(comm: &Communicator) -> &std::sync::Arc<ccl_gpu::Engine> {
    &comm.devices
}

/// Like [`Options::set`], unless the variable is set already.
pub fn set_default(options: Options, variable: &str, value: &str) -> Options {
    options.with(variable, value, Precedence::Default)
}

/// For oneCCL's key-value store: sets a value where `id` was made, or gives it, empty if there is none.
pub fn note(id: &UniqueId, key: &str, value: Option<&[u8]>) -> Result<Vec<u8>> {
    id.0.access_kvs(key, value, Settings::global()?)
}
