//! Blocks travel round a ring: the fewest bytes, over one link a rank. Patarasuk and Yuan, "Bandwidth
//! optimal all-reduce algorithms for clusters of workstations", 2009.

use super::{Seat, tree::Node};
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

/// Leaves this rank's own block folded in `destinations`.
fn fold_round(seat: Seat, destinations: &[Place]) -> Plan {
    let (next, previous) = (Peer(seat.ahead(1)), Peer(seat.behind(1)));
    let arriving = |hops| [if hops == 1 { previous.raw() } else { previous.partial() }, Input.raw()];
    let mut plan = Plan::new(Shape::of(seat.size).with_partials());
    plan.copy(seat.behind(1), Input.raw(), [next]);
    for hops in 1..seat.size - 1 {
        plan.fold(seat.behind(hops + 1), arriving(hops), Partial, [next]);
    }
    plan.fold(seat.rank, arriving(seat.size - 1), Final, destinations.iter().copied());
    plan
}

/// Receives the other ranks' blocks, once this rank's own is on its way.
fn pass_round(mut plan: Plan, seat: Seat) -> Plan {
    let (next, previous) = (Peer(seat.ahead(1)), Peer(seat.behind(1)));
    for hops in 1..seat.size - 1 {
        plan.copy(seat.behind(hops), previous.done(), [next, Output]);
    }
    plan.copy(seat.ahead(1), previous.done(), [Output]);
    plan
}

pub fn allreduce(seat: Seat) -> Plan {
    pass_round(fold_round(seat, &[Peer(seat.ahead(1)), Output]), seat)
}

pub fn reduce_scatter(seat: Seat) -> Plan {
    fold_round(seat, &[Output])
}

pub fn allgather(seat: Seat) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size));
    plan.copy(seat.rank, Input.done(), [Peer(seat.ahead(1))]);
    plan.copy(seat.rank, Input.done(), [Output]);
    pass_round(plan, seat)
}

/// The ring, cut before the root.
fn chain(seat: Seat) -> Node {
    let after = seat.size - 1 - seat.position();
    let children = (after > 0).then(|| (seat.ahead(1), after == 1)).into_iter().collect();
    Node { rank: seat.rank, parent: (seat.rank != seat.root).then(|| seat.behind(1)), children }
}

pub fn reduce(seat: Seat) -> Plan {
    chain(seat).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(seat: Seat) -> Plan {
    chain(seat).broadcast()
}
