//! Collectives among ranks that can map each other's device memory.
//!
//! Each device has one *worker*, its lowest rank, whose kernels read and write all ranks' buffers. Ranks that
//! share a device so leave everything to one of them, and ranks on separate devices each take a slice.

mod board;
mod courier;
mod exports;
mod imports;
mod launches;
mod moves;
pub mod on_stream;
mod setup;
mod watch;

pub use setup::{is_eligible, set_up};
pub use watch::ReplayWatch;

use super::call::{Buffer, DeviceCall, INPUT, OUTPUT};
use super::{blocked::BlockedQueue, turn::Turn};
use crate::{Device, Memory, Place};
use bytemuck::{Pod, Zeroable};
use ccl_core::{Collective, Result, error};
use courier::{Address, Courier};
use exports::{CHANGES_IN_A_CALL, Change, Exports, Mapped, Receipt};
use imports::{Imports, Incoming};
use moves::{Home, Member, Shape};
use parking_lot::Mutex;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// What a rank has for its input or its output.
#[derive(Clone, Copy)]
enum Offer {
    Empty,
    Buffer(Buffer),
    /// A buffer that is out of reach whatever its memory.
    Withheld,
}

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

impl Notice {
    fn out_of_reach(&self) -> [bool; 2] {
        self.buffers.map(|name| name.slot == OUT_OF_REACH)
    }

    fn is_all_in_reach(&self) -> bool {
        self.out_of_reach() == [false; 2]
    }
}

/// This rank's notice for one exchange.
struct Outgoing {
    number: u64,
    notice: Notice,
    descriptors: Vec<OwnedFd>,
}

pub struct Peers {
    device: Arc<dyn Device>,
    rank: usize,
    worker_of: Vec<usize>,
    /// The ranks whose addresses hold here too.
    is_borrowed: Vec<bool>,
    courier: Courier,
    addresses: Vec<Address>,
    exports: Mutex<Exports>,
    /// No driver is called under this lock, as the thread that opens stream blocks takes it.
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

    /// Names the buffers for the next exchange.
    fn prepare(&self, offers: [Offer; 2], factor: u64, for_ever: bool) -> Outgoing {
        let mut exports = self.exports.lock();
        let receipt = self.imports.lock().theirs;
        exports.advance(&*self.device, receipt);
        let mut is_settled = 1;
        let buffers = offers.map(|offer| match offer {
            Offer::Empty => Name { slot: PRIVATE, offset: 0 },
            Offer::Buffer(Buffer { place, .. }) if self.other_workers().next().is_none() => {
                Name { slot: PRIVATE, offset: place.address() }
            }
            Offer::Buffer(Buffer { place, allocation: Some(allocation) }) => {
                let mapped = exports.name(&*self.device, allocation, for_ever);
                is_settled &= u64::from(mapped != Mapped::NotYet);
                let slot = if let Mapped::InSlot(slot) = mapped { slot as u64 } else { OUT_OF_REACH };
                Name { slot, offset: place.address() - allocation.base }
            }
            Offer::Buffer(_) | Offer::Withheld => Name { slot: OUT_OF_REACH, offset: 0 },
        });
        let (changes, descriptors) = exports.announce();
        let notice = Notice { buffers, factor, is_settled, receipt, changes };
        Outgoing { number: exports.number, notice, descriptors }
    }

    /// Every rank's notice. Their changes are kept for [`apply`](Self::apply).
    async fn exchange(
        &self,
        turn: &Turn,
        Outgoing { number, mut notice, descriptors }: Outgoing,
    ) -> Result<Vec<Notice>> {
        notice.receipt = self.imports.lock().receipt();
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

    /// Exchanges notices until every buffer that can be mapped is. No kernel of ours is running.
    async fn settle(
        &self,
        turn: &Turn,
        offers: [Offer; 2],
        factor: u64,
        for_ever: bool,
    ) -> Result<Vec<Notice>> {
        loop {
            let notices = self.exchange(turn, self.prepare(offers, factor, for_ever)).await?;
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
        let member = |rank| {
            Ok(Member { homes: [home(rank, INPUT)?, home(rank, OUTPUT)?], factor: notices[rank].factor })
        };
        (0..self.size()).map(member).collect()
    }

    /// Runs a call whose ranks meet on the host. `false`, on all ranks, if some buffer is out of reach.
    pub async fn run(&self, turn: &Turn, call: &DeviceCall, blocked: &mut BlockedQueue) -> Result<bool> {
        let notices = self.settle(turn, offers(call), call.factor, false).await?;
        if !notices.iter().all(Notice::is_all_in_reach) {
            return Ok(false);
        }
        if self.is_worker() {
            let members = self.members(&notices, call.places())?;
            let commands =
                Shape::new(call, self.size(), usize::MAX).commands(&members, &self.worker_of, self.rank, 0);
            // SAFETY: every rank has checked its buffers and reached its stream block, where it stays until the gather.
            let ticket = unsafe { blocked.submit(&commands) }?;
            turn.poll(|| blocked.has_finished(ticket)).await?;
        }
        turn.barrier().await.map(|()| true)
    }
}

/// An alltoall in place would overwrite what others have yet to read, so its input is never used where it is.
fn offers(call: &DeviceCall) -> [Offer; 2] {
    let [input, output] = call.buffers.map(|buffer| buffer.map_or(Offer::Empty, Offer::Buffer));
    match (input, output) {
        (Offer::Buffer(from), Offer::Buffer(to))
            if call.collective() == Collective::Alltoall && from.place == to.place =>
        {
            [Offer::Withheld, output]
        }
        _ => [input, output],
    }
}
