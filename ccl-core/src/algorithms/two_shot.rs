//! Each block has an owner who reduces it, and then the blocks are gathered: two crossings and the fewest bytes.
//! This is the direct form that NVLink libraries call two-shot, and oneCCL `nreduce`. Where a block for every rank
//! would be too short, only some ranks own one.
//! Three chunks are in flight, so that no rank waits for a message that was only just sent.

use super::{Participant, one_shot::contributions};
use crate::plan::{Form::Final, Place, Place::*, Plan, Shape};

/// Owners lie evenly among the ranks, and so among a host's caches.
fn owner(participant: Participant, block: usize) -> usize {
    block * participant.size / participant.owners
}

/// The blocks of other ranks with their owners, the next one first, so that not all ranks turn to the same one.
fn other_blocks(participant: Participant) -> impl DoubleEndedIterator<Item = (usize, Place)> {
    let next = (participant.rank * participant.owners).div_ceil(participant.size);
    let blocks = (next..participant.owners).chain(0..next);
    let owned = blocks.map(move |block| (block, owner(participant, block)));
    owned.filter(move |&(_, rank)| rank != participant.rank).map(|(block, rank)| (block, Peer(rank)))
}

/// Leaves each block reduced in `destinations` of its owner, one chunk behind the sends.
fn scatter_and_reduce(participant: Participant, destinations: impl IntoIterator<Item = Place>) -> Plan {
    let mut plan = Plan::new(Shape::of(participant.owners).lending_in_place());
    other_blocks(participant).for_each(|(block, owner)| plan.copy(block, Input.raw(), [owner]));
    plan.stage = 1;
    if let Some(own) = (0..participant.owners).find(|&block| owner(participant, block) == participant.rank) {
        plan.reduce(own, contributions(participant), Final, destinations);
    }
    plan
}

fn gather(mut plan: Plan, participant: Participant) -> Plan {
    plan.stage = 2;
    other_blocks(participant).rev().for_each(|(block, owner)| plan.copy(block, owner.done(), [Output]));
    plan
}

pub fn allreduce(participant: Participant) -> Plan {
    let everyone = [Output].into_iter().chain(participant.others().map(Peer));
    gather(scatter_and_reduce(participant, everyone), participant)
}

pub fn reduce(participant: Participant) -> Plan {
    if participant.rank == participant.root {
        gather(scatter_and_reduce(participant, [Output]), participant)
    } else {
        scatter_and_reduce(participant, [Peer(participant.root)])
    }
}

/// The root hands each other rank one block to pass on (Barnett and others, "Interprocessor collective
/// communication library", 1994). Block `k` belongs to the rank `k + 1` places after the root.
pub fn broadcast(participant: Participant) -> Plan {
    let blocks = participant.size - 1;
    let mut plan = Plan::new(Shape::of(blocks));
    let owner = |block| Peer(participant.rank_at(block + 1));
    let Some(mine) = participant.position().checked_sub(1) else {
        (0..blocks).for_each(|block| plan.copy(block, Input.done(), [owner(block)]));
        plan.copy(0..blocks, Input.done(), [Output]);
        return plan;
    };
    let rest = || (1..blocks).map(|places| (mine + places) % blocks);
    plan.copy(mine, Peer(participant.root).done(), rest().map(owner).chain([Output]));
    plan.stage = 1;
    rest().rev().for_each(|block| plan.copy(block, owner(block).done(), [Output]));
    plan
}
