//! Each rank reduces one block, then the blocks are gathered: two crossings and the fewest bytes.
//! This is the direct form that NVLink libraries call two-shot, and oneCCL `nreduce`.
//! Three chunks are in flight, so that no rank waits for a message that was only just sent.

use super::Participant;
use super::one_shot::{collect, scatter_and_reduce};
use crate::plan::{Place::*, Plan, Shape};

pub fn allreduce(participant: Participant) -> Plan {
    let mut plan =
        scatter_and_reduce(participant, [Output].into_iter().chain(participant.others().map(Peer)));
    plan.stage = 2;
    collect(&mut plan, participant);
    plan
}

pub fn reduce(participant: Participant) -> Plan {
    if participant.rank != participant.root {
        return scatter_and_reduce(participant, [Peer(participant.root)]);
    }
    let mut plan = scatter_and_reduce(participant, [Output]);
    plan.stage = 2;
    collect(&mut plan, participant);
    plan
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
