//! Collectives among processes that share one GPU.
//!
//! They take turns on it, and a turn of each costs about 290 µs, even for a copy. So rank 0, the leader, runs all
//! ranks' plans in one kernel, on their own buffers. A follower's stream only says where its buffers are and waits,
//! which takes no turn. A buffer that the leader has not mapped passes through a bounce buffer, in rounds; since no
//! rank knows whether another needs that, every large call goes in those rounds.

mod imports;
mod recovery;
mod rounds;

use super::control::{SharedPage, Status, Word};
use super::handshake::{DescriptorOffer, MAX_MAPPING_ATTEMPTS, MemoryOffer, Pending, Setup, join_all, swap};
use super::prepared::Prepared;
use super::runtime::Runtime;
use crate::executor::call::{DeviceCall, INPUT, OUTPUT};
use crate::program::{Launch, MAX_BLOCKS, flags};
use crate::streams::{RELEASED, StreamOp};
use crate::{KernelDevice, Memory, MemoryKind, Place, RawQueue, Streams};
use bytemuck::{Pod, Zeroable};
use ccl_core::comm::Comm;
use ccl_core::sync::Mutex;
use ccl_core::{Collective, Error, ErrorExt, Result, error, thread};
use ccl_transport::shm::memory_file;
use imports::{Exports, Imports};
use recovery::Recovery;
use rounds::{BOUNCE_BYTES, Rounds};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

/// Each rank's words in the shared page, as in the kernel. `BUSY` counts only among the leader's.
const FLAG_WORDS: usize = 8;
const READY: usize = 0;
const DONE: usize = 1;
const BUSY: usize = 2;

/// A follower's entry says where its buffers are, and which call it is in. It lies behind its bounce buffer.
const ENTRY_BYTES: usize = 32;
const ENTRY_STAMP: usize = 16;
const IS_BOUNCED: u64 = 1 << 62;

/// How often the service threads look for freed memory and for failed calls, and how soon after ending one.
const TICK: Duration = Duration::from_millis(25);
const TICK_AFTER_FAILURE: Duration = Duration::from_millis(1);

/// The leader's blocks wait for nothing, so it takes more than run at once, and fast multiprocessors take more of them.
const WAVES: usize = 7;
const LEADER_THREADS: usize = 256;

fn entry_of(bounce: &dyn Memory) -> Place {
    bounce.place().at(BOUNCE_BYTES)
}

/// Decided alike on all ranks. The others need each rank's counts or factor.
pub fn takes(call: &DeviceCall) -> bool {
    !matches!(call.collective(), Collective::Allgatherv | Collective::Alltoallv) && !call.arithmetic.scales()
}

enum Role {
    Leader {
        imports: Mutex<Imports>,
        bounces: Vec<Box<dyn Memory>>,
        /// For an alltoall in place.
        own_bounce: OnceLock<Result<Box<dyn Memory>>>,
    },
    Follower {
        exports: Mutex<Exports>,
        recovery: Recovery,
        bounce: Box<dyn Memory>,
        bounce_at_leader: u64,
        /// Freeing these now could wait for the calls of other communicators.
        _refused: Vec<Box<dyn Memory>>,
    },
}

pub struct SharedGpu {
    comm: Arc<Comm>,
    role: Role,
    page: SharedPage,
    streams: Arc<dyn Streams>,
    device: Arc<dyn KernelDevice>,
}

/// Keeps threads running that make the driver calls for which no caller may come. One closes mappings. A follower has
/// another to end failed calls, since the first may be stuck in the driver for as long as the stream waits.
pub struct SharedGpuService {
    shared_gpu: Arc<SharedGpu>,
    /// One for each thread, which keeps it locked while it uses the rest.
    stops: Vec<Arc<Mutex<bool>>>,
}

impl SharedGpuService {
    /// `tick` gives the time to the next.
    fn spawn(&mut self, name: &str, tick: fn(&SharedGpu) -> Duration) -> Result<()> {
        let (shared_gpu, is_stopped) = (Arc::downgrade(&self.shared_gpu), Arc::new(Mutex::new(false)));
        self.stops.push(is_stopped.clone());
        thread::spawn(name, move || {
            loop {
                let is_stopped = is_stopped.lock();
                let pause = if *is_stopped { None } else { shared_gpu.upgrade().map(|gpu| tick(&gpu)) };
                drop(is_stopped);
                let Some(pause) = pause else { return };
                std::thread::sleep(pause);
            }
        })
    }
}

impl std::ops::Deref for SharedGpuService {
    type Target = Arc<SharedGpu>;

