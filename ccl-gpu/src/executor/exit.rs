//! Keeps our threads out of an OpenCL driver that is shutting down, which would crash a process that exits with calls
//! queued. Exit handlers run before the destructors of a driver that was loaded earlier.

use super::{CLOSE_TIMEOUT, wait_for};
use ccl_core::{comm::Comm, fork::PerProcess, sync::Mutex};
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

/// How long a process that exits waits for its queued calls.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

static ALL: PerProcess<Mutex<Vec<Weak<DriverUsers>>>> = PerProcess::new();

/// Counts what a communicator's calls may still do in the driver.
pub struct DriverUsers {
    comm: Arc<Comm>,
    count: AtomicUsize,
}

impl DriverUsers {
    pub fn new(comm: &Arc<Comm>) -> Arc<Self> {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler is an ordinary function of this library.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(end_calls) });
        let users = Arc::new(Self { comm: comm.clone(), count: AtomicUsize::new(0) });
        let mut all = ALL.get().lock();
        all.retain(|users| users.strong_count() > 0);
        all.push(Arc::downgrade(&users));
        users
    }

    pub fn add(self: &Arc<Self>) -> DriverUser {
        self.count.fetch_add(1, Relaxed);
        DriverUser(self.clone())
    }

    fn is_idle(&self) -> bool {
        self.count.load(Acquire) == 0
    }
}

/// The process's exit waits until it is dropped, so it comes last among the fields that own a driver's objects.
pub struct DriverUser(Arc<DriverUsers>);

impl Clone for DriverUser {
    fn clone(&self) -> Self {
        self.0.add()
    }
}

impl Drop for DriverUser {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Release);
    }
}

extern "C" fn end_calls() {
    let mut busy: Vec<_> = ALL.get().lock().iter().filter_map(Weak::upgrade).collect();
    if !wait_for(EXIT_TIMEOUT, || busy.iter().all(|users| users.is_idle())) {
        busy.retain(|users| !users.is_idle());
        busy.iter().for_each(|users| users.comm.abort("exited while its device calls were queued"));
        wait_for(CLOSE_TIMEOUT, || busy.iter().all(|users| users.is_idle()));
    }
}
