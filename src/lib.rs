//! Collective communications across processes, hosts and GPUs.

pub use ccl_core::{DataType, Element, Error, ErrorKind, Op, Result};

// In the library so that the Python package can bring the same command.
#[cfg(feature = "command")]
#[doc(hidden)]
#[path = "bin/ccl/command.rs"]
pub mod command;
