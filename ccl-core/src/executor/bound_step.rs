//! A plan's step with its blocks resolved to byte offsets.

use crate::kernel::{Codec, Form};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    Scratch,
    Message,
    /// A message that may be written over the one just received from that peer.
    Reply,
    /// A message that several ranks of this host read from one place.
    Published,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub area: Area,
    pub form: Form,
    /// From the chunk's start in the area.
    pub offset: usize,
    /// For a message: the other rank, and its length.
    pub peer: usize,
    pub bytes: usize,
}

impl Operand {
    #[inline]
    pub fn is_message(&self) -> bool {
        matches!(self.area, Area::Message | Area::Reply | Area::Published)
    }
}

/// Elements that are contiguous in all of a step's operands.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub count: usize,
    /// For each source, and then each destination.
    pub offsets: Vec<usize>,
}

/// What a narrow wire format does to a step.
#[derive(Clone, Debug)]
pub struct Narrowed {
    /// For each source, and then each destination.
    pub(super) codecs: Vec<Option<Codec>>,
    /// What the result passes through before it goes anywhere.
    pub(super) rounding: Option<Codec>,
}

#[derive(Clone, Debug)]
pub struct BoundStep {
    pub sources: Vec<Operand>,
    /// Those that are published come last.
    pub destinations: Vec<Operand>,
    /// How many of the destinations have memory of their own: all, up to the first that is published.
    pub written: usize,
    /// The input or output that holds what the step sends, if peers had better read it there.
    pub lendable: Option<Operand>,
    /// The elements at the operands' own offsets.
    pub count: usize,
    /// Most steps have no more stretches than that.
    pub further: Vec<Stretch>,
    pub narrowed: Option<Box<Narrowed>>,
    /// Added to the stamp: a pair's whole length, where the digest cannot hold it.
    pub salt: u64,
    pub result: Form,
    pub receives: bool,
    pub sends: bool,
    pub is_copy: bool,
    /// It moves one stretch to or from one peer, and is large enough for that to skip staging.
    pub may_go_direct: bool,
    /// Its stretch is device memory.
    pub must_go_direct: bool,
    pub streams: bool,
}

impl BoundStep {
    /// All that are not empty, the first included.
    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        let offsets = self.sources.iter().chain(&self.destinations).map(|operand| operand.offset).collect();
        [Stretch { count: self.count, offsets }]
            .into_iter()
            .filter(|first| first.count > 0)
            .chain(self.further.clone())
    }
}
