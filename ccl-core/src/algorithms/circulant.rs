//! Reduce-scatter and allgather in ⌈log₂ p⌉ rounds and p − 1 blocks each, the least there can be, for any p.
//! Träff, "Optimal, non-pipelined reduce-scatter and allreduce algorithms", 2024.
//!
//! Each round works one chunk behind the one before, so no rank waits for a message that was only just sent.

use super::Participant;
use crate::plan::{Blocks, Form::*, Place::*, Plan, Shape};
use std::ops::Range;

/// For each round of the reduce-scatter, how far ahead the blocks lie that a rank gives away: the upper half of
/// those that it still has.
fn rounds(size: usize) -> Vec<Range<usize>> {
    let upper_half = |held: usize| (held > 1).then(|| held.div_ceil(2)..held);
    std::iter::successors(upper_half(size), |given| upper_half(given.start)).collect()
}

fn blocks(me: Participant, ahead: Range<usize>) -> Blocks {
    Blocks::wrapping(me.rank + ahead.start, ahead.len(), me.size)
}

fn shape(me: Participant) -> Shape {
    Shape::of(me.size).widest(me.size / 2)
}

pub fn reduce_scatter(me: Participant) -> Plan {
    let mut plan = Plan::new(shape(me).with_partials().with_scratch());
    let mut held = Input.raw();
    for given in rounds(me.size) {
        let (skip, kept) = (given.start, blocks(me, 0..given.len()));
        plan.copy(blocks(me, given.clone()), held, [Peer(me.ahead(skip))]);
        plan.stage += 1;
        let (result, place) = if skip == 1 { (Final, Output) } else { (Partial, Scratch) };
        plan.reduce(kept, [held, Peer(me.behind(skip)).holding(held.form)], result, [place]);
        // Of an odd number of blocks, the first round leaves one alone. It has to travel in the others' form.
        if held.place == Input && given.len() < skip {
            plan.reduce(me.ahead(given.len()), [held], Partial, [Scratch]);
        }
        held = Scratch.partial();
    }
    plan
}

/// The same rounds backwards, from ranks that have their own blocks in the output.
fn spread(mut plan: Plan, me: Participant) -> Plan {
    for taken in rounds(me.size).into_iter().rev() {
        let skip = taken.start;
        plan.copy(blocks(me, 0..taken.len()), Output.done(), [Peer(me.behind(skip))]);
        plan.stage += 1;
        plan.copy(blocks(me, taken), Peer(me.ahead(skip)).done(), [Output]);
    }
    plan
}

pub fn allgather(me: Participant) -> Plan {
    let mut plan = Plan::new(shape(me));
    plan.copy(me.rank, Input.done(), [Output]);
    spread(plan, me)
}

pub fn allreduce(me: Participant) -> Plan {
    spread(reduce_scatter(me), me)
}
