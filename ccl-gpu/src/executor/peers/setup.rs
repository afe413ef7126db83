//! At a communicator's first collective on a device: who works, and whether peers' memory really works.

use super::courier::{Address, Courier, random};
use super::moves::Home;
use super::{Offer, Peers};
use crate::executor::call::{Buffer, INPUT};
use crate::executor::{blocked::Side, turn::Turn};
use crate::kernel::{Combine, Format, OPERANDS};
use crate::{Backend, Command, Device, MemoryKind, Place};
use bytemuck::{Pod, Zeroable};
use ccl_core::settings::DevicePath;
use ccl_core::{ErrorExt, Result, comm::Comm, error, fork::PerProcess, log};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};

/// On a stream, memory that others cannot reach, or not yet, passes through a buffer of this size.
pub const BOUNCE_BYTES: usize = 64 << 20;

/// The trial's pattern, and after it a place for each worker's kernel and for its copy engine to repeat it.
const PATTERN_WORDS: usize = 32;
const TRIAL_WORDS: usize = PATTERN_WORDS * (1 + 2 * OPERANDS);

/// What each rank says of itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    uuid: [u8; 16],
    backend: u64,
    process: u64,
    context: u64,
    address: Address,
}

/// Decided alike on all ranks, without a word between them.
pub fn is_eligible(comm: &Comm, device: &dyn Device) -> bool {
    let is_allowed = comm.settings.device_path != DevicePath::Staged;
    is_allowed && device.sharing().is_some() && comm.topology.is_one_host() && comm.size() <= OPERANDS
}

/// `None`, on all ranks, if the communicator has to stage.
pub async fn set_up(
    turn: &Turn,
    comm: &Comm,
    device: Arc<dyn Device>,
    side: &Mutex<Side>,
) -> Result<Option<Peers>> {
    // Process ids can be equal across containers.
    static PROCESS: PerProcess<OnceLock<Result<u64>>> = PerProcess::new();
    let (rank, courier, info) = (comm.rank, Courier::new()?, device.info());
    let (process, context) = (PROCESS.get().get_or_init(random).clone()?, device.context() as u64);
    let own =
        Card { uuid: info.uuid, backend: info.backend as u64, process, context, address: courier.address };
    let cards = turn.gather(own).await?;
    if let Some(other) = cards.iter().position(|card| card.backend != own.backend) {
        return Err(error!(Mismatch, "rank {rank} uses {}, but rank {other} another back end", info.backend)
            .blaming(other));
    }

    if info.backend == Backend::LevelZero {
        warn_of_twin(&cards, rank);
    }
    let slices = comm.settings.device_path == DevicePath::Slices;
    let shares =
        |a: usize, b: usize| a == b || !slices && cards[a].uuid == cards[b].uuid && cards[a].uuid != [0; 16];
    let worker_of: Vec<_> =
        (0..cards.len()).map(|rank| (0..rank).find(|&lower| shares(lower, rank)).unwrap_or(rank)).collect();
    let sharing = device.sharing().ok_or_else(|| error!(Unsupported, "{} shares no memory", info.backend))?;
    let unreached = cards.iter().position(|card| worker_of[rank] == rank && !sharing.reaches(card.uuid));
    if let Some((worker, other)) = first_objection(turn, unreached).await? {
        log!(
            Info,
            "rank {rank}: rank {worker}'s device has no access to rank {other}'s, so collectives are staged"
        );
        return Ok(None);
    }

    let is_borrowed = |card: &Card| {
        card.process == process && (card.context == context || sharing.borrow(card.context as usize))
    };
    let bytes = if device.streams().is_some() { BOUNCE_BYTES } else { 8 * TRIAL_WORDS };
    let bounce = device.allocate(MemoryKind::Device, bytes)?;
    let mut peers = Peers {
        rank,
        is_borrowed: cards.iter().map(|card| worker_of[rank] == rank && is_borrowed(card)).collect(),
        worker_of,
        courier,
        addresses: cards.iter().map(|card| card.address).collect(),
        exports: Mutex::default(),
        imports: Mutex::default(),
        bounces: vec![bounce.place(); cards.len()],
        bounce,
        device,
    };
    match peers.try_out(turn, side, bytes).await? {
        None => Ok(Some(peers)),
        Some(fault) => {
            log!(Info, "rank {rank}: {fault}, so collectives are staged");
            // Every mapping is closed before its memory is freed.
            peers.imports = Mutex::default();
            turn.barrier().await.map(|()| None)
        }
    }
}

