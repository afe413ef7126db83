//! An algorithm as data. There is one kind of step: reduce these sources, in order, and write the result to
//! these destinations. Send, receive, copy and receive-reduce-send are all that step.
//!
//! A plan describes what one rank does to one *chunk*, which is cut into *blocks*. For allreduce, reduce and
//! broadcast a chunk is a stretch of the buffer. Where the buffer has a part for each rank, block `k` is a
//! stretch of part `k`, and the smaller buffer is this rank's block alone.

pub mod check;
mod loans;

pub use crate::kernel::Form;
use std::ops::Range;

/// Bounds a chunk whose plan uses scratch, or sends nothing.
pub(crate) const MAX_CHUNK_BYTES: usize = 2 << 20;

/// A reply is written over the message that it answers, whose lines are in the cache. So many of those take less time
/// than one message in lines that the readers hold.
const MAX_REPLIES: usize = 3;

/// Where a step's blocks are read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input,
    /// This block of the input, in a step of one block.
    InputAt(usize),
    Output,
    /// Lasts for one chunk. Partial values have a scratch of their own.
    Scratch,
    /// This block of the scratch, as a source in a step of one block.
    ScratchAt(usize),
    /// One message from or to this rank, with the step's blocks packed in order. A source is read where the peer
    /// wrote it. Several destinations on this host are *published*: written once, in memory that they all read.
    Peer(usize),
}

/// A source: a place, and the form of what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub place: Place,
    pub form: Form,
}

impl Place {
    pub fn holding(self, form: Form) -> Value {
        Value { place: self, form }
    }

    /// One rank's contribution to a reduction.
    pub fn raw(self) -> Value {
        self.holding(Form::Raw)
    }

    pub fn partial(self) -> Value {
        self.holding(Form::Partial)
    }

    /// A result, or anything in a collective that only copies.
    pub fn done(self) -> Value {
        self.holding(Form::Final)
    }

    pub fn peer(self) -> Option<usize> {
        if let Self::Peer(peer) = self { Some(peer) } else { None }
    }
}

/// Some blocks of a chunk, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks(Vec<Range<usize>>);

impl Blocks {
    /// `count` blocks from `first` on, going round after `total`.
    pub fn wrapping(first: usize, count: usize, total: usize) -> Self {
        let (first, end) = (first % total, first % total + count);
        [first..end.min(total), 0..end.saturating_sub(total)].into_iter().collect()
    }

    pub fn ranges(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().cloned().flatten()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }
}

impl FromIterator<Range<usize>> for Blocks {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut joined = Vec::<Range<usize>>::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match joined.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => joined.push(range),
            }
        }
        Self(joined)
    }
}

impl FromIterator<usize> for Blocks {
    fn from_iter<I: IntoIterator<Item = usize>>(blocks: I) -> Self {
        blocks.into_iter().map(|block| block..block + 1).collect()
    }
}

impl From<Range<usize>> for Blocks {
    fn from(range: Range<usize>) -> Self {
        std::iter::once(range).collect()
    }
}

impl From<usize> for Blocks {
    fn from(block: usize) -> Self {
        (block..block + 1).into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The step works this many chunks behind a step of stage 0, which pipelines the plan.
    pub stage: usize,
    pub blocks: Blocks,
    pub sources: Vec<Value>,
    pub result: Form,
    pub destinations: Vec<Place>,
}

impl Step {
    /// Whether the step moves bytes without arithmetic.
    pub fn is_copy(&self) -> bool {
        matches!(self.sources[..], [only] if only.form == self.result)
    }

    pub fn senders(&self) -> impl Iterator<Item = usize> {
        self.sources.iter().filter_map(|source| source.place.peer())
    }

    pub fn receivers(&self) -> impl Iterator<Item = usize> {
        self.destinations.iter().filter_map(|place| place.peer())
    }

    /// How many receivers read one published message, or 0 if each gets its own. `is_local` tells the ranks of
    /// this host.
    pub fn published_readers(&self, is_local: impl Fn(usize) -> bool) -> usize {
        let readers = || self.receivers().filter(|&peer| is_local(peer));
        let count = readers().count();
        let are_few_replies =
            || count <= MAX_REPLIES && readers().all(|to| self.senders().any(|from| from == to));
        if count > 1 && !are_few_replies() { count } else { 0 }
    }

