//! Background work that takes no turn among the collectives, such as feeding a device's send. Progress hooks are
//! advanced with the lane of sends and receives.

use super::{Comm, PollStatus, Request, diagnosis, request::Outcome};
use crate::executor::Progress;
use crate::flight_recorder::Lane;
use crate::membership::Liveness;
use crate::sync::Mutex;
use crate::{Deadline, ErrorExt, Result};
use crossbeam_queue::SegQueue;
use std::fmt::Display;
use std::sync::{Arc, atomic::Ordering::SeqCst};
use std::time::Duration;

/// A device that shares its time with other processes may be this late without being stuck.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// It must never block, and has to end by itself once its communicator has failed.
pub trait ProgressHook: Send {
    /// `Paused` if something was achieved, `Polling` if not. An error only ends the progress hook.
    fn advance(&mut self) -> Result<Progress>;

    /// What its request gives: for a receive, the rank that sent.
    fn source(&self) -> Option<usize> {
        None
    }
}

type Running = (Box<dyn ProgressHook>, Arc<Outcome>);

#[derive(Default)]
pub(super) struct ProgressHooks {
    new: SegQueue<Running>,
    running: Mutex<Vec<Running>>,
}

impl ProgressHooks {
    pub fn drive(&self, comm: &Comm) -> PollStatus {
        let Some(mut running) = self.running.try_lock() else { return PollStatus::Polling };
        running.extend(std::iter::from_fn(|| self.new.pop()));
        let (mut status, mut ended) = (PollStatus::Stuck, Vec::new());
        let finished = running.extract_if(.., |(progress_hook, outcome)| {
            let progress = progress_hook.advance();
            status = status.max(if progress == Ok(Progress::Polling) {
                PollStatus::Polling
            } else {
                PollStatus::Moved
            });
            let has_ended = matches!(progress, Ok(Progress::Done) | Err(_));
            ended.extend(has_ended.then(|| (outcome.clone(), progress.map(|_| progress_hook.source()))));
            has_ended
        });
        // A progress hook is dropped before its request ends, as a task is.
        finished.for_each(drop);
        ended.into_iter().for_each(|(outcome, result)| comm.finish(Lane::PointToPoint, &outcome, result));
        status
    }
}

impl Comm {
    pub fn start_progress_hook(self: &Arc<Self>, progress_hook: Box<dyn ProgressHook>) -> Request {
        let (request, outcome) = Request::new(self.clone(), Lane::PointToPoint);
        self.pending(Lane::PointToPoint).pending.fetch_add(1, SeqCst);
        self.progress_hooks.new.push((progress_hook, outcome));
        self.register(true);
        request
    }
}

/// A wait for the devices of this host's ranks, which their flight recorders know nothing of.
#[derive(Default)]
pub struct Stall {
    deadline: Option<Deadline>,
    /// How long it had lasted at the last look.
    looked_at: Duration,
    gone: Option<usize>,
}

impl Stall {
    /// Gives up on a rank that is still `needed` and stays gone, and warns of, then gives up on, the `late` one.
    pub fn inspect(
        &mut self,
        comm: &Comm,
        call: &dyn Display,
        needed: impl Fn(usize) -> bool,
        late: impl FnOnce() -> Option<usize>,
    ) -> Result<()> {
        let deadline = self.deadline.get_or_insert_with(|| comm.deadline());
        let waited = deadline.waited();
        if waited < self.looked_at + LOOK_EVERY {
            return Ok(());
        }
        self.looked_at = waited;
        let is_gone =
            |&rank: &usize| needed(rank) && comm.membership.observe(rank).liveness != Liveness::Alive;
        let gone = (0..comm.size()).filter(|&rank| rank != comm.rank).find(is_gone);
        if let Some(rank) = std::mem::replace(&mut self.gone, gone).filter(|&rank| gone == Some(rank)) {
            return Err(diagnosis::lost(comm, rank).within(call));
        }
        deadline.timeout = comm.timeout();
        deadline.check(comm.rank, call, || {
            let rank = late().unwrap_or(comm.rank);
            let who = comm.membership.identity(rank);
            (Some(rank), format!("the stream of rank {rank} ({who}) has not come to it"))
        })
    }
}
