//! A send and its receive, as plans for two ranks. No collective uses them, so they are not in the registry.

use super::{Algorithm, Builders, Participant};
use crate::Collective::{Recv, Send};
use crate::plan::{Place::*, Plan, Shape};

pub static DIRECT: Algorithm = Algorithm {
    name: "direct",
    in_rank_order: true,
    builders: Builders::Flat(&[(Send, send), (Recv, recv)]),
};

fn send(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(1));
    plan.copy(0, Input.done(), me.others().map(Peer));
    plan
}

fn recv(me: Participant) -> Plan {
    let mut plan = Plan::new(Shape::of(1));
    me.others().for_each(|peer| plan.copy(0, Peer(peer).done(), [Output]));
    plan
}
