//! The pre-multiplied sums that callers make.

use super::{FACE, attempt, onecclComm_t, onecclResult_t};
use crate::{
    arguments::required,
    comm_state::PreMulSum,
    dispatch::{COMMS, handle},
    translation::operators,
};
use ccl::DataType;
use ccl_core::log;
use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn onecclRedOpCreatePreMulSum(
    op: Option<&mut c_int>,
    scalar: Option<NonNull<c_void>>,
    datatype: c_int,
    residence: c_int,
    comm: onecclComm_t,
) -> onecclResult_t {
    attempt("onecclRedOpCreatePreMulSum", || {
        let (op, comm) = (required(op, "redop")?, COMMS.get(handle(comm))?);
        // SAFETY: the C caller passes one element.
        *op = unsafe { operators::create(FACE, &comm.state, scalar, datatype, residence) }?;
        comm.state.operators.lock().get(op).into_iter().for_each(warn_if_half_of_a_float);
        Ok(())
    })
}

/// PyTorch's XCCL backend passes a float where a bfloat16 is due, so the float's low half is read as the factor.
/// That half is 0 for any power of two, and else mostly of a size that no program means.
fn warn_if_half_of_a_float(made: &PreMulSum) {
    const USUAL: f64 = (1 << 24) as f64;
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let is_usual = (1.0 / USUAL..=USUAL).contains(&made.factor.abs());
    if made.dtype == DataType::BF16 && !is_usual && !HAS_WARNED.swap(true, Relaxed) {
        log!(
            Error,
            "the bfloat16 factor of a pre-multiplied sum is {:e}. If the caller passed a 4-byte float, as PyTorch's \
             XCCL backend does, the results are WRONG: scale the tensor first and use a plain sum",
            made.factor
        );
    }
}

#[unsafe(no_mangle)]
extern "C" fn onecclRedOpDestroy(op: c_int, comm: onecclComm_t) -> onecclResult_t {
    attempt("onecclRedOpDestroy", || operators::destroy(&COMMS.get(handle(comm))?.state, op))
}
