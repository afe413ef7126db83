//! One partner at a time, so that no link or rank is asked for by two at once. Thakur, Rabenseifner and
//! Gropp, "Optimization of collective communication operations in MPICH", 2005.

use super::Participant;
use crate::plan::{Form::*, Place::*, Plan, Shape};

/// In round `k` the ranks that add up to `k` meet. Meeting both ways at once makes alltoall safe in place.
fn partners(me: Participant) -> impl Iterator<Item = usize> {
    (0..me.size).map(move |round| (round + me.size - me.rank) % me.size)
}

fn exchange(me: Participant, block_for: impl Fn(usize) -> usize) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).with_few_slots());
    for partner in partners(me) {
        if partner == me.rank {
            plan.copy(partner, Input.done(), [Output]);
        } else {
            plan.copy(block_for(partner), Input.done(), [Peer(partner)]);
            plan.copy(partner, Peer(partner).done(), [Output]);
        }
    }
    plan
}

pub fn alltoall(me: Participant) -> Plan {
    exchange(me, |partner| partner)
}

pub fn allgather(me: Participant) -> Plan {
    exchange(me, |_| me.rank)
}

pub fn reduce_scatter(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).with_scratch());
    let mut held = Input.raw();
    for distance in 1..me.size {
        let (result, place) = if distance + 1 == me.size { (Final, Output) } else { (Partial, Scratch) };
        plan.copy(me.ahead(distance), Input.raw(), [Peer(me.ahead(distance))]);
        plan.reduce(me.rank, [held, Peer(me.behind(distance)).raw()], result, [place]);
        held = Scratch.partial();
    }
    plan
}
