//! Which algorithm runs: a pure function of what all ranks share, never of local timing or alignment.

mod across_hosts;
mod estimate;
mod one_host;
mod profile;
mod widths;

pub use crate::algorithms::Method;
pub use crate::settings::{Tuning, TuningRule};
pub use estimate::{Model, estimate};

use crate::Collective::{self, *};
use crate::algorithms::*;
use crate::{Call, DataType, Op, Settings, Topology, Wire};
use widths::Widths;

/// Latency decides the time of such a call, and it often carries a loss or a count, which must not be rounded.
const MAX_ALWAYS_EXACT_BYTES: usize = 4 << 10;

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
    pub wire: Wire,
}

impl Choice {
    pub fn method(&self) -> Method {
        Method {
            algorithm: self.algorithm,
            between: Some(self.between).filter(|_| !self.algorithm.is_flat()),
        }
    }
}

/// What selection knows of a call.
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    pub collective: Collective,
    /// The call's count times the size of its type: for allgatherv the mean, and for alltoallv, whose counts differ
    /// by rank, 0.
    pub bytes: usize,
    pub topology: &'a Topology,
    /// `None` for a call of no type in particular.
    pub dtype: Option<DataType>,
    /// `Exact` unless a narrow format applies to the call.
    wire: Wire,
    widths: Widths,
}

impl<'a> Problem<'a> {
    /// A valid call, on a communicator that has this `wire`.
    pub fn new(call: &Call, topology: &'a Topology, wire: Wire) -> Self {
        let count = match call.collective {
            Allgatherv => call.output_counts.iter().sum::<usize>() / topology.size(),
            _ => call.count,
        };
        let untyped = Self::of_bytes(call.collective, count * call.dtype.size(), topology);
        let problem = Self { dtype: Some(call.dtype), ..untyped };
        if topology.is_one_host() {
            return problem;
        }
        let is_sum = call.collective.reduces() && matches!(call.op, Op::Sum | Op::Avg | Op::PreMulSum(_));
        let fits_wire = call.dtype.is_float() && call.dtype != DataType::F64;
        let narrows = is_sum && fits_wire && problem.whole_bytes() > MAX_ALWAYS_EXACT_BYTES;
        let wire = if narrows { wire } else { Wire::Exact };
        Self { wire, widths: Widths::new(call, wire), ..problem }
    }

    /// An exact call whose values are equally wide in all forms.
    pub fn of_bytes(collective: Collective, bytes: usize, topology: &'a Topology) -> Self {
        let bytes = if collective == Alltoallv { 0 } else { bytes };
        Self { collective, bytes, topology, dtype: None, wire: Wire::Exact, widths: Widths::EQUAL }
    }

    /// The calls that `ccl sim` makes, where all ranks have the same count.
    pub fn of_f32(collective: Collective, count: usize, topology: &'a Topology) -> Self {
        Self::of_bytes(collective, count * size_of::<f32>(), topology)
    }

    /// Whether `method` can run with the call's wire format. Where several ranks compute one result, each would take
    /// its own part unrounded, and get other bits.
    pub fn keeps_wire(self, method: Method) -> bool {
        self.wire == Wire::Exact || !method.reduces_redundantly(self.collective)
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

pub fn choose(problem: Problem, settings: &Settings) -> Choice {
    let Problem { collective, bytes, topology, .. } = problem;
    if !topology.is_one_host() {
        return across_hosts::choose(problem, settings);
    }
    let forced = settings.forced_algorithm(collective, bytes).map(Method::flat);
    let default = || Method::flat(one_host::default(problem));
    problem.by(forced
        .or_else(|| settings.tuning.find(collective, problem.dtype, bytes, topology))
        .unwrap_or_else(default))
}
