//! Collectives among peers whose streams signal each other, with no host thread in between.
//!
//! A call cannot wait for its peers, yet a worker's kernel needs their addresses. So the call queues the kernel
//! behind a wait, and whoever later sees the last peer's notice writes the kernel's list and ends that wait.

use super::board::{Board, CANCELLED, Own, Signal};
use super::launches::{Flags, Launches, Layout};
use super::moves::Shape;
use super::setup::BOUNCE_BYTES;
use super::{Peers, reachable};
use crate::executor::turn::{Driver, Turn, task};
use crate::executor::{call::DeviceCall, streams_of};
use crate::streams::{LIST_WORDS, Order, RELEASED};
use crate::{Memory, MemoryKind, RawQueue};
use ccl_core::comm::{Comm, Errand, Request, Stall};
use ccl_core::executor::Progress;
use ccl_core::signature::Signature;
use ccl_core::{Collective, Error, Result, error};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

/// Ordinary calls fill two pages of lists by turns.
const PAGE_WORDS: usize = 64 << 10;

/// After a failure, how long a live worker's kernel gets to leave this rank's buffers.
const GRACE: Duration = Duration::from_millis(100);

/// What the calling thread and the progress thread share.
pub struct Shared {
    pub peers: Peers,
    board: Board,
    is_released: AtomicBool,
    /// Pages of lists: the two of ordinary calls, then those of captured ones. Each has a mirror on the device.
    pages: Mutex<Vec<[Box<dyn Memory>; 2]>>,
}

/// The stream's next free word in a page.
#[derive(Default)]
struct Cursor {
    page: usize,
    used: usize,
}

pub struct OnStream {
    pub shared: Arc<Shared>,
    ordinary: Cursor,
    captured: Option<Cursor>,
    /// What the ordinary calls so far leave their flags at.
    counted: usize,
    /// The last call that used each ordinary page.
    last_in_page: [Option<Request>; 2],
    /// The last ordinary call's exchange, and its stream. A thread can have a default stream of its own.
    previous: Option<(u64, RawQueue, ThreadId)>,
}

impl Shared {
    pub async fn new(turn: &Turn, peers: Peers) -> Result<Self> {
        let board = Board::share(turn, &peers).await?;
        let shared = Self { peers, board, is_released: AtomicBool::new(false), pages: Mutex::default() };
        shared.add_page().and_then(|_| shared.add_page())?;
        Ok(shared)
    }

    fn add_page(&self) -> Result<usize> {
        let allocate = |kind| self.peers.device.allocate(kind, 8 * PAGE_WORDS);
        let page = [allocate(MemoryKind::Pinned)?, allocate(MemoryKind::Device)?];
        let mut pages = self.pages.lock();
        pages.push(page);
        Ok(pages.len() - 1)
    }

    fn own(&self, which: Own) -> usize {
        Board::own(self.peers.rank, which)
    }

    fn finished(&self) -> u64 {
        self.board.word(self.own(Own::Finished)).load(Acquire)
    }

    /// After a failure: stops all ranks' kernels, and lets this rank's streams run on.
    fn release(&self, has_left: impl Fn() -> bool) {
        if self.is_released.swap(true, SeqCst) {
            return;
        }
        self.board.word(CANCELLED).store(1, SeqCst);
        self.board.word(self.own(Own::Described)).fetch_or(RELEASED, SeqCst);
        self.board.release(self.peers.rank, Signal::Ready);
        let start = Instant::now();
        while !has_left() && start.elapsed() < GRACE {
            thread::sleep(Duration::from_micros(200));
        }
        self.board.release(self.peers.rank, Signal::Done);
    }

    /// The rank whose stream has not come to the ordinary call that ours is in, as far as the flags tell.
    fn awaited(&self, number: u64, flags: Flags) -> Option<usize> {
        let (peers, table, before) = (&self.peers, flags.table, flags.before as u64);
        let value = |index| self.board.word(index).load(Acquire);
        let is_behind = |rank: &usize| value(Board::own(*rank, Own::Finished)) < number;
        let is_ready = |rank: usize| {
            peers.worker_of.iter().any(|&worker| value(table.flag(Signal::Ready, rank, worker)) > before)
        };
        (0..peers.size())
            .filter(is_behind)
            .filter(|&rank| rank != peers.rank)
            .min_by_key(|&rank| is_ready(rank))
    }
}

impl OnStream {
    pub fn new(shared: Shared) -> Self {
        let (ordinary, last_in_page) = Default::default();
        Self { shared: Arc::new(shared), ordinary, captured: None, counted: 0, last_in_page, previous: None }
    }

