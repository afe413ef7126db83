//! ⌈log₂ p⌉ rounds for any p. Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for
//! all-to-all communications in multiport message-passing systems", 1997.

use super::Participant;
use crate::plan::{Blocks, Place::*, Plan, Shape};

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

pub fn allgather(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).widest(me.size / 2));
    plan.copy(me.rank, Input.done(), [Output]);
    for distance in distances(me.size) {
        let starting_at = |rank| Blocks::wrapping(rank, distance.min(me.size - distance), me.size);
        plan.copy(starting_at(me.rank), Output.done(), [Peer(me.behind(distance))]);
        plan.copy(starting_at(me.ahead(distance)), Peer(me.ahead(distance)).done(), [Output]);
    }
    plan
}

/// A block that has `d` places to go makes one hop for each bit of `d`. At every stop it lies where the
/// block from `d` places behind belongs, which is what it has become at the end.
pub fn alltoall(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).widest(me.size / 2).with_scratch());
    for journey in 0..me.size {
        plan.copy(me.behind(journey), InputAt(me.ahead(journey)).done(), [Scratch]);
    }
    for distance in distances(me.size) {
        let hopping = (0..me.size).rev().filter(|journey| journey & distance != 0);
        let blocks: Blocks = hopping.map(|journey| me.behind(journey)).collect();
        plan.copy(blocks.clone(), Scratch.done(), [Peer(me.ahead(distance))]);
        plan.copy(blocks, Peer(me.behind(distance)).done(), [Scratch]);
    }
    plan.copy(0..me.size, Scratch.done(), [Output]);
    plan
}
