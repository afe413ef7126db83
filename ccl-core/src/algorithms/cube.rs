//! Any number of ranks as a hypercube: the first corners each stand for two ranks, a member and an extra rank.
//!
//! Reductions on it all reduce in one tree, whatever the root: an extra rank into its member, then across the highest
//! dimension, down to the lowest. `CCL_REPRODUCIBLE` rests on that.

use super::Participant;
use crate::plan::{Form, Place, Place::*, Plan, Value};
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Cube<'a> {
    me: Participant<'a>,
    pub dimensions: u32,
    /// How many corners have an extra rank.
    shared: usize,
    pub corner: usize,
}

impl<'a> Cube<'a> {
    pub fn new(me: Participant<'a>) -> Self {
        let dimensions = me.size.ilog2();
        let cube = Self { me, dimensions, shared: me.size - (1 << dimensions), corner: 0 };
        Self { corner: cube.corner_of(me.rank), ..cube }
    }

    fn corner_of(self, rank: usize) -> usize {
        if rank < 2 * self.shared { rank / 2 } else { rank - self.shared }
    }

    fn rank_of(self, corner: usize) -> usize {
        corner + corner.min(self.shared)
    }

    pub fn member(self, corner: usize) -> Place {
        Peer(self.rank_of(corner))
    }

    /// The member that stands for this rank, if it is an extra rank.
    pub fn representative(self) -> Option<Place> {
        (self.rank_of(self.corner) != self.me.rank).then(|| self.member(self.corner))
    }

    /// For a member: the rank that it also stands for.
    pub fn extra(self) -> Option<Place> {
        (self.corner < self.shared).then(|| Peer(self.me.ahead(1)))
    }

    /// The corner across a dimension.
    pub fn across(self, dimension: u32) -> usize {
        self.corner ^ 1 << dimension
    }

    /// Whether the root lies on the other side of a dimension.
    pub fn faces_root(self, dimension: u32) -> bool {
        (self.corner ^ self.corner_of(self.me.root)) >> dimension & 1 == 1
    }

    /// The ranks of the corners that differ from `corner` only below `dimension`.
    pub fn face(self, corner: usize, dimension: u32) -> Range<usize> {
        let first = corner >> dimension << dimension;
        self.rank_of(first)..self.rank_of(first + (1 << dimension))
    }

    /// The most blocks in a message, where whole chunks pass only to and from extra ranks.
    pub fn widest(self) -> usize {
        if self.shared > 0 { self.me.size } else { self.me.size / 2 }
    }

    /// Reduces in the extra rank's input, and gives what this corner then holds.
    pub fn absorb_extra(self, plan: &mut Plan, blocks: Range<usize>) -> Value {
        let Some(extra) = self.extra() else { return Input.raw() };
        plan.reduce(blocks, [Input.raw(), extra.raw()], Form::Partial, [Scratch]);
        Scratch.partial()
    }

    /// What this corner holds and what comes across a dimension, the lower corner first so that both reduce alike.
    pub fn operands(self, held: Value, dimension: u32) -> [Value; 2] {
        let (other, first_round) = (self.across(dimension), dimension + 1 == self.dimensions);
        let form = if first_round && other >= self.shared { Form::Raw } else { Form::Partial };
        let theirs = self.member(other).holding(form);
        if self.corner < other { [held, theirs] } else { [theirs, held] }
    }
}
