//! Collectives, sends, receives and groups.

use super::{FACE, attempt, device, onecclComm_t, onecclResult_t, unasked, windows};
use crate::{
    arguments::{array, natural},
    dispatch::{self, COMMS, Comm, handle},
    sycl,
    translation::{
        calls::{Data, SUM, translate},
        operators::built_in,
    },
};
use ccl::{
    Result,
    raw::{Call, Collective},
};
use std::{
    ffi::{c_int, c_void},
    mem::ManuallyDrop,
    ptr,
};

/// `complete` adds what is particular to the collective. The buffers are valid, by the C caller's promise.
#[inline(always)]
fn submit<'a>(
    name: (&str, Collective),
    target: (onecclComm_t, *mut c_void),
    data: Data,
    complete: impl Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> onecclResult_t {
    submit_with_op(name, target, data, SUM, complete)
}

#[inline(always)]
fn submit_with_op<'a>(
    (function, collective): (&str, Collective),
    (comm, stream): (onecclComm_t, *mut c_void),
    Data(input, output, count, datatype): Data,
    op: c_int,
    complete: impl Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> onecclResult_t {
    attempt(function, || {
        if stream.is_null()
            && !sycl::is_in_use()
            && let Some(comm) = dispatch::borrow(handle(comm))
            && let Some(dtype) = FACE.known_type(datatype)
            && let Some(op) = built_in(op)
        {
            // A built-in operator has nothing to drop, and without a destructor the call can stay in registers.
            let mut call = ManuallyDrop::new(Call::new(collective, input, output, count, dtype).with_op(op));
            if complete(&comm, &mut call).is_ok() {
                // SAFETY: the C caller lends the buffers until the call has ended.
                return unsafe { comm.communicator.run(&call) }.map(drop);
            }
        }
        submit_in_general(collective, (comm, stream), Data(input, output, count, datatype), op, &complete)
    })
}

/// Cold, or the compiler takes the short way for the rare one and stops inlining there.
#[cold]
#[inline(never)]
fn submit_in_general<'a>(
    collective: Collective,
    (comm, stream): (onecclComm_t, *mut c_void),
    data: Data,
    op: c_int,
    complete: &dyn Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> Result<()> {
    let submit = || translate_and_submit(collective, (comm, stream), data, op, complete);
    // SAFETY: the C caller passes a `sycl::queue`.
    if stream.is_null() { submit() } else { unsafe { unasked::stream_call(stream, submit) } }
}

fn translate_and_submit<'a>(
    collective: Collective,
    (comm, stream): (onecclComm_t, *mut c_void),
    data: Data,
    op: c_int,
    complete: &dyn Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> Result<()> {
    let comm = COMMS.claim(handle(comm))?;
    let (call, factor_at) = translate(FACE, &comm, collective, data, op, complete)?;
    if !stream.is_null() || factor_at.is_some() {
        // SAFETY: the C caller lends the buffers until the queue has passed the call.
        return unsafe { device::enqueue(&comm, &call, stream, factor_at) };
    }
    sycl::check_on_host([call.input, call.output])
        .map_err(|error| dispatch::refuse(&comm, collective, error))?;
    // SAFETY: the C caller lends the buffers until the call, or its group, has ended.
    unsafe { dispatch::run(&comm, &call) }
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
    submit_with_op(("onecclAllReduce", Collective::Allreduce), (comm, stream), data, op, |_, _| Ok(()))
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
    submit_with_op(("onecclReduce", Collective::Reduce), (comm, stream), data, op, |_, call| {
        natural(root, "root").map(|rank| call.root = rank)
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
    submit_with_op(
        ("onecclReduceScatter", Collective::ReduceScatter),
        (comm, stream),
        data,
        op,
        |_, _| Ok(()),
    )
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
        natural(root, "root").map(|rank| call.root = rank)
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
        natural(root, "root").map(|rank| call.root = rank)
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
    submit(("onecclAllGather", Collective::Allgather), (comm, stream), data, |_, _| Ok(()))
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
    submit(("onecclAllToAll", Collective::Alltoall), (comm, stream), data, |_, _| Ok(()))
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
        call.input_counts = counts(input_counts, "send_counts")?;
        call.output_counts = counts(output_counts, "recv_counts")?;
        Ok(())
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
        natural(peer, "peer").map(|rank| call.root = rank)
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
        natural(peer, "peer").map(|rank| call.root = rank)
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclGroupStart() -> onecclResult_t {
    attempt("onecclGroupStart", dispatch::start_group)
}

#[unsafe(no_mangle)]
extern "C" fn onecclGroupEnd() -> onecclResult_t {
    attempt("onecclGroupEnd", || {
        let registered = if dispatch::group_depth() == 1 { windows::register_deferred() } else { Ok(()) };
        registered.and(unasked::end_group(dispatch::end_group(device::is_synchronous())))
    })
}
