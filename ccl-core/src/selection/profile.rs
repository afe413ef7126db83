//! What each flat algorithm asks of the network for one chunk, in closed form. `ccl sim` checks the choices made
//! from these against the real plans.

use crate::Collective::{self, *};
use crate::algorithms::{Algorithm, BINOMIAL, BRUCK, KNOMIAL_RADIX, ONE_SHOT, TWO_SHOT, planned_as};
use crate::{Topology, grid::Grid};

/// Fewer participants make one row, and more have too many peers.
const GRID_PARTICIPANTS: std::ops::RangeInclusive<usize> = 9..=128;

/// Data is counted in chunks.
pub(super) struct Profile {
    /// On the longest path through one chunk: messages that follow each other, the sends and receives that hold
    /// them up, and their data.
    pub hops: f64,
    pub calls: f64,
    pub path: f64,
    /// The sends and receives of the busiest participant, and the data on the busiest link.
    pub busy_calls: f64,
    pub link: f64,
    /// How many times the largest message fits into a chunk.
    pub cut: f64,
    /// The latencies that each further chunk waits for: none in a stream, and all where participants move in step.
    pub waits: f64,
    /// Where participants talk to all others directly, they do so while the link is busy. These shares of their calls
    /// come before the last message leaves, and after it arrives.
    pub overlap: Option<[f64; 2]>,
}

impl Profile {
    /// Takes out the messages of a flat algorithm that stay within a host.
    pub fn spare_neighbours(&mut self, algorithm: &Algorithm, topology: &Topology) {
        let (ranks, neighbours) = (topology.size() as f64, topology.neighbours(0).len() as f64);
        let remote = (ranks - neighbours) / (ranks - 1.0);
        if algorithm == &ONE_SHOT {
            for figure in [&mut self.calls, &mut self.busy_calls, &mut self.path, &mut self.link] {
                *figure *= remote;
            }
            // A host's ranks all turn to the same other host last, so no receive overlaps with a send.
            self.overlap = self.overlap.map(|[before, _]| [before, 1.0 - before]);
        } else if algorithm == &BRUCK {
            // Of the short hops that a block makes, one at most leaves a host whose ranks follow each other.
            self.hops = self.hops.min(f64::from(topology.hosts().len().next_power_of_two().ilog2() + 1));
            (self.calls, self.path, self.link) = (2.0 * self.hops, 0.45 * self.hops, 0.5 * self.hops);
        } else if algorithm == &BINOMIAL {
            // As for root 0, where a rank's parent is that rank with its lowest bit cleared.
            let mut crossings = vec![0; topology.size()];
            for rank in 1..topology.size() {
                let parent = rank & (rank - 1);
                crossings[rank] =
                    crossings[parent] + u32::from(topology.host_of(rank) != topology.host_of(parent));
            }
            self.hops = crossings.into_iter().max().unwrap_or(0).into();
            (self.calls, self.path, self.link) = (2.0 * self.hops, self.path * remote, self.link * remote);
        }
    }
}

