//! TCP: the connections of a process, and the network that carries data over them.
//!
//! Connections are made on demand by the [`Operator`], on the control thread, so that a rank which is busy
//! computing still answers. From then on the ranks' own threads read and write them.

mod network;
mod operator;
mod pulse;
mod reach;
mod stream;
mod switchboard;
mod uninherited;

pub use network::Tcp;
pub use operator::{Operator, Outcome};
pub use pulse::Pulse;
pub use reach::Prober;
pub use switchboard::{Card, Link, Purpose, Switchboard, Unreachable};
pub use uninherited::{Fence, Uninherited};
