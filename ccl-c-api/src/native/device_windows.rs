//! Windows on device memory.

use super::queue::{ccl_rs_queue, read_queue};
use super::{attempt, ccl_rs_comm, ccl_rs_status};
use crate::{
    arguments::{natural, required},
    dispatch::{COMMS, handle, pointer},
    handles::Table,
};
use ccl::raw::{Collective, On};
use ccl::{DataType, Result, internal};
use ccl_gpu::{Engine, OneSided, Place, Window};
use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

/// Device memory on each rank that the devices of its host can read and write, on CUDA and Level Zero.
pub struct ccl_rs_device_window;

struct DeviceWindow {
    window: Arc<Window>,
    engine: Arc<Engine>,
}

static WINDOWS: Table<DeviceWindow> = Table::new("device window", 0xC6);

/// # Safety
/// Here and below, `queue` is null or as its type describes.
unsafe fn required_queue(queue: *const ccl_rs_queue) -> Result<On> {
    // SAFETY: by the caller's promise.
    required(unsafe { read_queue(queue) }?, "queue")
}

unsafe fn create(
    function: &str,
    comm: *mut ccl_rs_comm,
    queue: *const ccl_rs_queue,
    result: Option<&mut *mut ccl_rs_device_window>,
    make: impl FnOnce(&Engine, &On) -> Result<Arc<Window>>,
) -> ccl_rs_status {
    attempt(function, || {
        let comm = &COMMS.get(handle(comm))?.communicator;
        let count_refusal = |error: &ccl::Error| drop(comm.refuse(Collective::Allgather, error.clone()));
        let result = required(result, "window").inspect_err(count_refusal)?;
        *result = ptr::null_mut();
        // SAFETY: by the caller's promise.
        let on = unsafe { required_queue(queue) }.inspect_err(count_refusal)?;
        let engine = internal::devices(comm).clone();
        *result = pointer(WINDOWS.insert(DeviceWindow { window: make(&engine, &on)?, engine })?);
        Ok(())
    })
}

/// Queues the call that `call` makes of the window and the peer.
unsafe fn start(
    function: &str,
    window: *mut ccl_rs_device_window,
    peer: c_int,
    queue: *const ccl_rs_queue,
    call: impl FnOnce(&Window, usize) -> Result<OneSided>,
) -> ccl_rs_status {
    attempt(function, || {
        let DeviceWindow { window, engine } = &*WINDOWS.get(handle(window))?;
        let call = call(window, natural(peer, "peer")?)?;
        // SAFETY: the C caller lends the queue, and a copy's buffer until the queue has passed the call.
        unsafe { engine.start_one_sided(window, call, &required_queue(queue)?) }.map(drop)
    })
}

/// Collective: gives each rank a part of so many bytes on the queue's device, all zero. Ranks have to agree on the
/// number. It blocks until the others have come, even inside a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_create(
    comm: *mut ccl_rs_comm,
    bytes: usize,
    queue: *const ccl_rs_queue,
    window: Option<&mut *mut ccl_rs_device_window>,
) -> ccl_rs_status {
    // SAFETY: the C caller lends the queue.
    unsafe {
        create("ccl_rs_device_window_create", comm, queue, window, |engine, on| {
            engine.window(bytes, DataType::U8, on)
        })
    }
}

/// The same for memory of the caller's, which lies in one plain device allocation. Ranks may bring different sizes.
/// The memory stays allocated until all ranks have destroyed the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_register(
    comm: *mut ccl_rs_comm,
    part: *mut c_void,
    bytes: usize,
    queue: *const ccl_rs_queue,
    window: Option<&mut *mut ccl_rs_device_window>,
) -> ccl_rs_status {
    // SAFETY: the C caller lends the queue and the memory.
    unsafe {
        create("ccl_rs_device_window_register", comm, queue, window, |engine, on| {
            engine.register_window(part.cast(), bytes, on)
        })
    }
}

/// The address at which this rank's device sees the part of peer, which may be this rank. A peer that the device
/// cannot reach gives CCL_RS_UNSUPPORTED, here and in the calls below.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_device_window_part(
    window: *const ccl_rs_device_window,
    peer: c_int,
    part: Option<&mut *mut c_void>,
) -> ccl_rs_status {
    attempt("ccl_rs_device_window_part", || {
        let part = required(part, "part")?;
        *part = ptr::null_mut();
        *part = pointer(WINDOWS.get(handle(window))?.window.address(natural(peer, "peer")?)?);
        Ok(())
    })
}

/// Queues a copy from the device memory at source into the part of peer, at offset. This and the next three return
/// at once, even inside a group. A later failure comes from ccl_rs_comm_check and from the next call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_put(
    window: *mut ccl_rs_device_window,
    source: *const c_void,
    bytes: usize,
    peer: c_int,
    offset: usize,
    queue: *const ccl_rs_queue,
) -> ccl_rs_status {
    let from = Place::Pointer(source.addr() as u64);
    let put =
        |window: &Window, peer| Ok(OneSided::Copy { from, to: window.stretch(peer, offset, bytes)?, bytes });
    // SAFETY: the C caller lends the queue and the source.
    unsafe { start("ccl_rs_device_window_put", window, peer, queue, put) }
}

/// Queues a copy from the part of peer, at offset, to the device memory at target.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_get(
    window: *mut ccl_rs_device_window,
    target: *mut c_void,
    bytes: usize,
    peer: c_int,
    offset: usize,
    queue: *const ccl_rs_queue,
) -> ccl_rs_status {
    let to = Place::Pointer(target.addr() as u64);
    let get =
        |window: &Window, peer| Ok(OneSided::Copy { from: window.stretch(peer, offset, bytes)?, to, bytes });
    // SAFETY: the C caller lends the queue and the target.
    unsafe { start("ccl_rs_device_window_get", window, peer, queue, get) }
}

/// Queues a signal, which lets one wait of peer end. That rank's queue then sees all that this one wrote before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_signal(
    window: *mut ccl_rs_device_window,
    peer: c_int,
    queue: *const ccl_rs_queue,
) -> ccl_rs_status {
    // SAFETY: the C caller lends the queue.
    unsafe {
        start("ccl_rs_device_window_signal", window, peer, queue, |_, peer| Ok(OneSided::Signal { peer }))
    }
}

/// Has the queue's later work wait for a signal from peer, and uses it up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_wait(
    window: *mut ccl_rs_device_window,
    peer: c_int,
    queue: *const ccl_rs_queue,
) -> ccl_rs_status {
    // SAFETY: the C caller lends the queue.
    unsafe { start("ccl_rs_device_window_wait", window, peer, queue, |_, peer| Ok(OneSided::Wait { peer })) }
}

/// Uses up a signal from peer if there is one: *done is then 1, and else 0. It blocks until the queue has done its
/// earlier work, but does not wait for peer. It cannot be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_device_window_test(
    window: *mut ccl_rs_device_window,
    peer: c_int,
    queue: *const ccl_rs_queue,
    done: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_device_window_test", || {
        let (DeviceWindow { window, engine }, done) =
            (&*WINDOWS.get(handle(window))?, required(done, "done")?);
        *done = 0;
        // SAFETY: the C caller lends the queue.
        *done =
            unsafe { engine.test_signal(window, natural(peer, "peer")?, &required_queue(queue)?) }?.into();
        Ok(())
    })
}

/// Gives the window up without waiting for any rank. Its queued calls keep what they need.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_device_window_destroy(window: *mut ccl_rs_device_window) -> ccl_rs_status {
    attempt("ccl_rs_device_window_destroy", || WINDOWS.remove(handle(window)).map(drop))
}