    fn shape(&self, call: &DeviceCall) -> Shape {
        Shape::new(call, self.shared.peers.size(), BOUNCE_BYTES)
    }

    /// Decided alike on all ranks. alltoallv's ranks would not agree on its rounds.
    pub fn takes(&self, call: &DeviceCall) -> bool {
        let (shape, size) = (self.shape(call), self.shared.peers.size());
        call.call.get().collective != Collective::Alltoallv
            && shape.rounds * shape.list_words(size, size) + LIST_WORDS <= PAGE_WORDS
    }

    /// Whether no stream will touch our memory any more.
    pub fn is_idle(&self) -> bool {
        self.previous.is_none_or(|(number, ..)| self.shared.finished() >= number)
    }

    fn launches(&mut self, call: &DeviceCall, is_captured: bool) -> Result<Launches> {
        let layout = Layout::new(self.shape(call), &self.shared.peers);
        let fits = |cursor: &Cursor| cursor.used + layout.words() <= PAGE_WORDS;
        let cursor = if is_captured {
            match self.captured.take().filter(fits) {
                Some(cursor) => self.captured.insert(cursor),
                None => self.captured.insert(Cursor { page: self.shared.add_page()?, used: 0 }),
            }
        } else {
            if !fits(&self.ordinary) {
                self.ordinary = Cursor { page: 1 - self.ordinary.page, used: 0 };
                self.last_in_page[self.ordinary.page].take().map(|request| request.wait()).transpose()?;
            }
            &mut self.ordinary
        };
        let [lists, mirror] =
            self.shared.pages.lock()[cursor.page].each_ref().map(|half| half.place().at(8 * cursor.used));
        cursor.used += layout.words();
        Ok(Launches { layout, lists, mirror, own: call.places(), described: OnceLock::new() })
    }

    /// # Safety
    /// The device owns the queue, and the buffers stay valid until the stream has passed the call.
    pub unsafe fn start(&mut self, comm: &Arc<Comm>, call: &DeviceCall, queue: RawQueue) -> Result<Request> {
        let (launches, shared) = (Arc::new(self.launches(call, false)?), self.shared.clone());
        shared.peers.apply(if self.is_idle() { u64::MAX } else { shared.finished() });
        let outgoing = shared.peers.prepare(reachable(call), call.factor, false);
        let (number, notice, signature) = (outgoing.number, outgoing.notice, call.signature());

        // The notice goes first. If the peers were here before us, the lists are then written already.
        let to_describe = launches.clone();
        let exchange = async move |turn: &Turn| {
            to_describe.describe(&shared.peers, &shared.peers.exchange(turn, outgoing).await?)?;
            shared.board.word(shared.own(Own::Described)).fetch_max(number, SeqCst);
            Ok(())
        };
        let exchange = comm.start_task(signature, task(Driver::Anyone, exchange), false);

        let (shared, mut orders) = (self.shared.clone(), Vec::with_capacity(16));
        let [described, finished] =
            [Own::Described, Own::Finished].map(|which| shared.board.address(shared.own(which)));
        let (previous, here) = (self.previous, thread::current().id());
        if let Some((value, ..)) = previous.filter(|&(_, stream, thread)| (stream, thread) != (queue, here)) {
            orders.push(Order::Wait { word: finished, value });
        }
        let gate = Order::Wait { word: described, value: number };
        let flags = Flags::next(shared.board.ordinary, &mut self.counted, &launches.layout);
        launches.order(&shared.peers, &shared.board, flags, &notice, Some(gate), &mut orders);
        orders.push(Order::Write { word: finished, value: number });

        // The watch comes before the stream can wait, since the driver blocks while the stream's queue is full.
        let previous = previous.map_or(0, |previous| previous.0);
        let watch = Watch {
            comm: comm.clone(),
            shared,
            signature,
            exchange,
            number,
            previous,
            flags,
            stall: Stall::default(),
        };
        let request = comm.start_errand(Box::new(watch));
        self.previous = Some((number, queue, here));
        self.last_in_page[self.ordinary.page] = Some(request.clone());
        // SAFETY: by the caller's promise; our own memory is kept until the stream is idle.
        let enqueued = unsafe { streams_of(&*self.shared.peers.device)?.enqueue(queue, &orders) };
        enqueued.map(|()| request).map_err(|error| comm.fail(crate::executor::own_fault(comm, call, error)))
    }

