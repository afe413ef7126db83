//! Internals of ccl-rs. Nothing here is a stable interface: depend on `ccl-rs` instead.
//!
//! `ccl-rs` exports the types of the modules that are marked `missing_docs`, so their public methods are promised.

pub mod algorithms;
#[warn(missing_docs)]
mod call;
pub mod comm;
mod deadline;
#[warn(missing_docs)]
mod dtype;
#[warn(missing_docs)]
mod error;
pub mod eventcount;
pub mod executor;
pub mod flight_recorder;
pub mod fork;
pub mod grid;
pub mod kernel;
pub mod log;
pub mod membership;
#[warn(missing_docs)]
mod op;
pub mod plan;
pub mod selection;
pub mod settings;
pub mod signature;
pub mod sim;
#[warn(missing_docs)]
mod store;
pub mod sync;
pub mod thread;
pub mod topology;
pub mod trace;
pub mod transport;
pub mod warnings;
pub mod window;
#[warn(missing_docs)]
mod wire;

pub use call::{Call, Collective};
pub use deadline::Deadline;
pub use dtype::{DataType, Element, F8E4M3, F8E5M2, dtype_code, dtype_from_code};
pub use error::{Error, ErrorExt, ErrorKind, Result};
pub use op::{CustomOp, Op, op_code};
pub use settings::Settings;
pub use store::Store;
pub use topology::Topology;
pub use wire::Wire;
