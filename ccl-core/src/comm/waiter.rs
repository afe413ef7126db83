//! How a caller waits: spin, then yield, then sleep.

use super::sleep::{WAKE_EVERY, YIELD_TIME, sleep_limit, wait_key};
use super::{Comm, PollStatus, progress};
use crate::eventcount::WaitKey;
use crate::flight_recorder::FlightRecorder;
use crate::{Result, error};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Polls before the clock is read or the core offered to others: some tens of microseconds.
const SPINS: u32 = 256;

/// The same on an oversubscribed host, once every rank on this core has arrived.
const OVERSUBSCRIBED_SPINS: u32 = 128;

/// By now a peer on a core of its own would usually have answered, so it is worth asking where it runs.
const SPINS_BEFORE_LOOKING: u32 = 4;

/// Among more ranks of a host than this, looking at them all costs more than a yield that was not needed.
const MAX_WATCHED_RANKS: usize = 8;

static INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Has callers that wait ask `interrupted` every few tens of milliseconds. A yes aborts the communicator.
pub fn set_interrupt_check(interrupted: fn() -> bool) {
    INTERRUPTED.get_or_init(|| interrupted);
}

pub fn check_interrupt() -> Result<()> {
    match INTERRUPTED.get() {
        Some(interrupted) if interrupted() => Err(error!(Aborted, "the wait was interrupted")),
        _ => Ok(()),
    }
}

#[derive(Default)]
pub(super) struct Waiter {
    /// The rank that is waited for, if the caller knows.
    pub awaited: Option<usize>,
    spins: u32,
    since: Option<Instant>,
    wait_key: Option<WaitKey>,
    asked_at: Duration,
}

impl Waiter {
    #[inline]
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub fn is_fresh(&self) -> bool {
        self.spins == 0
    }

    #[inline]
    pub fn is_spinning(&self) -> bool {
        self.since.is_none()
    }

    /// Lets a little time pass. The caller polls between any two of these.
    #[inline]
    pub fn pause(&mut self, comm: &Comm, status: PollStatus) {
        self.spins += 1;
        if self.spins < SPINS_BEFORE_LOOKING && !comm.oversubscribed {
            std::hint::spin_loop();
        } else {
            self.pause_longer(comm, status);
        }
    }

    #[inline(never)]
    fn pause_longer(&mut self, comm: &Comm, status: PollStatus) {
        if self.spins < if comm.oversubscribed { OVERSUBSCRIBED_SPINS } else { SPINS } {
            let is_time_to_look = comm.oversubscribed || self.spins.is_multiple_of(SPINS_BEFORE_LOOKING);
            if is_time_to_look && should_yield(comm, self.awaited) {
                self.spins += 8;
                return std::thread::yield_now();
            }
            return std::hint::spin_loop();
        }
        self.spins = SPINS;
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let status = status.max(progress::help());
        if waited < YIELD_TIME || status == PollStatus::Moved {
            return std::thread::yield_now();
        }
        let Some(wait_key) = self.wait_key.take() else {
            return comm.register_sleeper(*self.wait_key.insert(wait_key(comm.eventcount)));
        };
        comm.eventcount.sleep(wait_key, sleep_limit(status, waited));
        if waited >= self.asked_at + WAKE_EVERY {
            self.asked_at = waited;
            if check_interrupt().is_err() {
                comm.abort("was interrupted");
            }
        }
    }
}

/// Whether a rank that last ran on this core has yet to come as far as we have.
fn should_yield(comm: &Comm, awaited: Option<usize>) -> bool {
    let neighbours = comm.topology.neighbours(comm.rank);
    let are_few = neighbours.len() <= MAX_WATCHED_RANKS;
    // Ranks that share no memory with us may still share the core.
    if comm.oversubscribed && !(are_few && comm.topology.is_one_host()) {
        return true;
    }
    let flight_recorder = comm.flight_recorder();
    let here = rustix::thread::sched_getcpu() as u32 + 1;
    if flight_recorder.flags.cpu.load(Relaxed) != here {
        flight_recorder.flags.cpu.store(here, Relaxed);
    }
    // Positions are kept only by blocking collectives; for other calls, any rank on this core counts.
    let position = if comm.has_pending() { u64::MAX } else { flight_recorder.position.load(Relaxed) };
    let is_behind_here = |other: &FlightRecorder| {
        let cpu = other.flags.cpu.load(Relaxed);
        (cpu == here || cpu == 0 && comm.oversubscribed) && other.position.load(Relaxed) < position
    };
    let watched = if are_few { neighbours } else { awaited.as_slice() };
    let others = watched.iter().filter(|&&rank| rank != comm.rank);
    others.filter_map(|&rank| comm.membership.flight_recorder(rank)).any(is_behind_here)
}
