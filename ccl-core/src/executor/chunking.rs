//! Cutting buffers into chunks and blocks, so that every message fits and memory does not grow with the call.

use crate::algorithms::Participant;
use crate::plan::{MAX_CHUNK_BYTES, Place, Plan, Step};
use crate::topology::{LOCAL_MESSAGE_BYTES, MAX_PAIRED_RANKS};
use crate::{Call, Collective::*, Result, Topology, Wire, error, kernel::Codec, selection::Choice};
use std::ops::Range;

pub(super) const CACHE_LINE: usize = 64;

/// How one buffer is divided, in elements.
#[derive(Clone, Debug)]
pub(super) enum Parts {
    /// Not at all: a chunk is a stretch of so many elements.
    Whole(usize),
    /// Not at all, and each block is the whole of a chunk.
    Stacked(usize),
    /// The buffer is this rank's part alone.
    Own,
    /// A part of this length for each rank.
    Even(usize),
    /// Where each rank's part starts, and then the end.
    Ragged(Vec<usize>),
}

/// Where the blocks of each chunk lie in the buffers.
#[derive(Clone, Debug)]
pub struct Chunking {
    pub(super) input: Parts,
    pub(super) output: Parts,
    pub blocks: usize,
    /// Elements in a full block. Collectives that only copy count bytes.
    pub block: usize,
    /// Blocks start on multiples of this.
    grain: usize,
    pub chunks: usize,
    /// Bytes in an element.
    pub width: usize,
    /// Bytes in a partial element.
    pub partial_width: usize,
}