fn warn_of_twin(cards: &[Card], rank: usize) {
    let is_twin = |card: &Card| (card.process, card.uuid) == (cards[rank].process, cards[rank].uuid);
    if let Some(twin) = cards[..rank].iter().position(is_twin) {
        log!(
            Warn,
            "ranks {twin} and {rank} are in one process and on one Intel GPU, where one's call can stop the \
             other's queue for ever: give each rank a process"
        );
    }
}

/// The lowest rank that has an objection, and the rank that it concerns.
async fn first_objection(turn: &Turn, objection: Option<usize>) -> Result<Option<(usize, usize)>> {
    let all = turn.gather(objection.map_or(0, |rank| rank as u32 + 1)).await?;
    Ok(all.iter().enumerate().find_map(|(rank, said)| Some((rank, said.checked_sub(1)? as usize))))
}

impl Peers {
    /// Maps the bounce buffers, and has each worker read and write each of them. Gives what went wrong.
    async fn try_out(&mut self, turn: &Turn, side: &Mutex<Side>, bytes: usize) -> Result<Option<String>> {
        let (own, seed) = (self.bounce.place(), random()?);
        let mut words = [0; TRIAL_WORDS];
        (1..).zip(&mut words[..PATTERN_WORDS]).for_each(|(index, word)| *word = seed.wrapping_mul(index) | 1);
        let (pattern, pinned) = (words, self.device.allocate(MemoryKind::Pinned, 8 * TRIAL_WORDS)?);
        let on_host = pinned.place().address() as *mut [u64; TRIAL_WORDS];
        // SAFETY: both are our own memory of that size.
        unsafe {
            on_host.write_unaligned(pattern);
            side.lock().run(&[Command::Copy { from: pinned.place(), to: own, bytes: 8 * TRIAL_WORDS }])?;
        }
        let buffer = Buffer { place: own, allocation: self.device.locate(own, bytes)? };
        let notices = self.settle(turn, [Offer::Buffer(buffer), Offer::Empty], 0, true).await?;
        if let Some(rank) = notices.iter().position(|notice| !notice.is_all_in_reach()) {
            return Ok(Some(format!("rank {rank}'s device memory cannot be mapped by its peers")));
        }

        let repeats = |worker: usize| [1, 2].map(|which| (2 * worker + which) * PATTERN_WORDS);
        if self.is_worker() {
            let place_of = |home| match home {
                Home::Own(place) | Home::Bounced(place) => place,
            };
            self.bounces = self
                .members(&notices, [own; 2])?
                .iter()
                .map(|member| place_of(member.homes[INPUT]))
                .collect();
            let repeat = |&from: &Place| {
                let ([by_kernel, to], bytes) =
                    (repeats(self.rank).map(|word| from.at(8 * word)), 8 * PATTERN_WORDS);
                [Command::Combine(Combine::copy(from, by_kernel, bytes)), Command::Copy { from, to, bytes }]
            };
            self.device.prepare(Format::Bytes)?;
            // SAFETY: each rank keeps its buffer until the trial is over. A failure shows in what it finds there.
            let _ = unsafe { side.lock().run(&self.bounces.iter().flat_map(repeat).collect::<Vec<_>>()) };
        }
        turn.barrier().await?;
        // SAFETY: both are our own memory of that size.
        let found = unsafe {
            side.lock().run(&[Command::Copy { from: own, to: pinned.place(), bytes: 8 * TRIAL_WORDS }])?;
            on_host.read_unaligned()
        };
        let is_right = |word: usize| found[word..][..PATTERN_WORDS] == pattern[..PATTERN_WORDS];
        let wrong = self.other_workers().find(|&worker| !repeats(worker).into_iter().all(is_right));
        let objection = first_objection(turn, wrong).await?;
        Ok(objection.map(|(rank, worker)| {
            format!("rank {worker}'s access to rank {rank}'s device memory gave wrong data")
        }))
    }
}
