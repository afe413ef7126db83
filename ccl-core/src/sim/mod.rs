//! Runs the real plans of all ranks on a virtual clock. docs/contributing/architecture.md has the model.

mod clock;
mod machine;
mod script;

pub use machine::Machine;

use crate::Collective::{self, *};
use crate::algorithms::planned_as;
use crate::executor::Chunking;
use crate::selection::{Choice, Method, Model, Problem};
use crate::{Call, DataType, Result, Topology, error};
use rayon::prelude::*;
use script::Script;

/// Plans with a step for each pair of ranks take half a gigabyte here.
pub const MAX_RANKS: usize = 2048;

/// About how many steps, sends and receives one run may take. A longer call is run in part, and extrapolated.
const MAX_WORK: usize = 500_000;

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// From when all ranks start until the last is done.
    pub seconds: f64,
    pub is_extrapolated: bool,
    /// The most that one host sends to the others.
    pub host_bytes: usize,
    /// The most that one rank writes to shared memory.
    pub shared_bytes: usize,
    /// What all ranks read from other sockets.
    pub socket_bytes: usize,
    /// The shortest message within a host, in the first chunk.
    pub piece_bytes: usize,
    /// The most messages that one rank sends and receives.
    pub messages: usize,
    /// The most messages that follow each other, in the first chunk.
    pub chain: usize,
    /// The most that one rank has: steps in its plan, and peers on other hosts.
    pub steps: usize,
    pub remote_peers: usize,
}

/// One collective of f32 on one machine, with rank 0 as the root.
pub struct Simulator<'a> {
    collective: Collective,
    topology: &'a Topology,
    model: Model,
    machine: Machine,
    /// The last run's, which is good for the next if only the size differs.
    script: Option<Script>,
}

impl<'a> Simulator<'a> {
    pub fn new(collective: Collective, topology: &'a Topology, model: Model, machine: Machine) -> Self {
        Self { collective, topology, model, machine, script: None }
    }

    /// A call with this count, which for a collective with counts is every rank's.
    pub fn run(&mut self, choice: Choice, count: usize) -> Result<Outcome> {
        let Self { collective, topology, model, machine, .. } = *self;
        let counts = vec![count; topology.size()];
        let call = Call::new(collective, std::ptr::null(), std::ptr::null_mut(), count, DataType::F32);
        let call = call.with_counts(&counts, &counts);
        let (chunking, _, participant) =
            Chunking::with_plan(&call, choice, topology, 0, DataType::F32.size())?;
        let kept = self
            .script
            .take()
            .filter(|script| script.made_for == (choice.method(), participant.pieces, participant.owners));
        let script = self.script.insert(kept.unwrap_or_else(|| Script::new(collective, choice, participant)));

        let [full, last] = [0, chunking.chunks - 1].map(|chunk| script.bytes(&chunking, chunk));
        let run = |chunks, last: &[u32]| {
            let finish = clock::run(script, topology, (&model, machine), chunks, [&full, last]);
            finish.ok_or_else(|| error!(Unsupported, "{} deadlocks in {collective}", choice.method()))
        };
        // Only a full pipeline shows what a further chunk costs.
        let work = script.steps.len() + script.ends.len();
        let affordable = (MAX_WORK / work).max(2 * script.depth.min(4 * MAX_WORK / work)).max(2);
        let is_extrapolated = chunking.chunks > affordable + affordable / 2;
        let mut finish = run(if is_extrapolated { affordable } else { chunking.chunks }, &last)?;
        if is_extrapolated {
            let shorter = run(affordable / 2, &last)?;
            let each = (finish.seconds - shorter.seconds) / (affordable - affordable / 2) as f64;
            let busiest = script.host_bytes(topology, &full) as f64 / model.bandwidth;
            finish.seconds += (chunking.chunks - affordable) as f64 * each.max(busiest);
        }
        let in_all_chunks =
            |count: &dyn Fn(&[u32]) -> usize| count(&full) * (chunking.chunks - 1) + count(&last);
        Ok(Outcome {
            seconds: finish.seconds,
            is_extrapolated,
            host_bytes: in_all_chunks(&|bytes| script.host_bytes(topology, bytes)),
            shared_bytes: in_all_chunks(&|bytes| script.shared_bytes(bytes)),
            socket_bytes: in_all_chunks(&|bytes| script.socket_bytes(topology, bytes)),
            piece_bytes: script.piece_bytes(&full),
            messages: script.messages() * chunking.chunks,
            chain: finish.chain,
            steps: script.max_steps,
            remote_peers: script.max_remote_peers,
        })
    }
}

/// For each method, how it does at each count. Methods run side by side, on all of this host's cores.
pub fn compare(
    collective: Collective,
    topology: &Topology,
    (model, machine): (Model, Machine),
    methods: &[Method],
    counts: &[usize],
) -> Result<Vec<Vec<Outcome>>> {
    let run = |&method: &Method| {
        let mut simulator = Simulator::new(collective, topology, model, machine);
        let choice = |count| Problem::of_f32(collective, count, topology).by(method);
        counts.iter().map(|&count| simulator.run(choice(count), count)).collect()
    };
    methods.par_iter().with_max_len(1).map(run).collect()
}

/// Seconds that no algorithm can beat: one message's delay, and then what must pass through the busiest link or,
/// on one host, be written by one rank.
pub fn lower_bound(collective: Collective, topology: &Topology, model: Model, count: usize) -> f64 {
    let problem = Problem::of_bytes(
        if collective == Alltoallv { Alltoall } else { collective },
        count * DataType::F32.size(),
        topology,
    );
    let (whole, part) = (problem.whole_bytes() as f64, problem.bytes as f64);
    let (ranks, hosts) = (topology.size() as f64, topology.hosts().len() as f64);
    if topology.is_one_host() {
        let written = if matches!(collective, ReduceScatter | Scatter) { part } else { whole };
        return written / model.memory_bandwidth + if ranks > 1.0 { model.local_latency } else { 0.0 };
    }
    let [fewest, most] = topology.ranks_per_host().map(|ranks| ranks as f64);
    let link = match planned_as(collective) {
        Allreduce => 2.0 * whole * (hosts - 1.0) / hosts,
        Allgather | ReduceScatter => part * (ranks - fewest),
        Gather | Scatter => part * (ranks - topology.neighbours(0).len() as f64),
        Alltoall | Alltoallv => part * most * (ranks - most),
        _ => whole,
    };
    model.latency + 2.0 * model.overhead + link / model.bandwidth
}
