//! The program for a group's sends and receives.
//!
//! Those with tag 0 between two linked ranks go through a FIFO in the receiver's device memory, in order. All others
//! are the host's own sends and receives, which the proxy makes on slots of its own.

use super::connection::{Connection, MAX_CHANNELS};
use super::control::Lane;
use super::job::Member;
use super::prepared::Prepared;
use super::progress::transfer_salt;
use super::proxy::{ProxiedTransfer, Proxy, SlotMemory, await_proxy};
use super::runtime::Runtime;
use crate::executor::call::{DeviceCall, INPUT, OUTPUT};
use crate::executor::slabs::Slabs;
use crate::executor::transfer::{Transfer, pair_self_sends};
use crate::program::{Area, FIFO_BYTES, Fifo, FifoKind, Operand, Program, SLOTS, Step};
use ccl_core::comm::{Comm, OwnedCall, Ring};
use ccl_core::{Call, Collective, Result, error, warnings::warn_once};
use std::sync::{Arc, atomic::Ordering::Relaxed};

const MIN_CHUNK_BYTES: usize = 16 << 10;

/// A longer message passes through the proxy in a ring of slots of about this size.
const PROXIED_SLOT_BYTES: usize = 1 << 20;

/// A shorter message loses too little in host memory to be worth a warning.
const MIN_WARNED_BYTES: usize = 1 << 20;

fn may_link(comm: &Comm, peer: usize) -> bool {
    let is_neighbour = peer < comm.size() && comm.topology.host_of(peer) == comm.topology.host_of(comm.rank);
    is_neighbour && peer != comm.rank && super::uses_links(comm)
}

/// The rank that a send or receive has to be connected to, if it is one for the FIFOs.
pub fn linked_peer(comm: &Comm, call: &Call) -> Option<usize> {
    (call.tag == 0 && may_link(comm, call.root)).then_some(call.root)
}

fn warn_if_staged_by_tag(transfer: &Transfer) {
    let call = transfer.call.arguments();
    if transfer.sends()
        && transfer.bytes() >= MIN_WARNED_BYTES
        && call.tag != 0
        && may_link(&transfer.comm, call.root)
    {
        warn_once("a send with a tag is staged through host memory, which is slow: with tag 0 it goes from device to device".into());
    }
}

pub fn check_source(comm: &Comm, call: &Call) -> Result<()> {
    let is_open = call.collective == Collective::Recv && call.root == Call::ANY_SOURCE && call.tag == 0;
    if is_open && super::uses_links(comm) && comm.topology.neighbours(comm.rank).len() > 1 {
        return Err(error!(
            InvalidArgument,
            "tag: messages with tag 0 go straight from device to device, so a receive from any source needs another tag"
        ));
    }
    Ok(())
}

pub struct Group {
    pub prepared: Prepared,
    pub members: Vec<Member>,
    /// Each connection that is used, and whether for sending.
    pub lanes: Vec<(Arc<Connection>, bool)>,
    /// Whether every peer that it waits for rings this communicator's doorbells.
    pub may_suspend: bool,
}

fn chunk_for(bytes: usize, channels: usize, slot_bytes: usize) -> usize {
    bytes.div_ceil(channels).next_multiple_of(256).max(MIN_CHUNK_BYTES).min(slot_bytes)
}

fn buffer_of(call: &DeviceCall, sends: bool) -> Area {
    Area::Buffer(call.places()[if sends { INPUT } else { OUTPUT }].address())
}

/// The steps between a transfer's buffer and a FIFO.
fn steps(
    transfer: &Transfer,
    message: Area,
    chunk: usize,
    channels: usize,
    stage: usize,
) -> impl Iterator<Item = Step> {
    let buffer = vec![Operand::new(buffer_of(&transfer.call, transfer.sends()), chunk)];
    let message = vec![Operand::new(message, 0)];
    let (sources, targets) = if transfer.sends() { (buffer, message) } else { (message, buffer) };
    Step { stage, channels: 0..channels, ..Step::copy(sources, targets, chunk) }.spread(transfer.bytes())
}

pub fn copy_steps(runtime: &Runtime, from: Area, to: Area, bytes: usize) -> Vec<Step> {
    let channels = MAX_CHANNELS.min(runtime.device.resident_blocks());
    let chunk = chunk_for(bytes, channels, usize::MAX);
    let copy = Step::copy(vec![Operand::new(from, chunk)], vec![Operand::new(to, chunk)], chunk);
    Step { channels: 0..channels, ..copy }.spread(bytes).collect()
}

fn proxied_slot_bytes(transfer: &Transfer) -> usize {
    let peer = transfer.call.arguments().root;
    let whole = transfer.bytes().div_ceil(SLOTS).next_multiple_of(256).max(MIN_CHUNK_BYTES);
    // The size of the host's messages is known only for a named peer, and it sends to itself in one piece.
    if whole <= PROXIED_SLOT_BYTES || peer == Call::ANY_SOURCE || transfer.is_to_self() {
        return whole;
    }
    let message = Ring::message_bytes(&transfer.comm, peer);
    (PROXIED_SLOT_BYTES / message).max(1) * message
}

