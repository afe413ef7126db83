//! Meeting through an MPI communicator, over which rank 0 broadcasts its notice.

use super::{
    Rendezvous, UniqueId,
    approach::Waiter,
    board::{Board, from_board},
};
use crate::mpi::Communicator;
use ccl_core::{Result, Settings};

impl Board for Communicator {
    fn share(&mut self, notice: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let mut text = notice.unwrap_or_default().as_bytes().to_vec();
        text.resize(2 * UniqueId::BYTES, 0);
        let mut broadcast = self.broadcast(text)?;
        waiter.poll("a broadcast over MPI", |_| broadcast.test())
    }
}

/// This process's seat among the ranks of an MPI communicator. The first exchange is a collective call on it.
pub fn from_mpi(communicator: Communicator, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let (rank, size) = (communicator.rank(), communicator.size());
    from_board(communicator, rank, size, settings)
}
