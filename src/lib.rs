//! Collective communications across processes, hosts and GPUs.

pub use ccl_core::{DataType, Element, Error, ErrorKind, Op, Result};