/// `connections` has each transfer's, if it is one for the FIFOs.
pub fn prepare(
    runtime: &Runtime,
    slabs: &mut [Slabs; 2],
    transfers: &[Transfer],
    connections: Vec<Option<Arc<Connection>>>,
    is_captured: bool,
) -> Result<Group> {
    let mut program = Program::default();
    let mut group =
        Group { prepared: Prepared::default(), members: Vec::new(), lanes: Vec::new(), may_suspend: true };
    let mut lane_sequences = Vec::new();
    let mut proxied = Vec::new();
    let mut slab_bytes = [0; 2];
    let partners = pair_self_sends(transfers);
    for (place, (transfer, connection)) in transfers.iter().zip(connections).enumerate() {
        let (call, sends, bytes) = (transfer.call.arguments(), transfer.sends(), transfer.bytes());
        let link =
            connection.as_ref().and_then(|connection| Some((connection, connection.route.as_ref().ok()?)));
        let is_proxied = link.is_none() && partners[place].is_none();
        group.members.push(Member { comm: transfer.comm.clone(), call: OwnedCall::new(&call), is_proxied });
        transfer.comm.note_transfer(transfer.call.user_call());
        group.may_suspend &= Arc::ptr_eq(&transfer.comm, &transfers[0].comm);
        program.outputs.extend((!sends).then(|| (buffer_of(&transfer.call, false), bytes)));
        let fifo = program.fifos.len();
        if let Some((connection, link)) = link {
            let is_lane =
                |lane: &(Arc<Connection>, bool)| Arc::ptr_eq(&lane.0, connection) && lane.1 == sends;
            let lane = group.lanes.iter().position(is_lane).unwrap_or(group.lanes.len());
            if lane == group.lanes.len() {
                group.lanes.push((connection.clone(), sends));
                lane_sequences.push(program.sequences.len());
                program.sequences.push(Vec::new());
            }
            program.fifos.push(link.fifo(Lane::Transfers, sends, place, connection.is_time_sliced));
            let message = Area::Message {
                fifo,
                salt: transfer_salt(call.count, call.dtype),
                length: call.count as u64,
            };
            let sequence = &mut program.sequences[lane_sequences[lane]];
            let stage = sequence.last().map_or(0, Step::end_round);
            let chunk = chunk_for(bytes, link.channels, link.slot_bytes);
            sequence.extend(steps(transfer, message, chunk, link.channels, stage));
            group.may_suspend &= connection.is_time_sliced;
            group.prepared.traffic.extend(sends.then_some((call.root, bytes)));
        } else if is_proxied {
            warn_if_staged_by_tag(transfer);
            let slot_bytes = proxied_slot_bytes(transfer);
            // The slabs are registered with the first communicator's network.
            let memory = match Arc::ptr_eq(&transfer.comm, &transfers[0].comm) {
                true => SlotMemory::for_peer(&transfer.comm, &*runtime.device, call.root),
                false => SlotMemory::Pinned,
            };
            let slots = slab_bytes[memory as usize] as u64;
            program.fifos.push(Fifo {
                slots,
                slot_bytes,
                kind: FifoKind::Ring,
                name: place,
                ..Fifo::default()
            });
            slab_bytes[memory as usize] += bytes.clamp(1, SLOTS * slot_bytes).next_multiple_of(256);
            let message = Area::Message { fifo, salt: 0, length: 0 };
            let mut sequence: Vec<_> = steps(transfer, message, slot_bytes, 1, 0).collect();
            let stage = sequence.last().map_or(0, Step::end_round);
            sequence.extend(sends.then(|| await_proxy(fifo, stage, 0)));
            program.sequences.push(sequence);
            group.prepared.proxied_bytes += if sends { bytes } else { 0 };
            proxied.push((place, fifo, memory));
        } else if let Some(receive) = partners[place].filter(|_| sends) {
            let [from, to] = [buffer_of(&transfer.call, true), buffer_of(&transfers[receive].call, false)];
            program.sequences.push(copy_steps(runtime, from, to, bytes));
        }
    }
    if !proxied.is_empty() {
        let queue = (!is_captured).then_some(&transfers[0].call.queue);
        let mut starts = [0; 2];
        for memory in [SlotMemory::Pinned, SlotMemory::Registered] {
            let index = memory as usize;
            if slab_bytes[index] > 0 {
                let allocate = |bytes| memory.allocate(&transfers[0].comm, &*runtime.device, bytes);
                let slab = slabs[index].take(queue, slab_bytes[index], allocate)?;
                starts[index] = slab.place().address();
                group.prepared.memory.push(slab);
            }
        }
        let ends = runtime.pool.take(&*runtime.device, proxied.len() * 2 * FIFO_BYTES / 8)?;
        ends.words().iter().for_each(|word| word.store(0, Relaxed));
        let mut all = Vec::new();
        for (index, (place, fifo, memory)) in proxied.into_iter().enumerate() {
            let fifo = &mut program.fifos[fifo];
            fifo.own = ends.pinned + (2 * index * FIFO_BYTES) as u64;
            fifo.theirs = fifo.own + FIFO_BYTES as u64;
            fifo.slots += starts[memory as usize];
            let Member { comm, call, .. } = &group.members[place];
            all.push((place, ProxiedTransfer { comm: comm.clone(), call: call.clone(), fifo: *fifo }));
        }
        group.prepared.proxy = Some(Proxy::Transfers(all));
        group.prepared.blocks.push(ends);
    }
    group.prepared.connections = group.lanes.iter().map(|lane| lane.0.clone()).collect();
    group.prepared.programs.push(runtime.load(&program)?);
    Ok(group)
}
