//! Immediate command lists: the caller's, and our own. Ours are not in-order, which older drivers lack, so barriers
//! give the order.

use super::api::{Owned, Raw, api};
use super::{Context, abi::*};
use crate::{Place, RawQueue};
use ccl_core::{Result, error};
use std::{ptr, sync::Arc};

/// Stops later commands until all earlier ones have finished, and then signals `event` unless that is null.
///
/// # Safety
/// No other thread is using the list, and the event is of its context and outlives the barrier.
pub unsafe fn barrier(list: Raw, event: Raw) -> Result<()> {
    // SAFETY: by this function's contract.
    unsafe { call!(zeCommandListAppendBarrier(list, event, 0, ptr::null())) }
}

/// # Safety
/// The queue's handles are null or valid.
pub unsafe fn immediate_list_of(queue: RawQueue) -> Result<Raw> {
    if let RawQueue::LevelZero { list, .. } = queue
        && !list.is_null()
    {
        let mut is_immediate = 1;
        // SAFETY: the list is valid. A driver before API 1.9 cannot tell, and leaves the answer alone.
        unsafe { status!(zeCommandListIsImmediate(Raw::new(list), &mut is_immediate)) };
        if is_immediate != 0 {
            return Ok(Raw::new(list));
        }
    }
    Err(error!(InvalidArgument, "queue: a Level Zero call needs an immediate command list"))
}

/// The fields are dropped in this order.
pub struct Queue {
    list: Owned,
    finished: Owned,
    _pool: Owned,
    context: Arc<Context>,
}

impl Queue {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (api, gpu) = (api()?, context.gpu);
        let list = QueueDesc { ordinal: gpu.compute_group, mode: MODE_ASYNCHRONOUS, ..Default::default() };
        let pool = EventPoolDesc { flags: POOL_HOST_VISIBLE, count: 1, ..Default::default() };
        // Host scope flushes and invalidates caches as far as the host and other devices.
        let event = EventDesc { signal: SCOPE_HOST, wait: SCOPE_HOST, ..Default::default() };
        // SAFETY: the context and device are alive, and each handle goes with its own destructor.
        unsafe {
            let list = Owned::new(api.zeCommandListDestroy, |out| {
                call!(zeCommandListCreateImmediate(context.raw, gpu.device, &list, out))
            })?;
            // The validation layer takes a new immediate list for closed until it has been reset.
            call!(zeCommandListReset(list.raw))?;
            let pool = Owned::new(api.zeEventPoolDestroy, |out| {
                call!(zeEventPoolCreate(context.raw, &pool, 0, ptr::null(), out))
            })?;
            let finished = Owned::new(api.zeEventDestroy, |out| call!(zeEventCreate(pool.raw, &event, out)))?;
            Ok(Self { list, finished, _pool: pool, context: context.clone() })
        }
    }
}

// SAFETY: `finish` waits for a barrier behind all commands.
unsafe impl crate::Queue for Queue {
    fn raw(&self) -> RawQueue {
        let (context, device) = (self.context.raw.pointer(), self.context.gpu.device.pointer());
        RawQueue::LevelZero { context, device, list: self.list.raw.pointer() }
    }

    unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        let (list, from, to) = (self.list.raw, from.address(), to.address());
        // SAFETY: the list is ours, and the caller vouches for the operands.
        unsafe {
            barrier(list, Raw::NULL)?;
            call!(zeCommandListAppendMemoryCopy(list, to, from, bytes, Raw::NULL, 0, ptr::null()))
        }
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the list and the event are ours, and the event is idle between these calls.
        unsafe {
            barrier(self.list.raw, self.finished.raw)?;
            call!(zeEventHostSynchronize(self.finished.raw, u64::MAX))?;
            call!(zeEventHostReset(self.finished.raw))
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // It fails only when the device is lost, and then nothing runs any more.
        let _ = crate::Queue::finish(self);
    }
}
