//! When a thread that has polled in vain may sleep, and for how long.

use super::Comm;
use crate::eventcount::{EventCount, WaitKey};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A wake-up costs 13 to 25 µs, which after this long is little.
pub(super) const YIELD_TIME: Duration = Duration::from_millis(1);

/// Sleepers wake this often to look for dead peers, whom nobody announces. In a long wait they wake half as often,
/// since the wake-ups are all that it costs.
pub(super) const WAKE_EVERY: Duration = Duration::from_millis(50);

/// What one attempt to advance a lane's non-blocking calls achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PollStatus {
    /// Nothing, and the eventcount will be notified when there is more.
    Stuck,
    /// Nothing, and only asking again will tell.
    Polling,
    Moved,
}

/// A wait key on the calling thread's own bit.
pub(super) fn wait_key(eventcount: &EventCount) -> WaitKey {
    static THREADS: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NUMBER: u32 = THREADS.fetch_add(1, Relaxed));
    eventcount.wait_key(NUMBER.with(|number| *number))
}

/// Where no eventcount will be notified, naps are a small part of the wait so far, which bounds both delay and cost.
pub(super) fn sleep_limit(status: PollStatus, waited: Duration) -> Duration {
    match status {
        PollStatus::Stuck => waited.clamp(YIELD_TIME, (waited / 8).clamp(WAKE_EVERY, 2 * WAKE_EVERY)),
        _ => {
            let longest = (waited / 256).clamp(Duration::from_millis(4), Duration::from_millis(16));
            (waited / 8).clamp(Duration::from_micros(50), longest)
        }
    }
}

impl Comm {
    /// Has the thread with this key woken by whatever comes next. It polls once more before it sleeps.
    pub(super) fn register_sleeper(&self, wait_key: WaitKey) {
        self.flight_recorder().flags.sleepers.register(wait_key);
        if !self.topology.is_one_host() {
            self.is_network_watched.store(self.membership.watch_network(), Relaxed);
        }
    }

    /// The status of a registered sleeper that waits for a peer.
    pub(super) fn waiting_status(&self) -> PollStatus {
        if self.is_network_watched.load(Relaxed) { PollStatus::Stuck } else { PollStatus::Polling }
    }
}
