//! The binomial tree: ⌈log₂ p⌉ rounds. Thakur, Rabenseifner and Gropp, "Optimization of collective
//! communication operations in MPICH", 2005.

use super::{Participant, tree::Node};
use crate::plan::{Blocks, Place::*, Plan, Shape};

/// The subtree at a position is that position and those that follow it, this many in all.
fn span(position: usize, size: usize) -> usize {
    if position == 0 { size } else { (1 << position.trailing_zeros()).min(size - position) }
}

/// The children's positions, the largest subtree first.
fn children(me: Participant) -> impl DoubleEndedIterator<Item = usize> {
    let (position, levels) = (me.position(), span(me.position(), me.size).next_power_of_two().ilog2());
    (0..levels).rev().map(move |level| position + (1 << level))
}

fn parent(me: Participant) -> Option<usize> {
    let position = me.position();
    (position > 0).then(|| me.rank_at(position & (position - 1)))
}

fn node(me: Participant) -> Node {
    let children = children(me).map(|child| (me.rank_at(child), span(child, me.size) == 1)).collect();
    Node { rank: me.rank, parent: parent(me), children }
}

fn subtree(me: Participant, position: usize) -> Blocks {
    Blocks::wrapping(me.rank_at(position), span(position, me.size), me.size)
}

/// Of gather and scatter. The widest subtrees hang from a distant parent, which is mostly on another host.
fn shape_of_piles(me: Participant) -> Shape {
    let host = |position| me.topology.host_of(me.rank_at(position));
    let local = (1..me.size).filter(|&position| host(position) == host(position & (position - 1)));
    let widest_local = local.map(|position| span(position, me.size)).max().unwrap_or(1);
    Shape { widest_local, ..Shape::of(me.size).widest(me.size / 2).with_scratch() }
}

pub fn allreduce(me: Participant) -> Plan {
    node(me).allreduce(Shape::of(1).with_partials())
}

pub fn reduce(me: Participant) -> Plan {
    node(me).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(me: Participant) -> Plan {
    node(me).broadcast(me.topology)
}

pub fn gather(me: Participant) -> Plan {
    let mut plan = Plan::new(shape_of_piles(me));
    let pile = if me.rank == me.root { Output } else { Scratch };
    plan.copy(me.rank, Input.done(), [pile]);
    for child in children(me).rev() {
        plan.copy(subtree(me, child), Peer(me.rank_at(child)).done(), [pile]);
    }
    if let Some(parent) = parent(me) {
        plan.copy(subtree(me, me.position()), pile.done(), [Peer(parent)]);
    }
    plan
}

pub fn scatter(me: Participant) -> Plan {
    let mut plan = Plan::new(shape_of_piles(me));
    let pile = if me.rank == me.root { Input } else { Scratch };
    if let Some(parent) = parent(me) {
        plan.copy(subtree(me, me.position()), Peer(parent).done(), [pile]);
    }
    for child in children(me) {
        plan.copy(subtree(me, child), pile.done(), [Peer(me.rank_at(child))]);
    }
    plan.copy(me.rank, pile.done(), [Output]);
    plan
}
