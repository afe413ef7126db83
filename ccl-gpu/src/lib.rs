//! Internals of ccl-rs: collectives on device memory. Nothing here is a stable interface.

#[warn(missing_docs)]
mod backend;
mod cuda;
mod device;
mod driver;
mod executor;
pub mod kernel;
pub mod level_zero;
mod opencl;
pub mod streams;

pub use backend::{Backend, RawQueue, adopt, open};
pub use device::{
    Allocation, Command, Device, DeviceInfo, Handle, HostEvent, Memory, MemoryKind, Place, Queue, Sharing,
    StreamBlock,
};
pub use executor::{Engine, ForeignQueue, Group, On, on_foreign};
pub use streams::Streams;
