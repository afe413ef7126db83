//! The FIFOs between two ranks of a host. Each has a receive buffer in its own device memory, which the other maps once
//! and writes. If that cannot be done, or does not work, the two go through the proxy.

use super::control::{Doorbells, Lane};
use super::handshake::{DescriptorOffer, MAX_MAPPING_ATTEMPTS, MemoryOffer, Setup, swap};
use super::order::Order;
use super::runtime::{Runtime, random};
use crate::kernel::Combine;
use crate::program::{FIFO_BYTES, Fifo, FifoKind, PACKET_SLOT_BYTES, PACKET_SLOTS, SLOTS};
use crate::{Backend, Memory, MemoryKind};
use bytemuck::{Pod, Zeroable};
use ccl_core::settings::DevicePath;
use ccl_core::sync::Mutex;
use ccl_core::{Error, ErrorExt, Result, comm::Comm, fork::PerProcess, log};
use ccl_transport::shm::DescriptorServer;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

/// Blocks that a call takes from the rest of the caller's work.
pub const MAX_CHANNELS: usize = 32;
/// A process that has the whole GPU for its turn may use more.
const MAX_TIME_SLICED_CHANNELS: usize = 64;

/// For all peers together, until slots would become too small. Long slots save signals.
const ALL_RECEIVE_BUFFERS_BYTES: usize = 128 << 20;
const MIN_SLOT_BYTES: usize = 8 << 10;

/// Each round writes other values to the same place, so a stale cache shows.
const TRIAL_ROUNDS: usize = 3;
const TRIAL_WORDS: usize = 512;

/// What a rank says of its device.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceCard {
    pub uuid: [u8; 16],
    /// Random, as process ids can be equal across containers.
    pub process: u64,
    backend: u64,
    context: u64,
    resident_blocks: u64,
}

impl DeviceCard {
    pub fn own(runtime: &Runtime) -> Result<Self> {
        let device = &runtime.device;
        Ok(Self {
            uuid: device.info().uuid,
            process: DescriptorServer::get()?.address.nonce,
            backend: device.info().backend as u64,
            context: device.context() as u64,
            resident_blocks: device.resident_blocks() as u64,
        })
    }

    fn shares_gpu_with(&self, other: &Self) -> bool {
        self.uuid == other.uuid && self.uuid != [0; 16]
    }

    /// Whether the two take turns on one GPU, with streams that can wait meanwhile.
    pub fn is_time_sliced_with(&self, other: &Self, comm: &Comm) -> bool {
        self.shares_gpu_with(other)
            && self.process != other.process
            && self.backend == Backend::Cuda as u64
            && comm.settings.device_path != DevicePath::Slices
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SharingOffer {
    /// In the owner's process; 0 if it has none.
    address: u64,
    memory: MemoryOffer,
}

/// Why two ranks go through the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    WrongData = 1,
    Unmappable,
    NoPeerAccess,
}

impl Obstacle {
    pub fn from_code(code: u64) -> Option<Self> {
        [Self::WrongData, Self::Unmappable, Self::NoPeerAccess].into_iter().find(|&it| it as u64 == code)
    }

    pub fn warn(self, rank: usize, peer: usize) {
        let cause = match self {
            Self::WrongData => "writes from one's device to the other's gave wrong data",
            Self::Unmappable => "one cannot map the other's device memory",
            Self::NoPeerAccess => "their devices have no access to each other",
        };
        log!(
            Warn,
            "data between ranks {rank} and {peer} is staged through host memory, which is slow: {cause}"
        );
    }
}

/// A receive buffer is both lanes' FIFO ends, the slots for packets, and then both lanes' slots.
pub struct Link {
    pub channels: usize,
    pub slot_bytes: usize,
    /// Dropped first, as a mapping should be closed before its memory is freed.
    theirs: Arc<dyn Memory>,
    own: Arc<dyn Memory>,
    /// Freeing these now could wait for the calls of other communicators.
    _refused: Vec<Arc<dyn Memory>>,
    doorbells: Option<Doorbells>,
}

impl Link {
    /// The bytes before the lanes' slots. They start as zeros.
    fn header_bytes(channels: usize) -> usize {
        2 * channels * FIFO_BYTES + PACKET_SLOTS * PACKET_SLOT_BYTES
    }

    /// The first channel of the collectives' FIFO, with the slots for packets in place of its own.
    pub fn packet_fifo(&self, sends: bool, name: usize) -> Fifo {
        let receive_buffer = if sends { &self.theirs } else { &self.own };
        let slots = receive_buffer.place().at(2 * self.channels * FIFO_BYTES).address();
        Fifo { slots, slot_bytes: PACKET_SLOT_BYTES, ..self.fifo(Lane::Collectives, sends, name, false) }
    }

