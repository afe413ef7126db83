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
pub mod program;
mod streams;

pub use backend::{Backend, RawQueue, adopt, open};
pub use device::{
    Allocation, Command, Device, DeviceInfo, Execution, Handle, HostEvent, KernelDevice, Mark, Memory,
    MemoryKind, Place, Queue, SideQueue, StagedDevice, StreamBlock,
};
pub use executor::{
    ERROR_PATIENCE, Engine, ForeignQueue, Group, On, OneSided, Reducer, Window, end_process, on_foreign,
};
pub use streams::Streams;
