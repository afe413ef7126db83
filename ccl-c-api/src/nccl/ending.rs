//! Errors of queued calls, and the ways in which a communicator ends.
//!
//! A failed call holds its stream until the communicator is aborted, revoked or destroyed, as in NCCL. Were it freed
//! as soon as a watchdog thread had seen the error, the program's own thread would go on with the failed call's output.

use super::{
    boundary::{Progress, attempt, attempt_async, ncclResult_t, report},
    comm::{NcclComm, ncclComm_t},
    group, task,
};
use crate::arguments::required;
use ccl::{Result, internal};
use ccl_core::error;
use std::{
    ffi::c_int,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

const LOOK_EVERY: Duration = Duration::from_micros(200);

/// Stops the communicator's calls, and frees its streams.
///
/// That fails it on all ranks, so one without calls is left as it is. Programs also abort at their ordinary end, while
/// a slower rank is still in its last call.
pub fn revoke(nccl: &NcclComm) {
    nccl.is_revoked.store(true, SeqCst);
    let Ok(comm) = nccl.joined() else { return };
    let engine = internal::devices(&comm.communicator);
    engine.release();
    if nccl.has_running_task() || !engine.is_idle() {
        comm.communicator.abort();
    }
}

/// Waits for the calls and replays that are queued. It waits for no rank, as one thread may stand for several.
/// Gives the error of a failed call, unless the program knows it.
fn finish(nccl: &NcclComm) -> Result<()> {
    let Ok(comm) = nccl.joined() else { return Ok(()) };
    let (engine, core) = (internal::devices(&comm.communicator), internal::core(&comm.communicator));
    let mut outcome = engine.finish();
    while outcome.is_ok() && !engine.is_idle() {
        std::thread::sleep(LOOK_EVERY);
        outcome = core.check();
    }
    if engine.is_error_taken() || nccl.is_revoked.load(SeqCst) { Ok(()) } else { outcome }
}

fn wait_for_tasks(nccl: &NcclComm) {
    let last = nccl.last_task.lock().clone();
    last.iter().for_each(|outcome| _ = outcome.wait());
}

fn state(nccl: &NcclComm) -> Result<Progress> {
    let last = nccl.last_task.lock().clone();
    match last.as_ref().map(|outcome| outcome.get()) {
        Some(None) => return Ok(Progress::InProgress),
        Some(Some(Err(error))) if !nccl.is_blocking => return Err(error.clone()),
        _ => {}
    }
    let comm = nccl.joined()?;
    if !nccl.is_revoked.load(SeqCst) {
        internal::core(&comm.communicator).check()?;
    }
    Ok(Progress::Done)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: ncclComm_t, result: Option<&mut c_int>) -> ncclResult_t {
    const FUNCTION: &str = "ncclCommGetAsyncError";
    attempt(FUNCTION, || {
        let (nccl, result) = (NcclComm::get(comm)?, required(result, "asyncError")?);
        let state = match state(&nccl) {
            Ok(Progress::Done) => ncclResult_t::Success,
            Ok(Progress::InProgress) => ncclResult_t::InProgress,
            Err(error) => {
                nccl.joined().iter().for_each(|comm| internal::devices(&comm.communicator).take_error());
                report(FUNCTION, error)
            }
        };
        *result = state as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t {
    const FUNCTION: &str = "ncclCommFinalize";
    attempt_async(FUNCTION, || {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        let nccl = Arc::clone(&*NcclComm::get(comm)?);
        task::start(FUNCTION, vec![nccl.clone()], move || finish(&nccl))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t {
    attempt_async("ncclCommDestroy", || {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        let nccl = NcclComm::remove(comm)?;
        group::at_end(move || {
            wait_for_tasks(&nccl);
            let finished = finish(&nccl);
            nccl.detach();
            finished.map(|()| Progress::Done)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t {
    attempt_async("ncclCommAbort", || {
        if comm.is_null() {
            return Ok(Progress::Done);
        }
        let nccl = NcclComm::remove(comm)?;
        nccl.is_aborted.store(true, SeqCst);
        revoke(&nccl);
        group::at_end(move || {
            wait_for_tasks(&nccl);
            nccl.detach();
            Ok(Progress::Done)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: ncclComm_t, flags: c_int) -> ncclResult_t {
    attempt("ncclCommRevoke", || {
        if flags != 0 {
            return Err(error!(InvalidArgument, "revokeFlags is {flags}, but must be NCCL_REVOKE_DEFAULT"));
        }
        if !comm.is_null() {
            NcclComm::get(comm).map(|nccl| revoke(&nccl))?;
        }
        Ok(())
    })
}
