//! Internals of ccl-rs: collectives on device memory. Nothing here is a stable interface.

mod backend;
mod cuda;
mod device;
mod driver;
mod executor;
pub mod kernel;
pub mod level_zero;
mod opencl;
pub mod streams;

pub use backend::{Backend, RawQueue};
pub use device::{
    Allocation, Command, Device, DeviceInfo, Gate, Handle, Latch, Memory, MemoryKind, Place, Queue, Sharing,
};
pub use driver::load_driver;
pub use executor::{Engine, ForeignQueue, Group, On};
pub use streams::Streams;
