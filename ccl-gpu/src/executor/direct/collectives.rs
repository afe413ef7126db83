//! A communicator's collectives on one device: what the ranks agree on once, the choice of an algorithm, and the
//! program for each kind of call.

use super::connection::{Connection, DeviceCard, MAX_CHANNELS, Obstacle};
use super::control::Lane;
use super::pool::Block;
use super::prepared::Prepared;
use super::proxy::{ProxiedCollective, Proxy, SlotMemory, await_proxy};
use super::runtime::Runtime;
use crate::program::compile::{Compiled, Edge, compile};
use crate::program::{
    Area, FIFO_BYTES, Fifo, MAX_PACKED_BYTES, MAX_PACKED_RANKS, Program, SLOTS, Step, flags,
    is_one_shot_allreduce,
};
use crate::{Memory, MemoryKind};
use bytemuck::{Pod, Zeroable};
use ccl_core::algorithms::{Algorithm, ONE_SHOT, TWO_SHOT};
use ccl_core::comm::Comm;
use ccl_core::executor::Schedule;
use ccl_core::selection::{self, Choice, Method, Problem};
use ccl_core::signature::{Purpose, UserCall};
use ccl_core::topology::{LOCAL_MESSAGE_BYTES, MAX_PAIRED_RANKS};
use ccl_core::{Call, Collective::*, Op, Result, Topology, error};
use std::collections::{HashMap, hash_map::Entry};
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// Up to this many bytes to all peers together, saving a step is worth more than saving bytes.
const MAX_ONE_SHOT_BYTES: usize = 512 << 10;

/// A channel takes a chunk of its own only for so many bytes.
const MIN_MESSAGE_BYTES: usize = 8 << 10;

/// Each channel has pinned slots for each peer behind the proxy, so there are fewer channels, and among many ranks
/// smaller messages.
const MAX_PROXIED_CHANNELS: usize = 16;
const PROXIED_CHANNELS_IN_ALL: usize = 32;
const MAX_PROXIED_MESSAGE_BYTES: usize = 512 << 10;
const PROXIED_MESSAGE_BYTES_IN_ALL: usize = 16 << 20;

/// Each channel has scratch of its own.
const MAX_CHANNELS_WITH_SCRATCH: usize = 8;

/// The name of a FIFO to the proxy, which is no rank's.
const PROXY: usize = i32::MAX as usize;

/// What each rank tells all others, once it has connected to those of its host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Summary {
    card: DeviceCard,
    channels: u64,
    slot_bytes: u64,
    /// The first rank of its host that it has no link with, and why.
    unlinked: u64,
    obstacle: u64,
}

impl Summary {
    pub fn new(
        comm: &Comm,
        runtime: &Runtime,
        connections: &HashMap<usize, Arc<Connection>>,
    ) -> Result<Self> {
        let links = || connections.values().filter_map(|connection| connection.route.as_ref().ok());
        let unlinked = comm.topology.neighbours(comm.rank).iter().find_map(|peer| {
            let obstacle = connections.get(peer)?.route.as_ref().err()?;
            Some((*peer as u64, *obstacle as u64))
        });
        let channels = links().map(|link| link.channels).min();
        Ok(Self {
            card: DeviceCard::own(runtime)?,
            channels: channels.unwrap_or(MAX_CHANNELS.min(runtime.device.resident_blocks())) as u64,
            slot_bytes: links().map(|link| link.slot_bytes).min().unwrap_or(MAX_PROXIED_MESSAGE_BYTES) as u64,
            unlinked: unlinked.map_or(0, |(peer, _)| peer),
            obstacle: unlinked.map_or(0, |(_, obstacle)| obstacle),
        })
    }
}

/// Memory that all collectives use in turn. What it has outgrown is kept, as queued calls and graphs still use that.
#[derive(Default)]
struct Growing {
    all: Vec<Box<dyn Memory>>,
    bytes: usize,
}

impl Growing {
    fn at_least(
        &mut self,
        bytes: usize,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Memory>>,
    ) -> Result<u64> {
        if bytes > self.bytes {
            let bytes = bytes.next_power_of_two().max(1 << 20);
            self.all.push(allocate(bytes)?);
            self.bytes = bytes;
        }
        Ok(self.all.last().map_or(0, |memory| memory.place().address()))
    }
}