    fn deref(&self) -> &Arc<SharedGpu> {
        &self.shared_gpu
    }
}

impl Drop for SharedGpuService {
    fn drop(&mut self) {
        self.stops.iter().for_each(|is_stopped| *is_stopped.lock() = true);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// A follower's bounce buffer.
    memory: MemoryOffer,
    page: DescriptorOffer,
}

fn missing(what: &str) -> Error {
    error!(Device, "a rank that shares this GPU has sent no {what}")
}

/// What [`SharedGpu::submit`] needs of a job.
#[derive(Clone, Copy)]
pub struct SharedCall<'a> {
    pub status: &'a Status,
    pub number: u64,
    pub digest: u64,
    pub prepared: &'a Prepared,
}

/// The leader's answer in place of an address, which asks for another bounce buffer.
const NOT_MAPPED: u64 = 0;

/// The leader gives a follower the `page` of flags, and maps its bounce buffer.
async fn map_bounce(
    comm: &Setup,
    device: &dyn KernelDevice,
    page: &OwnedFd,
    rank: usize,
) -> Result<Box<dyn Memory>> {
    let mut attempt = 1;
    loop {
        let mut open_offers = Vec::new();
        let page = page.try_clone().map_err(Error::system("share memory for flags"))?;
        let offer =
            Offer { memory: Zeroable::zeroed(), page: DescriptorOffer::new(page, rank, &mut open_offers)? };
        match swap(comm, rank, offer).await?.memory.import(comm, rank, device) {
            Err(_) if attempt < MAX_MAPPING_ATTEMPTS => swap(comm, rank, NOT_MAPPED).await?,
            imported => {
                let bounce = imported?.ok_or_else(|| missing("bounce buffer"))?;
                return swap(comm, rank, bounce.place().address()).await.map(|_| bounce);
            }
        };
        attempt += 1;
    }
}

impl SharedGpu {
    pub async fn set_up(
        comm: &Setup,
        runtime: &Runtime,
        statuses: &[Arc<Status>; 2],
    ) -> Result<SharedGpuService> {
        let (device, streams) = (&runtime.device, runtime.streams.clone().ok_or_else(|| missing("stream"))?);
        let pinned_bytes = (8 * FLAG_WORDS * comm.size()).next_multiple_of(4096);
        let page_bytes = pinned_bytes + 8 * imports::TABLE_WORDS * comm.size();
        let (role, file) = if comm.rank == 0 {
            let file = memory_file(page_bytes)?;
            let meet = |rank| -> Pending<Result<_>> { Box::pin(map_bounce(comm, &**device, &file, rank)) };
            let bounces =
                join_all((1..comm.size()).map(meet).collect()).await.into_iter().collect::<Result<_>>()?;
            (Role::Leader { imports: Mutex::default(), bounces, own_bounce: OnceLock::new() }, file)
        } else {
            let mut refused = Vec::new();
            loop {
                let (bytes, mut open_offers) = (BOUNCE_BYTES + ENTRY_BYTES, Vec::new());
                let bounce = device.allocate(MemoryKind::PeerWritable, bytes)?;
                runtime.clear(entry_of(&*bounce), ENTRY_BYTES)?;
                let memory =
                    MemoryOffer::new(&**device, bounce.place().address(), bytes, 0, &mut open_offers)?;
                let offer = swap(comm, 0, Offer { memory, page: Zeroable::zeroed() }).await?;
                let file = offer.page.fetch(comm, 0)?.ok_or_else(|| missing("flags"))?;
                let bounce_at_leader = swap(comm, 0, NOT_MAPPED).await?;
                if bounce_at_leader != NOT_MAPPED {
                    let (exports, recovery) = (Mutex::default(), Recovery::new(statuses.clone()));
                    break (
                        Role::Follower { exports, recovery, bounce, bounce_at_leader, _refused: refused },
                        file,
                    );
                }
                refused.push(bounce);
            }
        };
        let page = SharedPage::map(&*streams, &file, page_bytes, pinned_bytes)?;
        let shared_gpu =
            Arc::new(Self { comm: Arc::clone(comm), role, page, streams, device: device.clone() });
        let mut service = SharedGpuService { shared_gpu, stops: Vec::new() };
        service.spawn("ccl-mappings", Self::update_mappings)?;
        if comm.rank != 0 {
            service.spawn("ccl-recovery", Self::end_failed_calls)?;
        }
        Ok(service)
    }

