//! Progress hooks that watch streams which signal each other, and release them when a call cannot end.

use super::board::{Board, CANCELLED, Own, Signal};
use super::{launches::Flags, on_stream::Shared};
use crate::{executor::wait_for, streams::RELEASED};
use ccl_core::comm::{Comm, ProgressHook, Request, Stall};
use ccl_core::{Error, ErrorExt, Result, error, executor::Progress, signature::Signature};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::{sync::Arc, time::Duration};

/// After a failure, how long a live worker's kernel gets to leave this rank's buffers.
const GRACE: Duration = Duration::from_millis(100);

impl Shared {
    /// After a failure: stops all ranks' kernels, and lets this rank's streams run on.
    fn release(&self, has_left: impl Fn() -> bool) {
        if self.is_released.swap(true, SeqCst) {
            return;
        }
        self.board.word(CANCELLED).store(1, SeqCst);
        self.word(Own::Described).fetch_or(RELEASED, SeqCst);
        self.board.release(self.peers.rank, Signal::Ready);
        wait_for(GRACE, has_left);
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

/// Waits for the stream to leave an ordinary call.
pub struct Watch {
    pub comm: Arc<Comm>,
    pub shared: Arc<Shared>,
    pub signature: Signature,
    /// The ranks' exchange of notices for the call, its number, and that of the call before.
    pub exchange: Request,
    pub number: u64,
    pub previous: u64,
    pub flags: Flags,
    pub stall: Stall,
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

impl ProgressHook for Watch {
    fn advance(&mut self) -> Result<Progress> {
        let result = self.look().map_err(|error| self.comm.fail(error));
        result.inspect_err(|_| self.shared.release(|| self.shared.finished() >= self.number))
    }
}

/// Watches over replays, which the host knows nothing of, from the first capture on.
pub struct ReplayWatch {
    comm: Arc<Comm>,
    shared: Arc<Shared>,
    is_closing: Arc<AtomicBool>,
    stall: Stall,
}

impl ReplayWatch {
    pub fn new(comm: &Arc<Comm>, shared: &Arc<Shared>, is_closing: &Arc<AtomicBool>) -> Self {
        Self {
            comm: comm.clone(),
            shared: shared.clone(),
            is_closing: is_closing.clone(),
            stall: Stall::default(),
        }
    }

    fn look(&mut self, is_replaying: impl Fn(usize) -> bool) -> Result<()> {
        let (comm, shared) = (&self.comm, &self.shared);
        comm.check()?;
        if shared.word(Own::Replayed).swap(0, SeqCst) != 0 || !is_replaying(comm.rank) {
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

impl ProgressHook for ReplayWatch {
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
