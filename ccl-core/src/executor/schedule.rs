//! A plan bound to a count: every block resolved to byte offsets, so that running it computes nothing.

pub use super::bound_step::{Area, BoundStep, Operand, Stretch};

use super::chunking::{CACHE_LINE, Chunking, Parts, measure};
use super::fast_path;
use super::narrowing::{Encoder, Narrowing};
use crate::algorithms::Algorithm;
use crate::kernel::{Codec, Form, Reduction};
use crate::plan::{Place, Plan, Step, Value};
use crate::topology::MAX_PAIRED_RANKS;
use crate::transport::FastPath;
use crate::{Call, Collective, Collective::*, Result, Topology, selection::Choice};

/// Outputs from this size on would only push everything else out of the cache, and are written past it.
const STREAMING_BYTES: usize = 16 << 20;

/// Below this, a copy through staging costs less than asking whether it can be skipped.
pub(crate) const MIN_DIRECT_BYTES: usize = 4 << 10;

/// A shorter message reaches each reader sooner beside its own header.
const MIN_PUBLISHED_BYTES: usize = 65;

/// The same among a few ranks. Their slots travel, and so are in the writer's cache, where a send buffer is not.
const MIN_PAIRED_PUBLISHED_BYTES: usize = 16 << 10;

/// A smaller call on a window is copied like any other.
const MIN_LENDING_BYTES: usize = 256 << 10;

/// The same among a few ranks. Their slots travel, so no line is taken from a cache that needs
/// it again, as the caller's own lines would be. Lending gains only once the buffer is too large for the caches.
const MIN_PAIRED_LENDING_BYTES: usize = 32 << 20;

/// More than the fast path takes, and enough to outweigh looking the window up.
const MIN_LENT_BYTES: usize = (16 << 10) + 1;

/// About how much of a call one channel takes before the next has its turn. Less is not worth waking a worker for.
const CHANNEL_RUN_BYTES: usize = 512 << 10;

/// Everything about a call but its addresses.
pub struct Schedule {
    pub algorithm: &'static Algorithm,
    pub plan: Plan,
    pub chunking: Chunking,
    collective: Collective,
    pub(super) reduction: Option<Reduction>,
    narrowing: Option<Box<Narrowing>>,
    rank: usize,
    /// For all chunks but the last, and for the last. Ragged calls of several chunks have none, and bind each
    /// step as it comes.
    pub(super) bound_steps: Option<[Vec<BoundStep>; 2]>,
    pub(super) fast_path: Option<FastPath>,
    /// The largest stage.
    pub(super) depth: usize,
    /// How many chunks that follow each other go to one channel.
    pub(super) chunks_in_a_run: usize,
    /// The ranks of this host, in order.
    neighbours: Vec<usize>,
    is_worth_lending: bool,
    /// Steps may lend only if the input and the output start at least this far apart.
    pub(super) lending_distance: usize,
    /// The most sources or destinations of a step.
    pub(super) widest_step: usize,
    pub scratch_copies: usize,
    pub stride_bytes: usize,
    streams: bool,
}

impl Schedule {
    /// `call` must be valid.
    pub fn new(call: &Call, choice: Choice, topology: &Topology, rank: usize) -> Result<Self> {
        Self::encoded_by(Encoder::Step, call, choice, topology, rank)
    }

    /// The same for steps that know nothing of a narrow wire. Whoever carries their messages applies each
    /// [`NarrowedMessage`](super::NarrowedMessage), also to those that a rank sends to itself.
    pub fn for_device(call: &Call, choice: Choice, topology: &Topology, rank: usize) -> Result<Self> {
        Self::encoded_by(Encoder::Proxy, call, choice, topology, rank)
    }

