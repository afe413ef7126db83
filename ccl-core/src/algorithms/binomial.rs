//! The binomial tree: ⌈log₂ p⌉ rounds. Thakur, Rabenseifner and Gropp, "Optimization of collective
//! communication operations in MPICH", 2005.

use super::{Seat, tree::Node};
use crate::plan::{Blocks, Place::*, Plan, Shape};

/// The subtree at a position is that position and those that follow it, this many in all.
fn span(position: usize, size: usize) -> usize {
    if position == 0 { size } else { (1 << position.trailing_zeros()).min(size - position) }
}

/// The children's positions, the largest subtree first.
fn children(seat: Seat) -> impl DoubleEndedIterator<Item = usize> {
    let (position, levels) = (seat.position(), span(seat.position(), seat.size).next_power_of_two().ilog2());
    (0..levels).rev().map(move |level| position + (1 << level))
}

fn parent(seat: Seat) -> Option<usize> {
    let position = seat.position();
    (position > 0).then(|| seat.rank_at(position & (position - 1)))
}

fn node(seat: Seat) -> Node {
    let children = children(seat).map(|child| (seat.rank_at(child), span(child, seat.size) == 1)).collect();
    Node { rank: seat.rank, parent: parent(seat), children }
}

fn subtree(seat: Seat, position: usize) -> Blocks {
    Blocks::wrapping(seat.rank_at(position), span(position, seat.size), seat.size)
}

/// Of gather and scatter. The widest subtrees hang from a distant parent, which is mostly on another host.
fn shape_of_piles(seat: Seat) -> Shape {
    let host = |position| seat.topology.host_of(seat.rank_at(position));
    let local = (1..seat.size).filter(|&position| host(position) == host(position & (position - 1)));
    let widest_local = local.map(|position| span(position, seat.size)).max().unwrap_or(1);
    Shape { widest_local, ..Shape::of(seat.size).widest(seat.size / 2).with_scratch() }
}

pub fn allreduce(seat: Seat) -> Plan {
    node(seat).allreduce(Shape::of(1).with_partials())
}

pub fn reduce(seat: Seat) -> Plan {
    node(seat).reduce(Shape::of(1).with_partials())
}

pub fn broadcast(seat: Seat) -> Plan {
    node(seat).broadcast()
}

pub fn gather(seat: Seat) -> Plan {
    let mut plan = Plan::new(shape_of_piles(seat));
    let pile = if seat.rank == seat.root { Output } else { Scratch };
    plan.copy(seat.rank, Input.done(), [pile]);
    for child in children(seat).rev() {
        plan.copy(subtree(seat, child), Peer(seat.rank_at(child)).done(), [pile]);
    }
    if let Some(parent) = parent(seat) {
        plan.copy(subtree(seat, seat.position()), pile.done(), [Peer(parent)]);
    }
    plan
}

pub fn scatter(seat: Seat) -> Plan {
    let mut plan = Plan::new(shape_of_piles(seat));
    let pile = if seat.rank == seat.root { Input } else { Scratch };
    if let Some(parent) = parent(seat) {
        plan.copy(subtree(seat, seat.position()), Peer(parent).done(), [pile]);
    }
    for child in children(seat) {
        plan.copy(subtree(seat, child), pile.done(), [Peer(seat.rank_at(child))]);
    }
    plan.copy(seat.rank, pile.done(), [Output]);
    plan
}
