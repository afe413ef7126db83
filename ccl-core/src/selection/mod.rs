//! Which algorithm runs: a pure function of what all ranks share, never of local timing or alignment.

mod across_hosts;
mod estimate;
mod one_host;
mod profile;

pub use crate::algorithms::Method;
pub use crate::settings::{Tuning, TuningRule};
pub use estimate::{Model, estimate};

use crate::Collective::{self, *};
use crate::algorithms::*;
use crate::{Settings, Topology};

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub algorithm: &'static Algorithm,
    /// Messages are cut to this size, even if the transport takes more, so that ranks work side by side.
    pub message_bytes: usize,
    /// Chunks are cut to about this size, so that the stages of a pipeline work side by side.
    pub chunk_bytes: usize,
    /// These three are as in [`Participant`].
    pub between: &'static Algorithm,
    pub pieces: usize,
    pub owners: usize,
}

impl Choice {
    pub fn method(&self) -> Method {
        Method {
            algorithm: self.algorithm,
            between: Some(self.between).filter(|_| !self.algorithm.is_flat()),
        }
    }
}

/// What selection knows of a call. `bytes` is as for [`choose`].
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    pub collective: Collective,
    pub bytes: usize,
    pub topology: &'a Topology,
}

impl<'a> Problem<'a> {
    /// The calls that `ccl sim` and `ccl tune` make, where all ranks have the same count.
    pub fn of_f32(collective: Collective, count: usize, topology: &'a Topology) -> Self {
        Self {
            collective,
            bytes: if collective == Alltoallv { 0 } else { count * size_of::<f32>() },
            topology,
        }
    }

    /// How a method runs, whoever chose it.
    pub fn by(self, method: Method) -> Choice {
        if !self.topology.is_one_host() {
            return estimate::estimate(self, method).1;
        }
        one_host::choice(self, method.algorithm)
    }

    /// The bytes of the larger buffer.
    pub fn whole_bytes(self) -> usize {
        self.bytes.saturating_mul(parts(self.collective, self.topology.size()))
    }
}

/// How many parts of the call's count the larger buffer has.
pub fn parts(collective: Collective, ranks: usize) -> usize {
    if matches!(collective, Allreduce | Reduce | Broadcast | Barrier | Send | Recv) { 1 } else { ranks }
}

/// `bytes` is the call's count times the size of its type: for allgatherv the mean, and for alltoallv, whose
/// counts differ by rank, 0.
pub fn choose(collective: Collective, bytes: usize, topology: &Topology, settings: &Settings) -> Choice {
    let problem = Problem { collective, bytes, topology };
    if !topology.is_one_host() {
        return across_hosts::choose(problem, settings);
    }
    let forced = settings.forced_algorithm(collective, bytes).map(Method::flat);
    let default = || Method::flat(one_host::default(problem));
    problem.by(forced.or_else(|| settings.tuning.find(collective, bytes, topology)).unwrap_or_else(default))
}
