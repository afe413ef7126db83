//! Each block has an owner who reduces it, and then the blocks are gathered: two crossings and the fewest bytes.
//! This is the direct form that NVLink libraries call two-shot, and oneCCL `nreduce`. Where a block for every rank
//! would be too short, only some ranks own one.
//! Three chunks are in flight, so that no rank waits for a message that was only just sent.

use super::{Participant, one_shot::contributions};
use crate::plan::{Form::Final, Place, Place::*, Plan, Shape};

/// Owners lie evenly among the ranks, and so among a host's caches.
fn owner(me: Participant, block: usize) -> usize {
    block * me.size / me.owners
}

/// The blocks of other ranks with their owners, the next one first, so that not all ranks turn to the same one.
fn other_blocks(me: Participant) -> impl DoubleEndedIterator<Item = (usize, Place)> {
    let next = (me.rank * me.owners).div_ceil(me.size);
    let blocks = (next..me.owners).chain(0..next);
    let owned = blocks.map(move |block| (block, owner(me, block)));
    owned.filter(move |&(_, rank)| rank != me.rank).map(|(block, rank)| (block, Peer(rank)))
}

/// Leaves each block reduced in `destinations` of its owner, one chunk behind the sends.
fn scatter_and_reduce(me: Participant, destinations: impl IntoIterator<Item = Place>) -> Plan {
    let mut plan = Plan::new(Shape::of(me.owners).lending_in_place());
    other_blocks(me).for_each(|(block, owner)| plan.copy(block, Input.raw(), [owner]));
    plan.stage = 1;
    if let Some(own) = (0..me.owners).find(|&block| owner(me, block) == me.rank) {
        plan.reduce(own, contributions(me), Final, destinations);
    }
    plan
}

fn gather(mut plan: Plan, me: Participant) -> Plan {
    plan.stage = 2;
    other_blocks(me).rev().for_each(|(block, owner)| plan.copy(block, owner.done(), [Output]));
    plan
}

pub fn allreduce(me: Participant) -> Plan {
    let everyone = [Output].into_iter().chain(me.others().map(Peer));
    gather(scatter_and_reduce(me, everyone), me)
}

pub fn reduce(me: Participant) -> Plan {
    if me.rank == me.root {
        gather(scatter_and_reduce(me, [Output]), me)
    } else {
        scatter_and_reduce(me, [Peer(me.root)])
    }
}

/// The root hands each other rank one block to pass on (Barnett and others, "Interprocessor collective
/// communication library", 1994). Block `k` belongs to the rank `k + 1` places after the root.
pub fn broadcast(me: Participant) -> Plan {
    let blocks = me.size - 1;
    let mut plan = Plan::new(Shape::of(blocks));
    let owner = |block| Peer(me.rank_at(block + 1));
    let Some(mine) = me.position().checked_sub(1) else {
        (0..blocks).for_each(|block| plan.copy(block, Input.done(), [owner(block)]));
        plan.copy(0..blocks, Input.done(), [Output]);
        return plan;
    };
    let rest = || (1..blocks).map(|places| (mine + places) % blocks);
    plan.copy(mine, Peer(me.root).done(), rest().map(owner).chain([Output]));
    plan.stage = 1;
    rest().rev().for_each(|block| plan.copy(block, owner(block).done(), [Output]));
    plan
}
