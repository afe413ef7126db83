//! The calls into MPI, built once for each ABI. It is not linked to libmpi: ccl-rs loads that first.
//!
//! The `mpi` crate's safe calls drop error codes, so most calls here are its `ffi` ones.

#[path = "../../ccl-transport/src/mpi/abi.rs"]
mod abi;
mod communicators;
mod requests;
mod session;

use abi::{Code, CommInfo, Completion, Table};
use mpi::ffi;
use session::with;
use std::{ffi::c_int, ptr, slice};

#[unsafe(export_name = "ccl_mpi_plugin")]
static TABLE: Table = Table {
    version: abi::VERSION,
    start,
    query,
    bitwise_or,
    test,
    create_comm,
    split_from,
    send,
    receive,
    poll,
    release,
    describe,
};

fn check(code: Code) -> Result<(), Code> {
    if code == 0 { Ok(()) } else { Err(code) }
}

extern "C" fn start(world: &mut CommInfo, any_thread: &mut bool) -> Code {
    let level = match session::start() {
        Ok(level) => level,
        Err(code) => return code,
    };
    *any_thread = level == mpi::Threading::Multiple;
    // SAFETY: MPI is initialised, and this is its own handle.
    unsafe {
        world.communicator = ffi::RSMPI_Comm_c2f(ffi::RSMPI_COMM_WORLD);
        query(world)
    }
}

unsafe extern "C" fn query(info: &mut CommInfo) -> Code {
    // SAFETY: by the caller, the handle is a communicator's, or null.
    with(|_| unsafe {
        let (communicator, mut is_inter) = (ffi::RSMPI_Comm_f2c(info.communicator), 0);
        // Open MPI turns a handle that it does not know into zero.
        if communicator == ffi::RSMPI_COMM_NULL || communicator == std::mem::zeroed() {
            return Err(abi::BAD_COMMUNICATOR);
        }
        check(ffi::MPI_Comm_test_inter(communicator, &mut is_inter))?;
        if is_inter != 0 {
            return Err(abi::BAD_COMMUNICATOR);
        }
        check(ffi::MPI_Comm_rank(communicator, &mut info.rank))?;
        check(ffi::MPI_Comm_size(communicator, &mut info.size))
    })
}

const _: () = assert!(size_of::<ffi::MPI_Request>() <= size_of::<usize>());

unsafe extern "C" fn bitwise_or(
    info: &CommInfo,
    mine: *const u8,
    all: *mut u8,
    len: c_int,
    request: &mut usize,
) -> Code {
    // SAFETY: by the caller, `query` has passed the place and the bytes are lent.
    with(|_| unsafe {
        let (communicator, request) = (ffi::RSMPI_Comm_f2c(info.communicator), ptr::from_mut(request).cast());
        check(ffi::MPI_Iallreduce(
            mine.cast(),
            all.cast(),
            len,
            ffi::RSMPI_UINT8_T,
            ffi::RSMPI_BOR,
            communicator,
            request,
        ))
    })
}

unsafe extern "C" fn test(request: &mut usize, done: &mut bool) -> Code {
    with(|_| {
        let mut flag = 0;
        // SAFETY: by the caller, `bitwise_or` made the request.
        check(unsafe { ffi::MPI_Test(ptr::from_mut(request).cast(), &mut flag, ffi::RSMPI_STATUS_IGNORE) })?;
        *done = flag != 0;
        Ok(())
    })
}

unsafe extern "C" fn create_comm(ranks: *const c_int, count: usize) -> Code {
    // SAFETY: by the caller, there are so many.
    with(|requests| requests.communicators.create_comm(unsafe { slice::from_raw_parts(ranks, count) }))
}

unsafe extern "C" fn split_from(info: &CommInfo) -> Code {
    // SAFETY: by the caller, `query` has passed the place.
    with(|requests| unsafe { requests.communicators.split_from(ffi::RSMPI_Comm_f2c(info.communicator)) })
}

unsafe extern "C" fn send(to: c_int, tag: c_int, data: *mut u8, len: c_int, token: usize) -> Code {
    // SAFETY: by the caller, the memory is lent until the send ends.
    with(|requests| unsafe { requests.send(to, tag, requests::Buffer { data, len, token }) })
}

unsafe extern "C" fn receive(from: c_int, tag: c_int, data: *mut u8, len: c_int, token: usize) -> Code {
    // SAFETY: by the caller, the memory is lent until the receive ends.
    with(|requests| unsafe { requests.receive(from, tag, requests::Buffer { data, len, token }) })
}

extern "C" fn poll(completions: &mut *const Completion, count: &mut usize) -> Code {
    with(|requests| requests.poll().map(|list| (*completions, *count) = (list.as_ptr(), list.len())))
}

extern "C" fn release() -> Code {
    with(requests::Requests::release)
}

extern "C" fn describe(code: Code, text: &mut [u8; 1024]) -> usize {
    const { assert!(ffi::MPI_MAX_ERROR_STRING <= 1024) };
    let mut len = 0;
    // SAFETY: the text has room for the longest message.
    with(|_| check(unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) }));
    len as usize
}
