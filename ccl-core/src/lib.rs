//! Internals of ccl-rs. Nothing here is a stable interface: depend on `ccl-rs` instead.

pub mod algorithms;
pub mod bell;
mod call;
pub mod comm;
mod dtype;
mod error;
pub mod executor;
pub mod fork;
pub mod journal;
pub mod kernel;
pub mod log;
mod op;
pub mod plan;
pub mod roster;
pub mod selection;
pub mod settings;
pub mod signature;
pub mod sim;
mod store;
pub mod sync;
pub mod thread;
mod topology;
pub mod trace;
pub mod transport;

pub use call::{Call, Collective};
pub use dtype::{DataType, Element, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result};
pub use op::{CustomOp, Op};
pub use settings::Settings;
pub use store::Store;
pub use topology::Topology;
