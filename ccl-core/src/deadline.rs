//! How long to wait for a live rank: first warn, then time out.
//!
//! A scheduler or a debugger may stop a whole job for hours, which is no rank's fault. No clock tells that time
//! apart, so a waiter reads its deadline often, and a long gap between two readings counts as a short one.

use crate::{ErrorExt, Result, error, log};
use std::fmt::Display;
use std::time::{Duration, Instant};

/// The most that a gap counts is a quarter of the timeout, within these bounds.
const MIN_GAP: Duration = Duration::from_millis(100);
const MAX_GAP: Duration = Duration::from_secs(1);

/// The limits of one wait. Read it at least ten times a second, or it may run slow.
#[derive(Clone, Debug)]
pub struct Deadline {
    /// `None` is never. It may change during the wait.
    pub timeout: Option<Duration>,
    /// `None` once the warning has been given.
    warn_after: Option<Duration>,
    waited: Duration,
    read_at: Instant,
}

impl Deadline {
    /// Starts now.
    pub fn new(timeout: Option<Duration>, warn_after: Option<Duration>) -> Self {
        Self { timeout, warn_after, waited: Duration::ZERO, read_at: Instant::now() }
    }

    /// The time since the start during which this process ran.
    pub fn waited(&mut self) -> Duration {
        let now = Instant::now();
        let max_gap = self.timeout.map_or(MAX_GAP, |timeout| (timeout / 4).clamp(MIN_GAP, MAX_GAP));
        self.waited += max_gap.min(now - self.read_at);
        self.read_at = now;
        self.waited
    }

    pub fn has_expired(&mut self) -> bool {
        let waited = self.waited();
        self.timeout.is_some_and(|timeout| waited >= timeout)
    }

    /// True once, when it is time to warn.
    pub fn take_warning(&mut self) -> bool {
        let waited = self.waited();
        self.warn_after.take_if(|limit| waited >= *limit).is_some()
    }

    /// Whether the warning or the timeout is at most `lead` away, and more than half of its time has passed.
    pub fn is_near(&mut self, lead: Duration) -> bool {
        let waited = self.waited();
        self.timeout.into_iter().chain(self.warn_after).any(|limit| waited + lead.min(limit / 2) >= limit)
    }

    /// Warns once that `call` is still waiting on `rank`, and later fails. Only then is `cause` asked for the rank
    /// to blame, and for a clause such as "rank 2 never came".
    pub fn check(
        &mut self,
        rank: usize,
        call: impl Display,
        cause: impl FnOnce() -> (Option<usize>, String),
    ) -> Result<()> {
        let has_expired = self.has_expired();
        if !has_expired && !self.take_warning() {
            return Ok(());
        }
        let (culprit, cause) = cause();
        let seconds = self.waited.as_secs_f64();
        if has_expired {
            let error = error!(Timeout, "{call}: gave up after {seconds:.1} s (CCL_TIMEOUT): {cause}");
            return Err(culprit.into_iter().fold(error, ErrorExt::blaming));
        }
        log!(Warn, "rank {rank}: {call}: still waiting after {seconds:.1} s: {cause}");
        Ok(())
    }
}
