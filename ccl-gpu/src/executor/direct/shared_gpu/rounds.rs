//! How a call on a shared GPU is cut into rounds, and the leader's program for one. All ranks cut it alike.

use crate::executor::call::{DeviceCall, INPUT, OUTPUT};
use crate::program::merge::{MergedStep, RankBlock, merge};
use crate::program::{Area, Operand, Program, Step};
use crate::streams::StreamOp;
use ccl_core::algorithms::{ONE_SHOT, Participant, STAR};
use ccl_core::{Collective::*, Result, Topology, comm::Comm, error};

pub const BOUNCE_BYTES: usize = 128 << 20;

const ALIGNMENT: usize = 256;

/// A block takes a chunk of its own only for so many bytes.
const MIN_CHUNK_BYTES: usize = 16 << 10;

/// A program, and the bytes that go from this rank's buffers to each peer's in the whole call.
type RoundProgram = (Program, Vec<(usize, usize)>);

pub struct Rounds {
    /// The parts that the input and the output have: one for each rank, or one in all.
    parts: [usize; 2],
    part_bytes: usize,
    /// The bytes of each part that one round takes.
    window: usize,
    pub count: usize,
}

impl Rounds {
    pub fn new(call: &DeviceCall, size: usize) -> Self {
        let arguments = call.arguments();
        let parts = [
            if matches!(arguments.collective, ReduceScatter | Scatter | Alltoall) { size } else { 1 },
            if matches!(arguments.collective, Allgather | Gather | Alltoall) { size } else { 1 },
        ];
        let part_bytes = arguments.count * arguments.dtype.size();
        // Where both have one part, the output takes the input's place.
        let windows = if parts == [1, 1] { 1 } else { parts[INPUT] + parts[OUTPUT] };
        let window = (BOUNCE_BYTES / windows / ALIGNMENT * ALIGNMENT)
            .min(part_bytes.max(1).next_multiple_of(ALIGNMENT));
        Self { parts, part_bytes, window, count: part_bytes.div_ceil(window).max(1) }
    }

    /// An alltoall in place would overwrite what has yet to be read.
    pub fn must_bounce_input(&self, call: &DeviceCall) -> bool {
        let [input, output] = call.places();
        call.collective() == Alltoall && input == output && self.part_bytes > 0
    }

    pub fn offset(&self, round: usize) -> usize {
        round * self.window
    }

    fn length(&self, round: usize) -> usize {
        self.window.min(self.part_bytes - self.offset(round))
    }

    fn bounced_offset(&self, which: usize, part: usize) -> usize {
        let before = if which == OUTPUT && self.parts != [1, 1] { self.parts[INPUT] } else { 0 };
        (before + part) * self.window
    }

    pub fn bounced_bytes(&self) -> usize {
        self.bounced_offset(OUTPUT, self.parts[OUTPUT])
    }

    /// A round's copies from a rank's input to its bounce buffer, or from there to its output.
    pub fn bounces(
        &self,
        which: usize,
        own: u64,
        bounce: u64,
        round: usize,
    ) -> impl Iterator<Item = StreamOp> {
        (0..self.parts[which]).map(move |part| {
            let own = own + (part * self.part_bytes + self.offset(round)) as u64;
            let bounce = bounce + self.bounced_offset(which, part) as u64;
            let (from, to) = if which == INPUT { (own, bounce) } else { (bounce, own) };
            StreamOp::Copy { from, to, bytes: self.length(round) }
        })
    }

    /// The program for all rounds but the last, if they differ from that, and the one for the last.
    pub fn programs(&self, comm: &Comm, call: &DeviceCall, blocks: usize) -> Result<Vec<RoundProgram>> {
        let arguments = call.arguments();
        let collective = arguments.collective;
        let root = if collective.has_root() { arguments.root } else { 0 };
        // These reduce in rank order, and in one step.
        let algorithm = if matches!(collective, Allreduce | Barrier) { &STAR } else { &ONE_SHOT };
        // Which CPUs the ranks run on is of no account.
        let topology = Topology::new(vec![0; comm.size()]);
        let plan_of = |rank| algorithm.plan(collective, Participant::new(&topology, rank, root));
        let plans = (0..comm.size()).map(plan_of).collect::<Option<Vec<_>>>();
        let merged =
            merge(&plans.ok_or_else(|| error!(Unsupported, "{} has no {collective}", algorithm.name))?)?;

        let is_ours = |step: &&MergedStep| step.sources.iter().any(|source| source.rank == comm.rank);
        let targets = merged.iter().filter(is_ours).flat_map(|step| &step.targets);
        let traffic: Vec<_> =
            targets.filter(|to| to.rank != comm.rank).map(|to| (to.rank, self.part_bytes)).collect();

        let mut lengths = vec![self.length(0), self.length(self.count - 1)];
        lengths.dedup();
        let program = |length| {
            let steps =
                if comm.rank == 0 && length > 0 { self.steps(&merged, length, blocks) } else { Vec::new() };
            let outputs = vec![(Area::Output, call.extent.output)];
            (Program { sequences: vec![steps], outputs, ..Program::default() }, traffic.clone())
        };
        Ok(lengths.into_iter().map(program).collect())
    }

    /// No step touches what another writes, so small ones go to different blocks.
    fn steps(&self, merged: &[MergedStep], length: usize, blocks: usize) -> Vec<Step> {
        let chunk = length.div_ceil(blocks).next_multiple_of(ALIGNMENT).max(MIN_CHUNK_BYTES);
        let chunks = length.div_ceil(chunk);
        let operand = |which: usize, &RankBlock { rank, block }: &RankBlock| {
            let part = if self.parts[which] > 1 { block } else { 0 };
            let area = Area::Shared {
                rank,
                is_output: which == OUTPUT,
                bounced_offset: self.bounced_offset(which, part),
            };
            Operand { offset: part * self.part_bytes, ..Operand::new(area, chunk) }
        };
        let mut steps = Vec::new();
        for (index, step) in merged.iter().enumerate() {
            let sources = step.sources.iter().map(|source| operand(INPUT, source)).collect();
            let targets = step.targets.iter().map(|target| operand(OUTPUT, target)).collect();
            let first = index % (blocks / chunks) * chunks;
            let whole = Step {
                channels: first..first + chunks,
                is_copy: step.is_copy,
                ..Step::copy(sources, targets, chunk)
            };
            steps.extend(whole.spread(length));
        }
        steps
    }
}
