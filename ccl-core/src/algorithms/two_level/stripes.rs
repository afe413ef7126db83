//! Which blocks a stripe has, and who owns it on each host.

use super::Participant;
use crate::Collective::{self, *};
use crate::plan::{Blocks, Shape};

pub struct Stripes<'a> {
    pub collective: Collective,
    pub me: Participant<'a>,
    /// The ranks of this host, in order.
    pub neighbours: &'a [usize],
    count: usize,
    /// The blocks in a chunk of the flat plan.
    flat_blocks: usize,
    /// For each neighbour, the messages in which its stripes travel within the host.
    pieces: Vec<Vec<Blocks>>,
}

impl<'a> Stripes<'a> {
    pub fn new(collective: Collective, me: Participant<'a>, count: usize, flat_blocks: usize) -> Self {
        let neighbours = me.topology.neighbours(me.rank);
        let mut stripes = Self { collective, me, neighbours, count, flat_blocks, pieces: Vec::new() };
        let pieces_of = |&rank: &usize| {
            let blocks: Vec<_> =
                stripes.blocks(&stripes.owned_by(rank), &(0..flat_blocks).into()).iter().collect();
            blocks.chunks(stripes.piece_blocks()).map(|piece| piece.iter().copied().collect()).collect()
        };
        stripes.pieces = neighbours.iter().map(pieces_of).collect();
        stripes
    }

    /// Whether a block is a rank's part. A stripe then has one rank's from each host, or all if it is the only one.
    fn has_parts(&self) -> bool {
        matches!(self.collective, Allgather | ReduceScatter)
    }

    /// The most blocks of one stripe that a block of the flat plan stands for.
    fn blocks_per_flat_block(&self) -> usize {
        if self.has_parts() {
            self.me.topology.ranks_per_host()[1].div_ceil(self.count)
        } else {
            self.me.pieces.div_ceil(self.flat_blocks)
        }
    }

    fn stripe_blocks(&self) -> usize {
        self.flat_blocks * self.blocks_per_flat_block()
    }

    fn piece_blocks(&self) -> usize {
        (self.stripe_blocks() / self.me.pieces).max(1)
    }

    pub fn shape(&self, flat: Shape) -> Shape {
        let mut sizes: Vec<_> = self.me.topology.hosts().iter().map(Vec::len).collect();
        sizes.sort_unstable();
        // Two owners share no more stripes than the one on the larger host has.
        let shared = sizes.get(1).map_or(1, |&ranks| self.count.div_ceil(ranks));
        Shape {
            blocks: if self.has_parts() { self.me.size } else { self.count * self.stripe_blocks() },
            widest_local: self.piece_blocks(),
            widest_remote: flat.widest_remote * self.blocks_per_flat_block() * shared,
            sends_partials: self.collective.reduces(),
            uses_scratch: self.collective.reduces() || flat.uses_scratch,
            ..Shape::default()
        }
    }

    /// The owners take turns, beginning with the root on its host, so that a root is its host's leader.
    pub fn owner(&self, host: usize, stripe: usize) -> usize {
        let ranks = &self.me.topology.hosts()[host];
        ranks[(ranks.binary_search(&self.me.root).unwrap_or(0) + stripe) % ranks.len()]
    }

    pub fn owned_by(&self, rank: usize) -> Vec<usize> {
        let host = self.me.topology.host_of(rank);
        (0..self.count).filter(|&stripe| self.owner(host, stripe) == rank).collect()
    }

    /// Who on this host owns the stripe that has a neighbour's part.
    pub fn owner_of_block(&self, neighbour: usize) -> usize {
        self.owner(self.me.topology.host_of(neighbour), self.place(neighbour) % self.count)
    }

    /// What some blocks of the flat plan stand for in some stripes.
    pub fn blocks(&self, stripes: &[usize], flat: &Blocks) -> Blocks {
        if self.has_parts() {
            let on_host = |host: usize| {
                let ranks = &self.me.topology.hosts()[host];
                stripes.iter().flat_map(move |&stripe| ranks.iter().copied().skip(stripe).step_by(self.count))
            };
            return flat.iter().flat_map(on_host).collect();
        }
        let start = |stripe, block| stripe * self.stripe_blocks() + block * self.blocks_per_flat_block();
        let in_stripe = |&stripe| {
            flat.ranges().iter().map(move |range| start(stripe, range.start)..start(stripe, range.end))
        };
        stripes.iter().flat_map(in_stripe).collect()
    }

    fn place(&self, neighbour: usize) -> usize {
        self.neighbours.partition_point(|&rank| rank < neighbour)
    }

    /// The other ranks of this host, the next one first, so that not all turn to the same one at once.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        let (before, from_here) = self.neighbours.split_at(self.place(self.me.rank));
        from_here[1..].iter().chain(before).copied()
    }

    pub fn pieces_of(&self, neighbour: usize) -> &[Blocks] {
        &self.pieces[self.place(neighbour)]
    }

    /// The most pieces that an owner has.
    pub fn rounds(&self) -> usize {
        self.pieces.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The other owners that have a piece for this round, with the piece.
    pub fn pieces_of_others(&self, round: usize) -> impl Iterator<Item = (usize, Blocks)> {
        self.others().filter_map(move |owner| Some((owner, self.pieces_of(owner).get(round)?.clone())))
    }
}
