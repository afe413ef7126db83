//! One partner at a time, so that no link or rank is asked for by two at once. Thakur, Rabenseifner and
//! Gropp, "Optimization of collective communication operations in MPICH", 2005.

use super::Seat;
use crate::plan::{Form::*, Place::*, Plan, Shape};

/// In round `k` the ranks that add up to `k` meet. Meeting both ways at once makes alltoall safe in place.
fn partners(seat: Seat) -> impl Iterator<Item = usize> {
    (0..seat.size).map(move |round| (round + seat.size - seat.rank) % seat.size)
}

fn exchange(seat: Seat, block_for: impl Fn(usize) -> usize) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size));
    for partner in partners(seat) {
        if partner == seat.rank {
            plan.copy(partner, Input.done(), [Output]);
        } else {
            plan.copy(block_for(partner), Input.done(), [Peer(partner)]);
            plan.copy(partner, Peer(partner).done(), [Output]);
        }
    }
    plan
}

pub fn alltoall(seat: Seat) -> Plan {
    exchange(seat, |partner| partner)
}

pub fn allgather(seat: Seat) -> Plan {
    exchange(seat, |_| seat.rank)
}

pub fn reduce_scatter(seat: Seat) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size).with_scratch());
    let mut held = Input.raw();
    for distance in 1..seat.size {
        let (result, place) = if distance + 1 == seat.size { (Final, Output) } else { (Partial, Scratch) };
        plan.copy(seat.ahead(distance), Input.raw(), [Peer(seat.ahead(distance))]);
        plan.fold(seat.rank, [held, Peer(seat.behind(distance)).raw()], result, [place]);
        held = Scratch.partial();
    }
    plan
}
