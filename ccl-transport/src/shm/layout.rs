//! Where things lie in a communicator's segment: a record for each rank, then for each lane and pair of ranks two
//! rings of cells, then the slots for longer messages. Among a few ranks each pair has some. Then comes each
//! rank's send buffer. A page takes no memory until it is used.

use super::queue::SLOTS_OF_A_PAIR;
use ccl_core::flight_recorder::Lane;
use ccl_core::topology::{LOCAL_MESSAGE_BYTES, MAX_PAIRED_RANKS, local_message_bytes, send_buffer_slots};
use ccl_core::transport::QUEUE_DEPTH;
use ccl_core::{flight_recorder::FlightRecorder, membership::AGREEMENT_ROUNDS};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

pub const ERROR_BYTES: usize = 1024;

#[repr(C, align(128))]
pub struct Header {
    /// The member whose error is the communicator's, plus one.
    pub failed: AtomicUsize,
}

impl Header {
    /// True before any rank's call can end in the failure.
    pub fn has_failed(&self) -> bool {
        self.failed.load(std::sync::atomic::Ordering::Acquire) != 0
    }
}

#[repr(C)]
pub struct Record {
    pub flight_recorder: FlightRecorder,
    pub left: AtomicBool,
    pub votes: [AtomicU64; AGREEMENT_ROUNDS],
    /// Each rank has its own, so that dying while writing one tears nothing that is read.
    pub error: [AtomicU8; ERROR_BYTES],
}

/// Two cache lines, since processors fetch them in pairs.
pub const LINE_PAIR: usize = 128;

/// The largest page of the supported processors, so that no page holds parts of two ranks' buffers.
const MAX_PAGE: usize = 64 << 10;

/// So many pairs of lines fill one way of a first-level cache.
const SKEWS: usize = 32;

/// A rank's share of the cells in one lane.
const CELL_BUDGET: usize = 40 << 10;

/// Holds a message of 1 KiB.
const MAX_CELL: usize = 1024 + LINE_PAIR;

/// How far a sender of small messages may run ahead.
const MAX_CELLS: usize = 32;

/// Slots of one length.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    start: usize,
    pub count: usize,
    /// In each.
    pub bytes: usize,
}

impl Slots {
    /// Slots that lay a large power of two apart would compete for the same sets of the cache.
    #[inline]
    pub fn stride(self) -> usize {
        self.bytes + 3 * LINE_PAIR
    }

    #[inline]
    pub fn offset(self, slot: usize) -> usize {
        self.start + slot * self.stride()
    }

    fn end(self) -> usize {
        self.offset(self.count)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ranks: usize,
    /// Those of [`Lane`], and then one for each further channel.
    lanes: usize,
    /// In one ring; a power of two.
    cells: usize,
    pub cell_bytes: usize,
}

impl Layout {
    pub fn new(ranks: usize, lanes: usize) -> Self {
        let ring = CELL_BUDGET / (ranks.max(2) - 1);
        let cells = 1 << (ring / MAX_CELL).clamp(QUEUE_DEPTH, MAX_CELLS).ilog2();
        let cell_bytes = (ring / cells / LINE_PAIR * LINE_PAIR).clamp(LINE_PAIR, MAX_CELL);
        Self { ranks, lanes, cells, cell_bytes }
    }

    /// The cells that a lane uses of each ring. The others' pages are never touched.
    pub fn cells_of(self, lane: usize) -> usize {
        if lane == Lane::Collectives as usize { self.cells } else { self.cells.min(MAX_CELLS / 2) }
    }

    pub fn record(self, index: usize) -> usize {
        size_of::<Header>() + index * size_of::<Record>()
    }

    /// An ack, and then the cells.
    fn ring_bytes(self) -> usize {
        LINE_PAIR + self.cells * self.cell_bytes
    }

    fn rings_in_a_lane(self) -> usize {
        self.ranks * (self.ranks - 1)
    }

    /// A rank's incoming rings lie together, so that looking at all of them touches few pages.
    pub fn ring(self, lane: usize, from: usize, to: usize) -> usize {
        let ring = lane * self.rings_in_a_lane() + to * (self.ranks - 1) + from - usize::from(from > to);
        self.record(self.ranks) + ring * self.ring_bytes()
    }

    fn slots_start(self) -> usize {
        let rings = self.lanes * self.rings_in_a_lane();
        (self.record(self.ranks) + rings * self.ring_bytes()).next_multiple_of(MAX_PAGE)
    }

    /// How many pairs have slots of their own.
    fn pairs(self) -> usize {
        if self.has_pair_slots() { self.rings_in_a_lane() / 2 } else { 0 }
    }

    pub fn has_pair_slots(self) -> bool {
        self.ranks <= MAX_PAIRED_RANKS
    }

    fn nth_pair_slots(self, pair: usize) -> Slots {
        let bytes = local_message_bytes(self.ranks);
        let first = Slots { start: self.slots_start(), count: SLOTS_OF_A_PAIR, bytes };
        Slots { start: first.offset(pair * first.count), ..first }
    }

    /// The slots that travel between two ranks, if [there are any](Self::has_pair_slots).
    pub fn pair_slots(self, lane: usize, one: usize, other: usize) -> Slots {
        let (low, high) = (one.min(other), one.max(other));
        self.nth_pair_slots(lane * self.pairs() + high * (high - 1) / 2 + low)
    }

    /// A rank's short slots and long slots. There is a short one for every place in its queues.
    pub fn send_buffer(self, lane: usize, index: usize) -> [Slots; 2] {
        // With one other rank, nothing is published.
        let counts = [QUEUE_DEPTH * (self.ranks - 1), send_buffer_slots(self.ranks)];
        let [short_count, long_count] = if self.ranks > 2 { counts } else { [0; 2] };
        let classes = |start| {
            let short = Slots { start, count: short_count, bytes: local_message_bytes(usize::MAX) };
            [short, Slots { start: short.end(), count: long_count, bytes: LOCAL_MESSAGE_BYTES }]
        };
        let first = self.nth_pair_slots(self.lanes * self.pairs()).start.next_multiple_of(MAX_PAGE);
        // A reduction reads a slot of every rank at once. At equal offsets they would compete for one set of the cache.
        let skew = |index: usize| if self.ranks > 2 { index % SKEWS * LINE_PAIR } else { 0 };
        let buffer_bytes = classes(skew(SKEWS - 1))[1].end().next_multiple_of(MAX_PAGE);
        classes(first + (lane * self.ranks + index) * buffer_bytes + skew(index))
    }

    pub fn segment_bytes(self) -> usize {
        self.send_buffer(self.lanes, 0)[0].start
    }
}