    /// `rings` if the peer's stream may be waiting for its doorbell.
    pub fn fifo(&self, lane: Lane, sends: bool, name: usize, rings: bool) -> Fifo {
        let end = |receive_buffer: &Arc<dyn Memory>| {
            receive_buffer.place().at(lane as usize * self.channels * FIFO_BYTES).address()
        };
        let slots =
            Self::header_bytes(self.channels) + lane as usize * self.channels * SLOTS * self.slot_bytes;
        Fifo {
            own: end(&self.own),
            theirs: end(&self.theirs),
            slots: if sends { &self.theirs } else { &self.own }.place().at(slots).address(),
            slot_bytes: self.slot_bytes,
            kind: FifoKind::Queue,
            name,
            doorbells: self
                .doorbells
                .as_ref()
                .filter(|_| rings)
                .map_or(0, |doorbells| doorbells.address(lane)),
        }
    }
}

pub struct Connection {
    pub route: Result<Link, Obstacle>,
    /// The peer's.
    pub card: DeviceCard,
    pub is_time_sliced: bool,
    /// For receives from the peer, and for sends to it.
    pub orders: [Mutex<Order>; 2],
}

/// Receive buffers and windows by address, for ranks of this process to keep alive while they use them.
static RECEIVE_BUFFERS: PerProcess<Mutex<HashMap<u64, Weak<dyn Memory>>>> = PerProcess::new();

/// Both ranks work this out alike.
fn geometry(comm: &Comm, own: &DeviceCard, theirs: &DeviceCard) -> (usize, usize) {
    let ranks = comm.topology.neighbours(comm.rank).len();
    let max_channels =
        if own.is_time_sliced_with(theirs, comm) { MAX_TIME_SLICED_CHANNELS } else { MAX_CHANNELS };
    // Threads that share a GPU run their kernels at once, and a block that finds no room would be waited for.
    let sharers = if own.shares_gpu_with(theirs) && own.process == theirs.process { ranks } else { 1 };
    let channels =
        (own.resident_blocks.min(theirs.resident_blocks) as usize / sharers).clamp(1, max_channels);
    let slot_bytes = ALL_RECEIVE_BUFFERS_BYTES / (ranks - 1) / (2 * max_channels * SLOTS);
    (channels, MIN_SLOT_BYTES.max(1 << slot_bytes.max(1).ilog2()))
}

/// The obstacle that either rank has met.
async fn agree(comm: &Setup, peer: usize, obstacle: Option<Obstacle>) -> Result<Option<Obstacle>> {
    let theirs = swap(comm, peer, obstacle.map_or(0, |obstacle| obstacle as u64)).await?;
    Ok(obstacle.max(Obstacle::from_code(theirs)))
}

/// Waits until `peer` connects too.
pub async fn connect(comm: &Setup, runtime: &Runtime, peer: usize) -> Result<Connection> {
    let own = DeviceCard::own(runtime)?;
    let theirs = swap(comm, peer, own).await?;
    let is_twin = own.shares_gpu_with(&theirs) && own.process == theirs.process;
    if is_twin && runtime.streams.is_none() && comm.rank < peer {
        log!(
            Warn,
            "ranks {} and {peer} are in one process and on one Intel GPU, where one's call can stop the other's \
             queue for ever: give each rank a process",
            comm.rank
        );
    }
    let is_in_reach = own.backend == theirs.backend && runtime.device.may_reach(theirs.uuid);
    let obstacle = (!is_in_reach).then_some(Obstacle::NoPeerAccess);
    let route = match agree(comm, peer, obstacle).await? {
        Some(obstacle) => Err(obstacle),
        None => link(comm, runtime, peer, &own, &theirs).await?,
    };
    Ok(Connection {
        route,
        card: theirs,
        is_time_sliced: own.is_time_sliced_with(&theirs, comm),
        orders: Default::default(),
    })
}

/// Offers `own` to the peer, and maps what that offers. `None` on both ranks if either cannot.
pub async fn share(
    comm: &Setup,
    runtime: &Runtime,
    peer: usize,
    their_card: &DeviceCard,
    own: &Arc<dyn Memory>,
    bytes: usize,
) -> Result<Option<Arc<dyn Memory>>> {
    let (own_card, mut open_offers) = (DeviceCard::own(runtime)?, Vec::new());
    let is_in_process = own_card.process == their_card.process;
    let is_in_context = is_in_process && own_card.context == their_card.context;
    let mut offer = SharingOffer { address: own.place().address(), memory: Zeroable::zeroed() };
    let explain = |error: &Error| log!(Info, "rank {}: {error}", comm.rank);
    if is_in_process {
        let mut receive_buffers = RECEIVE_BUFFERS.get().lock();
        receive_buffers.retain(|_, receive_buffer| receive_buffer.strong_count() > 0);
        receive_buffers.insert(offer.address, Arc::downgrade(own));
    }
    if !is_in_context {
        let exported = MemoryOffer::new(&*runtime.device, offer.address, bytes, peer, &mut open_offers);
        offer.memory = exported.inspect_err(explain).unwrap_or(offer.memory);
    }
    let offer = swap(comm, peer, offer).await?;
    let theirs = if is_in_context || is_in_process && runtime.device.borrow(their_card.context as usize) {
        RECEIVE_BUFFERS.get().lock().get(&offer.address).and_then(Weak::upgrade)
    } else {
        offer.memory.import(comm, peer, &*runtime.device).inspect_err(explain).ok().flatten().map(Arc::from)
    };
    let obstacle = agree(comm, peer, theirs.is_none().then_some(Obstacle::Unmappable)).await?;
    Ok(theirs.filter(|_| obstacle.is_none()))
}

async fn link(
    comm: &Setup,
    runtime: &Runtime,
    peer: usize,
    own_card: &DeviceCard,
    their_card: &DeviceCard,
) -> Result<Result<Link, Obstacle>> {
    let (channels, slot_bytes) = geometry(comm, own_card, their_card);
    let bytes = Link::header_bytes(channels) + 2 * channels * SLOTS * slot_bytes;
    let mut open_offers = Vec::new();
    let doorbells = match runtime.streams.as_ref().filter(|_| own_card.process != their_card.process) {
        Some(streams) => {
            let file = runtime
                .control
                .doorbells(&**streams)?
                .1
                .try_clone()
                .map_err(Error::system("share doorbells"))?;
            DescriptorOffer::new(file, peer, &mut open_offers)?
        }
        None => Zeroable::zeroed(),
    };
    let doorbells = match (&runtime.streams, swap(comm, peer, doorbells).await?.fetch(comm, peer)?) {
        (Some(streams), Some(file)) => Some(Doorbells::map(&**streams, &file)?),
        _ => None,
    };
    let mut refused = Vec::new();
    let (own, theirs) = loop {
        let own = Arc::<dyn Memory>::from(runtime.device.allocate(MemoryKind::PeerWritable, bytes)?);
        runtime.clear(own.place(), Link::header_bytes(channels))?;
        match share(comm, runtime, peer, their_card, &own, bytes).await? {
            None if refused.len() + 1 < MAX_MAPPING_ATTEMPTS => refused.push(own),
            theirs => break (own, theirs),
        }
    };
    let link = theirs.map(|theirs| Link {
        channels,
        slot_bytes,
        theirs,
        own: own.clone(),
        _refused: refused.clone(),
        doorbells,
    });
    let mut obstacle = None;
    if let Some(link) = link.as_ref().filter(|_| !own_card.shares_gpu_with(their_card)) {
        obstacle = try_out(comm, runtime, peer, link).await?;
    }
    match (link, obstacle) {
        (Some(link), None) => Ok(Ok(link)),
        (link, obstacle) => {
            // Both mappings are closed before either receive buffer is freed.
            drop(link);
            agree(comm, peer, None).await?;
            Ok(Err(obstacle.unwrap_or(Obstacle::Unmappable)))
        }
    }
}

/// Drivers report peer access that does not work. So each rank's kernel writes to the other's receive buffer, and reads
/// its own.
async fn try_out(comm: &Setup, runtime: &Runtime, peer: usize, link: &Link) -> Result<Option<Obstacle>> {
    let pattern = |seed: u64| -> [u64; TRIAL_WORDS] {
        std::array::from_fn(|index| seed.wrapping_mul(index as u64 + 1))
    };
    let [receive_buffer, peer_buffer] =
        [&link.own, &link.theirs].map(|memory| memory.place().at(Link::header_bytes(link.channels)));
    let staging = runtime.staging.place();
    let on_host = staging.address() as *mut [u64; TRIAL_WORDS];
    for _ in 0..TRIAL_ROUNDS {
        let seed = random()? | 1;
        // SAFETY: the staging memory and a slot are larger than the pattern, and nothing else uses them meanwhile.
        // If the write fails, the peer finds that out.
        let _ = unsafe {
            on_host.write_volatile(pattern(seed));
            runtime.combine(&Combine::copy(staging, peer_buffer, 8 * TRIAL_WORDS))
        };
        let their_seed = swap(comm, peer, seed).await?;
        // SAFETY: as above.
        let found = unsafe {
            runtime.combine(&Combine::copy(receive_buffer, staging, 8 * TRIAL_WORDS))?;
            on_host.read_volatile()
        };
        let obstacle =
            agree(comm, peer, (found != pattern(their_seed)).then_some(Obstacle::WrongData)).await?;
        if obstacle.is_some() {
            return Ok(obstacle);
        }
    }
    Ok(None)
}