pub struct Collectives {
    comm: Arc<Comm>,
    channels: usize,
    /// The communicator's, with messages as large as a slot.
    topology: Topology,
    is_any_proxied: bool,
    /// For each rank, how many others it takes turns with on its GPU; 0 if its kernels do not suspend.
    sharers: Vec<usize>,
    /// Whether one rank can work for all.
    pub is_one_shared_gpu: bool,
    /// The ends of the FIFOs to the proxy, by peer.
    proxy_ends: HashMap<usize, Block>,
    /// For each kind of `SlotMemory`.
    proxy_slots: [Growing; 2],
    scratch: Growing,
}

impl Collectives {
    /// `has_warned` if this rank has said already that it stages.
    pub fn new(comm: &Arc<Comm>, summaries: &[Summary], has_warned: bool) -> Self {
        let obstacles = summaries.iter().map(|summary| Obstacle::from_code(summary.obstacle));
        let first_obstacle = obstacles.enumerate().find_map(|(rank, obstacle)| Some((rank, obstacle?)));
        if let Some((rank, obstacle)) = first_obstacle.filter(|&(rank, _)| rank == comm.rank && !has_warned) {
            obstacle.warn(rank, summaries[rank].unlinked as usize);
        }
        let least = |of: fn(&Summary) -> u64| summaries.iter().map(of).min().unwrap_or(1) as usize;
        let mut topology = Topology::clone(&comm.topology);
        topology.device_message_bytes = Some(least(|summary| summary.slot_bytes));

        let own = &summaries[comm.rank].card;
        let sharers_of = |rank: usize| {
            let card = &summaries[rank].card;
            // Ranks of one process have none of each other's doorbells.
            let is_thread = |&other: &usize| other != rank && summaries[other].card.process == card.process;
            match comm.topology.neighbours(rank).iter().any(is_thread) {
                true => 0,
                false => summaries.iter().filter(|other| card.is_time_sliced_with(&other.card, comm)).count(),
            }
        };
        let mut sharers = vec![0; comm.size()];
        comm.topology.neighbours(comm.rank).iter().for_each(|&rank| sharers[rank] = sharers_of(rank));
        let is_any_proxied =
            first_obstacle.is_some() || !comm.topology.is_one_host() || !super::uses_links(comm);
        let all_share = summaries.iter().all(|other| other.card.uuid == own.uuid)
            && sharers.iter().all(|&count| count + 1 == comm.size());
        Self {
            comm: comm.clone(),
            channels: least(|summary| summary.channels),
            topology,
            is_any_proxied,
            sharers,
            is_one_shared_gpu: all_share && !is_any_proxied && comm.size() > 1,
            proxy_ends: HashMap::new(),
            proxy_slots: Default::default(),
            scratch: Growing::default(),
        }
    }

    /// How often a call of so many rounds may have to wait for another process's turn on this GPU.
    pub fn suspensions(&self, rounds: usize) -> usize {
        match self.sharers[self.comm.rank] {
            0 => 0,
            sharers => 1 + sharers * (1 + rounds / 2),
        }
    }

    /// The bytes that selection goes by.
    pub fn bytes_of(&self, call: &Call) -> usize {
        let count = match call.collective {
            Allgatherv => call.output_counts.iter().sum::<usize>() / self.comm.size(),
            Alltoallv => 0,
            _ => call.count,
        };
        count * call.dtype.size()
    }