    fn encoded_by(
        encoder: Encoder,
        call: &Call,
        choice: Choice,
        topology: &Topology,
        rank: usize,
    ) -> Result<Self> {
        let (collective, algorithm) = (call.collective, choice.algorithm);
        let reduction = collective
            .reduces()
            .then(|| Reduction::new(call.dtype, &call.op, topology.size()))
            .transpose()?;
        let partial_width = reduction.as_ref().map_or(1, |reduction| reduction.width(Form::Partial));
        let (chunking, mut plan, participant) =
            Chunking::with_plan(call, choice, topology, rank, partial_width)?;
        let narrowing = Narrowing::new(call, choice.wire, encoder).map(Box::new);
        narrowing.iter().for_each(|narrowing| narrowing.adapt(&mut plan, rank));
        if chunking.chunks == 1 {
            plan.steps.sort_by_key(|step| step.stage);
            plan.steps.iter_mut().for_each(|step| step.stage = 0);
        }
        let parts =
            if matches!(chunking.output, Parts::Even(_) | Parts::Ragged(_)) { participant.size } else { 1 };
        let stride_bytes = chunking.stride() * chunking.width;
        let streams = (chunking.chunks * stride_bytes).saturating_mul(parts) >= STREAMING_BYTES;
        let (depth, scratch_copies) = (plan.depth(), plan.scratch_copies());
        let chunk_bytes = chunking.blocks * chunking.block * chunking.width;
        let neighbours = topology.neighbours(rank);
        let whole_bytes = match collective {
            Allgatherv | Alltoallv => call.output_counts.iter().sum::<usize>(),
            _ => call.count * crate::selection::parts(collective, topology.size()),
        } * call.dtype.size();
        let min_lending_bytes =
            if neighbours.len() > MAX_PAIRED_RANKS { MIN_LENDING_BYTES } else { MIN_PAIRED_LENDING_BYTES };
        let lends_in_place = plan.shape.lends_in_place && topology.is_one_host() || collective == Alltoallv;
        let widest_step =
            plan.steps.iter().map(|step| step.sources.len().max(step.destinations.len())).max().unwrap_or(0);
        let mut schedule = Self {
            algorithm,
            plan,
            chunking,
            collective,
            reduction,
            narrowing,
            rank,
            bound_steps: None,
            fast_path: None,
            depth,
            chunks_in_a_run: CHANNEL_RUN_BYTES.div_ceil(chunk_bytes),
            neighbours: neighbours.to_vec(),
            is_worth_lending: whole_bytes >= min_lending_bytes,
            lending_distance: if lends_in_place { 0 } else { whole_bytes },
            widest_step,
            scratch_copies,
            stride_bytes,
            streams,
        };
        if !schedule.chunking.is_ragged() || schedule.chunking.chunks == 1 {
            let last = schedule.chunking.chunks - 1;
            let bound_steps =
                [if last > 0 { schedule.bind_chunk(0) } else { Vec::new() }, schedule.bind_chunk(last)];
            if last == 0 {
                schedule.fast_path = fast_path::compile(&bound_steps[1], schedule.reduction.as_ref());
            }
            schedule.bound_steps = Some(bound_steps);
        }
        Ok(schedule)
    }

    #[inline]
    pub fn has_fast_path(&self) -> bool {
        self.fast_path.is_some()
    }

    /// Fits the schedule of an allgatherv or alltoallv to the counts of another valid call with its signature.
    /// If this gives `false`, the schedule is of no further use.
    #[inline]
    pub fn rebind(&mut self, call: &Call) -> bool {
        if self.collective == Allgatherv {
            return self.chunking.has_counts(call);
        }
        let Some([_, steps]) = &mut self.bound_steps else { return false };
        let Some([inputs, outputs]) = self.chunking.set_counts(call) else { return false };
        // Each step of an alltoallv copies one block to one place.
        for (step, planned) in steps.iter_mut().zip(&self.plan.steps) {
            let block = planned.blocks.ranges()[0].start;
            let starts = if step.receives { outputs } else { inputs };
            let bytes = starts[block + 1] - starts[block];
            let (from, to) = (&mut step.sources[0], &mut step.destinations[0]);
            from.offset = if step.receives { 0 } else { inputs[block] };
            to.offset = if step.sends { 0 } else { outputs[block] };
            from.bytes = bytes;
            to.bytes = bytes;
            step.count = bytes;
            step.lendable = None;
            step.salt = bytes as u64;
            step.may_go_direct = step.sends != step.receives && bytes >= MIN_DIRECT_BYTES;
        }
        if !self.fast_path.as_mut().is_some_and(|path| fast_path::rebind(path, steps)) {
            self.fast_path = fast_path::compile(steps, None);
        }
        true
    }

