//! Every rank sends straight to those who need its data: one crossing, the fewest there can be.
//! This is the direct form that shared-memory and NVLink libraries call one-shot.

use super::{Participant, tree::Node};
use crate::plan::{Form::Final, Place::*, Plan, Shape, Value};

/// All ranks' contributions, in rank order.
pub(super) fn contributions(participant: Participant) -> impl Iterator<Item = Value> {
    (0..participant.size)
        .map(move |rank| if rank == participant.rank { Input.raw() } else { Peer(rank).raw() })
}

/// Each rank's own block from that rank.
fn collect(plan: &mut Plan, participant: Participant) {
    participant.others().rev().for_each(|peer| plan.copy(peer, Peer(peer).done(), [Output]));
}

pub fn allreduce(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(1));
    plan.copy(0, Input.raw(), participant.others().map(Peer));
    plan.stage = 1;
    plan.reduce(0, contributions(participant), Final, [Output]);
    plan
}

pub fn reduce_scatter(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).lending_in_place());
    participant.others().for_each(|peer| plan.copy(peer, Input.raw(), [Peer(peer)]));
    plan.stage = 1;
    plan.reduce(participant.rank, contributions(participant), Final, [Output]);
    plan
}

pub fn allgather(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).with_few_slots().lending_in_place());
    if participant.topology.is_one_host() {
        plan.copy(participant.rank, Input.done(), participant.others().map(Peer).chain([Output]));
    } else {
        // Apart, so that a network can send from the caller's buffer.
        plan.copy(participant.rank, Input.done(), participant.others().map(Peer));
        plan.copy(participant.rank, Input.done(), [Output]);
    }
    plan.stage = 1;
    collect(&mut plan, participant);
    plan
}

pub fn alltoall(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size));
    participant.others().for_each(|peer| plan.copy(peer, Input.done(), [Peer(peer)]));
    plan.copy(participant.rank, Input.done(), [Output]);
    plan.stage = 1;
    collect(&mut plan, participant);
    plan
}

pub fn gather(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).with_few_slots().lending_in_place());
    if participant.rank == participant.root {
        plan.copy(participant.rank, Input.done(), [Output]);
        collect(&mut plan, participant);
    } else {
        plan.copy(participant.rank, Input.done(), [Peer(participant.root)]);
    }
    plan
}

pub fn scatter(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size).with_few_slots().lending_in_place());
    if participant.rank == participant.root {
        participant.others().for_each(|peer| plan.copy(peer, Input.done(), [Peer(peer)]));
        plan.copy(participant.rank, Input.done(), [Output]);
    } else {
        plan.copy(participant.rank, Peer(participant.root).done(), [Output]);
    }
    plan
}

pub(super) fn star(participant: Participant) -> Node {
    if participant.rank == participant.root {
        Node {
            rank: participant.rank,
            parent: None,
            children: participant.others().map(|rank| (rank, true)).collect(),
        }
    } else {
        Node { rank: participant.rank, parent: Some(participant.root), children: Vec::new() }
    }
}

pub fn reduce(participant: Participant) -> Plan {
    star(participant).reduce(Shape::of(1).lending_in_place())
}

pub fn broadcast(participant: Participant) -> Plan {
    star(participant).broadcast(participant.topology)
}
