//! The virtual clock. As in the executor, a rank takes its steps in order, and each waits for its messages and
//! for room in its queues. A host's link carries one message at a time in each direction, and a core
//! runs one rank at a time.

use super::machine::{Machine, SWITCH_TIME, surcharge};
use super::script::{End, Script, places};
use crate::{Topology, selection::Model, transport::QUEUE_DEPTH, transport::REMOTE_DEPTH};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

#[derive(Clone, Copy, Default)]
struct Queue {
    /// For each slot, when its message arrives or, once that is released, when the sender learns of the room.
    times: [f32; REMOTE_DEPTH],
    /// For each slot, the longest chain of messages that ends with its own.
    chains: [u16; REMOTE_DEPTH],
    sent: u32,
    delivered: u32,
    released: u32,
}

#[derive(Clone, Copy, Default)]
struct Rank {
    clock: f64,
    round: usize,
    step: usize,
    /// How many of the step's queues are known to be ready.
    gathered: usize,
    /// How many of its messages are sent, once its work is done.
    committed: Option<usize>,
    waits_for: Option<u32>,
    /// The longest chain of the first chunk's messages that has reached it.
    chain: u16,
    /// Its place among the cores of all hosts.
    core: usize,
}

#[derive(Clone, Copy, Default)]
struct Core {
    busy_until: f64,
    last_rank: Option<usize>,
}

/// How a run ended.
pub struct Finish {
    /// When the last rank was done.
    pub seconds: f64,
    /// The most messages of the first chunk that followed each other.
    pub chain: usize,
}

#[derive(Clone, Default)]
struct Link {
    /// Until when it is busy, outwards and inwards.
    sending: f64,
    receiving: f64,
    /// For each message that has left: when it begins to arrive, where, and how long that takes.
    under_way: VecDeque<(f64, End, f64)>,
}

struct World<'a> {
    script: &'a Script,
    topology: &'a Topology,
    model: &'a Model,
    chunks: usize,
    bytes: [&'a [u32]; 2],
    queues: Vec<Queue>,
    ranks: Vec<Rank>,
    links: Vec<Link>,
    cores: Vec<Core>,
    /// A time's bits, which sort as it does, and a rank that can go on. Numbers past the ranks are links whose
    /// oldest message arrives.
    events: BinaryHeap<Reverse<(u64, usize)>>,
}

/// `None` if a rank is never done. `bytes` is for all chunks but the last, and for the last.
pub fn run(
    script: &Script,
    topology: &Topology,
    (model, machine): (&Model, Machine),
    chunks: usize,
    bytes: [&[u32]; 2],
) -> Option<Finish> {
    let size = topology.size();
    let queues = vec![Queue::default(); script.queues];
    let cores_on_a_host = machine.cores.unwrap_or(topology.ranks_per_host()[1]);
    let core_of = |rank| topology.host_of(rank) * cores_on_a_host + machine.core_of(topology, rank).0;
    let ranks = (0..size).map(|rank| Rank { core: core_of(rank), ..Rank::default() }).collect();
    let cores = vec![Core::default(); topology.hosts().len() * cores_on_a_host];
    let links = vec![Link::default(); topology.hosts().len()];
    let events = (0..size).map(|rank| Reverse((0, rank))).collect();
    let mut world = World { script, topology, model, chunks, bytes, queues, ranks, links, cores, events };
    while let Some(Reverse((_, who))) = world.events.pop() {
        match who.checked_sub(size) {
            Some(host) => world.arrive(host),
            None => world.advance(who),
        }
    }
    let seconds = world
        .ranks
        .iter()
        .try_fold(0.0, |last, rank| rank.waits_for.is_none().then(|| rank.clock.max(last)))?;
    Some(Finish { seconds, chain: world.ranks.iter().map(|rank| rank.chain).max()?.into() })
}

