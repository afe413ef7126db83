//! Which algorithm runs: a pure function of what all ranks share, never of local timing or alignment.

mod rules;

pub use rules::Rules;

use crate::Collective::{self, *};
use crate::algorithms::*;
use crate::{Settings, Topology};

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub algorithm: &'static Algorithm,
    /// Messages are cut to this size, even if the transport takes more, so that ranks work side by side.
    pub message_bytes: usize,
}

/// `bytes` is the call's count times the size of its type: for allgatherv the mean, and for alltoallv, whose
/// counts differ by rank, 0.
pub fn choose(collective: Collective, bytes: usize, topology: &Topology, settings: &Settings) -> Choice {
    let size = topology.size();
    let default = || {
        if topology.is_one_host() {
            on_one_host(collective, bytes, size)
        } else {
            across_hosts(collective, bytes, size)
        }
    };
    let algorithm = settings.forced_algorithm(collective, bytes).unwrap_or_else(default);
    let streams = topology.is_one_host() && matches!(collective, Broadcast | Reduce | Gather | Scatter);
    Choice { algorithm, message_bytes: if streams { (bytes / 4).max(16 << 10) } else { usize::MAX } }
}

/// Only algorithms that fold in rank order, so that an element's bits do not depend on the size.
fn on_one_host(collective: Collective, bytes: usize, size: usize) -> &'static Algorithm {
    match collective {
        Allreduce | Barrier if size == 2 && bytes <= 32 << 10 => &ONE_SHOT,
        Allreduce | Barrier if size <= 8 && bytes <= (16 << 10) / size => &ONE_SHOT,
        Allreduce | Barrier if bytes <= 2 << 10 => &STAR,
        Allreduce => &TWO_SHOT,
        Reduce if size > 2 && bytes > 16 << 10 => &TWO_SHOT,
        Broadcast if size > 2 && bytes > 16 << 10 => &TWO_SHOT,
        Broadcast if size > 8 => &BINOMIAL,
        _ => &ONE_SHOT,
    }
}

fn across_hosts(collective: Collective, bytes: usize, size: usize) -> &'static Algorithm {
    let small = bytes <= 64 << 10;
    match collective {
        Allreduce | Barrier if small => &RECURSIVE_DOUBLING,
        Allreduce if size == 2 => &TWO_SHOT,
        _ if size == 2 => &ONE_SHOT,
        Allreduce | ReduceScatter => &RABENSEIFNER,
        Reduce | Broadcast if !small => &DOUBLE_TREE,
        Reduce | Broadcast | Gather | Scatter => &BINOMIAL,
        Allgather | Allgatherv => &BRUCK,
        Alltoall if bytes <= 256 => &BRUCK,
        _ => &PAIRWISE,
    }
}
