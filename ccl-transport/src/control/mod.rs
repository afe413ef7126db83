//! The control plane between hosts, whatever network carries the data.
//!
//! A rank that is stuck asks the rank it waits for how it is, over a TCP link that is made for the purpose and
//! closed when it falls idle. A sleeping thread answers, so a rank that is busy computing does too. The link
//! itself shows that a peer is lost, and `monitors` can prove that it is dead. `plane`, `agreement` and `tree`
//! hold the logic, and do no I/O.

mod agreement;
mod links;
mod membership;
mod message;
mod monitors;
mod node;
mod plane;
mod tree;
mod voting;

pub(crate) use membership::{RemoteMembership, RemoteStatus};
pub(crate) use message::RankId;
pub use node::Node;
pub(crate) use plane::{RankState, ranks_ahead};
