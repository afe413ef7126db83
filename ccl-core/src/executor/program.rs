//! A plan bound to a count: every block resolved to byte offsets, so that running it computes nothing.

use super::tiling::{CACHE_LINE, Parts, Tiling, measure};
use crate::algorithms::{Algorithm, Seat};
use crate::kernel::{Form, Reduction};
use crate::plan::{Place, Plan, Step};
use crate::{Call, Collective, Collective::*, Result, Topology, error, selection::Choice};
use std::ops::Range;

/// Outputs from this size on would only push everything else out of the cache, and are written past it.
const STREAMING_BYTES: usize = 16 << 20;

/// The areas that a step addresses, as indices into the executor's table. A step's messages follow them.
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;
pub const SCRATCH: usize = 2;
pub const MESSAGES: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub peer: usize,
    pub bytes: usize,
    /// Added to the stamp: the pair's whole length, where the digest cannot hold it.
    pub salt: u64,
    /// A send that may reuse the message just received from that peer.
    pub is_reply: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub area: usize,
    pub offset: usize,
    pub form: Form,
}

/// A stretch that is contiguous in all of a step's operands.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub count: usize,
    /// The sources, and then the destinations, in [`Routine::operands`].
    pub first_operand: usize,
}

#[derive(Clone, Debug)]
pub struct BoundStep {
    /// The receives, and then the sends, in [`Routine::transfers`].
    pub transfers: Range<usize>,
    pub receives: usize,
    pub stretches: Range<usize>,
    pub sources: usize,
    pub destinations: usize,
    pub result: Form,
    pub is_copy: bool,
    pub streams: bool,
}

/// Steps for one size of tile.
#[derive(Clone, Debug, Default)]
pub struct Routine {
    pub steps: Vec<BoundStep>,
    pub transfers: Vec<Transfer>,
    pub stretches: Vec<Stretch>,
    pub operands: Vec<Operand>,
}

impl Routine {
    pub fn clear(&mut self) {
        self.steps.clear();
        self.transfers.clear();
        self.stretches.clear();
        self.operands.clear();
    }
}

/// Everything about a call but its addresses.
pub struct Program {
    pub algorithm: &'static Algorithm,
    pub plan: Plan,
    pub tiling: Tiling,
    collective: Collective,
    pub(super) reduction: Option<Reduction>,
    /// For all tiles but the last, and for the last. Ragged calls have none, and bind each step as it comes.
    pub(super) routines: Option<[Routine; 2]>,
    pub(super) depth: usize,
    pub scratch_copies: usize,
    pub stride_bytes: usize,
    streams: bool,
}

impl Program {
    /// `call` must be valid.
    pub fn new(call: &Call, choice: Choice, topology: &Topology, rank: usize) -> Result<Self> {
        let (collective, algorithm) = (call.collective, choice.algorithm);
        let seat = Seat::new(topology, rank, if collective.has_root() { call.root } else { 0 });
        let unserved = || error!(Unsupported, "{} has no {collective}", algorithm.name);
        let mut plan = algorithm.plan(collective, seat).ok_or_else(unserved)?;
        let reduction =
            collective.reduces().then(|| Reduction::new(call.dtype, &call.op, seat.size)).transpose()?;
        let partial_width = reduction.as_ref().map_or(1, |reduction| reduction.width(Form::Partial));
        let tiling = Tiling::new(call, &plan, choice, topology, partial_width)?;
        if tiling.tiles == 1 {
            plan.steps.sort_by_key(|step| step.lag);
            plan.steps.iter_mut().for_each(|step| step.lag = 0);
        }
        let parts = if matches!(tiling.output, Parts::Even(_) | Parts::Ragged(_)) { seat.size } else { 1 };
        let stride_bytes = tiling.stride() * tiling.width;
        let streams = (tiling.tiles * stride_bytes).saturating_mul(parts) >= STREAMING_BYTES;
        let (depth, scratch_copies) = (plan.depth(), plan.scratch_copies());
        let mut program = Self {
            algorithm,
            plan,
            tiling,
            collective,
            reduction,
            routines: None,
            depth,
            scratch_copies,
            stride_bytes,
            streams,
        };
        if !program.tiling.is_ragged() {
            let last = program.tiling.tiles - 1;
            program.routines =
                Some([if last > 0 { program.routine(0) } else { Routine::default() }, program.routine(last)]);
        }
        Ok(program)
    }

    /// The bytes of one tile's scratch: first for final values, then for partial ones.
    pub fn scratch_bytes(&self) -> [usize; 2] {
        let Tiling { blocks, block, width, partial_width, .. } = self.tiling;
        [width, partial_width].map(|width| (blocks * block * width).next_multiple_of(CACHE_LINE))
    }