impl Chunking {
    /// A rank's plan for a call, and its chunking.
    pub fn with_plan<'a>(
        call: &Call,
        choice: Choice,
        topology: &'a Topology,
        rank: usize,
        partial_width: usize,
    ) -> Result<(Self, Plan, Participant<'a>)> {
        let Choice { algorithm, between, pieces, owners, .. } = choice;
        let (collective, root) = (call.collective, if call.collective.has_root() { call.root } else { 0 });
        let mut participant =
            Participant { between, pieces, owners, ..Participant::new(topology, rank, root) };
        loop {
            let unserved = || error!(Unsupported, "{} has no {collective}", algorithm.name);
            let plan = algorithm.plan(collective, participant).ok_or_else(unserved)?;
            match Self::new(call, &plan, choice, topology, partial_width) {
                // Selection counts bytes, and does not know how wide a single element is.
                Err(_) if !algorithm.is_flat() && participant.pieces < participant.size => {
                    participant.pieces *= 2
                }
                chunking => return Ok((chunking?, plan, participant)),
            }
        }
    }

    fn new(
        call: &Call,
        plan: &Plan,
        choice: Choice,
        topology: &Topology,
        partial_width: usize,
    ) -> Result<Self> {
        let (shape, reduces) = (plan.shape, call.collective.reduces());
        let (width, scale) = if reduces { (call.dtype.size(), 1) } else { (1, call.dtype.size()) };
        let ragged = |counts: &[usize]| {
            let ends =
                counts.iter().scan(0, |end, count| Some(*end + count * scale).inspect(|next| *end = *next));
            Parts::Ragged([0].into_iter().chain(ends).collect())
        };
        let count = call.count * scale;
        let (input, output) = match call.collective {
            Allgather | Gather => (Parts::Own, Parts::Even(count)),
            ReduceScatter | Scatter => (Parts::Even(count), Parts::Own),
            Alltoall => (Parts::Even(count), Parts::Even(count)),
            Allgatherv => (Parts::Own, ragged(call.output_counts)),
            Alltoallv => (ragged(call.input_counts), ragged(call.output_counts)),
            _ if shape.stacks_inputs => (Parts::Stacked(count), Parts::Stacked(count)),
            _ => (Parts::Whole(count), Parts::Whole(count)),
        };

        let scaled = matches!(call.op, crate::Op::PreMulSum(_));
        let message_width = if reduces && (shape.sends_partials || scaled) { partial_width } else { width };
        let fitting =
            |bytes: usize, blocks: usize| bytes.min(choice.message_bytes) / (blocks.max(1) * message_width);
        let has_long_slots =
            shape.needs_few_slots && topology.is_one_host() && topology.size() > MAX_PAIRED_RANKS;
        let local_bytes = match topology.device_message_bytes {
            None if has_long_slots => LOCAL_MESSAGE_BYTES,
            _ => topology.local_message_bytes(),
        };
        let limits = [
            topology.shares_hosts().then(|| fitting(local_bytes, shape.widest_local)),
            (!topology.is_one_host()).then(|| fitting(topology.network_message_bytes, shape.widest_remote)),
            shape.uses_scratch.then(|| (MAX_CHUNK_BYTES / (shape.blocks * partial_width)).max(1)),
        ];
        let max_block = limits.into_iter().flatten().min().unwrap_or(MAX_CHUNK_BYTES / width);
        if max_block == 0 {
            let (name, size) = (choice.algorithm.name, topology.size());
            return Err(error!(
                Unsupported,
                "{name} cannot fit {} of {size} ranks into a message", call.dtype
            ));
        }
        let grain = if choice.wire == Wire::Exact { CACHE_LINE / width } else { Codec::BLOCK };
        let grain = grain.clamp(1, max_block);
        let longest = [&input, &output].map(|parts| match parts {
            Parts::Whole(count) => count.div_ceil(shape.blocks),
            Parts::Own => 0,
            Parts::Even(count) | Parts::Stacked(count) => *count,
            Parts::Ragged(starts) => starts.windows(2).map(|part| part[1] - part[0]).max().unwrap_or(0),
        });
        let longest = longest[0].max(longest[1]).max(1);
        let max_block = max_block.min(
            (choice.chunk_bytes / width).div_ceil(shape.blocks).max(1).div_ceil(grain).saturating_mul(grain),
        );
        // alltoallv's ranks know different counts, yet must cut them alike.
        let wanted = if call.collective == Alltoallv { max_block } else { longest.next_multiple_of(grain) };
        let block = wanted.min(max_block / grain * grain);
        let chunks = longest.div_ceil(block);
        Ok(Self { input, output, blocks: shape.blocks, block, grain, chunks, width, partial_width })
    }

    /// The elements that each chunk lies further on in a buffer.
    pub fn stride(&self) -> usize {
        if matches!(self.input, Parts::Whole(_)) { self.block * self.blocks } else { self.block }
    }

    pub fn is_ragged(&self) -> bool {
        matches!(self.output, Parts::Ragged(_))
    }

    /// Whether an allgatherv has the counts that this was made for.
    pub(super) fn has_counts(&self, call: &Call) -> bool {
        let Parts::Ragged(starts) = &self.output else { return false };
        let lengths = starts.windows(2).map(|part| part[1] - part[0]);
        lengths.eq(call.output_counts.iter().map(|count| count * call.dtype.size()))
    }

    /// Takes over the counts of a valid alltoallv, and gives where its parts start in the input and the output.
    /// `None` if they take more than one chunk.
    #[inline]
    pub(super) fn set_counts(&mut self, call: &Call) -> Option<[&[usize]; 2]> {
        let (Parts::Ragged(input), Parts::Ragged(output)) = (&mut self.input, &mut self.output) else {
            return None;
        };
        let width = call.dtype.size();
        for (starts, counts) in [(&mut *input, call.input_counts), (&mut *output, call.output_counts)] {
            let mut end = 0;
            for (start, count) in starts[1..].iter_mut().zip(counts) {
                if count * width > self.block {
                    return None;
                }
                end += count * width;
                *start = end;
            }
        }
        Some([input, output])
    }

    /// The elements of one block in an area, counted from the chunk's start there.
    pub fn locate(&self, place: Place, block: usize, chunk: usize) -> Range<usize> {
        let (parts, block) = match place {
            Place::InputAt(block) => (&self.input, block),
            Place::ScratchAt(block) => return self.locate(Place::Scratch, block, chunk),
            Place::Input => (&self.input, block),
            _ => (&self.output, block),
        };
        let other = if matches!(self.input, Parts::Own) { &self.output } else { &self.input };
        let (start, count) = match if matches!(parts, Parts::Own) { other } else { parts } {
            Parts::Whole(count) => {
                let left = (count - chunk * self.stride()).min(self.stride());
                let each = left.div_ceil(self.blocks).next_multiple_of(self.grain);
                return (block * each).min(left)..((block + 1) * each).min(left);
            }
            Parts::Even(count) => (block * count, *count),
            Parts::Ragged(starts) => (starts[block], starts[block + 1] - starts[block]),
            Parts::Stacked(count) => (0, *count),
            Parts::Own => (0, 0),
        };
        let start = match (place, parts) {
            (Place::Scratch, _) => {
                block * count.clamp(if self.is_ragged() { self.block } else { 0 }, self.block)
            }
            (_, Parts::Own) => 0,
            _ => start,
        };
        start..start + count.saturating_sub(chunk * self.block).min(self.block)
    }

    /// The elements that a step works on in a chunk.
    pub fn elements(&self, step: &Step, chunk: usize) -> usize {
        step.blocks.iter().map(|block| self.locate(measure(step), block, chunk).len()).sum()
    }
}

/// The area that gives a step's blocks their lengths: alltoallv sends other lengths than it receives.
pub(super) fn measure(step: &Step) -> Place {
    if step.sources[0].place == Place::Input { Place::Input } else { Place::Output }
}
