//! One partner at a time, so that no link or rank is asked for by two at once. Thakur, Rabenseifner and
//! Gropp, "Optimization of collective communication operations in MPICH", 2005.

use super::Participant;
use crate::plan::{Form::*, Place::*, Plan, Shape};

/// In round `k` the ranks that add up to `k` meet. Meeting both ways at once makes alltoall safe in place.
fn partners(participant: Participant) -> impl Iterator<Item = usize> {
    (0..participant.size).map(move |round| (round + participant.size - participant.rank) % participant.size)
}

fn exchange(participant: Participant, block_for: impl Fn(usize) -> usize) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).with_few_slots());
    for partner in partners(participant) {
        if partner == participant.rank {
            plan.copy(partner, Input.done(), [Output]);
        } else {
            plan.copy(block_for(partner), Input.done(), [Peer(partner)]);
            plan.copy(partner, Peer(partner).done(), [Output]);
        }
    }
    plan
}

pub fn alltoall(participant: Participant) -> Plan {
    exchange(participant, |partner| partner)
}

pub fn allgather(participant: Participant) -> Plan {
    exchange(participant, |_| participant.rank)
}

pub fn reduce_scatter(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).with_scratch());
    let mut held = Input.raw();
    for distance in 1..participant.size {
        let (result, place) =
            if distance + 1 == participant.size { (Final, Output) } else { (Partial, Scratch) };
        plan.copy(participant.ahead(distance), Input.raw(), [Peer(participant.ahead(distance))]);
        plan.reduce(participant.rank, [held, Peer(participant.behind(distance)).raw()], result, [place]);
        held = Scratch.partial();
    }
    plan
}
