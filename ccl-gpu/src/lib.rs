//! Internals of ccl-rs: collectives on device memory. Nothing here is a stable interface.

mod backend;
mod device;
pub mod kernel;

pub use backend::{Backend, RawQueue};
pub use device::{
    Allocation, Command, Device, DeviceInfo, Gate, Handle, Memory, MemoryKind, Place, Queue, Sharing,
    load_driver,
};
