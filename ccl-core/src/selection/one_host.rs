//! The defaults on one host. They all reduce in rank order, so that an element's bits do not depend on the size.

use super::{Choice, Problem};
use crate::Collective::*;
use crate::algorithms::*;
use crate::topology::MAX_FULLY_BUFFERED_RANKS;

/// Among up to this many ranks, one of them can serve all the others in about the time of a further hop.
const FEW_RANKS: usize = 8;

/// From this length on, a message costs little more than its bytes.
const PIECE_BYTES: usize = 32 << 10;

/// A block of `two_shot` that is any shorter costs more in signals than a further core gains.
const MIN_BLOCK_BYTES: usize = 1 << 10;

pub fn default(problem: Problem) -> &'static Algorithm {
    let fewer_messages = problem.topology.shared_cores.and_then(|_| with_least_work(problem));
    fewer_messages.unwrap_or_else(|| with_shortest_path(problem))
}

fn with_shortest_path(problem: Problem) -> &'static Algorithm {
    let Problem { collective, bytes, topology, .. } = problem;
    let size = topology.size();
    let is_few = size <= FEW_RANKS;
    let fits_one_piece = bytes.saturating_mul(size) <= PIECE_BYTES;
    // The grid sends few messages, and mostly within a cache, but its sums pass through the rows one by one. So it
    // wins where messages are short, and again once the call is long enough to fill that pipeline.
    let suits_grid = size >= 4 * FEW_RANKS && (bytes <= 16 << 10 || bytes >= 512 * size * size);
    match collective {
        Allreduce | Barrier if size == 2 && bytes <= PIECE_BYTES => &ONE_SHOT,
        Allreduce | Barrier if is_few && bytes <= (16 << 10) / size => &ONE_SHOT,
        Allreduce | Barrier | Reduce if !is_few && bytes <= 1 << 10 => &KNOMIAL,
        Allgather | Allgatherv if !is_few && fits_one_piece => &KNOMIAL,
        Broadcast if !is_few => &KNOMIAL,
        Allreduce | Reduce if suits_grid || size > MAX_FULLY_BUFFERED_RANKS => &GRID,
        Allreduce => &TWO_SHOT,
        Reduce if size > 2 && (bytes > 16 << 10 || !is_few) => &TWO_SHOT,
        Alltoall | Alltoallv if size > MAX_FULLY_BUFFERED_RANKS => &PAIRWISE,
        _ => &ONE_SHOT,
    }
}

/// Where ranks take turns on the cores, a message between every two of them costs more than a further round.
fn with_least_work(problem: Problem) -> Option<&'static Algorithm> {
    let (size, bytes) = (problem.topology.size(), problem.whole_bytes());
    match problem.collective {
        Allreduce | Barrier if size > 4 && bytes <= PIECE_BYTES => Some(&STAR),
        Allreduce | Barrier | Reduce if size > MAX_FULLY_BUFFERED_RANKS => None,
        // The messages that `two_shot` has in flight would no longer fit the caches that these ranks share.
        Allreduce | Reduce if size > 2 * FEW_RANKS && bytes >= 1 << 20 => Some(&GRID),
        Allreduce | Reduce if size > FEW_RANKS && bytes > 16 << 10 => Some(&TWO_SHOT),
        Reduce if bytes <= 16 << 10 => Some(&ONE_SHOT),
        Broadcast => Some(&ONE_SHOT),
        Allgather | ReduceScatter if size > FEW_RANKS && bytes <= 4 << 10 => Some(&STAR),
        Allgather | Allgatherv => Some(&ONE_SHOT),
        _ => None,
    }
}

/// How an algorithm runs, whoever chose it.
pub fn choice(Problem { collective, bytes, topology, .. }: Problem, algorithm: &'static Algorithm) -> Choice {
    let size = topology.size();
    let message_bytes = match collective {
        // Pieces let the two ends of a one-way stream work side by side.
        Broadcast | Reduce | Gather | Scatter => (bytes / 4).max(PIECE_BYTES),
        // A rank has a few pieces in flight for each of the others.
        _ if size > 2 * FEW_RANKS && algorithm != &GRID => PIECE_BYTES,
        _ => usize::MAX,
    };
    let owners = match topology.shared_cores {
        Some(cores) if size > FEW_RANKS => (bytes / PIECE_BYTES).min(4 * cores),
        _ if size > FEW_RANKS => bytes / MIN_BLOCK_BYTES,
        _ => size,
    };
    let owners = owners.clamp(1, size);
    Choice {
        algorithm,
        message_bytes,
        chunk_bytes: usize::MAX,
        between: &ONE_SHOT,
        pieces: 1,
        owners,
        wire: crate::Wire::Exact,
    }
}
