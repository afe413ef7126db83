//! What one call puts on a rank's stream, and the lists that its kernels read.
//!
//! A call goes in rounds that fit the bounce buffers, since a rank cannot know whether another needs its own.
//! Flags count rounds, so a rank that bounces nothing is ready for all at once and waits only for the last.
//! If no rank bounces, the first list has the steps of all rounds; a worker that knows so in time launches no other.

use super::board::{Board, CANCELLED, Signal, Table};
use super::moves::Shape;
use super::{Notice, Peers};
use crate::Place;
use crate::executor::call::{INPUT, OUTPUT};
use crate::streams::{self, LIST_FRAME, LIST_WORDS, Lists, Order};
use ccl_core::Result;
use std::{iter::once, ops::Range, sync::OnceLock};

/// Ordinary calls count on from each other up to here, since lowering a flag costs as much as raising it.
const MAX_COUNTED: usize = 64;

/// Where a call's flags are, and what they stand at before it.
#[derive(Clone, Copy)]
pub struct Flags {
    pub table: Table,
    pub before: usize,
    /// Whether the call leaves them at 0.
    lowers: bool,
}

impl Flags {
    /// For a call that is replayed.
    pub fn of_its_own(table: Table) -> Self {
        Self { table, before: 0, lowers: true }
    }

    /// For the next ordinary call. `counted` is what the calls before it leave, which all ranks work out alike.
    pub fn next(table: Table, counted: &mut usize, layout: &Layout) -> Self {
        let (before, after) = (*counted, *counted + layout.shape.rounds);
        *counted = if after < MAX_COUNTED { after } else { 0 };
        Self { table, before, lowers: *counted == 0 }
    }
}

/// The room for each round's list.
pub struct Layout {
    shape: Shape,
    each: usize,
    /// The room for the first, if it can take all rounds.
    merged: Option<usize>,
}

impl Layout {
    pub fn new(shape: Shape, peers: &Peers) -> Self {
        let served = peers.worker_of.iter().filter(|&&worker| worker == peers.rank).count();
        let each = shape.list_words(served, peers.size());
        let merged =
            Some(LIST_FRAME + shape.rounds * (each - LIST_FRAME)).filter(|&words| words <= LIST_WORDS);
        Self { shape, each, merged }
    }

    fn list(&self, round: usize) -> Range<usize> {
        let end = self.merged.unwrap_or(self.each) + round * self.each;
        if round == 0 { 0..end } else { end - self.each..end }
    }

    pub fn words(&self) -> usize {
        self.list(self.shape.rounds - 1).end
    }
}

pub struct Launches {
    pub layout: Layout,
    /// The layout's words, in pinned memory and on the device.
    pub lists: Place,
    pub mirror: Place,
    /// This rank's input and output.
    pub own: [Place; 2],
    /// Once the lists are written: how many rounds each of them has.
    pub described: OnceLock<usize>,
}

impl Launches {
    pub fn describe(&self, peers: &Peers, notices: &[Notice]) -> Result<()> {
        if !peers.is_worker() {
            return Ok(());
        }
        let (Layout { shape, merged, .. }, members) = (&self.layout, peers.members(notices, self.own)?);
        let is_merged = merged.is_some() && notices.iter().all(Notice::is_all_in_reach);
        let (in_a_list, mut steps) = (if is_merged { shape.rounds } else { 1 }, Vec::new());
        for list in 0..shape.rounds {
            steps.clear();
            for round in (list * in_a_list..shape.rounds).take(in_a_list) {
                let commands = shape.commands(&members, &peers.worker_of, peers.rank, round);
                commands.iter().for_each(|command| streams::encode(command, &mut steps));
            }
            let words = self.layout.list(list);
            // SAFETY: these words of a page are the call's, and its stream does not read them yet.
            let slot = unsafe { streams::words_at(self.lists.at(8 * words.start), words.len()) };
            streams::write_list(slot, 0, 0, &steps);
        }
        self.described.get_or_init(|| in_a_list);
        Ok(())
    }

    /// Adds the orders of all rounds. `notice` is this rank's, and `block` passes once the lists are written.
    pub fn order(
        &self,
        peers: &Peers,
        board: &Board,
        Flags { table, before, lowers }: Flags,
        notice: &Notice,
        block: Option<Order>,
        orders: &mut Vec<Order>,
    ) {
        let (shape, me, is_bounced) = (&self.layout.shape, peers.rank, notice.out_of_reach());
        let others = || (0..peers.size()).filter(|&rank| rank != me);
        let flag = |signal, from, to| board.address(table.flag(signal, from, to));
        let tell = |signal, to, rounds: usize| Order::Set {
            word: flag(signal, me, to),
            value: (before + rounds) as u32,
        };
        let take = |signal, from, rounds: usize| {
            let word = flag(signal, from, me);
            let wait = Order::Wait { word, value: (before + rounds) as u64 };
            once(wait).chain((lowers && rounds == shape.rounds).then_some(Order::lower(word)))
        };
        let (mut block, in_a_launch) = self.described.get().map_or((block, 1), |&rounds| (None, rounds));
        let between_signals = if notice.is_all_in_reach() { shape.rounds } else { 1 };
        for round in (0..shape.rounds).step_by(in_a_launch) {
            let bounces = |buffer: usize| {
                let places = [self.own[buffer], peers.bounce.place()];
                is_bounced[buffer].then(|| shape.bounces(me, buffer, places, round)).into_iter().flatten()
            };
            orders.extend(bounces(INPUT).map(|(from, to, bytes)| Order::Copy { from, to, bytes }));
            if round % between_signals == 0 {
                let ready = |worker| tell(Signal::Ready, worker, round + between_signals);
                orders.extend(peers.other_workers().map(ready));
            }
            let (end, words) = (round + in_a_launch, self.layout.list(round));
            if peers.is_worker() {
                orders.extend(block.take());
                orders.extend(others().flat_map(|rank| take(Signal::Ready, rank, end)));
                orders.push(Order::Run(Lists {
                    format: shape.format(),
                    first: self.lists.at(8 * words.start).address(),
                    words: words.len() as u32,
                    slots: 1,
                    progress: 0,
                    cancelled: board.address(CANCELLED),
                    bytes: shape.longest(round),
                    mirror: self.mirror.at(8 * words.start).address(),
                }));
                orders.extend(others().map(|rank| tell(Signal::Done, rank, end)));
            }
            if end % between_signals == 0 {
                orders.extend(peers.other_workers().flat_map(|worker| take(Signal::Done, worker, end)));
            }
            orders.extend(bounces(OUTPUT).map(|(to, from, bytes)| Order::Copy { from, to, bytes }));
        }
    }
}
