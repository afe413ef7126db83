//! Allocation and registration. A window is a plain registration, as in NCCL on GPUs without symmetric memory.

use super::{
    boundary::{attempt, ncclResult_t},
    comm::{Gpu, NcclComm, ncclComm_t},
};
use crate::arguments::required;
use ccl::Result;
use ccl_core::{error, sync::Mutex};
use ccl_gpu::{Memory, MemoryKind};
use std::{collections::BTreeMap, ffi::c_int, num::NonZero};

/// Each keeps its device open, which would otherwise load its kernels again for the next.
type Allocation = (Box<dyn Memory>, Gpu);

static ALLOCATIONS: Mutex<BTreeMap<u64, Allocation>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(address: Option<&mut u64>, bytes: usize) -> ncclResult_t {
    attempt("ncclMemAlloc", || {
        let address = required(address, "ptr")?;
        *address = 0;
        if bytes > 0 {
            let gpu = Gpu::current()?;
            let memory = gpu.device.allocate(MemoryKind::Device, bytes)?;
            *address = memory.place().address();
            ALLOCATIONS.lock().insert(*address, (memory, gpu));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(address: u64) -> ncclResult_t {
    attempt("ncclMemFree", || {
        // Freeing waits for the device, so it comes after the lock.
        let removed = ALLOCATIONS.lock().remove(&address);
        if removed.is_none() && address != 0 {
            return Err(error!(
                InvalidArgument,
                "{address:#x} is not from ncclMemAlloc, or was freed already"
            ));
        }
        Ok(())
    })
}

fn register(comm: ncclComm_t, buffer: Option<NonZero<usize>>, handle: Option<&mut usize>) -> Result<()> {
    let (comm, handle) = (NcclComm::get(comm)?.joined()?, required(handle, "the place for the handle")?);
    *handle = comm.state.registrations.add(required(buffer, "buff")?.get());
    Ok(())
}

fn deregister(comm: ncclComm_t, handle: usize) -> Result<()> {
    NcclComm::get(comm)?.joined()?.state.registrations.remove(handle)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: ncclComm_t,
    buffer: Option<NonZero<usize>>,
    _bytes: usize,
    handle: Option<&mut usize>,
) -> ncclResult_t {
    attempt("ncclCommRegister", || register(comm, buffer, handle))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: ncclComm_t, handle: usize) -> ncclResult_t {
    attempt("ncclCommDeregister", || deregister(comm, handle))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: ncclComm_t,
    buffer: Option<NonZero<usize>>,
    _bytes: usize,
    window: Option<&mut usize>,
    _flags: c_int,
) -> ncclResult_t {
    attempt("ncclCommWindowRegister", || register(comm, buffer, window))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: ncclComm_t, window: usize) -> ncclResult_t {
    attempt("ncclCommWindowDeregister", || deregister(comm, window))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(
    comm: ncclComm_t,
    window: usize,
    address: Option<&mut usize>,
) -> ncclResult_t {
    attempt("ncclWinGetUserPtr", || {
        *required(address, "outUserPtr")? =
            NcclComm::get(comm)?.joined()?.state.registrations.address(window)?;
        Ok(())
    })
}
