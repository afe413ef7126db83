//! Collectives, sends, receives and their operators.

use super::{
    boundary::{FACE, attempt, ncclResult_t},
    comm::{NcclComm, ncclComm_t},
};
use crate::{
    arguments::{natural, required, text},
    dispatch,
    translation::{
        calls::{Data, SUM, translate},
        operators,
    },
};
use ccl::raw::{Collective, On, RawQueue};
use std::{
    ffi::{c_char, c_int, c_void},
    mem::offset_of,
    ptr::{self, NonNull},
};

type cudaStream_t = *mut c_void;

/// Its fields tune NCCL's own kernels, but for the last.
#[repr(C)]
struct ncclCollConfig_t {
    size: usize,
    unread: [u64; 7],
    launch_completion_event: *mut c_void,
}

/// Where a call goes.
struct Target(ncclComm_t, cudaStream_t, *const ncclCollConfig_t);

/// # Safety
/// `config` is null or as long as it says.
unsafe fn launch_event(config: *const ncclCollConfig_t) -> Option<NonNull<c_void>> {
    // SAFETY: by the caller's promise.
    unsafe {
        let has_field =
            !config.is_null() && (*config).size > offset_of!(ncclCollConfig_t, launch_completion_event);
        has_field.then(|| (*config).launch_completion_event).and_then(NonNull::new)
    }
}

/// `root` is also the peer of a send or receive. The pointers are valid, by the C caller's promise.
fn submit(
    (function, collective): (&str, Collective),
    data: Data,
    op: c_int,
    root: c_int,
    Target(comm, stream, config): Target,
) -> ncclResult_t {
    attempt(function, || {
        let nccl = NcclComm::get(comm).inspect_err(dispatch::fail_group)?;
        let comm = nccl.ready().inspect_err(dispatch::fail_group)?;
        let name = if collective.is_point_to_point() { "peer" } else { "root" };
        let (call, factor_at) = translate(FACE, &comm, collective, data, op, &|_, call| {
            natural(root, name).map(|rank| call.root = rank)
        })?;
        let on = ccl_gpu::with_wrapping_averages(On::new(RawQueue::Cuda(stream)));
        // SAFETY: by the C caller's promise, who lends the buffers until the stream has passed the call.
        unsafe {
            // NCCL too records it before the launch, where CUDA has no better way.
            if let Some(event) = launch_event(config) {
                ccl_gpu::record_cuda_event(&*nccl.gpu.device, event.as_ptr(), stream)
                    .map_err(|error| dispatch::refuse(&comm, collective, error))?;
            }
            dispatch::enqueue(&comm, &call, &ccl_gpu::with_factor_at(on, factor_at))
        }
    })
}

/// Defines a collective, and its form with a config. The parentheses hold the arguments between the type and the
/// communicator, and the brackets the operator and the root.
macro_rules! collectives {
    ($($plain:ident, $with_config:ident: $collective:ident($($extra:ident),*) [$op:expr, $root:expr];)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $plain(
            input: *const u8, output: *mut u8, count: usize, datatype: c_int, $($extra: c_int,)*
            comm: ncclComm_t, stream: cudaStream_t,
        ) -> ncclResult_t {
            let (data, target) = (Data(input, output, count, datatype), Target(comm, stream, ptr::null()));
            submit((stringify!($plain), Collective::$collective), data, $op, $root, target)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $with_config(
            input: *const u8, output: *mut u8, count: usize, datatype: c_int, $($extra: c_int,)*
            comm: ncclComm_t, stream: cudaStream_t, config: *const ncclCollConfig_t,
        ) -> ncclResult_t {
            let (data, target) = (Data(input, output, count, datatype), Target(comm, stream, config));
            submit((stringify!($with_config), Collective::$collective), data, $op, $root, target)
        }
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig: Allreduce(op) [op, 0];
    ncclReduce, ncclReduceConfig: Reduce(op, root) [op, root];
    ncclReduceScatter, ncclReduceScatterConfig: ReduceScatter(op) [op, 0];
    ncclBroadcast, ncclBroadcastConfig: Broadcast(root) [SUM, root];
    ncclAllGather, ncclAllGatherConfig: Allgather() [SUM, 0];
    ncclAlltoAll, ncclAlltoAllConfig: Alltoall() [SUM, 0];
    ncclGather, ncclGatherConfig: Gather(root) [SUM, root];
    ncclScatter, ncclScatterConfig: Scatter(root) [SUM, root];
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    buffer: *mut u8,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> ncclResult_t {
    let data = Data(buffer, buffer, count, datatype);
    submit(("ncclBcast", Collective::Broadcast), data, SUM, root, Target(comm, stream, ptr::null()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    input: *const u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> ncclResult_t {
    let data = Data(input, ptr::null_mut(), count, datatype);
    submit(("ncclSend", Collective::Send), data, SUM, peer, Target(comm, stream, ptr::null()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    output: *mut u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> ncclResult_t {
    let data = Data(ptr::null(), output, count, datatype);
    submit(("ncclRecv", Collective::Recv), data, SUM, peer, Target(comm, stream, ptr::null()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Option<&mut c_int>,
    scalar: Option<NonNull<c_void>>,
    datatype: c_int,
    residence: c_int,
    comm: ncclComm_t,
) -> ncclResult_t {
    attempt("ncclRedOpCreatePreMulSum", || {
        let (op, comm) = (required(op, "op")?, NcclComm::get(comm)?.joined()?);
        // SAFETY: the C caller passes one element.
        *op = unsafe { operators::create(FACE, &comm.state, scalar, datatype, residence) }?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: ncclComm_t) -> ncclResult_t {
    attempt("ncclRedOpDestroy", || operators::destroy(&NcclComm::get(comm)?.joined()?.state, op))
}

/// Ours alone: `ccl_rs_comm_set_wire` for this library's communicators.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSetWire(comm: ncclComm_t, wire: *const c_char) -> ncclResult_t {
    attempt("ncclCommSetWire", || {
        let comm = NcclComm::get(comm)?.ready()?;
        // SAFETY: it is a C string.
        let wire = unsafe { text(wire, "wire") }.and_then(|name| name.parse());
        let refuse = |error: &ccl::Error| drop(dispatch::refuse(&comm, Collective::Allgather, error.clone()));
        comm.communicator.set_wire(wire.inspect_err(refuse)?)
    })
}