/// `None` for an algorithm that another always matches, and that is never the default.
pub(super) fn profile(collective: Collective, algorithm: &Algorithm, participants: usize) -> Option<Profile> {
    let (all, others) = (participants as f64, participants as f64 - 1.0);
    let (floor, rounds) =
        (f64::from(participants.ilog2()), f64::from(participants.next_power_of_two().ilog2()));
    let (share, extras) = (others / all, rounds - floor);
    let (halves, levels) = (all / (participants / 2) as f64, f64::from((participants - 1).ilog2() + 1));
    let overlap = is_direct(algorithm).then(|| {
        match (algorithm == &ONE_SHOT, collective.has_root(), collective.reduces()) {
            (true, true, _) if collective == Gather => [0.0, 1.0],
            (true, true, _) => [1.0, 0.0],
            // A reduce takes its sources in rank order, and the first may be the last to come.
            (true, _, true) => [0.5, 0.5],
            (false, _, true) => [0.5, 0.35],
            _ => [0.5, 0.0],
        }
    });
    let row = |[hops, calls, path, busy_calls, link, cut, waits]: [f64; 7]| {
        Some(Profile { hops, calls, path, busy_calls, link, cut, waits, overlap })
    };
    let exchange = |hops, calls, data, cut| row([hops, calls, data, calls, data, cut, 0.5]);
    let cube_cut = if extras > 0.0 { 1.0 } else { 2.0 };
    match (planned_as(collective), algorithm.name) {
        (Allreduce, "one_shot") => exchange(1.0, 2.0 * others, others, 1.0),
        (Allreduce, "two_shot") => exchange(2.0, 4.0 * others, 2.0 * share, all),
        (Allreduce, "circulant") => exchange(2.0 * rounds, 4.0 * rounds, 2.0 * share, halves),
        (Allreduce, "rabenseifner") => {
            let (hops, data) = (2.0 * rounds, 2.0 * share + 2.0 * extras);
            row([hops, 2.0 * hops, data, 2.0 * hops, data - extras, cube_cut, 0.5])
        }
        (Allreduce, "recursive_doubling") => {
            // The longest path leads from one extra rank to another.
            let hops = floor + (participants - (1 << participants.ilog2())).min(2) as f64;
            row([hops, 2.0 * hops, hops, 2.0 * hops, hops, 1.0, hops])
        }

        (Allgather | ReduceScatter | Alltoall | Alltoallv, "one_shot") => {
            exchange(1.0, 2.0 * others, share, all)
        }
        (Allgather | ReduceScatter, "circulant") => exchange(rounds, 2.0 * rounds, share, halves),
        (ReduceScatter, "rabenseifner") => exchange(rounds + extras, 2.0 * rounds, share + extras, cube_cut),
        (Alltoall, "bruck") => {
            row([rounds, 2.0 * rounds, 0.6 * rounds, 2.0 * rounds, rounds / 2.0, halves, rounds])
        }

        (Reduce | Broadcast, "one_shot") => row([1.0, others, others, others, others, 1.0, 0.0]),
        (Reduce | Broadcast, "binomial") | (Reduce, "recursive_doubling") => {
            let hops = if algorithm.name == "binomial" { floor } else { rounds };
            row([hops, 2.0 * rounds, rounds, rounds, rounds, 1.0, 0.0])
        }
        (Reduce | Broadcast, "knomial") => {
            // A hop clears one digit of a position, and the root has a child for each position of one digit.
            let units =
                || (0..=(participants - 1).max(1).ilog(KNOMIAL_RADIX)).map(|digit| KNOMIAL_RADIX.pow(digit));
            let hops = units()
                .filter(|unit| (unit * KNOMIAL_RADIX - 1) / (KNOMIAL_RADIX - 1) < participants)
                .count();
            let children =
                units().map(|unit| ((participants - 1) / unit).min(KNOMIAL_RADIX - 1)).sum::<usize>();
            let (hops, children) = (hops as f64, children as f64);
            row([hops, children + hops, children, children, children, 1.0, 0.0])
        }
        (Reduce | Broadcast, "ring") => row([others, 2.0 * others, others, 2.0, 1.0, 1.0, 0.0]),
        (Reduce | Broadcast, "double_tree") => row([levels, 3.0 * levels, 0.8 * levels, 4.0, 1.0, 2.0, 0.5]),
        (Broadcast, "two_shot") => {
            row([2.0, 2.5 * others, 2.0 - 1.0 / others, 2.0 * others, 1.0, others, 0.5])
        }
        (Broadcast, "grid") if GRID_PARTICIPANTS.contains(&participants) => {
            let grid = Grid::new(participants);
            let (columns, stripes) = (grid.columns as f64, (2 * grid.columns + grid.rows - 3) as f64);
            // Most of the last row's receives follow the sends on the longest path.
            let (calls, data) = (stripes + 0.75 * columns, stripes / columns);
            row([3.0, calls, data, stripes + columns, data, columns, 0.5])
        }
        (Reduce, "two_shot") => exchange(2.0, 3.0 * others, 2.0 * share, all),
        (Reduce, "rabenseifner") => exchange(floor + rounds, 3.5 * rounds, 2.0 * share + extras, cube_cut),

        (Gather | Scatter, "one_shot") => row([1.0, others, share, others, share, all, 0.0]),
        (Gather | Scatter, "binomial") => row([floor, 2.0 * rounds, share, rounds, share, halves, 0.0]),
        _ => None,
    }
}

/// Whether a participant has a step and a socket for each of the others.
pub(super) fn is_direct(algorithm: &Algorithm) -> bool {
    algorithm == &ONE_SHOT || algorithm == &TWO_SHOT
}
