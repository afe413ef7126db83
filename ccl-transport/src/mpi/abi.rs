//! What an MPI plug-in exports, as the table `ccl_mpi_plugin`. The plug-in compiles this very file.
//!
//! A communicator is its Fortran handle, which is an `int` in every MPI. Processes are ranks of `MPI_COMM_WORLD`.

use std::ffi::c_int;

/// Changes with anything in this file.
pub const VERSION: u32 = 2;

/// Zero for success, an MPI error code if positive, or one of the following.
pub type Code = c_int;
pub const FINALIZED: Code = -1;
/// The thread level does not let this thread call MPI.
pub const WRONG_THREAD: Code = -2;
/// The handle is not that of an intracommunicator.
pub const BAD_COMMUNICATOR: Code = -3;

/// The source of a receive that takes the next message with tag 0, from anyone.
pub const ANY_SOURCE: c_int = -1;

/// This process's place in a communicator.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CommInfo {
    pub communicator: c_int,
    pub rank: c_int,
    pub size: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Completion {
    pub token: usize,
    pub len: usize,
    pub code: Code,
}

#[repr(C)]
pub struct Table {
    pub version: u32,
    /// Initialises MPI unless the program has, and says whether any thread may call it. All else comes later.
    pub start: extern "C" fn(world: &mut CommInfo, any_thread: &mut bool) -> Code,
    /// Fills in the rank and size.
    pub query: unsafe extern "C" fn(info: &mut CommInfo) -> Code,
    /// Starts to OR all ranks' bytes, for `test`. They are lent until that is done.
    pub bitwise_or: unsafe extern "C" fn(
        info: &CommInfo,
        mine: *const u8,
        all: *mut u8,
        len: c_int,
        request: &mut usize,
    ) -> Code,
    pub test: unsafe extern "C" fn(request: &mut usize, done: &mut bool) -> Code,
    /// Lets these processes, sorted, send to each other. Each of them calls it.
    pub create_comm: unsafe extern "C" fn(ranks: *const c_int, count: usize) -> Code,
    /// The same for the ranks of a communicator, as a collective call on it.
    pub split_from: unsafe extern "C" fn(info: &CommInfo) -> Code,
    pub send: unsafe extern "C" fn(to: c_int, tag: c_int, data: *mut u8, len: c_int, token: usize) -> Code,
    pub receive:
        unsafe extern "C" fn(from: c_int, tag: c_int, data: *mut u8, len: c_int, token: usize) -> Code,
    /// Makes progress. The list of what ended lasts until the next poll.
    pub poll: extern "C" fn(completions: &mut *const Completion, count: &mut usize) -> Code,
    /// Ends all sends and receives, so that their memory can be freed.
    pub release: extern "C" fn() -> Code,
    /// Writes MPI's words for a positive code, and returns their length.
    pub describe: extern "C" fn(code: Code, text: &mut [u8; 1024]) -> usize,
}
