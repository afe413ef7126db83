//! ⌈log₂ p⌉ rounds for any p. Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for
//! all-to-all communications in multiport message-passing systems", 1997.

use super::Participant;
use crate::plan::{Blocks, Place::*, Plan, Shape};

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

pub fn allgather(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).widest(participant.size / 2));
    plan.copy(participant.rank, Input.done(), [Output]);
    for distance in distances(participant.size) {
        let starting_at =
            |rank| Blocks::wrapping(rank, distance.min(participant.size - distance), participant.size);
        plan.copy(starting_at(participant.rank), Output.done(), [Peer(participant.behind(distance))]);
        plan.copy(
            starting_at(participant.ahead(distance)),
            Peer(participant.ahead(distance)).done(),
            [Output],
        );
    }
    plan
}

/// A block that has `d` places to go makes one hop for each bit of `d`. At every stop it lies where the
/// block from `d` places behind belongs, which is what it has become at the end.
pub fn alltoall(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).widest(participant.size / 2).with_scratch());
    for journey in 0..participant.size {
        plan.copy(participant.behind(journey), InputAt(participant.ahead(journey)).done(), [Scratch]);
    }
    for distance in distances(participant.size) {
        let hopping = (0..participant.size).rev().filter(|journey| journey & distance != 0);
        let blocks: Blocks = hopping.map(|journey| participant.behind(journey)).collect();
        plan.copy(blocks.clone(), Scratch.done(), [Peer(participant.ahead(distance))]);
        plan.copy(blocks, Peer(participant.behind(distance)).done(), [Scratch]);
    }
    plan.copy(0..participant.size, Scratch.done(), [Output]);
    plan
}
