//! The pre-multiplied sums that callers make.

use super::{FACE, attempt, onecclComm_t, onecclResult_t};
use crate::{
    arguments::required,
    dispatch::{COMMS, handle},
    translation::operators,
};
use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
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
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclRedOpDestroy(op: c_int, comm: onecclComm_t) -> onecclResult_t {
    attempt("onecclRedOpDestroy", || operators::destroy(&COMMS.get(handle(comm))?.state, op))
}
