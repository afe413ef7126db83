//! The flows that share one of the communicator's channels. In a large call, each channel has a worker, which leaves the
//! proxy's own thread free to wake the kernel.
//! One that has to wait for long leaves its channel to the proxy's own thread, so no call depends on a worker.

use super::flow::Flow;
use ccl_core::sync::Mutex;
use ccl_core::{Error, Result, comm::Comm};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

/// Less is not worth waking a worker for.
const MIN_WORKER_BYTES: usize = 512 << 10;

/// How long a worker waits for the kernel or a peer.
const WORKER_WAIT: Duration = Duration::from_millis(1);

struct State {
    flows: Vec<Flow>,
    failure: Option<Error>,
}

pub struct Channel {
    comm: Arc<Comm>,
    index: usize,
    /// A worker keeps it locked.
    state: Mutex<State>,
    wants_worker: bool,
    has_worker: AtomicBool,
    is_open: AtomicBool,
    /// The slots that have gone to the kernel, until the proxy takes note of them.
    pub returned_slots: AtomicUsize,
}

impl Channel {
    pub fn new(comm: &Arc<Comm>, index: usize, flows: Vec<Flow>, is_alone: bool) -> Arc<Self> {
        let bytes: usize = flows.iter().map(Flow::bytes_to_post).sum();
        Arc::new(Self {
            comm: comm.clone(),
            index,
            is_open: AtomicBool::new(!flows.is_empty()),
            state: Mutex::new(State { flows, failure: None }),
            wants_worker: !is_alone && bytes >= MIN_WORKER_BYTES,
            has_worker: AtomicBool::new(false),
            returned_slots: AtomicUsize::new(0),
        })
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// One attempt, unless a worker has the channel. Says whether any message moved.
    pub fn advance(self: &Arc<Self>) -> Result<bool> {
        let Some(mut state) = self.state.try_lock() else { return Ok(false) };
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        let has_moved = self.advance_flows(&mut state.flows)?;
        drop(state);
        if self.wants_worker && has_moved && self.is_open() {
            self.assign_worker();
        }
        Ok(has_moved)
    }

    fn advance_flows(&self, flows: &mut Vec<Flow>) -> Result<bool> {
        let advance_all = |flows: &mut Vec<Flow>| flows.iter_mut().map(Flow::advance).sum::<Result<usize>>();
        let mut returned = advance_all(flows)?;
        let has_moved = self.comm.drive_channel(self.index);
        if has_moved {
            returned += advance_all(flows)?;
        }
        self.returned_slots.fetch_add(returned, Release);
        flows.retain(|flow| !flow.has_ended());
        if flows.is_empty() {
            self.is_open.store(false, Release);
        }
        Ok(has_moved || returned > 0)
    }

    fn assign_worker(self: &Arc<Self>) {
        if let Some(workers) = &self.comm.worker_pool
            && !self.has_worker.swap(true, AcqRel)
        {
            let own = self.clone();
            if !workers.spawn(move || own.work()) {
                self.has_worker.store(false, Release);
            }
        }
    }

    fn work(&self) {
        let (mut state, mut moved_at) = (self.state.lock(), Instant::now());
        while self.is_open() && state.failure.is_none() && moved_at.elapsed() < WORKER_WAIT {
            match self.advance_flows(&mut state.flows) {
                Ok(true) => moved_at = Instant::now(),
                Ok(false) => std::thread::yield_now(),
                Err(error) => state.failure = Some(error),
            }
        }
        self.has_worker.store(false, Release);
    }

    /// A rank with which a message is under way.
    pub fn awaited(&self) -> Option<usize> {
        self.state.try_lock()?.flows.iter().find_map(Flow::awaited)
    }

    /// On return, no worker touches the call's FIFOs.
    pub fn close(&self) {
        self.is_open.store(false, Release);
        self.state.lock().flows.clear();
    }
}
