//! The binomial tree: ⌈log₂ p⌉ rounds. Thakur, Rabenseifner and Gropp, "Optimization of collective
//! communication operations in MPICH", 2005.

use super::{Participant, tree::Node};
use crate::plan::{Blocks, Place::*, Plan, Shape};

/// The subtree at a position is that position and those that follow it, this many in all.
fn span(position: usize, size: usize) -> usize {
    if position == 0 { size } else { (1 << position.trailing_zeros()).min(size - position) }
}

/// The children's positions, the largest subtree first.
fn children(participant: Participant) -> impl DoubleEndedIterator<Item = usize> {
    let (position, levels) =
        (participant.position(), span(participant.position(), participant.size).next_power_of_two().ilog2());
    (0..levels).rev().map(move |level| position + (1 << level))
}

fn parent(participant: Participant) -> Option<usize> {
    let position = participant.position();
    (position > 0).then(|| participant.rank_at(position & (position - 1)))
}

fn node(participant: Participant) -> Node {
    let children = children(participant)
        .map(|child| (participant.rank_at(child), span(child, participant.size) == 1))
        .collect();
    Node { rank: participant.rank, parent: parent(participant), children }
}

fn subtree(participant: Participant, position: usize) -> Blocks {
    Blocks::wrapping(participant.rank_at(position), span(position, participant.size), participant.size)
}

/// Of gather and scatter. The widest subtrees hang from a distant parent, which is mostly on another host.
fn shape_of_piles(participant: Participant) -> Shape {
    let host = |position| participant.topology.host_of(participant.rank_at(position));
    let local = (1..participant.size).filter(|&position| host(position) == host(position & (position - 1)));
    let widest_local = local.map(|position| span(position, participant.size)).max().unwrap_or(1);
    Shape { widest_local, ..Shape::of(participant.size).widest(participant.size / 2).with_scratch() }
}

pub fn allreduce(participant: Participant) -> Plan {
    node(participant).allreduce(Shape::of(1).with_partials())
}

pub fn reduce(participant: Participant) -> Plan {
    node(participant).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(participant: Participant) -> Plan {
    node(participant).broadcast(participant.topology)
}

pub fn gather(participant: Participant) -> Plan {
    let mut plan = Plan::new(shape_of_piles(participant));
    let pile = if participant.rank == participant.root { Output } else { Scratch };
    plan.copy(participant.rank, Input.done(), [pile]);
    for child in children(participant).rev() {
        plan.copy(subtree(participant, child), Peer(participant.rank_at(child)).done(), [pile]);
    }
    if let Some(parent) = parent(participant) {
        plan.copy(subtree(participant, participant.position()), pile.done(), [Peer(parent)]);
    }
    plan
}

pub fn scatter(participant: Participant) -> Plan {
    let mut plan = Plan::new(shape_of_piles(participant));
    let pile = if participant.rank == participant.root { Input } else { Scratch };
    if let Some(parent) = parent(participant) {
        plan.copy(subtree(participant, participant.position()), Peer(parent).done(), [pile]);
    }
    for child in children(participant) {
        plan.copy(subtree(participant, child), pile.done(), [Peer(participant.rank_at(child))]);
    }
    plan.copy(participant.rank, pile.done(), [Output]);
    plan
}
