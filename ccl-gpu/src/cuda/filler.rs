//! Fills memory from a context of its own.
//!
//! In the program's context, a fill can land in a hardware queue behind work that waits for that very fill, and
//! `cuMemFree` or a module's load holds the context's lock while it waits for the streams. Another context has its own
//! queues and its own lock, and reaches the same addresses.

use super::{Context, api::*};
use crate::{Place, streams::Filler};
use ccl_core::{Result, log};

pub struct CudaFiller {
    programs: Context,
    /// `None` if the device has no room for it.
    own: Option<Context>,
}

impl CudaFiller {
    pub fn new(programs: Context, ordinal: i32) -> Self {
        // SAFETY: a new context is pushed onto this thread's stack, from which it is taken again.
        let own = programs.enter(|api| unsafe {
            let id: Id = api.get("create a context", |id| (api.cuCtxCreate_v2)(id, 0, ordinal))?;
            (api.cuCtxPopCurrent_v2)(&mut std::ptr::null_mut());
            Ok(Context { api: programs.api, id: id as usize })
        });
        Self { programs, own: own.inspect_err(|error| log!(Info, "{error}")).ok() }
    }
}

/// # Safety
/// As for [`Filler::fill`].
unsafe fn fill_in(context: Context, place: Place, bytes: usize, value: u8) -> Result<()> {
    let action = "fill device memory";
    // SAFETY: the stream is ours, and the caller vouches for the memory.
    context.enter(|api| unsafe {
        let stream = api.new_stream()?;
        let queued = api.check((api.cuMemsetD8Async)(place.address(), value, bytes, stream), action);
        let finished = api.check((api.cuStreamSynchronize)(stream), action);
        (api.cuStreamDestroy_v2)(stream);
        queued.and(finished)
    })
}

impl Filler for CudaFiller {
    /// Memory that the program has mapped from another process is known only in the program's context.
    unsafe fn fill(&mut self, place: Place, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: by the caller's promise.
        let fill = |context| unsafe { fill_in(context, place, bytes, value) };
        match self.own.map(fill) {
            Some(Ok(())) => Ok(()),
            _ => fill(self.programs),
        }
    }
}

impl Drop for CudaFiller {
    fn drop(&mut self) {
        if let Some(own) = self.own {
            // SAFETY: the context is ours and idle, and no thread has it as its current one.
            unsafe { (own.api.cuCtxDestroy_v2)(own.id as Id) };
        }
    }
}