    /// Fits the schedule of a send or a receive to a peer, and to `bytes` in messages of `message_bytes`.
    pub(super) fn rebind_transfer(&mut self, peer: usize, bytes: usize, message_bytes: usize) {
        let chunks = bytes.div_ceil(message_bytes).max(1);
        self.chunking.input = Parts::Whole(bytes);
        self.chunking.output = Parts::Whole(bytes);
        self.chunking.block = message_bytes;
        self.chunking.chunks = chunks;
        self.stride_bytes = message_bytes;
        let lengths = [message_bytes, bytes - (chunks - 1) * message_bytes];
        for (step, len) in self.bound_steps.iter_mut().flatten().flatten().zip(lengths) {
            for operand in step.sources.iter_mut().chain(&mut step.destinations) {
                operand.peer = peer;
                operand.bytes = len;
            }
            step.count = len;
            step.may_go_direct = len >= MIN_DIRECT_BYTES;
            step.must_go_direct = false;
            step.streams = step.receives && bytes >= STREAMING_BYTES;
        }
    }

    /// Has every step of a send or a receive go direct.
    pub(super) fn forbid_staging(&mut self) {
        for step in self.bound_steps.iter_mut().flatten().flatten() {
            step.may_go_direct = true;
            step.must_go_direct = true;
        }
    }

    /// The bytes of one chunk's scratch: first for final values, then for partial ones.
    pub fn scratch_bytes(&self) -> [usize; 2] {
        let Chunking { blocks, block, width, partial_width, .. } = self.chunking;
        [width, partial_width].map(|width| (blocks * block * width).next_multiple_of(CACHE_LINE))
    }

    #[inline]
    pub fn width(&self, form: Form) -> usize {
        if form == Form::Partial { self.chunking.partial_width } else { self.chunking.width }
    }

    fn bind_chunk(&self, chunk: usize) -> Vec<BoundStep> {
        self.plan.steps.iter().filter_map(|step| self.bind(step, chunk)).collect()
    }

    /// Each rank has a factor of its own, so a pre-multiplied input is partial from the moment it is sent.
    fn form_at(&self, place: Place, form: Form) -> Form {
        let scales = self.reduction.as_ref().is_some_and(Reduction::scales_input);
        if scales && form == Form::Raw && place != Place::Input { Form::Partial } else { form }
    }

