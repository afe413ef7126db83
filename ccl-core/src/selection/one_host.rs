//! The defaults on one host. They all reduce in rank order, so that an element's bits do not depend on the size.

use super::Problem;
use crate::Collective::*;
use crate::algorithms::*;

pub fn default(problem: Problem) -> &'static Algorithm {
    let fewer_messages = problem.topology.oversubscribed.then(|| with_least_work(problem));
    fewer_messages.flatten().unwrap_or_else(|| with_shortest_path(problem))
}

fn with_shortest_path(Problem { collective, bytes, topology }: Problem) -> &'static Algorithm {
    let size = topology.size();
    match collective {
        Allreduce | Barrier if size == 2 && bytes <= 32 << 10 => &ONE_SHOT,
        Allreduce | Barrier if size <= 8 && bytes <= (16 << 10) / size => &ONE_SHOT,
        Allreduce | Barrier if bytes <= 2 << 10 => &STAR,
        Allreduce => &TWO_SHOT,
        Reduce | Broadcast if size > 2 && bytes > 16 << 10 => &TWO_SHOT,
        Broadcast if size > 8 => &BINOMIAL,
        _ => &ONE_SHOT,
    }
}

/// Where ranks take turns on the cores, a message between every two of them costs more than a further round.
fn with_least_work(problem: Problem) -> Option<&'static Algorithm> {
    let (size, bytes) = (problem.topology.size(), problem.whole_bytes());
    match problem.collective {
        Allreduce | Barrier if size > 4 && bytes <= 32 << 10 => Some(&STAR),
        Allreduce | Reduce | Broadcast if size > 8 && bytes > 16 << 10 => Some(&GRID),
        // The centre's message holds every rank's part, and among more ranks that no longer fits a slot.
        Allgather | ReduceScatter if (9..=128).contains(&size) && bytes <= 4 << 10 => Some(&STAR),
        _ => None,
    }
}
