//! Collectives among ranks that can map each other's device memory.
//!
//! Each device has one *worker*, its lowest rank, whose kernels read and write all ranks' buffers. Ranks that
//! share a device so leave everything to one of them, and ranks on separate devices each take a slice.

mod board;
mod courier;
mod exports;
mod launches;
mod moves;
pub mod on_stream;
mod setup;

pub use setup::{is_eligible, set_up};

use super::call::{Buffer, DeviceCall};
use super::{held::Held, turn::Turn};
use crate::{Device, Handle, Memory, Place};
use bytemuck::{Pod, Zeroable};
use ccl_core::{Collective, Result, error};
use courier::{Address, Courier};
use exports::{CHANGES_IN_A_CALL, Change, Exports, OPEN, Receipt, Standing};
use moves::{Home, Member, Shape};
use parking_lot::Mutex;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// A buffer, as ranks name it to each other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Name {
    /// A slot of its rank's exports, or one of the two below.
    slot: u64,
    /// From the start of that slot's allocation.
    offset: u64,
}

/// Nobody else has to reach it, and the offset is its address.
const PRIVATE: u64 = u64::MAX;
const OUT_OF_REACH: u64 = u64::MAX - 1;

/// What each rank tells the others at a call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Notice {
    buffers: [Name; 2],
    factor: u64,
    /// Whether the names would be the same after more exchanges.
    is_settled: u64,
    receipt: Receipt,
    changes: [Change; CHANGES_IN_A_CALL],
}

/// This rank's notice for one exchange.
struct Outgoing {
    number: u64,
    notice: Notice,
    descriptors: Vec<OwnedFd>,
}

/// A change that this worker has yet to apply.
struct Incoming {
    number: u64,
    rank: usize,
    change: Change,
    descriptor: Option<OwnedFd>,
}

/// An allocation of a rank in this process, at its own address.
struct Borrowed(Place);

impl Memory for Borrowed {
    fn place(&self) -> Place {
        self.0
    }
}

/// No driver is called under this lock, as the thread that opens gates takes it.
#[derive(Default)]
struct Imports {
    /// By rank and slot.
    mapped: HashMap<(usize, u64), Box<dyn Memory>>,
    waiting: VecDeque<Incoming>,
    /// The last exchange that has ended.
    heard: u64,
    refused: u64,
    /// What all other workers have said.
    theirs: Receipt,
}

pub struct Peers {
    device: Arc<dyn Device>,
    rank: usize,
    worker_of: Vec<usize>,
    /// The ranks whose addresses hold here too.
    is_borrowed: Vec<bool>,
    courier: Courier,
    addresses: Vec<Address>,
    /// With the number of the last exchange that was prepared.
    exports: Mutex<(Exports, u64)>,
    imports: Mutex<Imports>,
    /// Each rank's, on a worker; elsewhere only this rank's is meaningful.
    bounces: Vec<Place>,
    bounce: Box<dyn Memory>,
}

impl Peers {
    fn size(&self) -> usize {
        self.worker_of.len()
    }

    fn is_worker(&self) -> bool {
        self.worker_of[self.rank] == self.rank
    }