    /// Records a call in a graph. Nothing runs yet, so it can wait here for its peers' addresses.
    ///
    /// # Safety
    /// The device owns the queue, and the buffers stay valid for as long as the graph is replayed.
    pub unsafe fn capture(&mut self, comm: &Arc<Comm>, call: DeviceCall, queue: RawQueue) -> Result<Request> {
        for request in self.last_in_page.iter().flatten() {
            request.wait()?;
        }
        let (launches, shared, signature) =
            (self.launches(&call, true)?, self.shared.clone(), call.signature());
        let record = async move |turn: &Turn| {
            let (peers, table) = (&shared.peers, shared.board.capture(&shared.peers)?);
            let notices = peers.settle(turn, reachable(&call), call.factor, true).await?;
            launches.describe(peers, &notices)?;
            let [replaying, replayed] =
                [Own::Replaying, Own::Replayed].map(|which| shared.board.address(shared.own(which)));
            let mut orders = vec![Order::raise(replaying)];
            launches.order(
                peers,
                &shared.board,
                Flags::of_its_own(table),
                &notices[peers.rank],
                None,
                &mut orders,
            );
            orders.extend([Order::raise(replayed), Order::lower(replaying)]);
            // SAFETY: promised to `capture`.
            unsafe { streams_of(&*peers.device)?.enqueue(queue, &orders) }
        };
        let request = comm.start_task(signature, task(Driver::Caller, record), false);
        request.wait().map(|_| request)
    }
}

/// Waits for the stream to leave an ordinary call, and releases it if the call cannot end.
struct Watch {
    comm: Arc<Comm>,
    shared: Arc<Shared>,
    signature: Signature,
    exchange: Request,
    number: u64,
    previous: u64,
    flags: Flags,
    stall: Stall,
}

impl Watch {
    fn look(&mut self) -> Result<Progress> {
        let (shared, number, finished) = (&self.shared, self.number, self.shared.finished());
        // A cancelled kernel lets its stream finish too.
        let is_sound = shared.board.word(CANCELLED).load(SeqCst) == 0;
        let has_met = self.exchange.result().transpose()?.is_some();
        if finished >= number && is_sound && has_met {
            return Ok(Progress::Done);
        }
        self.comm.check()?;
        if has_met && finished >= self.previous {
            let needs = |rank| shared.board.word(Board::own(rank, Own::Finished)).load(Acquire) < number;
            self.stall.inspect(&self.comm, &self.signature, needs, || shared.awaited(number, self.flags))?;
        }
        Ok(Progress::Polling)
    }
}

impl Errand for Watch {
    fn advance(&mut self) -> Result<Progress> {
        let result = self.look().map_err(|error| self.comm.fail(error));
        result.inspect_err(|_| self.shared.release(|| self.shared.finished() >= self.number))
    }
}

/// Watches over replays, which the host knows nothing of, from the first capture on.
pub struct ReplayWatch {
    pub comm: Arc<Comm>,
    pub shared: Arc<Shared>,
    pub is_closing: Arc<AtomicBool>,
    pub stall: Stall,
}

impl ReplayWatch {
    fn look(&mut self, is_replaying: impl Fn(usize) -> bool) -> Result<()> {
        let (comm, shared) = (&self.comm, &self.shared);
        comm.check()?;
        if shared.board.word(shared.own(Own::Replayed)).swap(0, SeqCst) != 0 || !is_replaying(comm.rank) {
            self.stall = Stall::default();
            return Ok(());
        }
        let others = || (0..comm.size()).filter(|&rank| rank != comm.rank);
        self.stall.inspect(
            comm,
            &"a replayed graph",
            |_| true,
            || others().min_by_key(|&rank| is_replaying(rank)),
        )
    }
}

impl Errand for ReplayWatch {
    fn advance(&mut self) -> Result<Progress> {
        let shared = self.shared.clone();
        let is_replaying = |rank| shared.board.word(Board::own(rank, Own::Replaying)).load(Acquire) != 0;
        let is_inside = || is_replaying(shared.peers.rank);
        let result = match self.is_closing.load(Acquire) {
            true if is_inside() => Err(dropped_in_replay(&self.comm)),
            true => return Ok(Progress::Done),
            false => self.look(is_replaying),
        };
        result
            .map(|()| Progress::Polling)
            .map_err(|error| self.comm.fail(error))
            .inspect_err(|_| shared.release(|| !is_inside()))
    }
}

fn dropped_in_replay(comm: &Comm) -> Error {
    error!(Aborted, "rank {} dropped the communicator while a graph was running on it", comm.rank)
        .blaming(comm.rank)
}
