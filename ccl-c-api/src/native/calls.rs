//! Collectives, sends and receives.

use super::{
    attempt, ccl_rs_comm, ccl_rs_request, ccl_rs_status,
    operators::{CCL_RS_SUM, CCL_RS_U8, ccl_rs_dtype, ccl_rs_op, data_type, operator},
    queue::{ccl_rs_queue, read_queue},
};
use crate::{
    arguments::{array, natural, text},
    dispatch::{self, COMMS, Comm, handle},
};
use ccl::{
    Result,
    raw::{Call, Collective},
};
use ccl_core::error;
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

/// As the peer of a receive: whichever rank sends that tag first.
pub const CCL_RS_ANY_SOURCE: c_int = -1;

/// What every call has: its input, output, count and type.
struct Data(*const c_void, *mut c_void, usize, ccl_rs_dtype);

/// Where and how a call runs.
struct Route<'a>(*mut ccl_rs_comm, *const ccl_rs_queue, Option<&'a mut *mut ccl_rs_request>);

/// `complete` adds what is particular to the collective. The buffers are valid, by the C caller's promise.
#[inline(always)]
fn submit<'a>(
    name: (&str, Collective),
    route: Route,
    data: Data,
    complete: impl Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> ccl_rs_status {
    submit_with_op(name, route, data, CCL_RS_SUM, complete)
}

#[inline(always)]
fn submit_with_op<'a>(
    (function, collective): (&str, Collective),
    Route(comm, queue, request): Route,
    Data(input, output, count, dtype): Data,
    op: ccl_rs_op,
    complete: impl Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> ccl_rs_status {
    attempt(function, || {
        if queue.is_null()
            && request.is_none()
            && let Ok(dtype) = data_type(dtype)
            && let Ok((op, None)) = operator(op, dtype)
            && let Some(comm) = dispatch::borrow(handle(comm))
        {
            let mut call = Call::new(collective, input.cast(), output.cast(), count, dtype).with_op(op);
            if complete(&comm, &mut call).is_ok() {
                // SAFETY: the C caller lends the buffers until the call has ended.
                return unsafe { comm.communicator.run(&call) }.map(drop);
            }
        }
        submit_in_general(
            collective,
            Route(comm, queue, request),
            Data(input, output, count, dtype),
            op,
            &complete,
        )
    })
}

/// Cold, or the compiler takes the short way for the rare one and stops inlining there.
#[cold]
#[inline(never)]
fn submit_in_general<'a>(
    collective: Collective,
    Route(comm, queue, mut request): Route,
    Data(input, output, count, dtype): Data,
    op: ccl_rs_op,
    complete: &dyn Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> Result<()> {
    if let Some(request) = &mut request {
        **request = ptr::null_mut();
    }
    let comm = COMMS.claim(handle(comm))?;
    let refuse = |error| dispatch::refuse(&comm, collective, error);
    let mut call =
        Call::new(collective, input.cast(), output.cast(), count, data_type(dtype).map_err(refuse)?);
    let factor_at;
    (call.op, factor_at) = operator(op, call.dtype).map_err(refuse)?;
    if factor_at.is_some() && queue.is_null() {
        return Err(refuse(error!(
            InvalidArgument,
            "the operator's factor is in device memory, so it needs a queue"
        )));
    }
    complete(&comm, &mut call).map_err(refuse)?;
    let match_id = dispatch::match_id();
    let mut call: Call = call;
    call.match_id = match_id.as_deref().unwrap_or_default();
    // SAFETY: the C caller passes a valid queue, and lends the buffers until the call has ended.
    unsafe {
        let on = read_queue(queue).map_err(refuse)?.map(|on| ccl_gpu::with_factor_at(on, factor_at));
        match (on, request) {
            (on, Some(request)) => {
                dispatch::start(&comm, &call, on.as_ref()).map(|handle| *request = dispatch::pointer(handle))
            }
            (Some(on), None) => dispatch::enqueue(&comm, &call, &on),
            (None, None) => dispatch::run(&comm, &call),
        }
    }
}

#[inline(always)]
fn set_root(call: &mut Call, root: c_int) -> Result<()> {
    natural(root, "root").map(|root| call.root = root)
}

fn set_peer(call: &mut Call, peer: c_int, tag: u64) -> Result<()> {
    let any = call.collective == Collective::Recv && peer == CCL_RS_ANY_SOURCE;
    (call.root, call.tag) = (if any { Call::ANY_SOURCE } else { natural(peer, "peer")? }, tag);
    Ok(())
}

/// Every rank's output is the reduction of all inputs. In place: input == output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_allreduce(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    op: ccl_rs_op,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit_with_op(("ccl_rs_allreduce", Collective::Allreduce), route, data, op, |_, _| Ok(()))
}

/// The same, but only root has an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_reduce(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    op: ccl_rs_op,
    root: c_int,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit_with_op(("ccl_rs_reduce", Collective::Reduce), route, data, op, |_, call| set_root(call, root))
}

