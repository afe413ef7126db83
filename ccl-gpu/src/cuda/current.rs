//! For callers that follow the conventions of CUDA's runtime API.

use super::{Context, api::Id, device_of, open, start};
use crate::Device;
use ccl_core::Result;
use std::{ffi::c_void, sync::Arc};

/// The ordinal and the device of this thread's context. A thread without one is on device 0.
pub fn current_cuda_device() -> Result<(usize, Arc<dyn Device>)> {
    let (api, action) = (start()?, "find the current CUDA device");
    // SAFETY: the call only writes the handle.
    let context: Id = api.get(action, |context| unsafe { (api.cuCtxGetCurrent)(context) })?;
    if context.is_null() {
        return Ok((0, open(0)?));
    }
    // SAFETY: the call only writes a number.
    let ordinal = api.get(action, |device| unsafe { (api.cuCtxGetDevice)(device) })?;
    Ok((ordinal as usize, device_of(Context { api, id: context as usize })?))
}

/// # Safety
/// The device is CUDA's, and the event and the stream are of its context.
pub unsafe fn record_cuda_event(device: &dyn Device, event: *mut c_void, stream: *mut c_void) -> Result<()> {
    // SAFETY: by the caller's promise.
    let record =
        |api: &super::Api| api.check(unsafe { (api.cuEventRecord)(event, stream) }, "record an event");
    Context { api: start()?, id: device.context() }.enter(record)
}
