//! Ranks on one host. Each communicator has one anonymous memory file a host, which its ranks map and then
//! close: nothing has a name, so nothing is left behind, and the size of /dev/shm does not matter.

mod block;
mod keeper;
mod layout;
mod link;
mod mapping;
mod pair;
mod process;
mod queue;
mod roster;
mod transport;

pub use block::Block;
pub use keeper::{Keeper, KeeperAddress};
pub use layout::message_bytes;
pub use process::Process;
pub use roster::HostRoster;
pub use transport::Shm;

/// What the queues run on. The model checker swaps this module for its own.
mod platform {
    pub use std::sync::atomic::AtomicU64;
}
