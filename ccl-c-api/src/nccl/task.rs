//! Work that waits for other ranks: a start-up, split, shrink, grow or finalize.
//!
//! It runs on a thread of its own if its communicator is non-blocking, or if a group is open, in which one thread may
//! stand for several ranks.

use super::{
    boundary::Progress,
    comm::{NcclComm, Outcome},
    group,
};
use crate::dispatch;
use ccl::Result;
use ccl_core::{comm::set_interrupt_check, error, log, thread};
use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::SeqCst},
};

thread_local!(static RUNS_FOR: RefCell<Vec<Arc<NcclComm>>> = const { RefCell::new(Vec::new()) });

fn is_aborted() -> bool {
    RUNS_FOR.try_with(|comms| comms.borrow().iter().any(|comm| comm.is_aborted.load(SeqCst))).unwrap_or(false)
}

/// Runs `work` after the earlier tasks of `comms`, which are all in progress until it has ended.
/// The caller waits for it if any of them is blocking, since nobody polls that one.
pub fn start(
    function: &'static str,
    comms: Vec<Arc<NcclComm>>,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<Progress> {
    set_interrupt_check(is_aborted);
    let (outcome, is_blocking) = (Outcome::default(), comms.iter().any(|comm| comm.is_blocking));
    let earlier: Vec<_> =
        comms.iter().filter_map(|comm| comm.last_task.lock().replace(outcome.clone())).collect();
    let ended = outcome.clone();
    let run = move || {
        earlier.iter().for_each(|outcome| _ = outcome.wait());
        // Destructors of C++ statics call in after the thread's own variables are gone.
        let _ = RUNS_FOR.try_with(|current| current.replace(comms));
        let result = catch_unwind(AssertUnwindSafe(work));
        let _ = RUNS_FOR.try_with(RefCell::take);
        let result = result.unwrap_or_else(|_| Err(error!(System, "a bug in ccl-rs made it panic")));
        if let Some(error) =
            result.as_ref().err().filter(|error| !is_blocking && error.kind() != ccl::ErrorKind::Aborted)
        {
            log!(Error, "{function}: {error}");
        }
        ended.get_or_init(|| result);
    };
    if is_blocking && !dispatch::in_group() {
        run();
    } else if let Err(error) = thread::spawn("ccl-nccl-task", run) {
        outcome.get_or_init(|| Err(error));
    }
    group::at_end(move || match is_blocking || outcome.get().is_some() {
        true => outcome.wait().clone().map(|()| Progress::Done),
        false => Ok(Progress::InProgress),
    })
}