    /// These all reduce in rank order, as the host's defaults do.
    fn default_on_one_host(&self, call: &Call, bytes: usize) -> &'static Algorithm {
        let size = self.comm.size();
        let is_large = bytes * (size - 1) > MAX_ONE_SHOT_BYTES;
        match call.collective {
            // For two ranks both send the same bytes, and one shot takes fewer turns on a shared GPU.
            Allreduce if is_large && (size > 2 || self.sharers[0] == 0) => &TWO_SHOT,
            Reduce | Broadcast if is_large && size > 2 => &TWO_SHOT,
            _ => &ONE_SHOT,
        }
    }

    fn channels_for(&self, choice: &Choice) -> usize {
        if !self.is_any_proxied {
            return self.channels;
        }
        let participants =
            if choice.algorithm.is_flat() { self.comm.size() } else { self.topology.hosts().len() };
        (PROXIED_CHANNELS_IN_ALL / participants).clamp(2, MAX_PROXIED_CHANNELS).min(self.channels)
    }

    /// All ranks make the same choice of algorithm, chunks and channels.
    fn schedule(&self, call: &Call) -> Result<(Schedule, usize)> {
        let (comm, collective, bytes) = (&self.comm, call.collective, self.bytes_of(call));
        let is_ours_to_choose =
            comm.topology.is_one_host() && comm.settings.forced_algorithm(collective, bytes).is_none();
        // Where a float's bits can depend on its block, the chunks are the host's, and so are the bits.
        let follows_host = !is_ours_to_choose && collective.reduces() && call.dtype.is_float();
        let host_bytes = comm.topology.local_message_bytes();
        let host_bytes =
            if comm.size() > MAX_PAIRED_RANKS { host_bytes.max(LOCAL_MESSAGE_BYTES) } else { host_bytes };
        let takes_host_chunks = follows_host && host_bytes <= self.topology.local_message_bytes();
        let topology = if takes_host_chunks { &*comm.topology } else { &self.topology };
        let mut choice = if is_ours_to_choose {
            let method = Method::flat(self.default_on_one_host(call, bytes));
            Choice {
                message_bytes: usize::MAX,
                owners: comm.size(),
                ..Problem::of_bytes(collective, bytes, topology).by(method)
            }
        } else {
            let topology = if follows_host { &comm.topology } else { topology };
            selection::choose(Problem::new(call, topology, comm.wire()), &comm.settings)
        };
        let channels = self.channels_for(&choice);
        if is_ours_to_choose && collective != Alltoallv {
            let is_cut_by_rank = choice.algorithm == &TWO_SHOT;
            let block_bytes = if is_cut_by_rank { bytes / comm.size() } else { bytes };
            choice.message_bytes =
                block_bytes.div_ceil(channels).next_multiple_of(256).max(MIN_MESSAGE_BYTES);
            if comm.size() == 1 {
                choice.chunk_bytes = choice.message_bytes;
            }
        }
        if self.is_any_proxied && !follows_host {
            let share = (PROXIED_MESSAGE_BYTES_IN_ALL / comm.size()).max(2 * MIN_MESSAGE_BYTES);
            choice.message_bytes = choice.message_bytes.min(share);
        }
        let schedule = Schedule::for_device(call, choice, topology, comm.rank)?;
        let channels =
            if schedule.plan.shape.uses_scratch { channels.min(MAX_CHANNELS_WITH_SCRATCH) } else { channels };
        Ok((schedule, channels))
    }

    /// Whether a call's messages go as packets. All ranks answer alike, since this is asked of what they share, and a
    /// small one-shot plan suits packets on every rank.
    fn uses_packets(&self, call: &Call, schedule: &Schedule) -> bool {
        let scales = call.collective.reduces() && matches!(call.op, Op::PreMulSum(_));
        schedule.algorithm == &ONE_SHOT
            && !self.is_any_proxied
            && self.sharers.iter().all(|&sharers| sharers == 0)
            && !matches!(call.collective, Allgatherv | Alltoallv)
            && !scales
            && self.bytes_of(call) <= MAX_PACKED_BYTES
            && self.comm.size() <= MAX_PACKED_RANKS
            && schedule.chunking.chunks == 1
    }

    /// A FIFO between the kernel and the proxy, without slots yet.
    fn proxy_fifo(&mut self, runtime: &Runtime, peer: usize) -> Result<Fifo> {
        const END_BYTES: usize = MAX_PROXIED_CHANNELS * FIFO_BYTES;
        if let Entry::Vacant(entry) = self.proxy_ends.entry(peer) {
            let block = runtime.pool.take(&*runtime.device, 2 * END_BYTES / 8)?;
            block.words().iter().for_each(|word| word.store(0, Relaxed));
            entry.insert(block);
        }
        let own = self.proxy_ends[&peer].pinned;
        Ok(Fifo { own, theirs: own + END_BYTES as u64, name: PROXY, ..Fifo::default() })
    }

    pub fn prepare(
        &mut self,
        runtime: &Runtime,
        connections: &HashMap<usize, Arc<Connection>>,
        call: &Call,
        output_bytes: usize,
    ) -> Result<Prepared> {
        let (schedule, channels) = self.schedule(call)?;
        let Compiled { steps, edges, scratch_bytes } = compile(&schedule, call.collective, channels);
        let uses_packets = self.uses_packets(call, &schedule);
        if uses_packets
            && !(steps.iter().all(Step::takes_packets) && edges.iter().all(|edge| edge.messages.len() == 1))
        {
            return Err(error!(Unsupported, "the steps of this {} cannot go as packets", call.collective));
        }
        let is_sum = matches!(call.op, Op::Sum | Op::Avg) && is_one_shot_allreduce(&steps, self.comm.size());
        let program_flags = match (uses_packets, is_sum) {
            (false, _) => 0,
            (true, false) => flags::HAS_PACKETS,
            (true, true) => flags::HAS_PACKETS | flags::IS_ONE_SHOT_SUM,
        };
        let mut prepared = Prepared { algorithm: schedule.algorithm.name, ..Prepared::default() };
        let mut program = Program {
            sequences: vec![steps],
            scratch: self
                .scratch
                .at_least(scratch_bytes, |bytes| runtime.device.allocate(MemoryKind::Device, bytes))?,
            outputs: vec![(Area::Output, output_bytes)],
            flags: program_flags,
            ..Program::default()
        };
        let mut proxied = Vec::<(usize, Edge, SlotMemory)>::new();
        let mut proxy_bytes = [0; 2];
        for edge in edges {
            let largest = edge.messages.iter().map(|messages| messages.bytes).fold(0, usize::max);
            match connections.get(&edge.peer).and_then(|connection| connection.route.as_ref().ok()) {
                Some(link) if largest > link.slot_bytes => {
                    return Err(error!(
                        Unsupported,
                        "{} has a message too large for a device", prepared.algorithm
                    ));
                }
                Some(link) => {
                    program.fifos.push(match uses_packets {
                        true => link.packet_fifo(edge.sends, edge.peer),
                        false => {
                            link.fifo(Lane::Collectives, edge.sends, edge.peer, self.sharers[edge.peer] > 0)
                        }
                    });
                    prepared.traffic.extend(edge.sends.then(|| (edge.peer, edge.bytes())));
                }
                None => {
                    let slot_bytes = largest.next_multiple_of(256);
                    let fifo = self.proxy_fifo(runtime, edge.peer)?;
                    let memory = match edge.is_narrowed() {
                        true => SlotMemory::Pinned,
                        false => SlotMemory::for_peer(&self.comm, &*runtime.device, edge.peer),
                    };
                    let taken = &mut proxy_bytes[memory as usize];
                    program.fifos.push(Fifo { slots: *taken as u64, slot_bytes, ..fifo });
                    *taken += channels.min(schedule.chunking.chunks) * SLOTS * slot_bytes;
                    prepared.proxied_bytes += if edge.sends { edge.bytes() } else { 0 };
                    proxied.push((program.fifos.len() - 1, edge, memory));
                }
            }
        }
        if !proxied.is_empty() {
            let mut edges = Vec::new();
            for (index, edge, memory) in proxied {
                let allocate = |bytes| memory.allocate(&self.comm, &*runtime.device, bytes);
                let slots =
                    self.proxy_slots[memory as usize].at_least(proxy_bytes[memory as usize], allocate)?;
                program.fifos[index].slots += slots;
                edges.push((edge, program.fifos[index]));
            }
            let (token, rounds) = (self.proxy_fifo(runtime, PROXY)?, program.rounds());
            // The last block waits, so that a device which runs blocks one by one has run all others by then.
            let wait = await_proxy(program.fifos.len(), rounds, program.blocks() - 1);
            program.fifos.push(token);
            program.sequences[0].push(wait);
            let (comm, user_call) = (self.comm.clone(), UserCall::new(call, Purpose::Device));
            let collective = ProxiedCollective { comm, user_call, edges, channels, rounds, token };
            prepared.proxy = Some(Proxy::Collective(collective));
        }
        prepared.programs.push(runtime.load(&program)?);
        Ok(prepared)
    }
}
