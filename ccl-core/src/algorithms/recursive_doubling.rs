//! Ranks exchange all they have with a partner across each dimension of a cube: log₂ p rounds, and two more where p is no
//! power of two. Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
//! MPICH", 2005.

use super::{Participant, cube::Cube};
use crate::plan::{Form::*, Place::*, Plan, Shape};

pub fn allreduce(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let mut plan = Plan::new(Shape::of(1).with_partials().with_scratch());
    if let Some(representative) = cube.representative() {
        plan.copy(0, Input.raw(), [representative]);
        plan.copy(0, representative.done(), [Output]);
        return plan;
    }
    let mut held = cube.absorb_extra(&mut plan, 0..1);
    plan.copy(0, held, [cube.member(cube.across(cube.dimensions - 1))]);
    for dimension in (0..cube.dimensions).rev() {
        let operands = cube.operands(held, dimension);
        if dimension > 0 {
            plan.reduce(0, operands, Partial, [cube.member(cube.across(dimension - 1)), Scratch]);
        } else {
            plan.reduce(0, operands, Final, cube.extra().into_iter().chain([Output]));
        }
        held = Scratch.partial();
    }
    plan
}

/// The half of each exchange that leads towards the root.
pub fn reduce(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let mut plan = Plan::new(Shape::of(1).with_partials().with_scratch());
    if let Some(representative) = cube.representative() {
        plan.copy(0, Input.raw(), [representative]);
        if me.rank == me.root {
            plan.copy(0, representative.done(), [Output]);
        }
        return plan;
    }
    let mut held = cube.absorb_extra(&mut plan, 0..1);
    let at_root = if me.rank == me.root { Output } else { Peer(me.root) };
    for dimension in (0..cube.dimensions).rev() {
        if cube.faces_root(dimension) {
            plan.copy(0, held, [cube.member(cube.across(dimension))]);
            break;
        }
        let (result, place) = if dimension == 0 { (Final, at_root) } else { (Partial, Scratch) };
        plan.reduce(0, cube.operands(held, dimension), result, [place]);
        held = Scratch.partial();
    }
    plan
}

/// Fills the output of every rank from members that hold their own corner's blocks there.
pub(super) fn double(plan: &mut Plan, cube: Cube) {
    let all = 0..plan.shape.blocks;
    if let Some(representative) = cube.representative() {
        plan.stage += cube.dimensions as usize + 1;
        return plan.copy(all, representative.done(), [Output]);
    }
    for dimension in 0..cube.dimensions {
        let other = cube.across(dimension);
        plan.copy(cube.face(cube.corner, dimension), Output.done(), [cube.member(other)]);
        plan.stage += 1;
        plan.copy(cube.face(other, dimension), cube.member(other).done(), [Output]);
    }
    if let Some(extra) = cube.extra() {
        plan.copy(all, Output.done(), [extra]);
    }
}

pub fn allgather(me: Participant) -> Plan {
    let cube = Cube::new(me);
    let mut plan = Plan::new(Shape::of(me.size).widest(cube.widest()));
    plan.copy(me.rank, Input.done(), [cube.representative().unwrap_or(Output)]);
    if let (None, Some(extra)) = (cube.representative(), cube.extra()) {
        plan.copy(me.rank + 1, extra.done(), [Output]);
    }
    double(&mut plan, cube);
    plan
}
