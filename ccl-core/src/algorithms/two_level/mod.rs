//! Within each host, then between hosts by any flat algorithm, then within each host again: a host sends no more
//! than one rank would. Träff and Hunold, "Decomposing MPI collectives for exploiting multi-lane
//! communication", 2020.
//!
//! The chunk is cut into stripes. On each host one rank owns a stripe, and takes it through the flat algorithm
//! with the stripe's owners on the other hosts.

mod between;
mod stripes;

use super::{ONE_SHOT, Participant};
use crate::Collective::{self, *};
use crate::plan::{Blocks, Form::*, Place::*, Plan};
use stripes::Stripes;

pub const COLLECTIVES: [Collective; 5] = [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter];

/// All ranks share the work: there are as many stripes as the largest host has ranks.
pub fn hierarchical(collective: Collective, me: Participant) -> Option<Plan> {
    // An owner of several stripes reduces its own part first, where this flat algorithm needs one order on all hosts.
    let one_each = collective == Allreduce && me.between == &ONE_SHOT;
    let [fewest, most] = me.topology.ranks_per_host();
    build(collective, me, if one_each { fewest } else { most })
}

/// One rank on each host does it all, in the fewest messages.
pub fn leaders(collective: Collective, me: Participant) -> Option<Plan> {
    build(collective, me, 1)
}

fn build(collective: Collective, me: Participant, count: usize) -> Option<Plan> {
    let flat = between::plan(collective, me)?;
    if !me.topology.shares_hosts() {
        return Some(flat);
    }
    let stripes = Stripes::new(collective, me, count, flat.shape.blocks);
    let mut plan = Plan::new(stripes.shape(flat.shape));
    match collective {
        Broadcast => scatter_from_root(&mut plan, &stripes),
        Allgather => gather_at_owners(&mut plan, &stripes),
        _ => reduce_at_owners(&mut plan, &stripes),
    }
    let has_result = match collective {
        Reduce => me.rank == me.root,
        ReduceScatter => count >= stripes.neighbours.len(),
        _ => true,
    };
    let input = if collective.reduces() { Scratch } else { Output };
    between::embed(&mut plan, &flat, &stripes, [input, if has_result { Output } else { Scratch }]);
    plan.stage = flat.depth();
    match collective {
        Reduce => gather_at_root(&mut plan, &stripes),
        ReduceScatter if has_result => {}
        ReduceScatter => scatter_from_owners(&mut plan, &stripes),
        _ => spread_from_owners(&mut plan, &stripes),
    }
    Some(plan)
}

/// Leaves the host's partial result in the owners' scratch, reduced in rank order.
fn reduce_at_owners(plan: &mut Plan, stripes: &Stripes) {
    let (my_rank, mine) = (stripes.me.rank, stripes.pieces_of(stripes.me.rank));
    let sources =
        || stripes.neighbours.iter().map(|&rank| if rank == my_rank { Input } else { Peer(rank) }.raw());
    // A piece is reduced a round after it was sent, so that its senders need not wait for each other.
    for round in 0..=stripes.rounds() {
        for (owner, piece) in stripes.pieces_of_others(round) {
            plan.copy(piece, Input.raw(), [Peer(owner)]);
        }
        if let Some(piece) = round.checked_sub(1).and_then(|round| mine.get(round)) {
            plan.reduce(piece.clone(), sources(), Partial, [Scratch]);
        }
    }
}

/// Gives all ranks of the host what the owners have in their outputs.
fn spread_from_owners(plan: &mut Plan, stripes: &Stripes) {
    let (my_rank, mine) = (stripes.me.rank, stripes.pieces_of(stripes.me.rank));
    let lacks = |rank| stripes.collective != Broadcast || rank != stripes.me.root;
    let takers: Vec<_> = stripes.others().filter(|&rank| lacks(rank)).map(Peer).collect();
    for round in 0..=stripes.rounds() {
        if let Some(piece) = mine.get(round).filter(|_| !takers.is_empty()) {
            plan.copy(piece.clone(), Output.done(), takers.clone());
        }
        if round > 0 && lacks(my_rank) {
            for (owner, piece) in stripes.pieces_of_others(round - 1) {
                plan.copy(piece, Peer(owner).done(), [Output]);
            }
        }
    }
}

/// Calls `step` for each piece that passes between the root and another owner on its host, with the other end.
fn with_root(stripes: &Stripes, mut step: impl FnMut(Blocks, usize)) {
    let Participant { rank, root, .. } = stripes.me;
    if rank == root {
        let pieces = (0..stripes.rounds()).flat_map(|round| stripes.pieces_of_others(round));
        pieces.for_each(|(owner, piece)| step(piece, owner));
    } else if stripes.neighbours.contains(&root) {
        stripes.pieces_of(rank).iter().for_each(|piece| step(piece.clone(), root));
    }
}

fn scatter_from_root(plan: &mut Plan, stripes: &Stripes) {
    if stripes.me.rank == stripes.me.root {
        with_root(stripes, |piece, owner| plan.copy(piece, Input.done(), [Peer(owner)]));
        plan.copy(0..plan.shape.blocks, Input.done(), [Output]);
    } else {
        with_root(stripes, |piece, root| plan.copy(piece, Peer(root).done(), [Output]));
    }
}

fn gather_at_root(plan: &mut Plan, stripes: &Stripes) {
    if stripes.me.rank == stripes.me.root {
        with_root(stripes, |piece, owner| plan.copy(piece, Peer(owner).done(), [Output]));
    } else {
        with_root(stripes, |piece, root| plan.copy(piece, Scratch.done(), [Peer(root)]));
    }
}

fn gather_at_owners(plan: &mut Plan, stripes: &Stripes) {
    let my_rank = stripes.me.rank;
    let owner = stripes.owner_of_block(my_rank);
    plan.copy(my_rank, Input.done(), [if owner == my_rank { Output } else { Peer(owner) }]);
    for rank in stripes.others().filter(|&rank| stripes.owner_of_block(rank) == my_rank) {
        plan.copy(rank, Peer(rank).done(), [Output]);
    }
}

fn scatter_from_owners(plan: &mut Plan, stripes: &Stripes) {
    let my_rank = stripes.me.rank;
    for rank in stripes.others().filter(|&rank| stripes.owner_of_block(rank) == my_rank) {
        plan.copy(rank, Scratch.done(), [Peer(rank)]);
    }
    let owner = stripes.owner_of_block(my_rank);
    plan.copy(my_rank, if owner == my_rank { Scratch } else { Peer(owner) }.done(), [Output]);
}
