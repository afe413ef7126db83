//! Allocation and registration. Registered memory is no faster than any other, so that only keeps accounts.

use super::{attempt, device, onecclComm_t, onecclResult_t};
use crate::{
    arguments::required,
    dispatch::{COMMS, handle},
    sycl,
};
use ccl_core::error;
use ccl_core::sync::Mutex;
use std::{
    alloc::{self, Layout},
    collections::BTreeMap,
    ffi::c_void,
    ptr::{self, NonNull},
};

const CACHE_LINE: usize = 64;

static ALLOCATIONS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn onecclMemAlloc(address: Option<&mut *mut u8>, bytes: usize) -> onecclResult_t {
    attempt("onecclMemAlloc", || {
        let address = required(address, "ptr")?;
        *address = ptr::null_mut();
        if let Some(on_device) = device::chosen().map_or(Ok(None), |index| sycl::allocate(index, bytes))? {
            *address = on_device;
            return Ok(());
        }
        let shortage = || error!(System, "cannot allocate {bytes} bytes");
        let layout = Layout::from_size_align(bytes.max(1), CACHE_LINE).map_err(|_| shortage())?;
        // SAFETY: the layout is not empty.
        *address = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(shortage)?.as_ptr();
        ALLOCATIONS.lock().insert(address.addr(), layout);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclMemFree(address: *mut u8) -> onecclResult_t {
    attempt("onecclMemFree", || {
        // SAFETY: the C caller has finished with the memory.
        if unsafe { sycl::free(address) }? {
            return Ok(());
        }
        match ALLOCATIONS.lock().remove(&address.addr()) {
            // SAFETY: it was allocated with this layout, and not freed since.
            Some(layout) => unsafe { alloc::dealloc(address, layout) },
            None if address.is_null() => {}
            None => {
                return Err(error!(
                    InvalidArgument,
                    "{address:p} is not from onecclMemAlloc, or was freed already"
                ));
            }
        }
        Ok(())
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