    fn flag(&self, rank: usize, flag: usize) -> &AtomicU64 {
        &self.page.words()[rank * FLAG_WORDS + flag]
    }

    fn flag_address(&self, rank: usize, flag: usize) -> u64 {
        self.page.address(rank * FLAG_WORDS + flag)
    }

    /// A rank's table of the allocations that it wants mapped.
    fn table(&self, rank: usize) -> &[AtomicU64] {
        let words = self.page.words();
        &words[words.len() - (rank + 1) * imports::TABLE_WORDS..][..imports::TABLE_WORDS]
    }

    /// The round that a follower's stream has come to, if it waits there for the leader.
    fn waiting_round(&self, rank: usize) -> Option<u32> {
        let [ready, done] = [READY, DONE].map(|flag| self.flag(rank, flag).load(Acquire) as u32);
        (ready > done).then_some(ready)
    }

    /// The rank that a call which has not ended waits for.
    pub fn awaited(&self) -> Option<usize> {
        match self.comm.rank {
            0 => {
                let absent = (1..self.comm.size()).find(|&rank| self.waiting_round(rank).is_none());
                absent.filter(|_| self.flag(0, BUSY).load(Acquire) == 0)
            }
            rank => self.waiting_round(rank).map(|_| 0),
        }
    }

    /// After a failure, lets the leader's stream come to its kernels, which then find that a rank is missing.
    pub fn cancel(&self) {
        if self.comm.rank == 0 {
            (1..self.comm.size()).for_each(|rank| _ = self.flag(rank, READY).fetch_or(RELEASED, SeqCst));
        }
    }

    pub fn prepare(&self, runtime: &Runtime, call: &DeviceCall) -> Result<Prepared> {
        let rounds = Rounds::new(call, self.comm.size());
        let mut prepared = Prepared { algorithm: "shared_device", ..Prepared::default() };
        let blocks = (WAVES * self.device.resident_blocks()).min(MAX_BLOCKS);
        for (mut program, traffic) in rounds.programs(&self.comm, call, blocks)? {
            if let Role::Leader { bounces, .. } = &self.role {
                let entries = bounces.iter().map(|bounce| entry_of(&**bounce).address());
                program.entries = [0].into_iter().chain(entries).collect();
            }
            prepared.programs.push(runtime.load(&program)?);
            prepared.traffic = traffic;
        }
        Ok(prepared)
    }

    /// `graph` tells whether a captured call's graph lives.
    ///
    /// # Safety
    /// The device owns the call's queue, and the call's buffers stay valid until it has run.
    pub unsafe fn submit(
        &self,
        runtime: &Runtime,
        call: &DeviceCall,
        job: SharedCall,
        launch: Launch,
        graph: Option<Weak<()>>,
    ) -> Result<()> {
        let (_, stream) = runtime.stream(&call.queue).ok_or_else(|| missing("stream"))?;
        let replaying = |value| {
            graph.as_ref().map(|_| StreamOp::Write { word: job.status.address(Word::Replaying), value })
        };
        let mut operations = Vec::from_iter(replaying(job.number));
        // SAFETY: by the caller's promise; the job keeps our own memory.
        unsafe {
            match &self.role {
                Role::Leader { imports, .. } => {
                    imports.lock().apply(self);
                    self.lead(runtime, call, job, launch, stream, &mut operations)?;
                    operations.extend(replaying(0));
                }
                Role::Follower { recovery, .. } => {
                    let bounced_bytes = self.follow(call, job.digest, graph.is_some(), &mut operations);
                    operations.extend(replaying(0));
                    let replayed = StreamOp::Write { word: job.status.address(Word::Replayed), value: 1 };
                    operations.extend(graph.as_ref().map(|_| replayed));
                    operations.push(StreamOp::Write {
                        word: job.status.address(Word::Finished),
                        value: job.number,
                    });
                    let holds = launch.arguments.flags & flags::HOLDS != 0;
                    recovery.note(
                        job.number,
                        call,
                        Rounds::new(call, self.comm.size()).count,
                        bounced_bytes,
                        holds,
                        graph,
                    );
                }
            }
            self.streams.enqueue(stream, &operations)
        }
    }

