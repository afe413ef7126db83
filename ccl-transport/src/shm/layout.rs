//! Where things lie in a communicator's segment: a record for each rank, then for each lane and pair of ranks
//! two rings of cells, then their slots. Sizes shrink as ranks are added, so that a rank's share stays level.

use super::membership::{Header, Record};
use super::queue::SLOTS_OF_A_PAIR;
use ccl_core::{flight_recorder::Lane, grid::Grid, transport::QUEUE_DEPTH};

/// Two cache lines, since processors fetch them in pairs.
pub const LINE_PAIR: usize = 128;

/// A rank's share in one lane, of cells and of slots.
const CELL_BUDGET: usize = 40 << 10;
const SLOT_BUDGET: usize = 940 << 10;

/// Holds a message of 1 KiB.
const MAX_CELL: usize = 1024 + LINE_PAIR;

/// How far a sender of small messages may run ahead.
const MAX_CELLS: usize = 32;

/// The largest message among so many ranks.
pub fn message_bytes(ranks: usize) -> usize {
    let share = SLOT_BUDGET / (ranks.max(2) - 1) / (SLOTS_OF_A_PAIR / 2);
    (share / 256 * 256).clamp(2 << 10, 128 << 10)
}

/// The slots of one pair.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub start: usize,
    /// In each.
    pub bytes: usize,
}

impl Slots {
    /// Slots that lay a large power of two apart would compete for the same sets of the cache.
    pub fn stride(self) -> usize {
        self.bytes + if self.bytes.is_multiple_of(4096) { 3 * LINE_PAIR } else { 0 }
    }

    /// Those of the pair that lies so many pairs further on.
    fn skip(self, pairs: usize) -> Self {
        Self { start: self.start + pairs * SLOTS_OF_A_PAIR * self.stride(), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ranks: usize,
    /// In one ring; a power of two.
    pub cells: usize,
    pub cell_bytes: usize,
}

impl Layout {
    pub fn new(ranks: usize) -> Self {
        let ring = CELL_BUDGET / (ranks.max(2) - 1);
        let cells = 1 << (ring / MAX_CELL).clamp(QUEUE_DEPTH, MAX_CELLS).ilog2();
        let cell_bytes = (ring / cells / LINE_PAIR * LINE_PAIR).clamp(LINE_PAIR, MAX_CELL);
        Self { ranks, cells, cell_bytes }
    }

    /// The cells that a lane uses of each ring. The others' pages are never touched.
    pub fn cells_of(self, lane: Lane) -> usize {
        if lane == Lane::Collectives { self.cells } else { self.cells.min(MAX_CELLS / 2) }
    }

    pub fn record(self, index: usize) -> usize {
        size_of::<Header>() + index * size_of::<Record>()
    }

    /// An ack, and then the cells.
    pub fn ring_bytes(self) -> usize {
        LINE_PAIR + self.cells * self.cell_bytes
    }

    fn pairs(self) -> usize {
        self.ranks * (self.ranks - 1) / 2
    }

    fn pair(self, lane: Lane, one: usize, other: usize) -> usize {
        let (low, high) = (one.min(other), one.max(other));
        lane as usize * self.pairs() + low * (2 * self.ranks - low - 1) / 2 + high - low - 1
    }

    pub fn ring(self, lane: Lane, from: usize, to: usize) -> usize {
        self.record(self.ranks) + (2 * self.pair(lane, from, to) + usize::from(from > to)) * self.ring_bytes()
    }

    /// Every pair has these in each lane.
    fn common_slots(self) -> Slots {
        let rings_end = self.record(self.ranks) + 4 * self.pairs() * self.ring_bytes();
        Slots { start: rings_end.next_multiple_of(4096), bytes: message_bytes(self.ranks) }
    }

    /// Pairs in a row or column of the grid use these for collectives instead, which are as long as among so few ranks.
    fn grid_slots(self) -> Slots {
        let start = self.common_slots().skip(2 * self.pairs()).start;
        Slots { start, bytes: message_bytes(Grid::new(self.ranks).reach()) }
    }

    pub fn slots(self, lane: Lane, one: usize, other: usize) -> Slots {
        match Grid::new(self.ranks).pair(one, other) {
            Some(pair) if lane == Lane::Collectives => self.grid_slots().skip(pair),
            _ => self.common_slots().skip(self.pair(lane, one, other)),
        }
    }

    pub fn segment_bytes(self) -> usize {
        self.grid_slots().skip(self.ranks * Grid::new(self.ranks).reach()).start
    }
}
