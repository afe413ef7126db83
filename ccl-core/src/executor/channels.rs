//! Channels: copies of a plan that run side by side on disjoint chunks, each over queues of its own.
//!
//! The caller runs the first channel, and a worker each of the others. A worker that has to wait for long leaves its
//! channel to the caller, so only the caller ever sleeps or looks into a stall, and no call depends on a worker.

use super::{Cursor, Executor, Progress, Schedule, WorkerPool};
use crate::sync::Mutex;
use crate::transport::Transport;
use crate::{Error, Result};
use crossbeam_utils::{Backoff, CachePadded};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::{Duration, Instant};

/// How long a worker waits for a peer. Waking it again costs about a tenth of this.
const WORKER_WAIT: Duration = Duration::from_micros(300);

/// The chunks of a call that one channel works on. Runs of chunks go to the channels in turn, so a chunk's channel
/// does not depend on the length of the call, which in an alltoallv differs by rank.
#[derive(Clone, Copy)]
pub(super) struct Share {
    channel: usize,
    channels: usize,
}

impl Share {
    pub const ALL: Self = Self { channel: 0, channels: 1 };

    #[inline]
    pub fn len(self, schedule: &Schedule) -> usize {
        let (chunks, run) = (schedule.chunking.chunks, schedule.chunks_in_a_run);
        if self.channels == 1 {
            return chunks;
        }
        let cycle = run * self.channels;
        chunks / cycle * run + (chunks % cycle).saturating_sub(self.channel * run).min(run)
    }

    /// The call's number for the channel's chunk at `index`.
    #[inline]
    pub fn chunk(self, schedule: &Schedule, index: usize) -> usize {
        let run = schedule.chunks_in_a_run;
        if self.channels == 1 {
            index
        } else {
            (index / run * self.channels + self.channel) * run + index % run
        }
    }
}

struct State {
    executor: Executor,
    call: Option<(Arc<Schedule>, Cursor)>,
    failure: Option<Error>,
}

struct Channel {
    state: Mutex<State>,
    /// The channel has a share of the current call that is not done.
    is_open: AtomicBool,
    /// A worker runs the channel, or is about to.
    has_worker: AtomicBool,
}

impl Channel {
    /// One attempt, by whichever thread holds `state`. An error stays in `state` for the caller.
    fn advance(&self, state: &mut State) -> Progress {
        let Some((schedule, cursor)) = &mut state.call else { return Progress::Done };
        // SAFETY: the buffers stay valid while a channel is open, and `Channels::cancel` takes the call away.
        let progress = unsafe { state.executor.advance_share(schedule, cursor) };
        match progress {
            Ok(Progress::Done) => {
                state.call = None;
                self.is_open.store(false, Release);
            }
            Ok(progress) => return progress,
            Err(error) => {
                state.call = None;
                state.failure = Some(error);
            }
        }
        Progress::Done
    }

    fn work(&self) {
        let mut state = self.state.lock();
        let backoff = Backoff::new();
        let mut stuck_since = None;
        while self.is_open.load(Relaxed) {
            let steps = state.executor.steps_done;
            match self.advance(&mut state) {
                Progress::Done => break,
                progress if progress == Progress::Paused || state.executor.steps_done != steps => {
                    stuck_since = None;
                    backoff.reset();
                }
                _ if stuck_since.get_or_insert_with(Instant::now).elapsed() > WORKER_WAIT => break,
                _ => backoff.snooze(),
            }
        }
        self.has_worker.store(false, Release);
    }
}

/// A communicator's channels after the first.
pub(super) struct Channels {
    channels: Vec<Arc<CachePadded<Channel>>>,
    workers: Option<Arc<WorkerPool>>,
}

impl Channels {
    pub fn new(transports: Vec<Box<dyn Transport>>, workers: Option<Arc<WorkerPool>>, spins: bool) -> Self {
        let channel = |transport| {
            let state = State { executor: Executor::new(transport, spins), call: None, failure: None };
            let channel =
                Channel { state: Mutex::new(state), is_open: false.into(), has_worker: false.into() };
            Arc::new(CachePadded::new(channel))
        };
        Self { channels: transports.into_iter().map(channel).collect(), workers }
    }

    /// Gives each channel its share of a call that has not begun, and leaves the first share in `cursor`.
    pub fn open(&self, schedule: &Arc<Schedule>, cursor: &mut Cursor) {
        let channels = self.channels.len() + 1;
        cursor.share = Share { channel: 0, channels };
        for (index, channel) in self.channels.iter().enumerate() {
            let share = Share { channel: index + 1, channels };
            if share.len(schedule) > 0 {
                channel.state.lock().call = Some((schedule.clone(), Cursor { share, ..*cursor }));
                channel.is_open.store(true, Release);
                self.assign_worker(channel);
            }
        }
    }

    fn assign_worker(&self, channel: &Arc<CachePadded<Channel>>) {
        if let Some(workers) = &self.workers
            && !channel.has_worker.swap(true, AcqRel)
        {
            let own = channel.clone();
            if !workers.spawn(move || own.work()) {
                channel.has_worker.store(false, Release);
            }
        }
    }

    /// Advances the channels that no worker runs. `first` is how far the first channel has come, whose `executor`
    /// takes over what the others have to report. Gives the progress of the whole call.
    pub fn advance(&self, executor: &mut Executor, first: Progress) -> Result<Progress> {
        let mut progress = first;
        let mut is_worker_running = false;
        for channel in self.channels.iter().filter(|channel| channel.is_open.load(Acquire)) {
            // A worker that is slow to wake is stood in for only when there is nothing else to do.
            let is_left_to_worker = first == Progress::Paused && channel.has_worker.load(Relaxed);
            let Some(mut state) = (!is_left_to_worker).then(|| channel.state.try_lock()).flatten() else {
                is_worker_running = true;
                continue;
            };
            let steps = state.executor.steps_done;
            let theirs = channel.advance(&mut state);
            if let Some(error) = state.failure.take() {
                return Err(error);
            }
            let has_moved = state.executor.steps_done != steps;
            executor.steps_done += std::mem::take(&mut state.executor.steps_done);
            progress = match (progress, theirs) {
                (Progress::Refused(_), _) | (_, Progress::Done) => progress,
                (_, Progress::Refused(_)) => {
                    executor.salts = state.executor.salts;
                    theirs
                }
                (Progress::Done, _) | (_, Progress::Paused) => theirs,
                _ => progress,
            };
            drop(state);
            if has_moved && theirs != Progress::Done {
                self.assign_worker(channel);
            }
        }
        if is_worker_running && matches!(progress, Progress::Done | Progress::Waiting(_)) {
            // The worker may need this very core.
            std::thread::yield_now();
            return Ok(Progress::Paused);
        }
        Ok(progress)
    }

    /// On return, no channel touches the call's buffers.
    pub fn cancel(&self) {
        self.channels.iter().for_each(|channel| channel.is_open.store(false, Relaxed));
        for channel in &self.channels {
            let mut state = channel.state.lock();
            state.call = None;
            state.executor.cancel();
        }
    }
}
