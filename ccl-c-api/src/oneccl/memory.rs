//! Allocation and registration. Registered memory is no faster than any other, so that only keeps accounts.

use super::{attempt, device, host_memory, onecclComm_t, onecclResult_t};
use crate::{
    arguments::required,
    dispatch::{COMMS, handle},
    sycl,
};
use ccl_core::error;
use std::{
    ffi::c_void,
    ptr::{self, NonNull},
};

#[unsafe(no_mangle)]
extern "C" fn onecclMemAlloc(address: Option<&mut *mut u8>, bytes: usize) -> onecclResult_t {
    attempt("onecclMemAlloc", || {
        let address = required(address, "ptr")?;
        *address = ptr::null_mut();
        let on_device = device::chosen().map_or(Ok(None), |index| sycl::allocate(index, bytes))?;
        *address = on_device.map_or_else(|| host_memory::allocate(bytes), Ok)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclMemFree(address: *mut u8) -> onecclResult_t {
    attempt("onecclMemFree", || {
        // SAFETY: the C caller has finished with the memory.
        if address.is_null() || unsafe { sycl::free(address)? || host_memory::free(address) } {
            return Ok(());
        }
        Err(error!(InvalidArgument, "{address:p} is not from onecclMemAlloc, or was freed already"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommRegister(
    comm: onecclComm_t,
    buffer: Option<NonNull<c_void>>,
    _bytes: usize,
    registration: Option<&mut usize>,
) -> onecclResult_t {
    attempt("onecclCommRegister", || {
        let (comm, registration) = (COMMS.get(handle(comm))?, required(registration, "handle")?);
        *registration = comm.state.registrations.add(required(buffer, "buff")?.addr().get());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDeregister(comm: onecclComm_t, registration: usize) -> onecclResult_t {
    attempt("onecclCommDeregister", || COMMS.get(handle(comm))?.state.registrations.remove(registration))
}
