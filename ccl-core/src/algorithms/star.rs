//! Through one rank: two crossings, but as many messages as ranks where one shot takes their square. This is the
//! "linear" form of MPI libraries.

use super::Participant;
use super::one_shot::{contributions, star};
use crate::plan::{Form::Final, Place::*, Plan, Shape};

pub fn allreduce(me: Participant) -> Plan {
    star(me).allreduce(Shape::of(1))
}

fn of_whole_chunks(me: Participant) -> Plan {
    Plan::new(Shape::of(me.size).widest(me.size).with_scratch())
}

pub fn allgather(me: Participant) -> Plan {
    let mut plan = of_whole_chunks(me);
    if me.rank == me.root {
        plan.copy(me.rank, Input.done(), [Scratch]);
        me.others().for_each(|peer| plan.copy(peer, Peer(peer).done(), [Scratch]));
        plan.copy(0..me.size, Scratch.done(), me.others().map(Peer).chain([Output]));
    } else {
        plan.copy(me.rank, Input.done(), [Peer(me.root)]);
        plan.stage = 2;
        plan.copy(0..me.size, Peer(me.root).done(), [Output]);
    }
    plan
}

pub fn reduce_scatter(me: Participant) -> Plan {
    let mut plan = of_whole_chunks(me);
    if me.rank == me.root {
        plan.reduce(0..me.size, contributions(me), Final, [Scratch]);
        me.others().for_each(|peer| plan.copy(peer, Scratch.done(), [Peer(peer)]));
        plan.copy(me.rank, Scratch.done(), [Output]);
    } else {
        plan.copy(0..me.size, Input.raw(), [Peer(me.root)]);
        plan.stage = 2;
        plan.copy(me.rank, Peer(me.root).done(), [Output]);
    }
    plan
}
