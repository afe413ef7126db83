//! A reduce-scatter by recursive halving, then a gather by doubling: few rounds and few bytes.
//! Rabenseifner, "Optimization of collective reduction operations", 2004.
//!
//! Each round works one tile behind the one before.

use super::{Seat, cube::Cube, recursive_doubling::double};
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

/// Leaves each member with its corner's blocks folded in `pile`.
fn halve(seat: Seat, cube: Cube, pile: Place) -> Plan {
    let mut plan = Plan::new(Shape::of(seat.size).widest(cube.widest()).with_partials().with_scratch());
    if let Some(host) = cube.host() {
        plan.copy(0..seat.size, Input.raw(), [host]);
        plan.lag = cube.dimensions as usize;
        return plan;
    }
    let mut held = cube.absorb_guest(&mut plan, 0..seat.size);
    for dimension in (0..cube.dimensions).rev() {
        let other = cube.across(dimension);
        let (result, place) = if dimension == 0 { (Final, pile) } else { (Partial, Scratch) };
        plan.copy(cube.face(other, dimension), held, [cube.member(other)]);
        plan.lag += 1;
        plan.fold(cube.face(cube.corner, dimension), cube.operands(held, dimension), result, [place]);
        held = Scratch.partial();
    }
    plan
}

pub fn allreduce(seat: Seat) -> Plan {
    let cube = Cube::new(seat);
    let mut plan = halve(seat, cube, Output);
    double(&mut plan, cube);
    plan
}

pub fn reduce_scatter(seat: Seat) -> Plan {
    let cube = Cube::new(seat);
    let mut plan = halve(seat, cube, if cube.guest().is_some() { Scratch } else { Output });
    if let Some(host) = cube.host() {
        plan.lag += 1;
        plan.copy(seat.rank, host.done(), [Output]);
    } else if let Some(guest) = cube.guest() {
        plan.copy(seat.rank + 1, Scratch.done(), [guest]);
        plan.copy(seat.rank, Scratch.done(), [Output]);
    }
    plan
}

pub fn reduce(seat: Seat) -> Plan {
    let cube = Cube::new(seat);
    let pile = if seat.rank == seat.root { Output } else { Scratch };
    let mut plan = halve(seat, cube, pile);
    if let Some(host) = cube.host() {
        if seat.rank == seat.root {
            plan.lag += cube.dimensions as usize + 1;
            plan.copy(0..seat.size, host.done(), [Output]);
        }
        return plan;
    }
    for dimension in 0..cube.dimensions {
        let other = cube.across(dimension);
        if cube.faces_root(dimension) {
            plan.copy(cube.face(cube.corner, dimension), pile.done(), [cube.member(other)]);
            return plan;
        }
        plan.lag += 1;
        plan.copy(cube.face(other, dimension), cube.member(other).done(), [pile]);
    }
    if seat.rank != seat.root {
        plan.copy(0..seat.size, pile.done(), [Peer(seat.root)]);
    }
    plan
}
