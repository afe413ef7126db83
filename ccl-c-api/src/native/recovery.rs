//! Changing a communicator's ranks: shrink, repair and grow.

use super::{attempt, ccl_rs_comm, ccl_rs_status, joining::ccl_rs_unique_id};
use crate::{
    arguments::{natural, required},
    dispatch::{COMMS, adopt, handle, refuse},
};
use ccl::{Result, Shrunk, UniqueId, raw::Collective};
use std::{ffi::c_int, ptr};

fn read_id(id: Option<&ccl_rs_unique_id>) -> Result<Option<UniqueId>> {
    id.map(|id| UniqueId::from_bytes(&id.bytes)).transpose()
}

/// # Safety
/// `room` is null, or has room for `ranks`.
unsafe fn write_ranks(ranks: &[usize], room: *mut c_int) {
    for (place, &rank) in ranks.iter().enumerate().filter(|_| !room.is_null()) {
        // SAFETY: by the caller.
        unsafe { room.add(place).write(rank as c_int) };
    }
}

/// # Safety
/// `survivors` is null, or has room for all of the old ranks.
unsafe fn report(
    outcome: Shrunk,
    survivors: *mut c_int,
    last_call: Option<&mut u64>,
) -> Result<*mut ccl_rs_comm> {
    // SAFETY: by the caller.
    unsafe { write_ranks(&outcome.survivors, survivors) };
    if let Some(last_call) = last_call {
        *last_call = outcome.last_call;
    }
    adopt(outcome.communicator, Default::default())
}

/// Makes a working communicator of the ranks that also call this, in their old order. comm fails, if it has not,
/// and has still to be destroyed. survivors is NULL or has room for comm's size, and gets each new rank's old one.
/// last_call is NULL or gets the last collective that all survivors completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_comm_shrink(
    comm: *mut ccl_rs_comm,
    shrunk: Option<&mut *mut ccl_rs_comm>,
    survivors: *mut c_int,
    last_call: Option<&mut u64>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_shrink", || {
        let shrunk = required(shrunk, "shrunk")?;
        *shrunk = ptr::null_mut();
        let outcome = COMMS.get(handle(comm))?.communicator.shrink()?;
        // SAFETY: by the C caller's promise.
        *shrunk = unsafe { report(outcome, survivors, last_call) }?;
        Ok(())
    })
}

/// As ccl_rs_comm_shrink, but new processes take the places of the lost ranks. If id is NULL they call ccl_rs_init,
/// as those that `ccl run --replace` starts do. Otherwise all survivors give the same new id, and they call
/// ccl_rs_init_with_id. survivors gets the survivors' old ranks, as many as *repaired has ranks that are no
/// newcomers. If the newcomers do not come in time this fails, and comm can still be shrunk or repaired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_comm_repair(
    comm: *mut ccl_rs_comm,
    id: Option<&ccl_rs_unique_id>,
    repaired: Option<&mut *mut ccl_rs_comm>,
    survivors: *mut c_int,
    last_call: Option<&mut u64>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_repair", || {
        let repaired = required(repaired, "repaired")?;
        *repaired = ptr::null_mut();
        let comm = COMMS.get(handle(comm))?;
        let outcome = match read_id(id)? {
            Some(id) => comm.communicator.repair_with_id(&id),
            None => comm.communicator.repair(),
        }?;
        // SAFETY: by the C caller's promise.
        *repaired = unsafe { report(outcome, survivors, last_call) }?;
        Ok(())
    })
}

/// Collective: makes a communicator of size ranks, in which comm's keep their numbers. The further ranks call
/// ccl_rs_init_with_id with id, which is new. One member has to give it, and the others may give NULL.
/// It succeeds on all ranks or on none. Either way comm goes on working, unless it has lost a rank.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_grow(
    comm: *mut ccl_rs_comm,
    id: Option<&ccl_rs_unique_id>,
    size: c_int,
    grown: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_grow", || {
        let comm = COMMS.get(handle(comm))?;
        let arguments = required(grown, "grown").and_then(|grown| {
            *grown = ptr::null_mut();
            Ok((grown, read_id(id)?, natural(size, "size")?))
        });
        let (grown, id, size) =
            arguments.inspect_err(|error| drop(refuse(&comm, Collective::Allgather, error.clone())))?;
        *grown = adopt(comm.communicator.grow(id.as_ref(), size)?, Default::default())?;
        Ok(())
    })
}

/// The ranks that joined in the grow or repair that made comm, in order. ranks is NULL or has room for comm's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_comm_newcomers(
    comm: *const ccl_rs_comm,
    ranks: *mut c_int,
    count: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_newcomers", || {
        let comm = COMMS.get(handle(comm))?;
        let newcomers = comm.communicator.newcomers();
        *required(count, "count")? = newcomers.len() as c_int;
        // SAFETY: by the C caller's promise.
        unsafe { write_ranks(newcomers, ranks) };
        Ok(())
    })
}

/// 1 if this rank is one of comm's newcomers, which lack the others' state, and else 0.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_comm_is_newcomer(
    comm: *const ccl_rs_comm,
    is_newcomer: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_comm_is_newcomer", || {
        *required(is_newcomer, "is_newcomer")? = COMMS.get(handle(comm))?.communicator.is_newcomer().into();
        Ok(())
    })
}
