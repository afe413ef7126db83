//! Collective communications across processes, hosts and GPUs. Linux only.
//!
//! A [`Communicator`] joins some *ranks*, which are processes or threads. All of them make the same
//! collective calls in the same order; if they do not, or one dies, the others get an [`Error`] that names it.
//!
//! ```
//! # fn main() -> ccl::Result<()> {
//! let comm = ccl::init()?; // joins whatever launched this process
//! let mut gradients = vec![comm.rank() as f32; 1024];
//! comm.allreduce(&mut gradients, ccl::Op::Avg)?;
//! comm.close()
//! # }
//! ```
//!
//! Calls come in three forms. Blocking ones borrow their buffers. Those that begin with `start_` own a
//! `Vec` and give a [`Request`], to wait for or to `.await`. Those on a [`Scope`] borrow without blocking, alone or as a group.
//!
//! A [`Window`] is memory that the ranks of a host read and write directly.
#![warn(missing_docs)]

mod calls;
mod communicator;
pub mod device;
#[doc(hidden)]
pub mod internal;
mod lengths;
mod options;
mod plain_data;
pub mod raw;
mod request;
mod scope;
mod unique_id;
mod validation;
mod window;

pub use ccl_core::trace::Range;
pub use ccl_core::{CustomOp, DataType, Element, Error, ErrorKind, F8E4M3, F8E5M2, Op, Result, Store, Wire};
pub use communicator::{Communicator, Shrunk};
pub use half::{bf16, f16};
pub use options::{Options, init, local};
pub use plain_data::PlainData;
pub use request::Request;
pub use scope::Scope;
pub use unique_id::UniqueId;
pub use window::Window;

/// Names the time until the result is dropped in the trace that `CCL_TRACE` asks for. Without it, does nothing.
///
/// ```
/// for step in 0..3 {
///     let _step = ccl::range(&format!("step {step}"));
/// }
/// ```
pub fn range(name: &str) -> Range {
    ccl_core::trace::range(name)
}

// In the library so that the Python package can bring the same command.
#[cfg(feature = "command")]
#[path = "bin/ccl/command.rs"]
mod command;
