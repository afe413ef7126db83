//! The functions on windows.

use super::window::{Buffer, Window};
use super::{attempt, onecclComm_t, onecclResult_t};
use crate::{
    arguments::{natural, required},
    dispatch::{self, COMMS, Comm, handle, pointer},
    handles::{Ref, Table},
};
use ccl::Result;
use ccl_core::error;
use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr,
    sync::OnceLock,
};

type onecclWindow_t = *mut c_void;

/// A window is empty until its registration has run.
static WINDOWS: Table<OnceLock<Window>> = Table::new("window", 0xC9);

struct Registration {
    comm: Ref<Comm>,
    buffer: Result<Buffer>,
    window: u64,
}

thread_local! {
    /// One thread may stand for all ranks of `onecclCommInitAll`, so their registrations wait for its group's end.
    static DEFERRED: RefCell<Vec<Registration>> = const { RefCell::new(Vec::new()) };
}

impl Registration {
    fn run(self) -> Result<()> {
        let window = Window::register(&self.comm.communicator, self.buffer)
            .inspect_err(|_| drop(WINDOWS.remove(self.window)))?;
        let _ = WINDOWS.get(self.window)?.set(window);
        Ok(())
    }
}

/// Runs this thread's deferred registrations, those of each communicator in order and on a thread of their own.
pub fn register_deferred() -> Result<()> {
    let deferred = DEFERRED.try_with(RefCell::take).unwrap_or_default();
    if deferred.is_empty() {
        return Ok(());
    }
    let mut by_comm = BTreeMap::<u64, Vec<Registration>>::new();
    for registration in deferred {
        by_comm.entry(registration.comm.handle()).or_default().push(registration);
    }
    let run_all = |all: Vec<Registration>| all.into_iter().map(Registration::run).fold(Ok(()), Result::and);
    std::thread::scope(|scope| {
        let threads: Vec<_> = by_comm.into_values().map(|all| scope.spawn(move || run_all(all))).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes
            .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .fold(Ok(()), Result::and)
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowRegister(
    comm: onecclComm_t,
    start: *mut u8,
    bytes: usize,
    mut window: Option<&mut onecclWindow_t>,
    _flags: c_int,
) -> onecclResult_t {
    attempt("onecclCommWindowRegister", || {
        if let Some(window) = &mut window {
            **window = ptr::null_mut();
        }
        let comm = COMMS.get(handle(comm))?;
        let buffer = required(window.as_ref(), "window")
            .and_then(|_| Buffer::new(&comm.communicator, start.expose_provenance(), bytes));
        let made = WINDOWS.insert(OnceLock::new())?;
        let is_deferred = comm.state.single_process && dispatch::in_group();
        let registration = Registration { comm, buffer, window: made };
        if is_deferred {
            DEFERRED.with_borrow_mut(|deferred| deferred.push(registration));
        } else {
            registration.run()?;
        }
        *required(window, "window")? = pointer(made);
        Ok(())
    })
}

/// A window may outlive its communicator, so `comm` is not looked at.
#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowDeregister(_comm: onecclComm_t, window: onecclWindow_t) -> onecclResult_t {
    attempt("onecclCommWindowDeregister", || {
        if window.is_null() { Ok(()) } else { WINDOWS.remove(handle(window)).map(drop) }
    })
}

fn query(
    function: &str,
    window: onecclWindow_t,
    offset: usize,
    address: Option<&mut usize>,
    peer: impl FnOnce(&Window) -> Result<usize>,
) -> onecclResult_t {
    attempt(function, || {
        let address = required(address, "out_ptr")?;
        *address = 0;
        let held = WINDOWS.get(handle(window))?;
        let window = held.get().ok_or_else(|| error!(InvalidUsage, "the window's group has not ended"))?;
        *address = window.address(peer(window)?, offset)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetPeerDevicePointer(
    window: onecclWindow_t,
    offset: usize,
    peer: c_int,
    address: Option<&mut usize>,
) -> onecclResult_t {
    query("onecclGetPeerDevicePointer", window, offset, address, |_| natural(peer, "peer"))
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLsaDevicePointer(
    window: onecclWindow_t,
    offset: usize,
    index: c_int,
    address: Option<&mut usize>,
) -> onecclResult_t {
    query("onecclGetLsaDevicePointer", window, offset, address, |window| {
        let count = window.neighbours.len();
        let peer = window.neighbours.get(natural(index, "lsa_peer")?).copied();
        peer.ok_or_else(|| error!(InvalidArgument, "lsa_peer is {index}, but this host has {count} ranks"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLocalDevicePointer(
    window: onecclWindow_t,
    offset: usize,
    address: Option<&mut usize>,
) -> onecclResult_t {
    query("onecclGetLocalDevicePointer", window, offset, address, |window| Ok(window.rank))
}
