//! Blocks travel round a ring: the fewest bytes, over one link a rank. Patarasuk and Yuan, "Bandwidth
//! optimal all-reduce algorithms for clusters of workstations", 2009.

use super::{Participant, tree::Node};
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

/// Leaves this rank's own block reduced in `destinations`.
fn reduce_round(me: Participant, destinations: &[Place]) -> Plan {
    let (next, previous) = (Peer(me.ahead(1)), Peer(me.behind(1)));
    let arriving = |hops| [if hops == 1 { previous.raw() } else { previous.partial() }, Input.raw()];
    let mut plan = Plan::new(Shape::of(me.size).with_partials());
    plan.copy(me.behind(1), Input.raw(), [next]);
    for hops in 1..me.size - 1 {
        plan.reduce(me.behind(hops + 1), arriving(hops), Partial, [next]);
    }
    plan.reduce(me.rank, arriving(me.size - 1), Final, destinations.iter().copied());
    plan
}

/// Receives the other ranks' blocks, once this rank's own is on its way.
fn pass_round(mut plan: Plan, me: Participant) -> Plan {
    let (next, previous) = (Peer(me.ahead(1)), Peer(me.behind(1)));
    for hops in 1..me.size - 1 {
        plan.copy(me.behind(hops), previous.done(), [next, Output]);
    }
    plan.copy(me.ahead(1), previous.done(), [Output]);
    plan
}

pub fn allreduce(me: Participant) -> Plan {
    pass_round(reduce_round(me, &[Peer(me.ahead(1)), Output]), me)
}

pub fn reduce_scatter(me: Participant) -> Plan {
    reduce_round(me, &[Output])
}

pub fn allgather(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size));
    plan.copy(me.rank, Input.done(), [Peer(me.ahead(1))]);
    plan.copy(me.rank, Input.done(), [Output]);
    pass_round(plan, me)
}

/// The ring, cut before the root.
fn chain(me: Participant) -> Node {
    let after = me.size - 1 - me.position();
    let children = (after > 0).then(|| (me.ahead(1), after == 1)).into_iter().collect();
    Node { rank: me.rank, parent: (me.rank != me.root).then(|| me.behind(1)), children }
}

pub fn reduce(me: Participant) -> Plan {
    chain(me).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(me: Participant) -> Plan {
    chain(me).broadcast(me.topology)
}
