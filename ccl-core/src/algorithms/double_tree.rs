//! Two binary trees that each carry half of the data, where the leaves of one are the inner nodes of the
//! other: logarithmic latency at full bandwidth. Sanders, Speck and Träff, "Two-tree algorithms for full
//! bandwidth broadcast, reduction and scan", 2009.
//!
//! Both trees hang from the root and span the other ranks. Each level works some chunks behind the one before.

use super::{Participant, tree::Node};
use crate::plan::{Plan, Shape};

/// The chunks between levels where data flows one way. A rank is below some of those that it feeds in the other
/// tree, so with one it would wait a whole latency for each chunk. An allreduce has no room in its queues for more.
const SLACK: usize = 2;

/// This rank's node in one of the trees, and its distance from the root.
fn node(me: Participant, half: usize) -> (Node, usize) {
    // Labels 1..=last are in search-tree order, so the odd ones are leaves; the second tree shifts them by one.
    let last = me.size - 1;
    let rank_of = |label: usize| me.rank_at((label - 1 + half) % last + 1);
    let top = |low: usize, high: usize| (low <= high).then(|| low - 1 + (1 << (high - low + 1).ilog2()));
    let child = |low, high| top(low, high).map(|label| (rank_of(label), low == high));
    let (mut low, mut high, mut parent, mut depth) = (1, last, me.root, 1);
    if me.rank != me.root {
        let mine = (me.position() - 1 + last - half) % last + 1;
        while let Some(label) = top(low, high).filter(|&label| label != mine) {
            (low, high) = if mine < label { (low, label - 1) } else { (label + 1, high) };
            (parent, depth) = (rank_of(label), depth + 1);
        }
        let children = child(low, mine - 1).into_iter().chain(child(mine + 1, high)).collect();
        return (Node { rank: me.rank, parent: Some(parent), children }, depth);
    }
    (Node { rank: me.rank, parent: None, children: child(low, high).into_iter().collect() }, 0)
}

fn both_halves(me: Participant, shape: Shape, add: impl Fn(&mut Plan, &Node, usize, usize)) -> Plan {
    let mut plan = Plan::new(shape);
    for half in 0..2 {
        let (node, depth) = node(me, half);
        add(&mut plan, &node, half, depth);
    }
    plan
}

fn height(me: Participant) -> usize {
    (me.size - 1).ilog2() as usize + 1
}

pub fn allreduce(me: Participant) -> Plan {
    both_halves(me, Shape::of(2).with_partials(), |plan, node, half, depth| {
        plan.stage = height(me) - depth;
        node.up(plan, half, true);
        plan.stage = height(me) + depth;
        node.relay(plan, half);
    })
}

pub fn reduce(me: Participant) -> Plan {
    both_halves(me, Shape::of(2).with_partials(), |plan, node, half, depth| {
        plan.stage = SLACK * (height(me) - depth);
        node.up(plan, half, false);
    })
}

pub fn broadcast(me: Participant) -> Plan {
    both_halves(me, Shape::of(2), |plan, node, half, depth| {
        plan.stage = SLACK * depth;
        node.down(plan, half);
    })
}
