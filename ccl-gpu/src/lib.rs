//! Internals of ccl-rs: collectives on device memory. Nothing here is a stable interface.

#[warn(missing_docs)]
mod backend;
mod cuda;
mod device;
#[warn(missing_docs)]
mod discovery;
mod driver;
mod executor;
pub mod kernel;
pub mod level_zero;
mod memory;
mod opencl;
pub mod program;
mod streams;

pub use backend::{Backend, RawQueue};
pub use cuda::current::{current_cuda_device, record_cuda_event};
pub use cuda::pci_address_in_use;
pub use device::{
    Command, Device, DeviceInfo, Execution, HostEvent, KernelDevice, Mark, Queue, SideQueue, StagedDevice,
    StreamBlock,
};
pub use discovery::{adopt, open};
pub use executor::{
    ERROR_TIMEOUT, Engine, ForeignQueue, Group, On, OneSided, Reducer, Window, end_process, free_left_over,
    on_foreign, with_factor_at, with_wrapping_averages,
};
pub use memory::{Allocation, Handle, Memory, MemoryKind, Place};
pub use streams::Streams;
