//! A host's ranks, set out in rows. A rank that talks only to its row and its column has few peers however many
//! ranks there are, so what it has in flight stays in its caches.

use std::ops::Range;

/// Up to this many ranks make one row. With more peers than that, their queues no longer stay in the caches.
const ROW_RANKS: usize = 8;

/// Rows follow each other in rank order, and differ in length by one at most.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    ranks: usize,
    pub rows: usize,
    /// The length of a short row; no less than `rows`. The last rank of a long row is in no column.
    pub columns: usize,
}

impl Grid {
    pub fn new(ranks: usize) -> Self {
        let rows = ranks.div_ceil(ROW_RANKS).min(ranks.isqrt()).max(1);
        Self { ranks, rows, columns: ranks / rows }
    }

    pub fn row(self, row: usize) -> Range<usize> {
        (row * self.ranks).div_ceil(self.rows)..((row + 1) * self.ranks).div_ceil(self.rows)
    }

    pub fn at(self, row: usize, column: usize) -> usize {
        self.row(row).start + column
    }

    /// A rank's row, and its place in that row.
    pub fn place(self, rank: usize) -> (usize, usize) {
        let row = rank * self.rows / self.ranks;
        (row, rank - self.row(row).start)
    }

    /// The most ranks in a rank's row and column, itself included.
    pub fn reach(self) -> usize {
        self.ranks.div_ceil(self.rows) + self.rows - 1
    }
}
