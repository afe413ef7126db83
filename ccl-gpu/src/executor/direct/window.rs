//! Windows on device memory. Each part is mapped by the ranks that have a link with its owner.

use super::{connection::Connection, control::Lane, order::Order};
use crate::Memory;
use crate::program::{FIFO_BYTES, Fifo, FifoKind};
use ccl_core::comm::Comm;
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use std::{collections::BTreeMap, sync::Arc};

pub(super) struct Peer {
    pub part: Arc<dyn Memory>,
    /// `None` for this rank itself.
    pub connection: Option<Arc<Connection>>,
    /// For waits, and for signals.
    pub orders: [Mutex<Order>; 2],
}

/// A part's allocation is its data, and then a FIFO's end for each rank of the host.
pub struct Window {
    pub comm: Arc<Comm>,
    pub bytes: usize,
    pub(super) peers: BTreeMap<usize, Peer>,
}

pub(super) fn ends_offset(bytes: usize) -> usize {
    bytes.next_multiple_of(FIFO_BYTES)
}

impl Window {
    /// The ranks whose parts are mapped here, this one included.
    pub fn peers(&self) -> Vec<usize> {
        self.peers.keys().copied().collect()
    }

    pub(super) fn peer(&self, rank: usize) -> Result<&Peer> {
        let size = self.comm.size();
        self.peers.get(&rank).ok_or_else(|| match rank < size {
            true => error!(
                Unsupported,
                "this rank's device cannot reach the memory of rank {rank}; use send and recv"
            ),
            false => error!(InvalidArgument, "peer is {rank}, but the ranks are 0 to {}", size - 1),
        })
    }

    pub fn part(&self, rank: usize) -> Result<Arc<dyn Memory>> {
        Ok(self.peer(rank)?.part.clone())
    }

    pub(super) fn counter(&self, rank: usize, sends: bool) -> Result<Fifo> {
        let (own_rank, peer) = (self.comm.rank, self.peer(rank)?);
        let end = |part: &dyn Memory, of: usize| {
            let index = self.comm.topology.neighbours(own_rank).partition_point(|&other| other < of);
            part.place().at(ends_offset(self.bytes) + index * FIFO_BYTES).address()
        };
        let time_sliced = peer.connection.as_ref().filter(|connection| sends && connection.is_time_sliced);
        let link = time_sliced.and_then(|connection| connection.route.as_ref().ok());
        Ok(Fifo {
            own: end(&*self.peer(own_rank)?.part, rank),
            theirs: end(&*peer.part, own_rank),
            kind: FifoKind::Counter,
            doorbells: link.map_or(0, |link| link.fifo(Lane::Transfers, sends, 0, true).doorbells),
            ..Fifo::default()
        })
    }
}