impl World<'_> {
    fn schedule(&mut self, time: f64, who: usize) {
        self.events.push(Reverse((time.to_bits(), who)));
    }

    /// Tells the other end of a queue of something that it will see at `time`.
    fn wake(&mut self, End { queue, peer }: End, time: f64) {
        let rank = &mut self.ranks[peer as usize];
        if rank.waits_for.take_if(|awaited| *awaited == queue).is_some() {
            let time = rank.clock.max(time);
            self.schedule(time, peer as usize);
        }
    }

    fn deliver(&mut self, to: End, depth: usize, time: f64) {
        let queue = &mut self.queues[to.queue as usize];
        queue.times[queue.delivered as usize % depth] = time as f32;
        queue.delivered += 1;
        self.wake(to, time);
    }

    fn arrive(&mut self, from: usize) {
        let Some((start, to, duration)) = self.links[from].under_way.pop_front() else { return };
        if let Some(&(next, ..)) = self.links[from].under_way.front() {
            self.schedule(next, self.ranks.len() + from);
        }
        let link = &mut self.links[self.topology.host_of(to.peer as usize)];
        link.receiving = link.receiving.max(start) + duration;
        let end = link.receiving;
        self.deliver(to, REMOTE_DEPTH, end);
    }

    fn advance(&mut self, rank: usize) {
        let (script, mut state) = (self.script, self.ranks[rank]);
        let steps = &script.ranks[rank];
        let core = self.cores[state.core];
        if core.last_rank.is_some_and(|last| last != rank) {
            state.clock = state.clock.max(core.busy_until + SWITCH_TIME);
        }
        'stopped: while state.round < self.chunks + script.depth {
            while state.step < steps.len() {
                let at = steps.start + state.step;
                let chunk = state.round.wrapping_sub(script.steps[at].stage as usize);
                if chunk < self.chunks {
                    let bytes = self.bytes[usize::from(chunk + 1 == self.chunks)][at];
                    if !self.attempt(rank, &mut state, at, f64::from(bytes), chunk == 0) {
                        break 'stopped;
                    }
                }
                state.step += 1;
            }
            (state.round, state.step) = (state.round + 1, 0);
        }
        self.cores[state.core] = Core { busy_until: state.clock, last_rank: Some(rank) };
        self.ranks[rank] = state;
    }

    /// Runs a step, or arranges for the rank to go on later.
    fn attempt(
        &mut self,
        rank: usize,
        state: &mut Rank,
        at: usize,
        bytes: f64,
        is_first_chunk: bool,
    ) -> bool {
        let Self { script, topology, model, .. } = *self;
        let (step, host) = (&script.steps[at], topology.host_of(rank));
        let (receives, sends) = (&script.ends[places(&step.receives)], &script.ends[places(&step.sends)]);
        let is_remote = |end: &End| topology.host_of(end.peer as usize) != host;
        let surcharge_of = |end: &End| surcharge(topology.distance(rank, end.peer as usize));
        let way = |end: &End| match is_remote(end) {
            true => (REMOTE_DEPTH, model.latency, model.overhead),
            false => (QUEUE_DEPTH, model.local_latency + surcharge_of(end).0, model.local_overhead),
        };

        while let Some(end) =
            receives.get(state.gathered).or_else(|| sends.get(state.gathered - receives.len()))
        {
            let (queue, depth) = (&self.queues[end.queue as usize], way(end).0);
            let (is_ready, slot) = match state.gathered < receives.len() {
                true => (queue.released < queue.delivered, queue.released),
                false => (((queue.sent - queue.released) as usize) < depth, queue.sent),
            };
            if !is_ready {
                state.waits_for = Some(end.queue);
                return false;
            }
            state.clock = state.clock.max(queue.times[slot as usize % depth].into());
            // A rank takes in each message as it comes.
            state.clock += if state.gathered < receives.len() { way(end).2 } else { 0.0 };
            state.gathered += 1;
        }
        if state.committed.is_none() {
            state.clock += f64::from(step.operands) * bytes / model.memory_bandwidth;
            state.clock += receives.iter().map(|from| surcharge_of(from).1 * bytes).sum::<f64>();
            for from in receives {
                let ((depth, latency, _), queue) = (way(from), &mut self.queues[from.queue as usize]);
                let slot = queue.released as usize % depth;
                if is_first_chunk {
                    state.chain = state.chain.max(queue.chains[slot]);
                }
                queue.times[slot] = (state.clock + latency) as f32;
                queue.released += 1;
                self.wake(*from, state.clock + latency);
            }
        }
        for (committed, to) in sends.iter().enumerate().skip(state.committed.unwrap_or(0)) {
            // Ranks must reach the links in the order of their clocks.
            let is_early = self.events.peek().is_some_and(|Reverse((next, _))| *next < state.clock.to_bits());
            if is_early && is_remote(to) {
                state.committed = Some(committed);
                self.schedule(state.clock, rank);
                return false;
            }
            let (depth, latency, overhead) = way(to);
            state.clock += overhead;
            let queue = &mut self.queues[to.queue as usize];
            queue.chains[queue.sent as usize % depth] = state.chain + 1;
            queue.sent += 1;
            if !is_remote(to) {
                self.deliver(*to, depth, state.clock + latency);
                continue;
            }
            let (link, duration) = (&mut self.links[host], bytes / model.bandwidth);
            let start = link.sending.max(state.clock);
            link.sending = start + duration;
            link.under_way.push_back((start + latency, *to, duration));
            if link.under_way.len() == 1 {
                self.schedule(start + latency, self.ranks.len() + host);
            }
        }
        (state.gathered, state.committed) = (0, None);
        true
    }
}