    /// `step` as it is in `chunk`. `None` for a pair of an alltoallv that has no data left. Every pair exchanges
    /// a message in the first chunk, even an empty one, so that their counts are compared.
    pub fn bind(&self, step: &Step, chunk: usize) -> Option<BoundStep> {
        let (elements, pairwise) = (self.chunking.elements(step, chunk), self.collective == Alltoallv);
        if pairwise && chunk > 0 && elements == 0 {
            return None;
        }
        let result = self.form_at(Place::Output, step.result);
        let mut values: Vec<_> =
            step.sources.iter().map(|from| from.place.holding(self.form_at(from.place, from.form))).collect();
        values.extend(step.destinations.iter().map(|to| to.holding(result)));
        let bytes = elements * self.width(result);
        let is_local = |peer| self.neighbours.binary_search(&peer).is_ok();
        let is_paired = self.neighbours.len() <= MAX_PAIRED_RANKS;
        let min_published_bytes = if is_paired { MIN_PAIRED_PUBLISHED_BYTES } else { MIN_PUBLISHED_BYTES };
        let readers = if bytes >= min_published_bytes { step.published_readers(is_local) } else { 0 };
        let is_published = |to: &Value| readers > 0 && to.place.peer().is_some_and(is_local);
        // The output goes first, as that is the destination that the kernels can stream to.
        values[step.sources.len()..].sort_by_key(|to| (to.place != Place::Output, is_published(to)));

        let mut further = self.stretches(step, chunk, &values);
        let first = if further.is_empty() {
            Stretch { count: 0, offsets: vec![0; values.len()] }
        } else {
            further.remove(0)
        };
        let operand = |(at, (value, &offset)): (usize, (&Value, &usize))| {
            let answered =
                |from: &Value| from.place == value.place && self.width(from.form) == self.width(result);
            let area = match value.place {
                Place::Input | Place::InputAt(_) => Area::Input,
                Place::Output => Area::Output,
                Place::Scratch | Place::ScratchAt(_) => Area::Scratch,
                Place::Peer(_) if at >= step.sources.len() && is_published(value) => Area::Published,
                Place::Peer(_)
                    if at >= step.sources.len() && values[..step.sources.len()].iter().any(answered) =>
                {
                    Area::Reply
                }
                Place::Peer(_) => Area::Message,
            };
            let (peer, bytes) = (value.place.peer().unwrap_or(0), elements * self.width(value.form));
            Operand { area, form: value.form, offset, peer, bytes }
        };
        let mut sources: Vec<_> = values.iter().zip(&first.offsets).enumerate().map(operand).collect();
        let destinations = sources.split_off(step.sources.len());
        sources.shrink_to_fit();

        let [receives, sends] =
            [&sources, &destinations].map(|operands| operands.iter().any(Operand::is_message));
        let is_copy = sources.len() == 1 && sources[0].form == result;
        let is_plain_move = is_copy && destinations.len() == 1 && receives != sends && further.is_empty();
        let is_worth_lending = self.is_worth_lending
            && bytes >= MIN_LENT_BYTES
            && further.is_empty()
            && step.receivers().any(is_local);
        // A copy that scales is none, and leaves no buffer with what it sends.
        let lendable = step.lendable().filter(|_| is_worth_lending && step.is_copy() == is_copy);
        let lendable = lendable.map(|place| {
            if is_copy && place == step.sources[0].place { sources[0] } else { destinations[0] }
        });
        let mut bound = BoundStep {
            narrowed: None,
            may_go_direct: is_plain_move && sources[0].bytes >= MIN_DIRECT_BYTES,
            must_go_direct: false,
            streams: self.streams && step.destinations.contains(&Place::Output),
            salt: if pairwise { self.pair_bytes(step) as u64 } else { 0 },
            count: first.count,
            written: destinations.len() - readers.saturating_sub(1),
            lendable,
            sources,
            destinations,
            further,
            result,
            receives,
            sends,
            is_copy,
        };
        if let Some(narrowing) = &self.narrowing {
            narrowing.apply(&mut bound, |peer| peer == self.rank || !is_local(peer));
        }
        Some(bound)
    }

    /// Joins a step's blocks where they follow each other in all of `values`.
    fn stretches(&self, step: &Step, chunk: usize, values: &[Value]) -> Vec<Stretch> {
        let (mut stretches, mut packed) = (Vec::<Stretch>::new(), 0);
        for block in step.blocks.iter() {
            let count = self.chunking.locate(measure(step), block, chunk).len();
            let offsets = values.iter().map(|&Value { place, form }| {
                let start = || self.chunking.locate(place, block, chunk).start * self.width(form);
                match place {
                    Place::Peer(_) => packed * self.width(form),
                    Place::Scratch | Place::ScratchAt(_) if form == Form::Partial => {
                        self.scratch_bytes()[0] + start()
                    }
                    _ => start(),
                }
            });
            let continued = stretches.last_mut().filter(|last| {
                let ends = last
                    .offsets
                    .iter()
                    .zip(values)
                    .map(|(offset, value)| offset + last.count * self.width(value.form));
                // The two ends of a message may join other blocks, but have to cut it alike for the codec.
                (self.narrowing.is_none() || last.count % Codec::BLOCK == 0) && ends.eq(offsets.clone())
            });
            match continued {
                Some(last) => last.count += count,
                None if count > 0 => stretches.push(Stretch { count, offsets: offsets.collect() }),
                None => {}
            }
            packed += count;
        }
        stretches
    }

    /// All that passes between this rank and the one whose block an alltoallv step moves.
    fn pair_bytes(&self, step: &Step) -> usize {
        let parts = if measure(step) == Place::Input { &self.chunking.input } else { &self.chunking.output };
        let Parts::Ragged(starts) = parts else { return 0 };
        step.blocks.iter().map(|block| starts[block + 1] - starts[block]).sum()
    }
}
