//! The functions that only say why they do not work. A program that imports one could not be loaded without it.

use super::boundary::{attempt, ncclResult_t};
use crate::dispatch;
use ccl_core::error;
use std::ffi::c_int;

fn refuse(function: &str, reason: &str) -> ncclResult_t {
    attempt(function, || Err(error!(Unsupported, "{reason}")).inspect_err(dispatch::fail_group))
}

/// In C's calling convention a function may ignore its arguments.
macro_rules! unsupported {
    ($($reason:literal: $($function:ident)+;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $function() -> ncclResult_t {
            refuse(stringify!($function), $reason)
        }
    )+)*};
}

unsupported! {
    "ccl-rs does not have NCCL's device API or symmetric memory; use the collectives":
        ncclDevCommCreate ncclDevCommDestroy ncclGetPeerDevicePointer ncclGetLsaDevicePointer
        ncclGetMultimemDevicePointer ncclGetLsaMultimemDevicePointer ncclGetPeerDeviceLeInfo ncclGetCftDeviceLeInfo
        ncclGetMultimemDeviceLeInfo ncclLsaBarrierCreateRequirement ncclGinBarrierCreateRequirement
        ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement;
    "ccl-rs does not have NCCL's one-sided calls; use ncclSend and ncclRecv":
        ncclPutSignal ncclSignal ncclWaitSignal;
    "ccl-rs does not suspend a communicator or count its memory; destroy it to free that":
        ncclCommSuspend ncclCommResume ncclCommMemStats;
    "ccl-rs does not have NCCL's parameters; `ccl info` lists its own settings":
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys ncclParamDumpAll
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
    "ccl-rs reads NCCL_DEBUG only once":
        ncclResetDebugInit;
}

#[repr(C)]
struct ncclEncryptionConfig_t {
    size: usize,
    magic_and_version: [u32; 2],
    /// 0 asks for no encryption.
    mode: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn ncclSetEncryption(config: Option<&ncclEncryptionConfig_t>) -> ncclResult_t {
    match config {
        Some(ncclEncryptionConfig_t { mode: 0, .. }) => ncclResult_t::Success,
        _ => {
            refuse("ncclSetEncryption", "ccl-rs does not take a key this way; set CCL_ENCRYPT=1 on all ranks")
        }
    }
}
