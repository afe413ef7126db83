//! Knows whether any device call of this process is unfinished.

use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static STARTING: RwLock<()> = RwLock::new(());
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// Counts a call of this process as unfinished, from before its launch.
pub struct Unfinished(());

impl Unfinished {
    pub fn new() -> Self {
        let _starting = STARTING.read();
        UNFINISHED.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

/// Runs something that waits for the whole device, but only if no call of this process is unfinished, and lets none
/// start meanwhile. Such a call might wait for a later one, which the driver would keep from starting.
pub fn if_process_is_idle<T>(action: impl FnOnce() -> T) -> Option<T> {
    let _alone = STARTING.try_write().ok()?;
    (UNFINISHED.load(SeqCst) == 0).then(action)
}
