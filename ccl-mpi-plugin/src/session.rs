//! Our stay in MPI, from an `MPI_Init` to an `MPI_Finalize` that the program may call itself.

use crate::{
    abi::{self, Code},
    check,
    requests::Requests,
};
use mpi::{Threading, ffi};
use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

struct Session {
    level: Threading,
    requests: Requests,
}

/// `None` before the start, and from `MPI_Finalize` on.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

fn lock() -> MutexGuard<'static, Option<Session>> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" {
    /// glibc's `atexit` that also gives the status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn flag(query: unsafe extern "C" fn(*mut c_int) -> c_int) -> bool {
    let mut flag = 0;
    // SAFETY: these queries write one flag, and any thread may make them.
    unsafe { query(&mut flag) };
    flag != 0
}

fn check_thread(level: Threading) -> Result<(), Code> {
    if level >= Threading::Serialized || flag(ffi::MPI_Is_thread_main) {
        Ok(())
    } else {
        Err(abi::WRONG_THREAD)
    }
}

pub fn start() -> Result<Threading, Code> {
    let mut session = lock();
    if let Some(session) = &*session {
        return Ok(session.level);
    }
    if flag(ffi::MPI_Finalized) {
        return Err(abi::FINALIZED);
    }
    if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Multiple) {
        std::mem::forget(universe);
        // SAFETY: the plug-in is never unloaded.
        unsafe { on_exit(finalize_at_exit, ptr::without_provenance_mut(std::process::id() as usize)) };
    }
    let level = mpi::environment::threading_support();
    check_thread(level)?;
    let mut key = 0;
    // SAFETY: MPI is initialised. MPI_Finalize deletes this communicator's attributes before all else.
    unsafe {
        check(ffi::MPI_Comm_create_keyval(Some(do_not_copy), Some(finalizing), &mut key, ptr::null_mut()))?;
        check(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
    }
    *session = Some(Session { level, requests: Requests::default() });
    Ok(level)
}

/// Runs `action` if this thread may call MPI now.
pub fn with(action: impl FnOnce(&mut Requests) -> Result<(), Code>) -> Code {
    let Some(session) = &mut *lock() else { return abi::FINALIZED };
    check_thread(session.level).and_then(|()| action(&mut session.requests)).err().unwrap_or(0)
}

unsafe extern "C" fn do_not_copy(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a flag to set.
    unsafe { *copied = 0 };
    0
}

extern "C" fn finalizing(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let session = lock().take();
    // A failure here would end the program's MPI_Finalize, which has nothing to do with it.
    let _ = session.map(|session| session.requests.finish());
    0
}

/// MPI_Finalize waits for all ranks, so a process that fails skips it, and the launcher ends the job.
extern "C" fn finalize_at_exit(status: c_int, process: *mut c_void) {
    if process.addr() != std::process::id() as usize {
        return;
    }
    if status == 0 && !flag(ffi::MPI_Finalized) {
        // SAFETY: we initialised MPI, and `finalizing` stops our other threads from calling it.
        unsafe { ffi::MPI_Finalize() };
    }
}
