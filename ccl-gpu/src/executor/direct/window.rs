//! Windows on device memory. Each part is mapped by the ranks that have a link with its owner.

use super::{connection::Connection, control::Lane, order::Order};
use crate::program::{FIFO_BYTES, Fifo, FifoKind};
use crate::{Memory, Place};
use ccl_core::comm::Comm;
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use std::{collections::BTreeMap, sync::Arc};

/// A stretch of an allocation.
pub(super) struct Part {
    /// `None` for the caller's own memory.
    pub _allocation: Option<Arc<dyn Memory>>,
    pub start: Place,
}

// SAFETY: it keeps the allocation, or whoever registered it does.
unsafe impl Memory for Part {
    fn place(&self) -> Place {
        self.start
    }
}

pub(super) struct Peer {
    pub part: Arc<Part>,
    pub bytes: usize,
    /// A FIFO's end for each rank of the host, which counts that rank's signals.
    pub counters: Arc<dyn Memory>,
    /// `None` for this rank itself.
    pub connection: Option<Arc<Connection>>,
    /// For waits, and for signals.
    pub orders: [Mutex<Order>; 2],
}

pub struct Window {
    pub comm: Arc<Comm>,
    pub(super) peers: BTreeMap<usize, Peer>,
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

    pub fn bytes_of(&self, rank: usize) -> Result<usize> {
        Ok(self.peer(rank)?.bytes)
    }

    /// Where this rank's device sees the part of `rank`.
    pub fn address(&self, rank: usize) -> Result<u64> {
        Ok(self.peer(rank)?.part.start.address())
    }

    /// The place of `bytes` at `offset` in the part of `rank`, if they fit.
    pub fn stretch(&self, rank: usize, offset: usize, bytes: usize) -> Result<Place> {
        let peer = self.peer(rank)?;
        if offset.saturating_add(bytes) > peer.bytes {
            let room = peer.bytes;
            return Err(error!(
                InvalidArgument,
                "{bytes} bytes at offset {offset} do not fit a window of {room}"
            ));
        }
        Ok(peer.part.start.at(offset))
    }

    /// Whether these bytes lie in one part.
    pub fn contains(&self, place: Place, bytes: usize) -> bool {
        self.peers.values().any(|peer| {
            let offset = place.address().checked_sub(peer.part.start.address());
            offset.is_some_and(|offset| offset.saturating_add(bytes as u64) <= peer.bytes as u64)
        })
    }

    pub(super) fn counter(&self, rank: usize, sends: bool) -> Result<Fifo> {
        let (own_rank, peer) = (self.comm.rank, self.peer(rank)?);
        let end = |counters: &dyn Memory, of: usize| {
            let index = self.comm.topology.neighbours(own_rank).partition_point(|&other| other < of);
            counters.place().at(index * FIFO_BYTES).address()
        };
        let time_sliced = peer.connection.as_ref().filter(|connection| sends && connection.is_time_sliced);
        let link = time_sliced.and_then(|connection| connection.route.as_ref().ok());
        Ok(Fifo {
            own: end(&*self.peer(own_rank)?.counters, rank),
            theirs: end(&*peer.counters, own_rank),
            kind: FifoKind::Counter,
            doorbells: link.map_or(0, |link| link.fifo(Lane::Transfers, sends, 0, true).doorbells),
            ..Fifo::default()
        })
    }
}