    unsafe fn lead(
        &self,
        runtime: &Runtime,
        call: &DeviceCall,
        job: SharedCall,
        first: Launch,
        stream: RawQueue,
        operations: &mut Vec<StreamOp>,
    ) -> Result<()> {
        let rounds = Rounds::new(call, self.comm.size());
        let bounce = match &self.role {
            Role::Leader { own_bounce, .. } if rounds.must_bounce_input(call) => {
                let bounce =
                    own_bounce.get_or_init(|| self.device.allocate(MemoryKind::Device, BOUNCE_BYTES));
                Some(bounce.as_ref().map_err(Clone::clone)?.place().address())
            }
            _ => None,
        };
        for round in 0..rounds.count {
            let is_last = round + 1 == rounds.count;
            let program = &job.prepared.programs[if is_last { job.prepared.programs.len() - 1 } else { 0 }];
            let mut launch = runtime.launch_of(program, call.arithmetic, job.status, job.number);
            launch.threads = launch.threads.min(LEADER_THREADS);
            let arguments = &mut launch.arguments;
            arguments.input = bounce.map_or(first.arguments.input, |bounce| bounce | IS_BOUNCED);
            arguments.output = first.arguments.output;
            arguments.digest = job.digest;
            arguments.flags = first.arguments.flags | if is_last { 0 } else { flags::CONTINUES };
            arguments.rank_flags = self.flag_address(0, 0);
            arguments.ranks = self.comm.size() as u64;
            arguments.round = round as u64;
            arguments.round_offset = rounds.offset(round) as u64;
            if let Some(bounce) = bounce {
                operations.extend(rounds.bounces(INPUT, first.arguments.input, bounce, round));
            }
            let ready =
                |rank| StreamOp::Wait { word: self.flag_address(rank, READY), value: round as u64 + 1 };
            operations.extend((1..self.comm.size()).map(ready));
            operations.push(StreamOp::WriteLow { word: self.flag_address(0, BUSY), value: 1 });
            // SAFETY: promised to `submit`.
            unsafe {
                self.streams.enqueue(stream, &std::mem::take(operations))?;
                self.device.launch(stream, &launch)?;
            }
        }
        Ok(())
    }

    /// Adds a follower's part of a call. Gives the bytes of the bounce buffer that may end up in its output.
    fn follow(
        &self,
        call: &DeviceCall,
        digest: u64,
        is_captured: bool,
        operations: &mut Vec<StreamOp>,
    ) -> usize {
        let Role::Follower { exports, bounce, bounce_at_leader, .. } = &self.role else { return 0 };
        let entry = entry_of(&**bounce);
        let (rank, rounds, bounce) =
            (self.comm.rank, Rounds::new(call, self.comm.size()), bounce.place().address());
        // `None` for a buffer that is bounced. An empty one is never used.
        let at_leader = [INPUT, OUTPUT].map(|which| match call.buffers[which] {
            Some(_) if which == INPUT && rounds.must_bounce_input(call) => None,
            Some(buffer) => exports.lock().address_at_leader(self, buffer, is_captured),
            None => Some(0),
        });
        for (which, address) in at_leader.iter().enumerate() {
            let value = address.unwrap_or(bounce_at_leader | IS_BOUNCED);
            operations.push(StreamOp::Write { word: entry.at(8 * which).address(), value });
        }
        operations.push(StreamOp::Write { word: entry.at(ENTRY_STAMP).address(), value: digest });

        let (ready, done) = (self.flag_address(rank, READY), self.flag_address(rank, DONE));
        // A rank that bounces nothing is ready for all rounds at once, and waits only for the last.
        let first = if at_leader.contains(&None) { 0 } else { rounds.count - 1 };
        for round in first..rounds.count {
            let bounces = |which: usize| {
                let own = call.places()[which].address();
                at_leader[which]
                    .is_none()
                    .then(|| rounds.bounces(which, own, bounce, round))
                    .into_iter()
                    .flatten()
            };
            operations.extend(bounces(INPUT));
            operations.push(StreamOp::WriteLow { word: ready, value: round as u32 + 1 });
            operations.push(StreamOp::Wait { word: done, value: round as u64 + 1 });
            operations.extend(bounces(OUTPUT));
        }
        operations.push(StreamOp::WriteLow { word: done, value: 0 });
        if at_leader[OUTPUT].is_none() { rounds.bounced_bytes() } else { 0 }
    }

    fn update_mappings(&self) -> Duration {
        match &self.role {
            Role::Leader { imports, .. } => imports.lock().apply(self),
            Role::Follower { exports, .. } => exports.lock().prune(self),
        }
        TICK
    }

    fn end_failed_calls(&self) -> Duration {
        match &self.role {
            Role::Follower { recovery, bounce, .. }
                if recovery.is_due() && recovery.advance(self, &**bounce) =>
            {
                TICK_AFTER_FAILURE
            }
            _ => TICK,
        }
    }
}