/// input has count elements for each rank, and output is the reduction of this rank's parts.
/// In place: output == input + rank * count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_reduce_scatter(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    op: ccl_rs_op,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit_with_op(("ccl_rs_reduce_scatter", Collective::ReduceScatter), route, data, op, |_, _| Ok(()))
}

/// Every rank's output is root's input. In place: input == output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_broadcast(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    root: c_int,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit(("ccl_rs_broadcast", Collective::Broadcast), route, data, |_, call| set_root(call, root))
}

/// output has the count elements of each rank's input. In place: input == output + rank * count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_allgather(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit(("ccl_rs_allgather", Collective::Allgather), route, data, |_, _| Ok(()))
}

/// The same, where rank r gives counts[r] elements. The parts are packed in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_allgatherv(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    dtype: ccl_rs_dtype,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, 0, dtype));
    submit(("ccl_rs_allgatherv", Collective::Allgatherv), route, data, |comm, call| {
        // SAFETY: the array has a count for each rank.
        unsafe { array(counts, comm.communicator.size(), "counts") }.map(|counts| call.output_counts = counts)
    })
}

/// As ccl_rs_allgather, but only root has an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_gather(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    root: c_int,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit(("ccl_rs_gather", Collective::Gather), route, data, |_, call| set_root(call, root))
}

/// Root's input has count elements for each rank's output. In place: output == input + root * count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_scatter(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    root: c_int,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit(("ccl_rs_scatter", Collective::Scatter), route, data, |_, call| set_root(call, root))
}

/// Part r of input, of count elements, goes to rank r; part r of output comes from it. In place: input == output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_alltoall(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, count, dtype));
    submit(("ccl_rs_alltoall", Collective::Alltoall), route, data, |_, _| Ok(()))
}

/// The same, with a count for each part. The parts are packed in rank order, and the buffers are apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_alltoallv(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    dtype: ccl_rs_dtype,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, output, 0, dtype));
    submit(("ccl_rs_alltoallv", Collective::Alltoallv), route, data, |comm, call| {
        // SAFETY: each array has a count for each rank.
        let counts = |first, name| unsafe { array(first, comm.communicator.size(), name) };
        call.input_counts = counts(input_counts, "input_counts")?;
        call.output_counts = counts(output_counts, "output_counts")?;
        Ok(())
    })
}

/// Ends on no rank before all have reached it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_barrier(
    comm: *mut ccl_rs_comm,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(ptr::null(), ptr::null_mut(), 0, CCL_RS_U8));
    submit(("ccl_rs_barrier", Collective::Barrier), route, data, |_, _| Ok(()))
}

/// Sends to peer, which may be this rank. Messages with one source and tag arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_send(
    comm: *mut ccl_rs_comm,
    input: *const c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    peer: c_int,
    tag: u64,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(input, ptr::null_mut(), count, dtype));
    submit(("ccl_rs_send", Collective::Send), route, data, |_, call| set_peer(call, peer, tag))
}

/// Receives from peer, or CCL_RS_ANY_SOURCE, whose rank a request tells. Count and type must be the sender's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_recv(
    comm: *mut ccl_rs_comm,
    output: *mut c_void,
    count: usize,
    dtype: ccl_rs_dtype,
    peer: c_int,
    tag: u64,
    queue: *const ccl_rs_queue,
    request: Option<&mut *mut ccl_rs_request>,
) -> ccl_rs_status {
    let (route, data) = (Route(comm, queue, request), Data(ptr::null(), output, count, dtype));
    submit(("ccl_rs_recv", Collective::Recv), route, data, |_, call| set_peer(call, peer, tag))
}

/// For a wrapper that refuses a call itself. The collective, named as in "reduce_scatter", is counted all the same,
/// so that this rank's next call does not pair with the others' last. Returns CCL_RS_INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_refuse(
    comm: *mut ccl_rs_comm,
    collective: *const c_char,
    reason: *const c_char,
) -> ccl_rs_status {
    attempt("ccl_rs_refuse", || {
        // SAFETY: both are C strings.
        let (collective, reason) = unsafe { (text(collective, "collective")?, text(reason, "reason")?) };
        Err(dispatch::refuse(
            &COMMS.get(handle(comm))?,
            collective.parse()?,
            error!(InvalidArgument, "{reason}"),
        ))
    })
}

/// Names this thread's collectives on host memory from now on, as by their tensor; NULL or "" ends that. The name is
/// copied. Ranks whose names for a call differ get CCL_RS_MISMATCH, with both names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_set_match_id(id: *const c_char) -> ccl_rs_status {
    attempt("ccl_rs_set_match_id", || {
        // SAFETY: it is a C string.
        let id = (!id.is_null()).then(|| unsafe { CStr::from_ptr(id) }.to_bytes());
        let id =
            id.map(|id| str::from_utf8(id).map_or_else(|_| id.escape_ascii().to_string(), str::to_owned));
        dispatch::set_match_id(id.as_deref().filter(|id| !id.is_empty()))
    })
}
