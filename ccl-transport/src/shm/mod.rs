//! Ranks on one host. Each communicator has one anonymous memory file a host, which its ranks map and then
//! close: nothing has a name, so nothing is left behind, and the size of /dev/shm does not matter.

mod buffer;
mod descriptor_server;
mod layout;
mod lending;
mod link;
mod mapping;
mod membership;
mod pair;
mod pool;
mod process;
mod queue;
mod segment;
mod sharing;
mod transport;
mod window;

pub use descriptor_server::{DescriptorServer, DescriptorServerAddress, Offered};
pub use mapping::{Mapping, memory_file};
pub use membership::HostMembership;
pub use process::Process;
pub use segment::Segment;
pub use transport::Shm;
pub use window::share_window;

/// What the queues run on. The model checker swaps this module for its own.
mod platform {
    pub use std::sync::atomic::AtomicU64;
}
