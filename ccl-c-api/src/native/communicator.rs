//! A communicator's life after it has been made.

use super::{attempt, ccl_rs_comm, ccl_rs_status};
use crate::{
    arguments::{required, text},
    dispatch::{COMMS, adopt, handle, refuse},
};
use ccl::{Communicator, Result, raw::Collective};
use ccl_core::error;
use std::{
    ffi::{c_char, c_int},
    ptr,
    time::Duration,
};

/// The color of a rank that wants no part of a split.
pub const CCL_RS_NO_COLOR: i64 = -1;

fn query<T>(
    function: &str,
    comm: *const ccl_rs_comm,
    answer: Option<&mut T>,
    ask: fn(&Communicator) -> T,
) -> ccl_rs_status {
    attempt(function, || {
        *required(answer, "the place for the answer")? = ask(&COMMS.get(handle(comm))?.communicator);
        Ok(())
    })
}

fn split(comm: *mut ccl_rs_comm, color: i64, key: i64, part: Option<&mut *mut ccl_rs_comm>) -> Result<()> {
    let comm = COMMS.get(handle(comm))?;
    let part = required(part, "the place for the new communicator").and_then(|part| match color {
        CCL_RS_NO_COLOR.. => Ok(part),
        _ => Err(error!(InvalidArgument, "color is {color}, but must be CCL_RS_NO_COLOR or not negative")),
    });
    let part = part.inspect_err(|error| drop(refuse(&comm, Collective::Allgather, error.clone())))?;
    *part = ptr::null_mut();
    if let Some(communicator) = comm.communicator.split(color.try_into().ok(), key)? {
        *part = adopt(communicator, Default::default())?;
    }
    Ok(())
}

/// This rank, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_rank(comm: *const ccl_rs_comm, rank: Option<&mut c_int>) -> ccl_rs_status {
    query("ccl_rs_comm_rank", comm, rank, |comm| comm.rank() as c_int)
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_size(comm: *const ccl_rs_comm, size: Option<&mut c_int>) -> ccl_rs_status {
    query("ccl_rs_comm_size", comm, size, |comm| comm.size() as c_int)
}

/// How many collectives this rank has completed. Refused calls count, a fused batch is one and a split is two.
/// A grow is one, or two if the ranks fail to meet.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_completed_calls(
    comm: *const ccl_rs_comm,
    calls: Option<&mut u64>,
) -> ccl_rs_status {
    query("ccl_rs_comm_completed_calls", comm, calls, Communicator::completed_calls)
}

/// Collective: the ranks of each color get a communicator of their own, ordered by key and then by their rank
/// here. With CCL_RS_NO_COLOR, *part is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_split(
    comm: *mut ccl_rs_comm,
    color: i64,
    key: i64,
    part: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_split", || split(comm, color, key, part))
}

/// Collective: a communicator of the same ranks, whose calls are independent of this one's.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_duplicate(
    comm: *mut ccl_rs_comm,
    copy: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_duplicate", || split(comm, 0, 0, copy))
}

/// How long calls wait for a live rank before they fail. 0 is for ever.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_set_timeout(comm: *mut ccl_rs_comm, seconds: f64) -> ccl_rs_status {
    attempt("ccl_rs_comm_set_timeout", || {
        if seconds.is_nan() || seconds < 0.0 {
            return Err(error!(InvalidArgument, "seconds is {seconds}, but must be 0 or more"));
        }
        let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0);
        COMMS.get(handle(comm))?.communicator.set_timeout(timeout);
        Ok(())
    })
}

/// Collective: what later sums of floats send between hosts, "exact", "bf16" or "int8", in place of CCL_WIRE. Ranks that
/// give different formats get an error. comm may also be an onecclComm_t.
///
/// # Safety
/// wire ends with a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_comm_set_wire(comm: *mut ccl_rs_comm, wire: *const c_char) -> ccl_rs_status {
    attempt("ccl_rs_comm_set_wire", || {
        let comm = COMMS.get(handle(comm))?;
        // SAFETY: by the caller's promise.
        let wire = unsafe { text(wire, "wire") }.and_then(|name| name.parse());
        comm.communicator
            .set_wire(wire.inspect_err(|error| drop(refuse(&comm, Collective::Allgather, error.clone())))?)
    })
}

/// For a wrapper whose callers may never ask how a call on a device has ended. A call that fails then holds its queue
/// until ccl_rs_comm_check or ccl_rs_comm_abort has been called, as CCL_ON_DEVICE_ERROR describes.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_set_unattended(comm: *mut ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_set_unattended", || {
        COMMS.get(handle(comm)).map(|comm| ccl::internal::devices(&comm.communicator).set_unattended())
    })
}

/// The error that has ended this communicator, on any rank, if one has. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_check(comm: *const ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_check", || COMMS.get(handle(comm))?.communicator.check())
}

/// For a caller whose own limit on a wait has run out: returns CCL_RS_TIMEOUT, and blames the rank that the running
/// collective waits for, as a timeout would. It ends nothing. CCL_RS_OK means that none has waited some 20 ms yet.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_find_late(comm: *const ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_find_late", || {
        ccl::internal::core(&COMMS.get(handle(comm))?.communicator).find_late()
    })
}

/// Ends every wait on this communicator, on all ranks, with an error. Any thread may call it. The handle stays
/// valid, to be shrunk and destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_abort(comm: *mut ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_abort", || COMMS.get(handle(comm)).map(|comm| comm.communicator.abort()))
}

/// Collective: waits for all ranks and checks that they made the same calls. It destroys comm even if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_close(comm: *mut ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_close", || {
        // The handle outlasts the wait, so that another thread can abort it.
        let closed = ccl::internal::finalize(&COMMS.get(handle(comm))?.communicator);
        closed.and(COMMS.remove(handle(comm)).map(drop))
    })
}

/// Frees comm without waiting for any rank. If calls that it started are still running, that aborts it.
/// A program may also exit without it.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_destroy(comm: *mut ccl_rs_comm) -> ccl_rs_status {
    attempt("ccl_rs_comm_destroy", || COMMS.remove(handle(comm)).map(drop))
}
