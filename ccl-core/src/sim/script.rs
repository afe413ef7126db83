//! The plans of all ranks, packed so that a thousand of them with a step for each peer fit in memory.

use crate::algorithms::Participant;
use crate::executor::Chunking;
use crate::plan::Place;
use crate::selection::{Choice, Method, parts};
use crate::topology::Level;
use crate::{Collective, Topology};
use std::ops::Range;

pub struct Step {
    pub stage: u32,
    /// Sources and destinations of all kinds. A published message is one.
    pub operands: u32,
    /// How many of those are written to shared memory.
    shared_writes: u32,
    /// Its places in [`Script::ends`].
    pub receives: Range<u32>,
    pub sends: Range<u32>,
    /// Its places in [`Script::blocks`].
    blocks: Range<u32>,
}

/// A step's use of the queue from one rank to another.
#[derive(Clone, Copy)]
pub struct End {
    pub queue: u32,
    pub peer: u32,
}

pub struct Script {
    /// With the numbers of pieces and of owners.
    pub made_for: (Method, usize, usize),
    pub steps: Vec<Step>,
    /// For each rank, its places in `steps`.
    pub ranks: Vec<Range<usize>>,
    pub ends: Vec<End>,
    blocks: Vec<Range<u32>>,
    pub queues: usize,
    pub depth: usize,
    pub max_steps: usize,
    pub max_remote_peers: usize,
}

pub fn places(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

fn append<T>(all: &mut Vec<T>, more: impl Iterator<Item = T>) -> Range<u32> {
    let start = all.len() as u32;
    all.extend(more);
    start..all.len() as u32
}

impl Script {
    /// `participant` is any rank's.
    pub fn new(collective: Collective, choice: Choice, participant: Participant) -> Self {
        let (mut steps, mut ranks, mut ends, mut blocks) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut numbers, mut queues) = (vec![None; participant.size * participant.size], 0..);
        let (mut depth, mut max_remote_peers) = (0, 0);
        let plans = (0..participant.size)
            .filter_map(|rank| choice.algorithm.plan(collective, Participant { rank, ..participant }));
        for (rank, plan) in plans.enumerate() {
            let mut is_remote_peer = vec![false; participant.size];
            let mut end = |peer: usize, from: usize, to: usize| {
                is_remote_peer[peer] =
                    participant.topology.host_of(peer) != participant.topology.host_of(rank);
                let number: &mut Option<u32> = &mut numbers[from * participant.size + to];
                End { queue: *number.get_or_insert_with(|| queues.next().unwrap_or(0)), peer: peer as u32 }
            };
            ranks.push(steps.len()..steps.len() + plan.steps.len());
            for step in &plan.steps {
                let ranges = step.blocks.ranges().iter().map(|range| range.start as u32..range.end as u32);
                let is_local =
                    |peer| participant.topology.host_of(peer) == participant.topology.host_of(rank);
                let spared = step.published_readers(is_local).saturating_sub(1);
                steps.push(Step {
                    shared_writes: (step.receivers().filter(|&peer| is_local(peer)).count() - spared) as u32,
                    stage: step.stage as u32,
                    operands: (step.sources.len() + step.destinations.len() - spared) as u32,
                    receives: append(&mut ends, step.senders().map(|from| end(from, from, rank))),
                    sends: append(&mut ends, step.receivers().map(|to| end(to, rank, to))),
                    // Parts are all equally long, so only their number matters.
                    blocks: match parts(collective, participant.size) {
                        1 => append(&mut blocks, ranges),
                        _ => append(&mut blocks, std::iter::once(0..step.blocks.count() as u32)),
                    },
                });
            }
            depth = depth.max(plan.depth());
            max_remote_peers = max_remote_peers.max(is_remote_peer.iter().filter(|&&is| is).count());
        }
        let (made_for, queues) =
            ((choice.method(), participant.pieces, participant.owners), queues.start as usize);
        let max_steps = ranks.iter().map(Range::len).max().unwrap_or(0);
        Self { made_for, steps, ranks, ends, blocks, queues, depth, max_steps, max_remote_peers }
    }

    /// For each step, the bytes of one operand in a chunk.
    pub fn bytes(&self, chunking: &Chunking, chunk: usize) -> Vec<u32> {
        let mut starts = vec![0];
        for block in 0..chunking.blocks {
            starts.push(starts[block] + chunking.locate(Place::Output, block, chunk).len() * chunking.width);
        }
        let length = |range: &Range<u32>| (starts[range.end as usize] - starts[range.start as usize]) as u32;
        self.steps.iter().map(|step| self.blocks[places(&step.blocks)].iter().map(length).sum()).collect()
    }

    /// For each rank, `count` summed over its steps.
    fn per_rank(&self, count: impl Fn(usize, usize) -> usize) -> Vec<usize> {
        let of_rank = |(rank, steps): (usize, &Range<usize>)| steps.clone().map(|at| count(rank, at)).sum();
        self.ranks.iter().enumerate().map(of_rank).collect()
    }

    /// For each rank, what it sends in a chunk to ranks at `distance`.
    fn bytes_across(&self, topology: &Topology, distance: Level, bytes: &[u32]) -> Vec<usize> {
        self.per_rank(|rank, at| {
            let receivers = self.ends[places(&self.steps[at].sends)].iter();
            receivers.filter(|to| topology.distance(rank, to.peer as usize) == distance).count()
                * bytes[at] as usize
        })
    }

    /// The most that one host sends to the others in a chunk.
    pub fn host_bytes(&self, topology: &Topology, bytes: &[u32]) -> usize {
        let sent = self.bytes_across(topology, Level::Job, bytes);
        topology.hosts().iter().map(|ranks| ranks.iter().map(|&rank| sent[rank]).sum()).max().unwrap_or(0)
    }

    /// What all ranks read from other sockets in a chunk.
    pub fn socket_bytes(&self, topology: &Topology, bytes: &[u32]) -> usize {
        self.bytes_across(topology, Level::Host, bytes).into_iter().sum()
    }

    /// The most that one rank writes to shared memory in a chunk.
    pub fn shared_bytes(&self, bytes: &[u32]) -> usize {
        self.per_rank(|_, at| self.steps[at].shared_writes as usize * bytes[at] as usize)
            .into_iter()
            .max()
            .unwrap_or(0)
    }

    /// The shortest message within a host that is not empty, in a chunk.
    pub fn piece_bytes(&self, bytes: &[u32]) -> usize {
        let pieces =
            self.steps.iter().zip(bytes).filter(|&(step, &bytes)| step.shared_writes > 0 && bytes > 0);
        pieces.map(|(_, &bytes)| bytes as usize).min().unwrap_or(0)
    }

    /// The most messages that one rank sends and receives in a chunk.
    pub fn messages(&self) -> usize {
        self.per_rank(|_, at| self.steps[at].sends.len() + self.steps[at].receives.len())
            .into_iter()
            .max()
            .unwrap_or(0)
    }
}
