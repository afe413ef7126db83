//! Start-up through an MPI communicator, over which rank 0 broadcasts the root's id.

use super::{
    Rendezvous, UniqueId,
    connect::Waiter,
    kvs::{Kvs, from_kvs},
};
use crate::mpi::Communicator;
use ccl_core::{Result, Settings, settings::Network};

impl Kvs for Communicator {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let mut text = root_id.unwrap_or_default().as_bytes().to_vec();
        text.resize(UniqueId::TEXT_BYTES, 0);
        // MPI does not say who is missing.
        waiter.missing.clear();
        let mut bitwise_or = self.bitwise_or(&text)?;
        let root_id = waiter.poll("the other ranks of the MPI communicator", |_| bitwise_or.test())?;
        if waiter.settings.network == Some(Network::Mpi) {
            self.create_comm()?;
        }
        Ok(root_id)
    }
}

/// This process's client among the ranks of an MPI communicator. The first exchange is a collective call on it.
pub fn from_mpi(communicator: Communicator, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let (rank, size) = (communicator.rank(), communicator.size());
    from_kvs(communicator, rank, size, settings)
}
