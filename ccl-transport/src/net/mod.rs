//! Between hosts: one adapter that makes a [`Transport`](ccl_core::transport::Transport) of any [`Network`].
//!
//! A process has one [`Endpoint`], which all its communicators share. Whoever polls it takes in everything that
//! has arrived, for any communicator, and flow control bounds how much that can be. So a communicator that
//! nobody reads holds up no other.

mod device;
mod endpoint;
mod header;
mod network;
mod pool;
mod queue;
mod receives;
mod state;
mod tags;
mod transfers;
mod transport;

pub use endpoint::{Endpoint, Traffic};
pub(crate) use header::HEADER;
pub(crate) use network::set_entry;
pub use network::{
    Completion, EAGER_TAG, Fabric, Limits, Loss, MAIN_PORT, MAX_STRIPES, Network, PORTS, Peer, Port, Posted,
    Region, Sending, Span, Token, split_port, with_port,
};
pub use state::Sleeper;
pub(crate) use transport::NetTransport;

/// A random number that stands for one process.
pub type NodeId = u64;
