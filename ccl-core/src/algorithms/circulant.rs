//! Reduce-scatter and allgather in ⌈log₂ p⌉ rounds and p − 1 blocks each, the least there can be, for any p.
//! Träff, "Optimal, non-pipelined reduce-scatter and allreduce algorithms", 2024.
//!
//! Each round works one tile behind the one before, so no rank waits for a message that was only just sent.

use super::Seat;
use crate::plan::{Blocks, Form::*, Place::*, Plan, Shape};
use std::ops::Range;

/// For each round of the reduce-scatter, how far ahead the blocks lie that a rank gives away: the upper half of
/// those that it still has.
fn rounds(size: usize) -> Vec<Range<usize>> {
    let upper_half = |held: usize| (held > 1).then(|| held.div_ceil(2)..held);
    std::iter::successors(upper_half(size), |given| upper_half(given.start)).collect()
}

fn blocks(seat: Seat, ahead: Range<usize>) -> Blocks {
    Blocks::wrapping(seat.rank + ahead.start, ahead.len(), seat.size)
}

fn shape(seat: Seat) -> Shape {
    Shape::of(seat.size).widest(seat.size / 2)
}

pub fn reduce_scatter(seat: Seat) -> Plan {
    let mut plan = Plan::new(shape(seat).with_partials().with_scratch());
    let mut held = Input.raw();
    for given in rounds(seat.size) {
        let (skip, kept) = (given.start, blocks(seat, 0..given.len()));
        plan.copy(blocks(seat, given.clone()), held, [Peer(seat.ahead(skip))]);
        plan.lag += 1;
        let (result, place) = if skip == 1 { (Final, Output) } else { (Partial, Scratch) };
        plan.fold(kept, [held, Peer(seat.behind(skip)).holding(held.form)], result, [place]);
        // Of an odd number of blocks, the first round leaves one alone. It has to travel in the others' form.
        if held.place == Input && given.len() < skip {
            plan.fold(seat.ahead(given.len()), [held], Partial, [Scratch]);
        }
        held = Scratch.partial();
    }
    plan
}

/// The same rounds backwards, from ranks that have their own blocks in the output.
fn spread(mut plan: Plan, seat: Seat) -> Plan {
    for taken in rounds(seat.size).into_iter().rev() {
        let skip = taken.start;
        plan.copy(blocks(seat, 0..taken.len()), Output.done(), [Peer(seat.behind(skip))]);
        plan.lag += 1;
        plan.copy(blocks(seat, taken), Peer(seat.ahead(skip)).done(), [Output]);
    }
    plan
}

pub fn allgather(seat: Seat) -> Plan {
    let mut plan = Plan::new(shape(seat));
    plan.copy(seat.rank, Input.done(), [Output]);
    spread(plan, seat)
}

pub fn allreduce(seat: Seat) -> Plan {
    spread(reduce_scatter(seat), seat)
}
