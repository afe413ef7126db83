//! ⌈log₂ p⌉ rounds for any p. Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for
//! all-to-all communications in multiport message-passing systems", 1997.

use super::Seat;
use crate::plan::{Blocks, Place::*, Plan, Shape};

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

pub fn allgather(seat: Seat) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size).widest(seat.size / 2));
    plan.copy(seat.rank, Input.done(), [Output]);
    for distance in distances(seat.size) {
        let starting_at = |rank| Blocks::wrapping(rank, distance.min(seat.size - distance), seat.size);
        plan.copy(starting_at(seat.rank), Output.done(), [Peer(seat.behind(distance))]);
        plan.copy(starting_at(seat.ahead(distance)), Peer(seat.ahead(distance)).done(), [Output]);
    }
    plan
}

/// A block that has `d` places to go makes one hop for each bit of `d`. At every stop it lies where the
/// block from `d` places behind belongs, which is what it has become at the end.
pub fn alltoall(seat: Seat) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size).widest(seat.size / 2).with_scratch());
    for journey in 0..seat.size {
        plan.copy(seat.behind(journey), InputAt(seat.ahead(journey)).done(), [Scratch]);
    }
    for distance in distances(seat.size) {
        let hopping = (0..seat.size).rev().filter(|journey| journey & distance != 0);
        let blocks: Blocks = hopping.map(|journey| seat.behind(journey)).collect();
        plan.copy(blocks.clone(), Scratch.done(), [Peer(seat.ahead(distance))]);
        plan.copy(blocks, Peer(seat.behind(distance)).done(), [Scratch]);
    }
    plan.copy(0..seat.size, Scratch.done(), [Output]);
    plan
}