    #[inline]
    pub fn width(&self, form: Form) -> usize {
        if form == Form::Partial { self.tiling.partial_width } else { self.tiling.width }
    }

    fn routine(&self, tile: usize) -> Routine {
        let mut routine = Routine::default();
        self.plan.steps.iter().for_each(|step| self.bind(step, tile, &mut routine));
        routine
    }

    /// Each rank has a factor of its own, so a pre-multiplied input is partial from the moment it is sent.
    fn form_at(&self, place: Place, form: Form) -> Form {
        let scales = self.reduction.as_ref().is_some_and(Reduction::scales_input);
        if scales && form == Form::Raw && place != Place::Input { Form::Partial } else { form }
    }

    /// Adds `step`, as it is in `tile`, to `routine`.
    pub fn bind(&self, step: &Step, tile: usize, routine: &mut Routine) {
        let result = self.form_at(Place::Output, step.result);
        let sources =
            step.sources.iter().map(|source| (source.place, self.form_at(source.place, source.form)));
        // The output goes first, as that is the destination that the kernels can stream to.
        let outputs =
            |wanted| step.destinations.iter().filter(move |&&place| (place == Place::Output) == wanted);
        let operands =
            sources.clone().chain(outputs(true).chain(outputs(false)).map(|&place| (place, result)));

        let elements = self.tiling.elements(step, tile);
        let pairwise = self.collective == Alltoallv;
        let first_transfer = routine.transfers.len();
        // A pair of alltoallv meets in the first tile even with nothing to say, and later only with data.
        if !(pairwise && tile > 0 && elements == 0) {
            let transfer = |(place, form): (Place, Form), is_reply| {
                let salt = if pairwise { self.pair_bytes(step) as u64 } else { 0 };
                Some(Transfer { peer: place.peer()?, bytes: elements * self.width(form), salt, is_reply })
            };
            let answers =
                |to| sources.clone().any(|(from, form)| from == to && self.width(form) == self.width(result));
            routine.transfers.extend(sources.clone().filter_map(|source| transfer(source, false)));
            routine
                .transfers
                .extend(step.destinations.iter().filter_map(|&to| transfer((to, result), answers(to))));
        }

        let (first_stretch, mut packed) = (routine.stretches.len(), 0);
        for block in step.blocks.iter() {
            let count = self.tiling.locate(measure(step), block, tile).len();
            let (first_operand, mut messages) = (routine.operands.len(), MESSAGES..);
            routine.operands.extend(operands.clone().map(|(place, form)| {
                let start = || self.tiling.locate(place, block, tile).start * self.width(form);
                let (area, offset) = match place {
                    Place::Input | Place::InputAt(_) => (INPUT, start()),
                    Place::Output => (OUTPUT, start()),
                    Place::Scratch if form == Form::Partial => (SCRATCH, self.scratch_bytes()[0] + start()),
                    Place::Scratch => (SCRATCH, start()),
                    Place::Peer(_) => (messages.next().unwrap_or(0), packed * self.width(form)),
                };
                Operand { area, offset, form }
            }));
            packed += count;
            let (earlier, new) = routine.operands.split_at(first_operand);
            let continued = routine.stretches[first_stretch..].last_mut().filter(|last| {
                let ends = earlier[last.first_operand..]
                    .iter()
                    .map(|old| old.offset + last.count * self.width(old.form));
                ends.eq(new.iter().map(|new| new.offset))
            });
            match continued {
                Some(last) => last.count += count,
                None if count > 0 => {
                    routine.stretches.push(Stretch { count, first_operand });
                    continue;
                }
                None => {}
            }
            routine.operands.truncate(first_operand);
        }

        routine.steps.push(BoundStep {
            transfers: first_transfer..routine.transfers.len(),
            receives: step.senders().count().min(routine.transfers.len() - first_transfer),
            stretches: first_stretch..routine.stretches.len(),
            sources: step.sources.len(),
            destinations: step.destinations.len(),
            result,
            is_copy: step.sources.len() == 1 && sources.clone().all(|(_, form)| form == result),
            streams: self.streams && step.destinations.contains(&Place::Output),
        });
    }

    /// All that passes between this rank and the one whose block an alltoallv step moves.
    fn pair_bytes(&self, step: &Step) -> usize {
        let parts = if measure(step) == Place::Input { &self.tiling.input } else { &self.tiling.output };
        let Parts::Ragged(starts) = parts else { return 0 };
        step.blocks.iter().map(|block| starts[block + 1] - starts[block]).sum()
    }
}
