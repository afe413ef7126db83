//! Collectives among peers whose streams signal each other, with no host thread in between.
//!
//! A call cannot wait for its peers, yet a worker's kernel needs their addresses. So the call queues the kernel
//! behind a wait, and whoever later sees the last peer's notice writes the kernel's list and ends that wait.

use super::board::{Board, Own};
use super::launches::{Flags, Launches, Layout};
use super::moves::Shape;
use super::setup::BOUNCE_BYTES;
use super::watch::Watch;
use super::{Peers, offers};
use crate::executor::turn::{AdvancedBy, Turn, task};
use crate::executor::{call::DeviceCall, streams_of};
use crate::streams::{LIST_WORDS, Order};
use crate::{Memory, MemoryKind, RawQueue};
use ccl_core::comm::{Comm, Request, Stall};
use ccl_core::{Collective, Result};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

/// Ordinary calls fill two pages of lists by turns.
const PAGE_WORDS: usize = 64 << 10;

/// What the calling thread and the progress thread share.
pub struct Shared {
    pub peers: Peers,
    pub(super) board: Board,
    pub(super) is_released: AtomicBool,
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
    /// The last ordinary call's exchange, or 0.
    previous: u64,
    /// Its stream, and its thread, which can have a default stream of its own.
    previous_stream: Option<(RawQueue, ThreadId)>,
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

    /// One of this rank's words.
    pub(super) fn word(&self, which: Own) -> &AtomicU64 {
        self.board.word(Board::own(self.peers.rank, which))
    }

    /// Its address on the device.
    fn address(&self, which: Own) -> u64 {
        self.board.address(Board::own(self.peers.rank, which))
    }

    pub(super) fn finished(&self) -> u64 {
        self.word(Own::Finished).load(Acquire)
    }
}

impl OnStream {
    pub fn new(shared: Shared) -> Self {
        let (ordinary, last_in_page) = Default::default();
        Self {
            shared: Arc::new(shared),
            ordinary,
            captured: None,
            counted: 0,
            last_in_page,
            previous: 0,
            previous_stream: None,
        }
    }

    fn shape(&self, call: &DeviceCall) -> Shape {
        Shape::new(call, self.shared.peers.size(), BOUNCE_BYTES)
    }

    /// Decided alike on all ranks. alltoallv's ranks would not agree on its rounds.
    pub fn takes(&self, call: &DeviceCall) -> bool {
        let (shape, size) = (self.shape(call), self.shared.peers.size());
        call.collective() != Collective::Alltoallv
            && shape.rounds * shape.list_words(size, size) + LIST_WORDS <= PAGE_WORDS
    }

    /// Whether no stream will touch our memory any more.
    pub fn is_idle(&self) -> bool {
        self.shared.finished() >= self.previous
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
        let outgoing = shared.peers.prepare(offers(call), call.factor, false);
        let (number, notice, signature) = (outgoing.number, outgoing.notice, call.signature());

        // The notice goes first. If the peers were here before us, the lists are then written already.
        let to_describe = launches.clone();
        let exchange = async move |turn: &Turn| {
            to_describe.describe(&shared.peers, &shared.peers.exchange(turn, outgoing).await?)?;
            shared.word(Own::Described).fetch_max(number, SeqCst);
            Ok(())
        };
        let exchange = comm.start_task(signature, task(AdvancedBy::Anyone, exchange), false);

        let (shared, mut orders) = (self.shared.clone(), Vec::with_capacity(16));
        let (described, finished) = (shared.address(Own::Described), shared.address(Own::Finished));
        let previous = std::mem::replace(&mut self.previous, number);
        let stream = (queue, thread::current().id());
        if self.previous_stream.replace(stream).is_some_and(|before| before != stream) {
            orders.push(Order::Wait { word: finished, value: previous });
        }
        let block = Order::Wait { word: described, value: number };
        let flags = Flags::next(shared.board.ordinary, &mut self.counted, &launches.layout);
        launches.order(&shared.peers, &shared.board, flags, &notice, Some(block), &mut orders);
        orders.push(Order::Write { word: finished, value: number });

        // The watch comes before the stream can wait, since the driver blocks while the stream's queue is full.
        let stall = Stall::default();
        let watch = Watch { comm: comm.clone(), shared, signature, exchange, number, previous, flags, stall };
        let request = comm.start_progress_hook(Box::new(watch));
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
            let notices = peers.settle(turn, offers(&call), call.factor, true).await?;
            launches.describe(peers, &notices)?;
            let (replaying, replayed) = (shared.address(Own::Replaying), shared.address(Own::Replayed));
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
        let request = comm.start_task(signature, task(AdvancedBy::Caller, record), false);
        request.wait().map(|_| request)
    }
}
