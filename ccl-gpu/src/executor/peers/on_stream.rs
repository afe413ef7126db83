//! Collectives among peers whose streams signal each other, with no host thread in between.
//!
//! A call cannot wait for its peers, yet a worker's kernel needs their addresses. So the call queues the kernel
//! behind a wait, and whoever later sees the last peer's notice writes the kernel's list and ends that wait.
//! The call goes in rounds that fit the bounce buffers, since a rank cannot know whether another needs its own.

use super::board::{Board, CANCELLED, Own, Signal, Table};
use super::moves::Shape;
use super::setup::BOUNCE_BYTES;
use super::{Notice, OUT_OF_REACH, Peers, reachable};
use crate::executor::turn::{Driver, Turn, task};
use crate::executor::{call::DeviceCall, streams_of};
use crate::streams::{self, Lists, Order, RELEASED};
use crate::{Memory, MemoryKind, Place, RawQueue};
use ccl_core::comm::{Comm, Errand, Request, Stall};
use ccl_core::executor::Progress;
use ccl_core::signature::Signature;
use ccl_core::{Collective, Error, Result, error};
use parking_lot::Mutex;
use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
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
    /// The last call that used each ordinary page.
    last_in_page: [Option<Request>; 2],
    /// The last ordinary call's exchange, and its stream. A thread can have a default stream of its own.
    previous: Option<(u64, RawQueue, ThreadId)>,
}

/// One call's launches on this rank.
#[derive(Clone)]
struct Launches {
    shape: Shape,
    lists: Place,
    mirror: Place,
    words: usize,
    own: [Place; 2],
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

    fn describe(&self, launches: &Launches, notices: &[Notice]) -> Result<()> {
        let (peers, mut steps) = (&self.peers, Vec::new());
        if peers.is_worker() {
            let members = peers.members(notices, launches.own)?;
            for round in 0..launches.shape.rounds {
                steps.clear();
                let commands = launches.shape.commands(&members, &peers.worker_of, peers.rank, round);
                commands.iter().for_each(|command| streams::encode(command, &mut steps));
                // SAFETY: these words of a page are the call's, and its stream does not read them yet.
                let slot = unsafe {
                    streams::words_at(launches.lists.at(8 * round * launches.words), launches.words)
                };
                streams::write_list(slot, 0, 0, &steps);
            }
        }
        Ok(())
    }

