//! A reduce-scatter by recursive halving, then a gather by doubling: few rounds and few bytes.
//! Rabenseifner, "Optimization of collective reduction operations", 2004.
//!
//! Each round works one chunk behind the one before.

use super::{Participant, cube::Cube, recursive_doubling::double};
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

/// Leaves each member with its corner's blocks reduced in `pile`.
fn halve(me: Participant, cube: Cube, pile: Place) -> Plan {
    let mut plan = Plan::new(Shape::of(me.size).widest(cube.widest()).with_partials().with_scratch());
    if let Some(representative) = cube.representative() {
        plan.copy(0..me.size, Input.raw(), [representative]);
        plan.stage = cube.dimensions as usize;
        return plan;
    }
    let mut held = cube.absorb_extra(&mut plan, 0..me.size);
    for dimension in (0..cube.dimensions).rev() {
        let other = cube.across(dimension);
        let (result, place) = if dimension == 0 { (Final, pile) } else { (Partial, Scratch) };
        plan.copy(cube.face(other, dimension), held, [cube.member(other)]);
        plan.stage += 1;
        plan.reduce(cube.face(cube.corner, dimension), cube.operands(held, dimension), result, [place]);
        held = Scratch.partial();
    }
    plan
}

pub fn allreduce(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let mut plan = halve(me, cube, Output);
    double(&mut plan, cube);
    plan
}

pub fn reduce_scatter(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let mut plan = halve(me, cube, if cube.extra().is_some() { Scratch } else { Output });
    if let Some(representative) = cube.representative() {
        plan.stage += 1;
        plan.copy(me.rank, representative.done(), [Output]);
    } else if let Some(extra) = cube.extra() {
        plan.copy(me.rank + 1, Scratch.done(), [extra]);
        plan.copy(me.rank, Scratch.done(), [Output]);
    }
    plan
}

pub fn reduce(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let pile = if me.rank == me.root { Output } else { Scratch };
    let mut plan = halve(me, cube, pile);
    if let Some(representative) = cube.representative() {
        if me.rank == me.root {
            plan.stage += cube.dimensions as usize + 1;
            plan.copy(0..me.size, representative.done(), [Output]);
        }
        return plan;
    }
    for dimension in 0..cube.dimensions {
        let other = cube.across(dimension);
        if cube.faces_root(dimension) {
            plan.copy(cube.face(cube.corner, dimension), pile.done(), [cube.member(other)]);
            return plan;
        }
        plan.stage += 1;
        plan.copy(cube.face(other, dimension), cube.member(other).done(), [pile]);
    }
    if me.rank != me.root {
        plan.copy(0..me.size, pile.done(), [Peer(me.root)]);
    }
    plan
}
