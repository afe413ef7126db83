//! Internals of ccl-rs. Nothing here is a stable interface: depend on `ccl-rs` instead.

mod call;
mod dtype;
mod error;
pub mod kernel;
pub mod log;
mod op;
pub mod settings;
mod store;
pub mod transport;

pub use call::{Call, Collective};
pub use dtype::{DataType, Element, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result};
pub use op::{CustomOp, Op};
pub use settings::Settings;
pub use store::Store;