    fn other_workers(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.worker_of[rank] == rank && rank != self.rank)
    }

    /// What `ccl bench` calls this way of running a collective.
    pub fn algorithm(&self) -> &'static str {
        if self.worker_of.iter().all(|&worker| worker == 0) { "shared_device" } else { "slices" }
    }

    /// Names the buffers for the next exchange. `None` is one that is out of reach whatever its memory.
    fn prepare(&self, buffers: [Option<Option<Buffer>>; 2], factor: u64, for_ever: bool) -> Outgoing {
        let (exports, number) = &mut *self.exports.lock();
        *number += 1;
        let receipt = self.imports.lock().theirs;
        exports.update(&*self.device, receipt);
        let mut is_settled = 1;
        let buffers = buffers.map(|buffer| match buffer {
            Some(None) => Name { slot: PRIVATE, offset: 0 },
            Some(Some(Buffer { place, .. })) if self.other_workers().next().is_none() => {
                Name { slot: PRIVATE, offset: place.address() }
            }
            Some(Some(Buffer { place, allocation: Some(allocation) })) => {
                let standing = exports.name(&*self.device, allocation, *number, for_ever);
                is_settled &= u64::from(standing != Standing::Coming);
                let slot = if let Standing::Open(slot) = standing { slot as u64 } else { OUT_OF_REACH };
                Name { slot, offset: place.address() - allocation.base }
            }
            _ => Name { slot: OUT_OF_REACH, offset: 0 },
        });
        let (changes, descriptors) = exports.announce(*number);
        Outgoing {
            number: *number,
            notice: Notice { buffers, factor, is_settled, receipt, changes },
            descriptors,
        }
    }

    /// Every rank's notice. Their changes are kept for [`apply`](Self::apply).
    async fn exchange(
        &self,
        turn: &Turn,
        Outgoing { number, mut notice, descriptors }: Outgoing,
    ) -> Result<Vec<Notice>> {
        notice.receipt = {
            let imports = self.imports.lock();
            Receipt {
                applied: imports.waiting.front().map_or(imports.heard, |next| next.number - 1),
                refused: imports.refused,
            }
        };
        let notices = turn.gather(notice).await?;
        let changes = |rank: usize| {
            notices[rank]
                .changes
                .iter()
                .filter(move |change| change.kind != 0 && self.is_worker() && rank != self.rank)
        };
        let expected: Vec<_> = (0..self.size())
            .map(|rank| changes(rank).filter(|change| change.has_descriptor != 0).count())
            .collect();
        let to_each = |worker: usize| {
            descriptors.iter().map(move |descriptor| (self.addresses[worker], descriptor.as_fd()))
        };
        let mut received = self
            .courier
            .deliver(turn, self.rank, self.other_workers().flat_map(to_each).collect(), &expected)
            .await?;

        let mut imports = self.imports.lock();
        for (rank, received) in received.iter_mut().enumerate() {
            for &change in changes(rank) {
                let descriptor = if change.has_descriptor != 0 { received.pop_front() } else { None };
                imports.waiting.push_back(Incoming { number, rank, change, descriptor });
            }
        }
        let receipts = || self.other_workers().map(|worker| notices[worker].receipt);
        let (applied, refused) =
            (receipts().map(|said| said.applied).min(), receipts().map(|said| said.refused).max());
        (imports.heard, imports.theirs) =
            (number, Receipt { applied: applied.unwrap_or(0), refused: refused.unwrap_or(0) });
        Ok(notices)
    }

    /// Opens and closes mappings. No kernel of an exchange up to `idle` can still be using one.
    fn apply(&self, idle: u64) {
        loop {
            // The change stays first in line meanwhile, so that no receipt covers it yet.
            let mut imports = self.imports.lock();
            let is_due =
                |next: &&mut Incoming| next.change.kind == OPEN || next.number <= idle.saturating_add(1);
            let Some(Incoming { number, rank, change, descriptor }) =
                imports.waiting.front_mut().filter(is_due)
            else {
                return;
            };
            let (number, key, change, descriptor) =
                (*number, (*rank, change.slot.into()), *change, descriptor.take());
            let closed = imports.mapped.remove(&key);
            drop(imports);
            drop(closed);
            let opened = (change.kind == OPEN).then(|| match self.device.sharing() {
                Some(sharing) if !self.is_borrowed[key.0] => {
                    sharing.import(Handle { bytes: change.handle, descriptor }, change.bytes)
                }
                _ => Ok(Box::new(Borrowed(Place::Pointer(change.base))) as Box<dyn Memory>),
            });
            let mut imports = self.imports.lock();
            match opened {
                Some(Ok(memory)) => drop(imports.mapped.insert(key, memory)),
                // Its owner may well have freed it by now.
                Some(Err(_)) => imports.refused = number,
                None => {}
            }
            imports.waiting.pop_front();
        }
    }

    /// Exchanges notices until every buffer that can be mapped is. No kernel of ours is running.
    async fn settle(
        &self,
        turn: &Turn,
        buffers: [Option<Option<Buffer>>; 2],
        factor: u64,
        for_ever: bool,
    ) -> Result<Vec<Notice>> {
        loop {
            let notices = self.exchange(turn, self.prepare(buffers, factor, for_ever)).await?;
            self.apply(u64::MAX);
            if notices.iter().all(|notice| notice.is_settled != 0) {
                return Ok(notices);
            }
        }
    }

    /// All ranks' buffers, as this worker reaches them. `own` is this rank's input and output.
    fn members(&self, notices: &[Notice], own: [Place; 2]) -> Result<Vec<Member>> {
        let imports = self.imports.lock();
        let home = |rank: usize, buffer: usize| match notices[rank].buffers[buffer] {
            Name { slot: OUT_OF_REACH, .. } => Ok(Home::Bounced(self.bounces[rank])),
            _ if rank == self.rank => Ok(Home::Own(own[buffer])),
            Name { slot: PRIVATE, offset } => Ok(Home::Own(Place::Pointer(offset))),
            Name { slot, offset } => match imports.mapped.get(&(rank, slot)) {
                Some(memory) => Ok(Home::Own(memory.place().at(offset as usize))),
                None => Err(error!(Device, "rank {rank} named device memory that is not mapped here")),
            },
        };
        let member =
            |rank| Ok(Member { homes: [home(rank, 0)?, home(rank, 1)?], factor: notices[rank].factor });
        (0..self.size()).map(member).collect()
    }

    /// Runs a call whose ranks meet on the host. `false`, on all ranks, if some buffer is out of reach.
    pub async fn run(&self, turn: &Turn, call: &DeviceCall, held: &mut Held) -> Result<bool> {
        let notices = self.settle(turn, reachable(call), call.factor, false).await?;
        if notices.iter().flat_map(|notice| notice.buffers).any(|name| name.slot == OUT_OF_REACH) {
            return Ok(false);
        }
        if self.is_worker() {
            let members = self.members(&notices, call.places())?;
            let commands =
                Shape::new(call, self.size(), usize::MAX).commands(&members, &self.worker_of, self.rank, 0);
            // SAFETY: every rank has checked its buffers and reached its gate, where it stays until the gather.
            let ticket = unsafe { held.submit(&commands) }?;
            turn.poll(|| held.has_finished(ticket)).await?;
        }
        turn.gather(0u8).await.map(|_| true)
    }
}

/// An alltoall in place would overwrite what others have yet to read, so its input is never used where it is.
fn reachable(call: &DeviceCall) -> [Option<Option<Buffer>>; 2] {
    let ([input, output], places) = (call.buffers, call.places());
    let is_swapped =
        call.call.get().collective == Collective::Alltoall && input.is_some() && places[0] == places[1];
    [(!is_swapped).then_some(input), Some(output)]
}
