//! Windows, and the one-sided calls on them.

use super::{attempt, ccl_rs_comm, ccl_rs_status};
use crate::{
    arguments::{natural, non_null, required},
    dispatch::{COMMS, handle, pointer},
    handles::Table,
};
use ccl::{Result, Window, internal, raw::Collective};
use std::{
    ffi::{c_int, c_void},
    ptr,
};

/// Memory on each rank that the other ranks of its host can read and write.
pub struct ccl_rs_window;

static WINDOWS: Table<Window<u8>> = Table::new("window", 0xCB);

fn with_peer(
    function: &str,
    window: *const ccl_rs_window,
    peer: c_int,
    body: impl FnOnce(&Window<u8>, usize) -> Result<()>,
) -> ccl_rs_status {
    attempt(function, || body(&*WINDOWS.get(handle(window))?, natural(peer, "peer")?))
}

/// Collective: gives each rank a part of so many bytes, all zero, which starts on a page. Ranks have to agree on
/// the number. It counts as two calls, and runs at once even inside a group, as all calls on a window do.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_create(
    comm: *mut ccl_rs_comm,
    bytes: usize,
    window: Option<&mut *mut ccl_rs_window>,
) -> ccl_rs_status {
    attempt("ccl_rs_window_create", || {
        let comm = &COMMS.get(handle(comm))?.communicator;
        let window = required(window, "window")
            .inspect_err(|error| drop(comm.refuse(Collective::Allgather, error.clone())))?;
        *window = ptr::null_mut();
        *window = pointer(WINDOWS.insert(comm.window(bytes)?)?);
        Ok(())
    })
}

/// Where the part of peer, which may be this rank, is mapped until the window is destroyed. This rank's own part can
/// be the buffer of any call. A peer on another host gives CCL_RS_UNSUPPORTED, here and in the calls below.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_part(
    window: *const ccl_rs_window,
    peer: c_int,
    part: Option<&mut *mut c_void>,
) -> ccl_rs_status {
    with_peer("ccl_rs_window_part", window, peer, |window, peer| {
        let part = required(part, "part")?;
        *part = ptr::null_mut();
        window.part(peer).map(|start| *part = start.as_ptr().cast())
    })
}

/// Copies bytes from source into the part of peer, at offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_window_put(
    window: *mut ccl_rs_window,
    source: *const c_void,
    bytes: usize,
    peer: c_int,
    offset: usize,
) -> ccl_rs_status {
    with_peer("ccl_rs_window_put", window, peer, |window, peer| {
        let source = if bytes == 0 { source } else { non_null(source, "source")? };
        // SAFETY: the C caller lends that many bytes.
        unsafe { internal::window(window).put(source.cast(), bytes, peer, offset) }
    })
}

/// Copies bytes from the part of peer, at offset, to target.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_window_get(
    window: *mut ccl_rs_window,
    target: *mut c_void,
    bytes: usize,
    peer: c_int,
    offset: usize,
) -> ccl_rs_status {
    with_peer("ccl_rs_window_get", window, peer, |window, peer| {
        let target = if bytes == 0 { target } else { non_null(target, "target")? };
        // SAFETY: the C caller lends that many bytes.
        unsafe { internal::window(window).get(target.cast(), bytes, peer, offset) }
    })
}

/// Lets one wait of peer end. That rank then sees all that this thread wrote before. Signals add up.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_signal(window: *mut ccl_rs_window, peer: c_int) -> ccl_rs_status {
    with_peer("ccl_rs_window_signal", window, peer, Window::signal)
}

/// Waits for a signal from peer, and uses it up. It fails if peer dies or destroys its window first.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_wait(window: *mut ccl_rs_window, peer: c_int) -> ccl_rs_status {
    with_peer("ccl_rs_window_wait", window, peer, Window::wait)
}

/// The same without blocking: *done is 1 if there was a signal, and else 0.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_test(
    window: *mut ccl_rs_window,
    peer: c_int,
    done: Option<&mut c_int>,
) -> ccl_rs_status {
    with_peer("ccl_rs_window_test", window, peer, |window, peer| {
        let done = required(done, "done")?;
        *done = 0;
        window.test(peer).map(|has_come| *done = has_come.into())
    })
}

/// Unmaps the window without waiting for any rank, before or after its communicator is destroyed. No running call
/// may have a buffer in it.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_window_destroy(window: *mut ccl_rs_window) -> ccl_rs_status {
    attempt("ccl_rs_window_destroy", || WINDOWS.remove(handle(window)).map(drop))
}
