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

fn blocks(participant: Participant, ahead: Range<usize>) -> Blocks {
    Blocks::wrapping(participant.rank + ahead.start, ahead.len(), participant.size)
}

fn shape(participant: Participant) -> Shape {
    Shape::of(participant.size).widest(participant.size / 2)
}

pub fn reduce_scatter(participant: Participant) -> Plan {
    let mut plan = Plan::new(shape(participant).with_partials().with_scratch());
    let mut held = Input.raw();
    for given in rounds(participant.size) {
        let (skip, kept) = (given.start, blocks(participant, 0..given.len()));
        plan.copy(blocks(participant, given.clone()), held, [Peer(participant.ahead(skip))]);
        plan.stage += 1;
        let (result, place) = if skip == 1 { (Final, Output) } else { (Partial, Scratch) };
        plan.reduce(kept, [held, Peer(participant.behind(skip)).holding(held.form)], result, [place]);
        // Of an odd number of blocks, the first round leaves one alone. It has to travel in the others' form.
        if held.place == Input && given.len() < skip {
            plan.reduce(participant.ahead(given.len()), [held], Partial, [Scratch]);
        }
        held = Scratch.partial();
    }
    plan
}

/// The same rounds backwards, from ranks that have their own blocks in the output.
fn spread(mut plan: Plan, participant: Participant) -> Plan {
    for taken in rounds(participant.size).into_iter().rev() {
        let skip = taken.start;
        plan.copy(blocks(participant, 0..taken.len()), Output.done(), [Peer(participant.behind(skip))]);
        plan.stage += 1;
        plan.copy(blocks(participant, taken), Peer(participant.ahead(skip)).done(), [Output]);
    }
    plan
}

pub fn allgather(participant: Participant) -> Plan {
    let mut plan = Plan::new(shape(participant));
    plan.copy(participant.rank, Input.done(), [Output]);
    spread(plan, participant)
}

pub fn allreduce(participant: Participant) -> Plan {
    spread(reduce_scatter(participant), participant)
}
