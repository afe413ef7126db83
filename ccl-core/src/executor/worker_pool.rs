//! Shares a step's copying and reducing among the rank's spare cores.
//!
//! A step takes microseconds, too short to wake a thread for. So workers from a rayon pool stay on a board
//! while steps keep coming, and claim shares of each. The caller claims too, and never waits for one to wake.

use super::work::Work;
use crate::{Error, Result, kernel::Source, log, sync::lock, thread};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// How long a worker stays on a board that has no work.
const LINGER: Duration = Duration::from_micros(200);

/// Shares start on multiples of this many elements, so that no two write to one cache line.
const GRAIN: usize = 64;

/// A rank's workers. Their threads start at the first large call.
pub struct WorkerPool {
    helpers: usize,
    cpus: Vec<usize>,
    pool: OnceLock<Option<rayon::ThreadPool>>,
}

impl WorkerPool {
    /// `workers` includes the caller. The others are pinned to `cpus` in turn, if there are any.
    pub fn new(workers: usize, cpus: Vec<usize>) -> Option<Arc<Self>> {
        (workers > 1).then(|| Arc::new(Self { helpers: workers - 1, cpus, pool: OnceLock::new() }))
    }

    fn pool(&self) -> Option<&rayon::ThreadPool> {
        let start = || {
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.helpers).spawn_handler(|worker| {
                let cpu = self.cpus.iter().cycle().nth(worker.index()).copied();
                thread::spawn("ccl-worker", move || {
                    if let Some(Err(cause)) = cpu.map(thread::pin) {
                        log!(Warn, "CCL_WORKER_AFFINITY: {cause}");
                    }
                    worker.run();
                })
                .map_err(std::io::Error::other)
            });
            builder.build().inspect_err(|cause| log!(Warn, "large calls run without workers: {cause}")).ok()
        };
        self.pool.get_or_init(start).as_ref()
    }
}

#[derive(Default)]
struct Board {
    /// Shares nobody has claimed. A claim keeps `work` and `shares` valid until it lowers `unfinished`.
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    shares: AtomicUsize,
    work: AtomicPtr<()>,
    present: AtomicUsize,
    failure: Mutex<Option<Error>>,
}

type Addresses = (Vec<Source>, Vec<*mut u8>);

impl Board {
    fn take_share(&self, (sources, destinations): &mut Addresses) -> bool {
        let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) else {
            return false;
        };
        // SAFETY: `share` does not return, and so keeps the work alive, until this claim is finished.
        let work = unsafe { &*self.work.load(Relaxed).cast::<Work>() };
        let each = work.count.div_ceil(self.shares.load(Relaxed)).next_multiple_of(GRAIN);
        let part = ((left - 1) * each).min(work.count)..(left * each).min(work.count);
        // SAFETY: `share`'s caller vouches for the operands, and shares do not overlap.
        if let Err(error) = unsafe { work.run_part(part, sources, destinations) } {
            *lock(&self.failure) = Some(error);
        }
        self.unfinished.fetch_sub(1, Release);
        true
    }

    fn attend(&self) {
        let (mut addresses, mut busy_at) = (Addresses::default(), Instant::now());
        while busy_at.elapsed() < LINGER {
            if self.take_share(&mut addresses) {
                busy_at = Instant::now();
            }
            std::hint::spin_loop();
        }
        self.present.fetch_sub(1, Relaxed);
    }
}

/// One executor's use of the worker pool.
pub struct PoolHandle {
    worker_pool: Arc<WorkerPool>,
    board: Arc<Board>,
    addresses: Addresses,
}

impl PoolHandle {
    pub fn new(worker_pool: Arc<WorkerPool>) -> Self {
        Self { worker_pool, board: Arc::default(), addresses: Addresses::default() }
    }

    /// # Safety
    /// As for [`Work::run`].
    #[inline(never)]
    pub unsafe fn share(&mut self, work: &Work) -> Result<()> {
        let (board, shares) = (&self.board, work.shares().min(self.worker_pool.helpers + 1));
        // A call of one chunk is over before a worker has woken.
        let pool = if work.schedule.chunking.chunks > 1 { self.worker_pool.pool() } else { None };
        // SAFETY: by the caller's promise.
        let Some(pool) = pool else { return unsafe { work.run(None) } };
        for _ in board.present.load(Relaxed)..shares - 1 {
            board.present.fetch_add(1, Relaxed);
            let board = board.clone();
            pool.spawn(move || board.attend());
        }
        board.work.store(std::ptr::from_ref(work).cast_mut().cast(), Relaxed);
        board.shares.store(shares, Relaxed);
        board.unfinished.store(shares, Relaxed);
        board.unclaimed.store(shares, Release);
        while board.take_share(&mut self.addresses) {}
        let backoff = crossbeam_utils::Backoff::new();
        while board.unfinished.load(Acquire) > 0 {
            backoff.snooze();
        }
        lock(&board.failure).take().map_or(Ok(()), Err)
    }
}
