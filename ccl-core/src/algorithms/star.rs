//! Through one rank: two crossings, but as many messages as ranks where one shot takes their square. This is the
//! "linear" form of MPI libraries.

use super::Participant;
use super::one_shot::{contributions, star};
use crate::plan::{Form::Final, Place::*, Plan, Shape};

pub fn allreduce(participant: Participant) -> Plan {
    star(participant).allreduce(Shape::of(1))
}

fn of_whole_chunks(participant: Participant) -> Plan {
    Plan::new(Shape::of(participant.size).widest(participant.size).with_scratch())
}

pub fn allgather(participant: Participant) -> Plan {
    let mut plan = of_whole_chunks(participant);
    if participant.rank == participant.root {
        plan.copy(participant.rank, Input.done(), [Scratch]);
        participant.others().for_each(|peer| plan.copy(peer, Peer(peer).done(), [Scratch]));
        plan.copy(0..participant.size, Scratch.done(), participant.others().map(Peer).chain([Output]));
    } else {
        plan.copy(participant.rank, Input.done(), [Peer(participant.root)]);
        plan.stage = 2;
        plan.copy(0..participant.size, Peer(participant.root).done(), [Output]);
    }
    plan
}

pub fn reduce_scatter(participant: Participant) -> Plan {
    let mut plan = of_whole_chunks(participant);
    if participant.rank == participant.root {
        plan.reduce(0..participant.size, contributions(participant), Final, [Scratch]);
        participant.others().for_each(|peer| plan.copy(peer, Scratch.done(), [Peer(peer)]));
        plan.copy(participant.rank, Scratch.done(), [Output]);
    } else {
        plan.copy(0..participant.size, Input.raw(), [Peer(participant.root)]);
        plan.stage = 2;
        plan.copy(participant.rank, Peer(participant.root).done(), [Output]);
    }
    plan
}