    /// Adds the orders of all rounds. `gate` has to pass before the first launch.
    ///
    /// A flag counts rounds. A rank that bounces nothing is ready for all of them at once, and waits only for the last.
    fn rounds(
        &self,
        launches: &Launches,
        notice: &Notice,
        table: Table,
        mut gate: Option<Order>,
        orders: &mut Vec<Order>,
    ) {
        let (peers, shape, me) = (&self.peers, &launches.shape, self.peers.rank);
        let others = || (0..peers.size()).filter(|&rank| rank != me);
        let flag = |signal, from, to| self.board.address(table.flag(signal, from, to));
        let tell =
            |signal, to, rounds: usize| Order::Set { word: flag(signal, me, to), value: rounds as u32 };
        let take = |signal, from, rounds: usize| {
            let word = flag(signal, from, me);
            let wait = Order::Wait { word, value: rounds as u64 };
            once(wait).chain((rounds == shape.rounds).then_some(Order::lower(word)))
        };
        let is_bounced = notice.buffers.map(|name| name.slot == OUT_OF_REACH);
        let stride = if is_bounced.contains(&true) { 1 } else { shape.rounds };
        for round in 0..shape.rounds {
            let bounces = |buffer: usize| {
                let places = [launches.own[buffer], peers.bounce.place()];
                is_bounced[buffer].then(|| shape.bounces(me, buffer, places, round)).into_iter().flatten()
            };
            orders.extend(bounces(0).map(|(from, to, bytes)| Order::Copy { from, to, bytes }));
            if round % stride == 0 {
                orders
                    .extend(peers.other_workers().map(|worker| tell(Signal::Ready, worker, round + stride)));
            }
            if peers.is_worker() {
                orders.extend(gate.take());
                orders.extend(others().flat_map(|rank| take(Signal::Ready, rank, round + 1)));
                orders.push(Order::Run(Lists {
                    format: shape.format(),
                    first: launches.lists.at(8 * round * launches.words).address(),
                    words: launches.words as u32,
                    slots: 1,
                    progress: 0,
                    cancelled: self.board.address(CANCELLED),
                    bytes: shape.longest(round),
                    mirror: launches.mirror.address(),
                }));
                orders.extend(others().map(|rank| tell(Signal::Done, rank, round + 1)));
            }
            if (round + 1) % stride == 0 {
                orders.extend(peers.other_workers().flat_map(|worker| take(Signal::Done, worker, round + 1)));
            }
            orders.extend(bounces(1).map(|(to, from, bytes)| Order::Copy { from, to, bytes }));
        }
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
    fn awaited(&self, number: u64) -> Option<usize> {
        let (peers, table) = (&self.peers, self.board.ordinary);
        let value = |index| self.board.word(index).load(Acquire);
        let is_behind = |rank: &usize| value(Board::own(*rank, Own::Finished)) < number;
        let is_ready = |rank: usize| {
            peers.worker_of.iter().any(|&worker| value(table.flag(Signal::Ready, rank, worker)) != 0)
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
        Self { shared: Arc::new(shared), ordinary, captured: None, last_in_page, previous: None }
    }

    fn shape(&self, call: &DeviceCall) -> Shape {
        Shape::new(call, self.shared.peers.size(), BOUNCE_BYTES)
    }

    /// Decided alike on all ranks. alltoallv's ranks would not agree on its rounds.
    pub fn takes(&self, call: &DeviceCall) -> bool {
        let (shape, size) = (self.shape(call), self.shared.peers.size());
        call.call.get().collective != Collective::Alltoallv
            && shape.rounds * shape.list_words(size, size) <= PAGE_WORDS
    }

    /// Whether no stream will touch our memory any more.
    pub fn is_idle(&self) -> bool {
        self.previous.is_none_or(|(number, ..)| self.shared.finished() >= number)
    }

    fn launches(&mut self, call: &DeviceCall, is_captured: bool) -> Result<Launches> {
        let (shape, peers) = (self.shape(call), &self.shared.peers);
        let served = peers.worker_of.iter().filter(|&&worker| worker == peers.rank).count();
        let words = shape.list_words(served, peers.size());
        let fits = |cursor: &Cursor| cursor.used + shape.rounds * words <= PAGE_WORDS;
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
        cursor.used += shape.rounds * words;
        Ok(Launches { shape, lists, mirror, words, own: call.places() })
    }

    /// # Safety
    /// The device owns the queue, and the buffers stay valid until the stream has passed the call.
    pub unsafe fn start(&mut self, comm: &Arc<Comm>, call: &DeviceCall, queue: RawQueue) -> Result<Request> {
        let (launches, shared) = (self.launches(call, false)?, self.shared.clone());
        shared.peers.apply(if self.is_idle() { u64::MAX } else { shared.finished() });
        let outgoing = shared.peers.prepare(reachable(call), call.factor, false);
        let (number, notice) = (outgoing.number, outgoing.notice);
        let [described, finished] =
            [Own::Described, Own::Finished].map(|which| shared.board.address(shared.own(which)));

        let mut orders = Vec::with_capacity(16);
        let (previous, here) = (self.previous, thread::current().id());
        if let Some((value, ..)) = previous.filter(|&(_, stream, thread)| (stream, thread) != (queue, here)) {
            orders.push(Order::Wait { word: finished, value });
        }
        let gate = Order::Wait { word: described, value: number };
        shared.rounds(&launches, &notice, shared.board.ordinary, Some(gate), &mut orders);
        orders.push(Order::Write { word: finished, value: number });

        // The notice goes first, so that it travels while the driver works.
        let exchange = async move |turn: &Turn| {
            let notices = shared.peers.exchange(turn, outgoing).await?;
            shared.describe(&launches, &notices)?;
            shared.board.word(shared.own(Own::Described)).fetch_max(number, SeqCst);
            Ok(())
        };
        let (signature, shared) = (call.signature(), self.shared.clone());
        let exchange = comm.start_task(signature, task(Driver::Anyone, exchange), false);
        // The watch comes before the stream can wait, since the driver blocks while the stream's queue is full.
        let previous = previous.map_or(0, |previous| previous.0);
        let watch = Watch {
            comm: comm.clone(),
            shared,
            signature,
            exchange,
            number,
            previous,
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
            shared.describe(&launches, &notices)?;
            let [replaying, replayed] =
                [Own::Replaying, Own::Replayed].map(|which| shared.board.address(shared.own(which)));
            let mut orders = vec![Order::raise(replaying)];
            shared.rounds(&launches, &notices[peers.rank], table, None, &mut orders);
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
            self.stall.inspect(&self.comm, &self.signature, needs, || shared.awaited(number))?;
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