    /// The caller's buffer that holds what the step sends. If it lies in a window, peers can read it there.
    pub fn lendable(&self) -> Option<Place> {
        let source = self.sources[0].place;
        if self.is_copy() && matches!(source, Place::Input | Place::Output) {
            return Some(source);
        }
        self.destinations.contains(&Place::Output).then_some(Place::Output)
    }
}

/// What decides the size of a chunk. It is the same on all ranks, so it bounds every rank's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub blocks: usize,
    /// The most blocks in one message within a host.
    pub widest_local: usize,
    /// The most blocks in one message between hosts.
    pub widest_remote: usize,
    pub sends_partials: bool,
    pub uses_scratch: bool,
    /// The plan ends even if a rank's send buffer has only [`few_slots`](crate::topology::few_slots), so it has
    /// long messages among any number of ranks.
    pub needs_few_slots: bool,
    /// On one host, steps may [lend](Step::lendable) in a call that is in place. In any other call they always may.
    pub lends_in_place: bool,
    /// In a reduction: every block is the whole chunk, and block `k` of the scratch is for the input of rank `k`.
    pub stacks_inputs: bool,
}

impl Shape {
    /// A chunk of so many blocks, which travel one at a time.
    pub fn of(blocks: usize) -> Self {
        Self { blocks, widest_local: 1, widest_remote: 1, ..Self::default() }
    }

    pub fn widest(self, blocks: usize) -> Self {
        Self { widest_local: blocks, widest_remote: blocks, ..self }
    }

    pub fn with_partials(self) -> Self {
        Self { sends_partials: true, ..self }
    }

    pub fn lending_in_place(self) -> Self {
        Self { lends_in_place: true, ..self }
    }

    pub fn with_few_slots(self) -> Self {
        Self { needs_few_slots: true, ..self }
    }

    pub fn with_scratch(self) -> Self {
        Self { uses_scratch: true, ..self }
    }
}

/// One rank's part in one chunk of a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub shape: Shape,
    pub steps: Vec<Step>,
    /// The stage of the steps that are added next.
    pub stage: usize,
}

impl Plan {
    pub fn new(shape: Shape) -> Self {
        Self { shape, steps: Vec::new(), stage: 0 }
    }

    pub fn reduce(
        &mut self,
        blocks: impl Into<Blocks>,
        sources: impl IntoIterator<Item = Value>,
        result: Form,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        let (sources, destinations) = (sources.into_iter().collect(), destinations.into_iter().collect());
        self.steps.push(Step { stage: self.stage, blocks: blocks.into(), sources, result, destinations });
    }

    pub fn copy(
        &mut self,
        blocks: impl Into<Blocks>,
        source: Value,
        destinations: impl IntoIterator<Item = Place>,
    ) {
        self.reduce(blocks, [source], source.form, destinations);
    }

    /// The largest stage.
    pub fn depth(&self) -> usize {
        self.steps.iter().map(|step| step.stage).max().unwrap_or(0)
    }

    /// Each step with the chunk it works on, in the order in which they run.
    pub fn in_order(&self, chunks: usize) -> impl Iterator<Item = (&Step, usize)> {
        (0..chunks + self.depth()).flat_map(move |round| {
            let due = move |step: &Step| round.checked_sub(step.stage).filter(|&chunk| chunk < chunks);
            self.steps.iter().filter_map(move |step| Some((step, due(step)?)))
        })
    }

    /// How many chunks' scratch is in use at once.
    pub fn scratch_copies(&self) -> usize {
        let touches = |step: &&Step| {
            step.destinations.contains(&Place::Scratch)
                || step.sources.iter().any(|from| matches!(from.place, Place::Scratch | Place::ScratchAt(_)))
        };
        let stages = || self.steps.iter().filter(touches).map(|step| step.stage);
        stages().max().zip(stages().min()).map_or(0, |(last, first)| last - first + 1)
    }
}
