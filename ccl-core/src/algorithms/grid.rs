//! For many ranks on a host: each talks only to its row and its column of a [`Grid`]. The chunk has a stripe for each
//! column, which that column's rank in each row *owns*. Barnett, Littlefield, Payne and van de Geijn, "Global combine
//! on mesh architectures with wormhole routing", 1993, work on a grid in this way. Here a sum passes down its column
//! as a chain, which keeps the order of the ranks.

use super::Participant;
use crate::grid::Grid;
use crate::plan::{Form::*, Place, Place::*, Plan, Shape};

#[derive(Clone, Copy)]
struct Cell {
    grid: Grid,
    rank: usize,
    row: usize,
    column: usize,
}

impl Cell {
    fn new(me: Participant) -> Self {
        let grid = Grid::new(me.size);
        let (row, column) = grid.place(me.rank);
        Self { grid, rank: me.rank, row, column }
    }

    fn shape(self) -> Shape {
        Shape::of(self.grid.columns).with_few_slots().lending_in_place()
    }

    fn is_owner(self) -> bool {
        self.column < self.grid.columns
    }

    fn last_row(self) -> usize {
        self.grid.rows - 1
    }

    /// The other stripes with their owners in this row, the next one first.
    fn other_owners(self) -> impl DoubleEndedIterator<Item = (usize, Place)> {
        let columns = (self.column + 1..self.grid.columns).chain(0..self.column);
        columns.map(move |column| (column, Peer(self.grid.at(self.row, column))))
    }

    /// The ranks of this row that `wants` holds for.
    fn across(self, wants: impl Fn(usize) -> bool) -> impl Iterator<Item = Place> {
        let ranks = self.grid.row(self.row).filter(move |&rank| wants(rank));
        ranks.map(move |rank| if rank == self.rank { Output } else { Peer(rank) })
    }

    /// This stripe's owners in the other rows that have such a rank.
    fn along(self, wants: impl Fn(usize) -> bool) -> impl Iterator<Item = Place> {
        let rows = (0..self.grid.rows).filter(move |&row| row != self.row && self.grid.row(row).any(&wants));
        rows.map(move |row| Peer(self.grid.at(row, self.column)))
    }

    /// Leaves each stripe reduced in `destinations` of its owner in the last row.
    fn reduce_down(self, destinations: impl Iterator<Item = Place>) -> Plan {
        let mut plan = Plan::new(Shape { sends_partials: self.grid.rows > 1, ..self.shape() });
        self.other_owners().for_each(|(column, owner)| plan.copy(column, Input.raw(), [owner]));
        plan.stage = 1;
        if self.is_owner() {
            let in_column = |row| Peer(self.grid.at(row, self.column));
            let own_row =
                self.across(|_| true).map(|place| if place == Output { Input } else { place }.raw());
            let sources =
                self.row.checked_sub(1).map(|row| in_column(row).partial()).into_iter().chain(own_row);
            if self.row == self.last_row() {
                plan.reduce(self.column, sources, Final, destinations);
            } else {
                plan.reduce(self.column, sources, Partial, [in_column(self.row + 1)]);
            }
        }
        // The result comes when the rows below have had their turns.
        plan.stage += self.last_row() - self.row;
        plan
    }

    /// Passes on the stripes that the owners in `source_row` send out, to the ranks that `wants` holds for.
    fn spread(self, mut plan: Plan, source_row: usize, wants: impl Fn(usize) -> bool) -> Plan {
        if self.is_owner() && self.row != source_row && self.across(&wants).next().is_some() {
            plan.copy(self.column, Peer(self.grid.at(source_row, self.column)).done(), self.across(&wants));
        }
        plan.stage += 1;
        if wants(self.rank) {
            self.other_owners().rev().for_each(|(column, owner)| plan.copy(column, owner.done(), [Output]));
        }
        plan
    }

    fn reduce_for(self, wants: impl Fn(usize) -> bool) -> Plan {
        let takers = self.along(&wants).chain(self.across(&wants));
        let plan = self.reduce_down(takers);
        self.spread(plan, self.last_row(), wants)
    }
}

pub fn allreduce(me: Participant) -> Plan {
    Cell::new(me).reduce_for(|_| true)
}

pub fn reduce(me: Participant) -> Plan {
    Cell::new(me).reduce_for(|rank| rank == me.root)
}

pub fn broadcast(me: Participant) -> Plan {
    let (cell, wants) = (Cell::new(me), |rank| rank != me.root);
    let (source_row, takers) = (cell.grid.place(me.root).0, cell.along(wants).chain(cell.across(wants)));
    let mut plan = Plan::new(cell.shape());
    if me.rank == me.root {
        cell.other_owners().for_each(|(column, owner)| plan.copy(column, Input.done(), [owner]));
        // Its row takes this stripe with those of the other owners, a chunk later.
        plan.stage = 1;
        if cell.is_owner() {
            plan.copy(cell.column, Input.done(), takers);
        }
        plan.copy(0..cell.grid.columns, Input.done(), [Output]);
        return plan;
    }
    if cell.row == source_row && cell.is_owner() {
        plan.copy(cell.column, Peer(me.root).done(), takers);
    }
    cell.spread(plan, source_row, wants)
}
