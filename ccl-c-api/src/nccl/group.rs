//! Groups. Beside calls, NCCL's hold start-ups and the ends of communicators.

use super::boundary::{Progress, attempt, attempt_async, ncclResult_t};
use crate::dispatch;
use ccl::Result;
use ccl_core::error;
use std::cell::RefCell;

type Deferred = Box<dyn FnOnce() -> Result<Progress>>;

thread_local!(static DEFERRED: RefCell<Vec<Deferred>> = const { RefCell::new(Vec::new()) });

/// Runs `action` once the thread's open group has started its calls, or at once if there is none.
pub fn at_end(action: impl FnOnce() -> Result<Progress> + 'static) -> Result<Progress> {
    if !dispatch::in_group() {
        return action();
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.push(Box::new(action)));
    Ok(Progress::Done)
}

fn end() -> Result<Progress> {
    let mut outcome = dispatch::end_group(false).map(|()| Progress::Done);
    if !dispatch::in_group() {
        for action in DEFERRED.try_with(RefCell::take).unwrap_or_default() {
            let result = action();
            outcome = outcome.and_then(|so_far| Ok(so_far.max(result?)));
        }
    }
    outcome
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> ncclResult_t {
    attempt("ncclGroupStart", dispatch::start_group)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> ncclResult_t {
    attempt_async("ncclGroupEnd", end)
}

/// It still ends the group, whose calls must not run.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(_estimate: usize) -> ncclResult_t {
    attempt("ncclGroupSimulateEnd", || {
        let error = error!(Unsupported, "ccl-rs does not estimate a group's time; `ccl bench` measures it");
        dispatch::fail_group(&error);
        end().and(Err(error))
    })
}
