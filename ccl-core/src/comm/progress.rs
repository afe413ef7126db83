//! The progress thread: one for each process, started by the first non-blocking call that does not end at once.

use super::{Comm, LANES, PollStatus, sleep};
use crate::eventcount::{EventCount, Sleepers, before_waking};
use crate::sync::Mutex;
use crate::{Result, fork::PerProcess, thread};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// It may share a core with the computing that it overlaps, so it spins briefly and never yields.
const SPIN_TIME: Duration = Duration::from_micros(30);

/// For this long after its last work the thread looks for more by itself, every `DOZE`. A small call that is
/// waited for at once then pays for no wake-up.
const DOZE_TIME: Duration = Duration::from_millis(20);
const DOZE: Duration = Duration::from_millis(1);

const IDLE_SLEEP: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Progress {
    /// Communicators with calls pending.
    registered: Mutex<Vec<Arc<Comm>>>,
    /// How many of them only callers may drive.
    callers_only: AtomicUsize,
    /// Set once the thread runs.
    eventcount: OnceLock<&'static EventCount>,
    sleepers: Sleepers,
    dozing: AtomicBool,
}

static PROGRESS: PerProcess<Progress> = PerProcess::new();

/// Makes sure that `comm`'s pending calls go on without their caller.
pub(super) fn register(comm: &Arc<Comm>, urgent: bool) -> Result<()> {
    let progress = PROGRESS.get();
    if !comm.registered.load(SeqCst) {
        let mut registered = progress.registered.lock();
        if progress.eventcount.get().is_none() && !comm.callers_only {
            let eventcount = comm.eventcount;
            thread::spawn("ccl-progress", move || progress.serve(eventcount))?;
            progress.eventcount.get_or_init(|| eventcount);
        }
        if !comm.registered.swap(true, SeqCst) {
            progress.callers_only.fetch_add(comm.callers_only.into(), Relaxed);
            registered.push(comm.clone());
        }
    }
    if urgent || !progress.dozing.load(SeqCst) {
        wake();
    }
    Ok(())
}

pub(super) fn wake() {
    let progress = PROGRESS.get();
    if let Some(eventcount) = progress.eventcount.get() {
        before_waking();
        progress.sleepers.wake(eventcount);
    }
}

/// Has a caller advance the communicators that the thread may not, or waits in opposite orders would deadlock.
pub(super) fn help() -> PollStatus {
    let progress = PROGRESS.get();
    if progress.callers_only.load(Relaxed) == 0 {
        return PollStatus::Stuck;
    }
    // No network wakes this caller for them.
    progress
        .drive(|comm| comm.callers_only, |_| {})
        .map_or(PollStatus::Stuck, |status| status.max(PollStatus::Polling))
}

impl Progress {
    /// Polls each chosen communicator's unattended lanes; `None` if there are none.
    fn drive(&self, chosen: impl Fn(&Comm) -> bool, prepare: impl Fn(&Comm)) -> Option<PollStatus> {
        let comms = self.unregister_finished();
        let lanes = comms.iter().filter(|comm| chosen(comm)).flat_map(|comm| LANES.map(|lane| (comm, lane)));
        let unattended = lanes.filter(|(comm, lane)| {
            comm.pending(*lane).pending.load(SeqCst) > 0 && comm.pending(*lane).waiters.load(SeqCst) == 0
        });
        unattended.inspect(|(comm, _)| prepare(comm)).map(|(comm, lane)| comm.drive(lane)).max()
    }

    /// Gives the communicators that remain.
    fn unregister_finished(&self) -> Vec<Arc<Comm>> {
        let mut registered = self.registered.lock();
        registered.retain(|comm| {
            // Cleared first, so that a call which starts meanwhile is seen here or registers again.
            comm.registered.store(false, SeqCst);
            let busy = comm.has_pending();
            comm.registered.store(busy, SeqCst);
            self.callers_only.fetch_sub((comm.callers_only && !busy).into(), Relaxed);
            busy
        });
        registered.clone()
    }

    fn serve(&self, eventcount: &EventCount) {
        let mut moved_at = Instant::now();
        loop {
            let waited = moved_at.elapsed();
            let wait_key = (waited > SPIN_TIME).then(|| sleep::wait_key(eventcount));
            self.dozing.store(waited < DOZE_TIME, SeqCst);
            wait_key.inspect(|&wait_key| self.sleepers.register(wait_key));
            let register =
                |comm: &Comm| wait_key.into_iter().for_each(|wait_key| comm.register_sleeper(wait_key));
            let status = self.drive(|comm| !comm.callers_only, register);
            let limit = match status {
                Some(PollStatus::Moved) => {
                    moved_at = Instant::now();
                    continue;
                }
                Some(status) => sleep::sleep_limit(status, waited),
                None => IDLE_SLEEP,
            };
            let Some(wait_key) = wait_key else { continue };
            eventcount.sleep(wait_key, if waited < DOZE_TIME { limit.min(DOZE) } else { limit });
            if status.is_none() && waited >= DOZE_TIME {
                moved_at = Instant::now() - SPIN_TIME;
            }
        }
    }
}
