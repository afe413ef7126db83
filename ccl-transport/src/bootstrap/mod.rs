//! How ranks first find each other, apart from what carries their data afterwards.
//!
//! The ranks that make one communicator form a *session* at a *root*. Each holds a connection to it, directly or
//! through its host's leader, so a rank that dies is missed at once and one that is late is known by name.
//! Launchers and stores only tell the ranks where that root is.

mod client;
mod connect;
mod kvs;
mod launcher;
mod leader;
mod relay;
mod root;
mod server;
mod sessions;
mod table;
mod threads;
mod unique_id;
mod user_kvs;
mod user_kvs_client;
mod wire;

pub use crate::socket::JobKey;
pub use kvs::from_store;
pub use launcher::{Launcher, LauncherRoot, from_address, from_launcher, from_mpi, launcher};
pub use table::Table;
pub use threads::threads;
pub use unique_id::{UniqueId, from_unique_id};

use ccl_core::Result;
use std::{net::IpAddr, time::Duration};

/// One rank's part in the session that makes a communicator. It is dropped once that is made.
pub trait Rendezvous {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Gives every rank's bytes to every rank, in rank order. All ranks call it equally often.
    ///
    /// While it waits it calls `on_wait` every few tens of milliseconds with the ranks it still misses, as far
    /// as it knows them, and fails if `on_wait` does: the caller keeps the deadline and looks for deaths.
    fn exchange(&mut self, mine: &[u8], on_wait: &mut dyn FnMut(&[usize]) -> Result<()>) -> Result<Table>;

    /// Between exchanges: fails if the session has. It does not wait.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// A random key that only the ranks have, unless `CCL_JOB_KEY=none` let anyone in. Known after an exchange.
    fn job_key(&self) -> Option<JobKey>;

    /// The shortest round trip that the kernel has seen to the root, if this rank has reached it over TCP itself.
    fn round_trip(&self) -> Option<Duration> {
        None
    }

    /// This host's address on the way to the root, which is the one to advertise. It is loopback
    /// only if no rank came from another host. Known after an exchange.
    fn local_address(&self) -> Option<IpAddr>;
}
