//! TCP: the connections of a process, and the network that carries data over them.
//!
//! Connections are made on demand by the connector, on the control thread, so that a rank which is busy
//! computing still answers. From then on the ranks' own threads read and write them.

mod address_book;
mod connector;
mod contact;
mod keepalive;
mod manager;
mod network;
mod prober;
mod readiness;
mod stall;
mod stream;

pub(crate) use address_book::Directory;
pub(crate) use connector::Connector;
pub use contact::Contact;
pub(crate) use keepalive::{Keepalive, SilenceTimer, Verdict, min_round_trip, peer_address};
pub(crate) use manager::{Connection, Unreachable};
pub use manager::{ConnectionManager, Purpose};
pub use network::Tcp;
pub use prober::Prober;
pub(crate) use stall::{Flow, StallDetector};
