//! How ranks first find each other, apart from what carries their data afterwards.

pub use crate::socket::JobKey;

use ccl_core::Result;
use std::net::IpAddr;

/// One rank's seat at the meeting that makes a communicator. It is dropped once that is made.
pub trait Rendezvous {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Gives every rank's bytes to every rank, in rank order. All ranks call it equally often.
    ///
    /// While it waits it calls `watch` every few tens of milliseconds with the ranks it still misses, as far
    /// as it knows them, and fails if `watch` does: the caller keeps the deadline and looks for deaths.
    fn exchange(
        &mut self,
        mine: &[u8],
        watch: &mut dyn FnMut(&[usize]) -> Result<()>,
    ) -> Result<Vec<Vec<u8>>>;

    /// The key that came with the launcher, the unique id or `CCL_JOB_KEY`.
    fn job_key(&self) -> Option<JobKey>;

    /// This host's address on the way to the meeting place, which is the one to advertise.
    fn local_address(&self) -> Option<IpAddr>;
}
