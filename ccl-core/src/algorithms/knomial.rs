//! A k-nomial tree at each level of the topology: among the ranks of a cache, then among a NUMA node's caches, a
//! host's nodes and the hosts. So a message crosses each boundary once, and a call takes about log₄ p hops each way.
//! Graham and Shipman, "MPI support for multi-core architectures: optimized shared memory collectives", 2008.
//!
//! On one host a reduction gathers the inputs as they are, and the root reduces them all. That keeps the order of the
//! ranks, and suits calls so small that hops cost more than bytes.

use super::{Participant, tree::Node};
use crate::plan::{Blocks, Form, Place, Place::*, Plan, Shape};
use crate::topology::Level;
use std::collections::BTreeMap;

pub const RADIX: usize = 4;

struct Tree {
    rank: usize,
    parent: Option<usize>,
    /// The nearest first.
    children: Vec<usize>,
    /// For each rank, the ranks at and below it.
    subtrees: Vec<Vec<usize>>,
}

/// The position of the parent: this one with its lowest digit cleared.
fn parent_position(position: usize) -> usize {
    let mut unit = 1;
    while position.is_multiple_of(unit * RADIX) {
        unit *= RADIX;
    }
    position - position % (unit * RADIX)
}

impl Tree {
    fn new(Participant { rank, size, root, topology, .. }: Participant) -> Self {
        let mut parents = vec![None; size];
        let mut children = Vec::new();
        // The root comes first, so that it leads its domain at every level.
        let mut leaders: Vec<_> = (root..size).chain(0..root).collect();
        for level in Level::ALL {
            let mut domains = BTreeMap::<_, Vec<_>>::new();
            for &leader in &leaders {
                let members = domains.entry(topology.domain(leader, level)).or_default();
                if !members.is_empty() {
                    let parent = members[parent_position(members.len())];
                    parents[leader] = Some(parent);
                    children.extend((parent == rank).then_some(leader));
                }
                members.push(leader);
            }
            leaders.retain(|&leader| parents[leader].is_none());
        }
        let mut subtrees = vec![Vec::new(); size];
        for member in 0..size {
            let ancestors = std::iter::successors(Some(member), |&below| parents[below]);
            ancestors.for_each(|above| subtrees[above].push(member));
        }
        Self { rank, parent: parents[rank], children, subtrees }
    }

    fn blocks(&self, rank: usize) -> Blocks {
        self.subtrees[rank].iter().copied().collect()
    }

    fn is_leaf(&self, rank: usize) -> bool {
        self.subtrees[rank].len() == 1
    }

    fn below(&self) -> impl Iterator<Item = Place> {
        self.children.iter().rev().map(|&child| Peer(child))
    }

    fn node(&self) -> Node {
        let children = self.children.iter().rev().map(|&child| (child, self.is_leaf(child))).collect();
        Node { rank: self.rank, parent: self.parent, children }
    }

    /// Of a chunk that has a block for each rank, and whose widest message is a subtree's.
    fn shape(&self) -> Shape {
        let size = self.subtrees.len();
        let widest = self.subtrees.iter().map(Vec::len).filter(|&ranks| ranks < size).max().unwrap_or(1);
        Shape { needs_few_slots: true, ..Shape::of(size).widest(widest).with_scratch() }
    }

    /// Collects the subtree's blocks in scratch, and sends them to the parent.
    fn gather(&self, plan: &mut Plan, form: Form) {
        if let (Some(parent), true) = (self.parent, self.children.is_empty()) {
            return plan.copy(self.rank, Input.holding(form), [Peer(parent)]);
        }
        plan.copy(self.rank, Input.holding(form), [Scratch]);
        for &child in &self.children {
            plan.copy(self.blocks(child), Peer(child).holding(form), [Scratch]);
        }
        if let Some(parent) = self.parent {
            plan.copy(self.blocks(self.rank), Scratch.holding(form), [Peer(parent)]);
        }
    }

    /// Leaves the result in `destinations` of the root.
    fn reduce(&self, destinations: impl IntoIterator<Item = Place>) -> Plan {
        let mut plan = Plan::new(Shape { stacks_inputs: true, ..self.shape() });
        self.gather(&mut plan, Form::Raw);
        if self.parent.is_none() {
            let inputs = (0..self.subtrees.len()).map(|rank| ScratchAt(rank).raw());
            plan.reduce(0, inputs, Form::Final, destinations);
        }
        plan
    }
}

pub fn allreduce(me: Participant) -> Plan {
    let tree = Tree::new(me);
    if !me.topology.is_one_host() {
        return tree.node().allreduce(Shape::of(1).with_partials());
    }
    let mut plan = tree.reduce(tree.below().chain([Output]));
    plan.stage = 1;
    tree.node().relay(&mut plan, 0);
    plan
}

pub fn reduce(me: Participant) -> Plan {
    let tree = Tree::new(me);
    match me.topology.is_one_host() {
        true => tree.reduce([Output]),
        false => tree.node().reduce(Shape::of(1).with_partials()),
    }
}

pub fn broadcast(me: Participant) -> Plan {
    Tree::new(me).node().broadcast(me.topology)
}

pub fn allgather(me: Participant) -> Plan {
    let tree = Tree::new(me);
    let mut plan = Plan::new(tree.shape().widest(me.size));
    tree.gather(&mut plan, Form::Final);
    plan.stage = usize::from(tree.parent.is_some());
    plan.copy(0..me.size, tree.parent.map_or(Scratch, Peer).done(), tree.below().chain([Output]));
    plan
}
