//! Collectives, sends, receives and groups.

use super::{attempt, data_type, device, onecclComm_t, onecclResult_t, operators::operator};
use crate::{
    arguments::{array, natural},
    dispatch::{self, COMMS, Comm, handle},
};
use ccl::{
    Result,
    raw::{Call, Collective},
};
use std::{
    ffi::{c_int, c_void},
    ptr,
};

/// What every call has: its input, output, count and type.
struct Data(*const u8, *mut u8, usize, c_int);

/// `complete` adds what is particular to the collective. The buffers are valid, by the C caller's promise.
#[inline(always)]
fn submit<'a>(
    (function, collective): (&str, Collective),
    (comm, stream): (onecclComm_t, *mut c_void),
    Data(input, output, count, datatype): Data,
    complete: impl FnOnce(&Comm, Call<'a>) -> Result<Call<'a>>,
) -> onecclResult_t {
    attempt(function, || {
        let comm = COMMS.visit(handle(comm))?;
        let call = data_type(datatype)
            .and_then(|dtype| complete(&comm, Call::new(collective, input, output, count, dtype)))
            .map_err(|error| dispatch::refuse(&comm, collective, error))?;
        if !stream.is_null() {
            return device::enqueue(&comm, &call, stream);
        }
        // SAFETY: the C caller lends the buffers until the call, or its group, has ended.
        unsafe { dispatch::run(&comm, &call) }
    })
}

#[inline]
fn with_op<'a>(comm: &Comm, call: Call<'a>, op: c_int) -> Result<Call<'a>> {
    let op = operator(&comm.oneccl, op, call.dtype)?;
    Ok(call.with_op(op))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclAllReduce(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    op: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclAllReduce", Collective::Allreduce), (comm, stream), data, |comm, call| {
        with_op(comm, call, op)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclReduce(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    op: c_int,
    root: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclReduce", Collective::Reduce), (comm, stream), data, |comm, call| {
        with_op(comm, call.with_root(natural(root, "root")?), op)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclReduceScatter(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    op: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclReduceScatter", Collective::ReduceScatter), (comm, stream), data, |comm, call| {
        with_op(comm, call, op)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclBroadcast(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclBroadcast", Collective::Broadcast), (comm, stream), data, |_, call| {
        Ok(call.with_root(natural(root, "root")?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclScatter(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclScatter", Collective::Scatter), (comm, stream), data, |_, call| {
        Ok(call.with_root(natural(root, "root")?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclAllGather(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclAllGather", Collective::Allgather), (comm, stream), data, |_, call| Ok(call))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclAllToAll(
    input: *const u8,
    output: *mut u8,
    count: usize,
    datatype: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, count, datatype);
    submit(("onecclAllToAll", Collective::Alltoall), (comm, stream), data, |_, call| Ok(call))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclAllToAllV(
    input: *const u8,
    input_counts: *const usize,
    output: *mut u8,
    output_counts: *const usize,
    datatype: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, output, 0, datatype);
    submit(("onecclAllToAllV", Collective::Alltoallv), (comm, stream), data, |comm, call| {
        // SAFETY: each array has a count for each rank.
        let counts = |first, name| unsafe { array(first, comm.communicator.size(), name) };
        Ok(call.with_counts(counts(input_counts, "send_counts")?, counts(output_counts, "recv_counts")?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclSend(
    input: *const u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(input, ptr::null_mut(), count, datatype);
    submit(("onecclSend", Collective::Send), (comm, stream), data, |_, call| {
        Ok(call.with_root(natural(peer, "peer")?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclRecv(
    output: *mut u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: onecclComm_t,
    stream: *mut c_void,
) -> onecclResult_t {
    let data = Data(ptr::null(), output, count, datatype);
    submit(("onecclRecv", Collective::Recv), (comm, stream), data, |_, call| {
        Ok(call.with_root(natural(peer, "peer")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclGroupStart() -> onecclResult_t {
    attempt("onecclGroupStart", dispatch::start_group)
}

#[unsafe(no_mangle)]
extern "C" fn onecclGroupEnd() -> onecclResult_t {
    attempt("onecclGroupEnd", dispatch::end_group)
}
