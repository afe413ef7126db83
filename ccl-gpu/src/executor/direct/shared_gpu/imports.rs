//! The followers' allocations that the leader has mapped.
//!
//! Each follower has a table in shared memory. It asks there for a mapping, and bounces the buffer until the leader
//! has answered, so neither waits for the other. A mapping keeps freed memory from coming back, so the follower
//! also looks for allocations that are gone, and asks for those mappings to be closed.

use super::SharedGpu;
use crate::executor::direct::idle::if_process_is_idle;
use crate::executor::{call::Buffer, wait_for};
use crate::{Allocation, Handle, Memory, Place};
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Duration;

/// A follower's further allocations are bounced.
const SLOTS: usize = 1024;

/// The words of a slot. The table's last word counts its changes.
const STATE: usize = 0;
const ADDRESS: usize = 1;
const BYTES: usize = 2;
const HANDLE: usize = 3;
const SLOT_WORDS: usize = HANDLE + 8;
pub const TABLE_WORDS: usize = SLOTS * SLOT_WORDS + 1;

const FREE: u64 = 0;
const REQUESTED: u64 = 1;
const OPEN: u64 = 2;
const REFUSED: u64 = 3;
const CLOSING: u64 = 4;

/// Allocations that one round of pruning asks the driver about.
const PRUNED_AT_A_TIME: usize = 64;

/// A graph would bounce for as long as it lives, so capturing waits this long for a mapping.
const CAPTURE_TIMEOUT: Duration = Duration::from_millis(500);

fn slot(table: &[AtomicU64], index: usize) -> &[AtomicU64] {
    &table[index * SLOT_WORDS..][..SLOT_WORDS]
}

fn set_state(table: &[AtomicU64], index: usize, state: u64) {
    slot(table, index)[STATE].store(state, Release);
    table[TABLE_WORDS - 1].fetch_add(1, Release);
}

/// A follower's side.
#[derive(Default)]
pub struct Exports {
    /// By base address, each with its slot.
    known: BTreeMap<u64, (Allocation, usize)>,
    pruned_up_to: u64,
}

impl Exports {
    /// `None` if the buffer has to be bounced this time.
    pub fn address_at_leader(&mut self, gpu: &SharedGpu, buffer: Buffer, is_captured: bool) -> Option<u64> {
        let (allocation, table) = (buffer.allocation?, gpu.table(gpu.comm.rank));
        let index = match self.known.get(&allocation.base) {
            Some(&(known, index)) if known == allocation => index,
            _ => self.request(gpu, table, allocation)?,
        };
        let slot = slot(table, index);
        if is_captured {
            wait_for(CAPTURE_TIMEOUT, || slot[STATE].load(Acquire) != REQUESTED);
        }
        let offset = buffer.place.address() - allocation.base;
        (slot[STATE].load(Acquire) == OPEN).then(|| slot[ADDRESS].load(Relaxed) + offset)
    }

    fn request(&mut self, gpu: &SharedGpu, table: &[AtomicU64], allocation: Allocation) -> Option<usize> {
        // Whatever was at these addresses has been freed.
        self.known.retain(|_, &mut (old, index)| {
            let overlaps =
                old.base < allocation.base + allocation.bytes && allocation.base < old.base + old.bytes;
            if overlaps {
                set_state(table, index, CLOSING);
            }
            !overlaps
        });
        let index = (0..SLOTS).find(|&index| slot(table, index)[STATE].load(Acquire) == FREE)?;
        let handle: [u64; 8] = bytemuck::cast(gpu.device.export(allocation.base).ok()?.bytes);
        let words = [allocation.bytes].into_iter().chain(handle);
        slot(table, index)[BYTES..].iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        set_state(table, index, REQUESTED);
        self.known.insert(allocation.base, (allocation, index));
        Some(index)
    }

    /// Has the mappings of some freed allocations closed. Freeing has waited for the calls that used them.
    pub fn prune(&mut self, gpu: &SharedGpu) {
        let next = self.known.range((Excluded(self.pruned_up_to), Unbounded)).take(PRUNED_AT_A_TIME);
        let next: Vec<_> = next.map(|(_, &known)| known).collect();
        self.pruned_up_to =
            next.last().filter(|_| next.len() == PRUNED_AT_A_TIME).map_or(0, |last| last.0.base);
        for (allocation, index) in next {
            if gpu.device.locate(Place::Pointer(allocation.base), 1) != Ok(Some(allocation)) {
                self.known.remove(&allocation.base);
                set_state(gpu.table(gpu.comm.rank), index, CLOSING);
            }
        }
    }
}

/// The leader's side.
#[derive(Default)]
pub struct Imports {
    /// By rank and slot.
    mapped: HashMap<(usize, usize), Box<dyn Memory>>,
    /// For each rank, the count of changes that have been applied.
    applied: Vec<u64>,
}

impl Imports {
    pub fn apply(&mut self, gpu: &SharedGpu) {
        self.applied.resize(gpu.comm.size(), 0);
        for rank in 1..gpu.comm.size() {
            let changes = gpu.table(rank)[TABLE_WORDS - 1].load(Acquire);
            if changes != self.applied[rank] && self.apply_table(gpu, rank).is_some() {
                self.applied[rank] = changes;
            }
        }
    }

    /// `None` if it has to be tried again.
    fn apply_table(&mut self, gpu: &SharedGpu, rank: usize) -> Option<()> {
        let table = gpu.table(rank);
        let in_state =
            |state| (0..SLOTS).filter(move |&index| slot(table, index)[STATE].load(Acquire) == state);
        // Requests are listed first, since the driver would take a new allocation for the old one at its address.
        let requested: Vec<_> = in_state(REQUESTED).collect();
        for index in in_state(CLOSING) {
            if self.mapped.contains_key(&(rank, index)) {
                if_process_is_idle(|| drop(self.mapped.remove(&(rank, index))))?;
            }
            slot(table, index)[STATE].store(FREE, Release);
        }
        for index in
            requested.into_iter().filter(|&index| slot(table, index)[STATE].load(Acquire) == REQUESTED)
        {
            let slot = slot(table, index);
            let words: [u64; 8] = std::array::from_fn(|word| slot[HANDLE + word].load(Relaxed));
            let handle = Handle { bytes: bytemuck::cast(words), descriptor: None };
            // The follower may well have freed it by now.
            let memory = gpu.device.import(handle, slot[BYTES].load(Relaxed)).ok();
            slot[ADDRESS].store(memory.as_ref().map_or(0, |memory| memory.place().address()), Relaxed);
            let answer = if memory.is_some() { OPEN } else { REFUSED };
            self.mapped.extend(memory.map(|memory| ((rank, index), memory)));
            let _ = slot[STATE].compare_exchange(REQUESTED, answer, AcqRel, Relaxed);
        }
        Some(())
    }
}
