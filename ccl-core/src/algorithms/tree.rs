//! Reducing up a tree and copying down it, whatever its form.

use crate::Topology;
use crate::plan::{Form, Place, Place::*, Plan, Shape};

/// One rank's place in a tree.
pub struct Node {
    pub rank: usize,
    pub parent: Option<usize>,
    /// Each child, and whether it is a leaf. The first is served first on the way down.
    pub children: Vec<(usize, bool)>,
}

impl Node {
    fn below(&self) -> impl Iterator<Item = Place> {
        self.children.iter().map(|&(child, _)| Peer(child))
    }

    /// Reduces the subtree for the parent. The root keeps the result, and with `broadcasts` starts it down again.
    pub fn up(&self, plan: &mut Plan, block: usize, broadcasts: bool) {
        let from_child = |&(child, leaf): &(usize, bool)| {
            (child, Peer(child).holding(if leaf { Form::Raw } else { Form::Partial }))
        };
        let mut sources: Vec<_> =
            self.children.iter().map(from_child).chain([(self.rank, Input.raw())]).collect();
        sources.sort_by_key(|&(rank, _)| rank);
        let sources = sources.into_iter().map(|(_, value)| value);
        match self.parent {
            None => {
                plan.reduce(block, sources, Form::Final, self.below().filter(|_| broadcasts).chain([Output]))
            }
            Some(parent) if self.children.is_empty() => plan.copy(block, Input.raw(), [Peer(parent)]),
            Some(parent) => plan.reduce(block, sources, Form::Partial, [Peer(parent)]),
        }
    }

    /// Passes on what the parent sends; nothing at the root.
    pub fn relay(&self, plan: &mut Plan, block: usize) {
        if let Some(parent) = self.parent {
            plan.copy(block, Peer(parent).done(), self.below().chain([Output]));
        }
    }

    /// Spreads the root's input.
    pub fn down(&self, plan: &mut Plan, block: usize) {
        if self.parent.is_none() {
            self.below().for_each(|child| plan.copy(block, Input.done(), [child]));
            plan.copy(block, Input.done(), [Output]);
        }
        self.relay(plan, block);
    }

    pub fn reduce(&self, shape: Shape) -> Plan {
        let mut plan = Plan::new(shape);
        self.up(&mut plan, 0, false);
        plan
    }

    pub fn broadcast(&self, topology: &Topology) -> Plan {
        let mut plan = Plan::new(Shape::of(1).with_few_slots().lending_in_place());
        if self.parent.is_none() && topology.is_one_host() {
            // In one step, so that it is written once for all.
            plan.copy(0, Input.done(), self.below());
            plan.copy(0, Input.done(), [Output]);
        } else {
            self.down(&mut plan, 0);
        }
        plan
    }

    pub fn allreduce(&self, shape: Shape) -> Plan {
        let mut plan = Plan::new(shape);
        self.up(&mut plan, 0, true);
        plan.stage = 1;
        self.relay(&mut plan, 0);
        plan
    }
}
