//! A communicator's life. No field of `onecclConfig_t` has a meaning here, so none is read: real callers pass
//! one that is zeroed or not initialised.

use super::{FACE, attempt, device, onecclComm_t, onecclResult_t};
use crate::{
    arguments::{natural, non_null, required},
    comm_state::State,
    dispatch::{COMMS, adopt, handle},
    sycl,
    translation::communicator::{devices, options, split_arguments},
};
use ccl::{Result, UniqueId, internal};
use ccl_core::sync::Mutex;
use std::{
    collections::BTreeSet,
    ffi::{c_int, c_void},
    ptr,
};

/// An abort frees the communicator, yet some callers destroy it afterwards. That is allowed once.
static ABORTED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

#[repr(C)]
struct onecclUniqueId([u8; 4096]);

fn join(comm: Option<&mut onecclComm_t>, size: usize, id: &onecclUniqueId, rank: c_int) -> Result<()> {
    let comm = required(comm, "comm")?;
    *comm = ptr::null_mut();
    let communicator =
        options().join_unique_id(&UniqueId::from_bytes(&id.0)?, natural(rank, "rank")?, size)?;
    *comm = adopt(communicator, State { device: device::current(), ..State::default() })?;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetUniqueId(id: Option<&mut onecclUniqueId>) -> onecclResult_t {
    attempt("onecclGetUniqueId", || {
        let (used, rest) = required(id, "uniqueId")?.0.split_at_mut(UniqueId::BYTES);
        used.copy_from_slice(&UniqueId::new()?.to_bytes());
        rest.fill(0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommInitRank(
    comm: Option<&mut onecclComm_t>,
    size: usize,
    id: onecclUniqueId,
    rank: c_int,
) -> onecclResult_t {
    attempt("onecclCommInitRank", || join(comm, size, &id, rank))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommInitRankConfig(
    comm: Option<&mut onecclComm_t>,
    size: usize,
    id: onecclUniqueId,
    rank: c_int,
    _config: *const c_void,
) -> onecclResult_t {
    attempt("onecclCommInitRankConfig", || join(comm, size, &id, rank))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclCommInitAll(
    comms: *mut onecclComm_t,
    size: c_int,
    list: *const c_int,
) -> onecclResult_t {
    attempt("onecclCommInitAll", || {
        let (comms, size) = (non_null(comms, "comm")?, natural(size, "ndev")?);
        // SAFETY: a list has an entry for each rank.
        let device_of = unsafe { devices(list, size) }?;
        if !list.is_null() {
            (0..size).try_for_each(|rank| sycl::check_device(device_of(rank)))?;
        }
        for (rank, communicator) in options().local(size, Ok)?.into_iter().enumerate() {
            let device = device_of(rank) as c_int;
            let comm = adopt(communicator, State { device, single_process: true, ..State::default() })?;
            // SAFETY: `comms` has room for each rank.
            unsafe { comms.add(rank).write(comm) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommSplit(
    comm: onecclComm_t,
    color: c_int,
    key: c_int,
    part: Option<&mut onecclComm_t>,
    _config: *const c_void,
) -> onecclResult_t {
    attempt("onecclCommSplit", || {
        let comm = COMMS.get(handle(comm))?;
        let (part, color) = split_arguments(FACE, &comm, part, color)?;
        *part = ptr::null_mut();
        if let Some(communicator) = comm.communicator.split(color, key.into())? {
            let State { device, single_process, .. } = comm.state;
            *part = adopt(communicator, State { device, single_process, ..State::default() })?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommFinalize(comm: onecclComm_t) -> onecclResult_t {
    attempt("onecclCommFinalize", || {
        let comm = COMMS.get(handle(comm))?;
        if comm.state.single_process {
            comm.communicator.check()
        } else {
            internal::finalize(&comm.communicator)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDestroy(comm: onecclComm_t) -> onecclResult_t {
    attempt("onecclCommDestroy", || match COMMS.remove(handle(comm)) {
        Err(error) if !ABORTED.lock().remove(&handle(comm)) => Err(error),
        // Queued calls end first, however long their queues take. A failure among them has been printed.
        removed => removed.and_then(|comm| internal::finish_queued(&comm.communicator)).or(Ok(())),
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommAbort(comm: onecclComm_t) -> onecclResult_t {
    super::unasked::acknowledge();
    attempt("onecclCommAbort", || {
        let aborted = COMMS.remove(handle(comm))?;
        ABORTED.lock().insert(handle(comm));
        aborted.communicator.abort();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommGetAsyncError(comm: onecclComm_t) -> onecclResult_t {
    super::unasked::acknowledge();
    attempt("onecclCommGetAsyncError", || COMMS.get(handle(comm))?.communicator.check())
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommCount(comm: onecclComm_t, size: Option<&mut c_int>) -> onecclResult_t {
    attempt("onecclCommCount", || {
        *required(size, "size")? = COMMS.get(handle(comm))?.communicator.size() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommUserRank(comm: onecclComm_t, rank: Option<&mut c_int>) -> onecclResult_t {
    attempt("onecclCommUserRank", || {
        *required(rank, "rank")? = COMMS.get(handle(comm))?.communicator.rank() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDevice(comm: onecclComm_t, device: Option<&mut c_int>) -> onecclResult_t {
    attempt("onecclCommDevice", || {
        *required(device, "device")? = COMMS.get(handle(comm))?.state.device;
        Ok(())
    })
}
