//! Sleeping on the completion queues.

use super::Rails;
use std::os::fd::RawFd;

impl Rails {
    /// The descriptors that become readable once a poll would make progress, unless it is unsafe to sleep on them.
    pub fn prepare_to_sleep(&mut self) -> Option<Vec<RawFd>> {
        if self.failure.is_some() || !self.finished.is_empty() {
            return None;
        }
        // Whichever endpoint ends the wait, the next poll has to read it.
        self.polls_until_idle_read = 0;
        let endpoints = self
            .rails
            .iter()
            .flat_map(|rail| rail.endpoints.iter().flatten().map(|endpoint| rail.domain.try_wait(endpoint)));
        endpoints.collect()
    }
}
