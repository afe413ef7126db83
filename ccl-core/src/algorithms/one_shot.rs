//! Every rank sends straight to those who need its data: one crossing, the fewest there can be.
//! This is the direct form that shared-memory and NVLink libraries call one-shot.

use super::{Participant, tree::Node};
use crate::plan::{Form::Final, Place::*, Plan, Shape, Value};

/// All ranks' contributions, in rank order.
pub(super) fn contributions(me: Participant) -> impl Iterator<Item = Value> {
    (0..me.size).map(move |rank| if rank == me.rank { Input.raw() } else { Peer(rank).raw() })
}

/// Each rank's own block from that rank.
fn collect(plan: &mut Plan, me: Participant) {
    me.others().rev().for_each(|peer| plan.copy(peer, Peer(peer).done(), [Output]));
}

pub fn allreduce(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(1));
    plan.copy(0, Input.raw(), me.others().map(Peer));
    plan.stage = 1;
    plan.reduce(0, contributions(me), Final, [Output]);
    plan
}

pub fn reduce_scatter(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).lending_in_place());
    me.others().for_each(|peer| plan.copy(peer, Input.raw(), [Peer(peer)]));
    plan.stage = 1;
    plan.reduce(me.rank, contributions(me), Final, [Output]);
    plan
}

pub fn allgather(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).with_few_slots().lending_in_place());
    if me.topology.is_one_host() {
        plan.copy(me.rank, Input.done(), me.others().map(Peer).chain([Output]));
    } else {
        // Apart, so that a network can send from the caller's buffer.
        plan.copy(me.rank, Input.done(), me.others().map(Peer));
        plan.copy(me.rank, Input.done(), [Output]);
    }
    plan.stage = 1;
    collect(&mut plan, me);
    plan
}

pub fn alltoall(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size));
    me.others().for_each(|peer| plan.copy(peer, Input.done(), [Peer(peer)]));
    plan.copy(me.rank, Input.done(), [Output]);
    plan.stage = 1;
    collect(&mut plan, me);
    plan
}

pub fn gather(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).with_few_slots().lending_in_place());
    if me.rank == me.root {
        plan.copy(me.rank, Input.done(), [Output]);
        collect(&mut plan, me);
    } else {
        plan.copy(me.rank, Input.done(), [Peer(me.root)]);
    }
    plan
}

pub fn scatter(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).with_few_slots().lending_in_place());
    if me.rank == me.root {
        me.others().for_each(|peer| plan.copy(peer, Input.done(), [Peer(peer)]));
        plan.copy(me.rank, Input.done(), [Output]);
    } else {
        plan.copy(me.rank, Peer(me.root).done(), [Output]);
    }
    plan
}

pub(super) fn star(me: Participant) -> Node {
    if me.rank == me.root {
        Node { rank: me.rank, parent: None, children: me.others().map(|rank| (rank, true)).collect() }
    } else {
        Node { rank: me.rank, parent: Some(me.root), children: Vec::new() }
    }
}

pub fn reduce(me: Participant) -> Plan {
    star(me).reduce(Shape::of(1).lending_in_place())
}

pub fn broadcast(me: Participant) -> Plan {
    star(me).broadcast(me.topology)
}
