//! Providers answer a send to a process that has ended with "busy", for ever, and try to connect each time.

use crate::net::Posted;
use ccl_core::Result;
use std::time::{Duration, Instant};

/// A peer that is there seldom keeps a provider busy for so long.
pub const EAGER_TIME: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// Spaces out the sends to one peer, so that a dead one does not slow every poll.
#[derive(Default)]
pub struct Retry {
    /// When the provider began to be busy, and when to ask it again.
    busy: Option<(Instant, Instant)>,
}

impl Retry {
    pub fn busy_since(&self) -> Option<Instant> {
        self.busy.map(|(since, _)| since)
    }

    pub fn attempt(&mut self, send: impl FnOnce() -> Result<Posted>) -> Result<Posted> {
        if self.busy.is_some_and(|(_, next)| Instant::now() < next) {
            return Ok(Posted::Busy);
        }
        let posted = send();
        self.busy = matches!(posted, Ok(Posted::Busy)).then(|| {
            let now = Instant::now();
            let since = self.busy.map_or(now, |(since, _)| since);
            (since, now + MAX_PAUSE.min((now - since).saturating_sub(EAGER_TIME) / 8))
        });
        posted
    }
}
