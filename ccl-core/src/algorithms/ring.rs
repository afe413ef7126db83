//! Blocks travel round a ring: the fewest bytes, over one link a rank. Patarasuk and Yuan, "Bandwidth
//! optimal all-reduce algorithms for clusters of workstations", 2009.

use super::{Participant, tree::Node};
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

/// Leaves this rank's own block reduced in `destinations`.
fn reduce_round(participant: Participant, destinations: &[Place]) -> Plan {
    let (next, previous) = (Peer(participant.ahead(1)), Peer(participant.behind(1)));
    let arriving = |hops| [if hops == 1 { previous.raw() } else { previous.partial() }, Input.raw()];
    let mut plan = Plan::new(Shape::of(participant.size).with_partials());
    plan.copy(participant.behind(1), Input.raw(), [next]);
    for hops in 1..participant.size - 1 {
        plan.reduce(participant.behind(hops + 1), arriving(hops), Partial, [next]);
    }
    plan.reduce(participant.rank, arriving(participant.size - 1), Final, destinations.iter().copied());
    plan
}

/// Receives the other ranks' blocks, once this rank's own is on its way.
fn pass_round(mut plan: Plan, participant: Participant) -> Plan {
    let (next, previous) = (Peer(participant.ahead(1)), Peer(participant.behind(1)));
    for hops in 1..participant.size - 1 {
        plan.copy(participant.behind(hops), previous.done(), [next, Output]);
    }
    plan.copy(participant.ahead(1), previous.done(), [Output]);
    plan
}

pub fn allreduce(participant: Participant) -> Plan {
    pass_round(reduce_round(participant, &[Peer(participant.ahead(1)), Output]), participant)
}

pub fn reduce_scatter(participant: Participant) -> Plan {
    reduce_round(participant, &[Output])
}

pub fn allgather(participant: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.size));
    plan.copy(participant.rank, Input.done(), [Peer(participant.ahead(1))]);
    plan.copy(participant.rank, Input.done(), [Output]);
    pass_round(plan, participant)
}

/// The ring, cut before the root.
fn chain(participant: Participant) -> Node {
    let after = participant.size - 1 - participant.position();
    let children = (after > 0).then(|| (participant.ahead(1), after == 1)).into_iter().collect();
    Node {
        rank: participant.rank,
        parent: (participant.rank != participant.root).then(|| participant.behind(1)),
        children,
    }
}

pub fn reduce(participant: Participant) -> Plan {
    chain(participant).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(participant: Participant) -> Plan {
    chain(participant).broadcast(participant.topology)
}
