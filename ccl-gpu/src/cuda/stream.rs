//! Work on CUDA streams: the caller's, and our own.

use super::{Context, CudaDevice, api::*, filler, graph};
use crate::streams::{Filler, GraphOrder, StreamOp};
use crate::{Memory, Place, Queue, RawQueue, Streams};
use ccl_core::Result;

fn memory_operation(operation: &StreamOp) -> Option<MemoryOperation> {
    let (operation, address, value) = match *operation {
        StreamOp::Wait { word, value } => (WAIT_VALUE_64, word, value),
        StreamOp::Write { word, value } => (WRITE_VALUE_64, word, value),
        StreamOp::WriteLow { word, value } => (WRITE_VALUE_32, word, value.into()),
        StreamOp::Copy { .. } => return None,
    };
    Some(MemoryOperation { operation, address, value, ..Default::default() })
}

impl Streams for CudaDevice {
    unsafe fn register(&self, host: *mut u8, bytes: usize) -> Result<Box<dyn Memory>> {
        let (host, action) = (host as u64, "pin shared memory");
        // SAFETY: the caller vouches for the mapping.
        self.context.enter(|api| unsafe {
            api.check((api.cuMemHostRegister_v2)(host, bytes, HOST_MAPPED), action)?;
            let address = self.context.address_on_device(host);
            let place = Place::Pointer(*address.as_ref().unwrap_or(&0));
            let memory = self.context.memory(place, api.cuMemHostUnregister, host);
            address.map(|_| memory)
        })
    }

    unsafe fn enqueue(&self, queue: RawQueue, mut operations: &[StreamOp]) -> Result<()> {
        let stream = stream_of(queue)?;
        // SAFETY: the caller vouches for the stream and the memory.
        self.context.enter(|api| unsafe {
            while let Some(&first) = operations.first() {
                let batch: Vec<_> = operations.iter().take(MAX_BATCH).map_while(memory_operation).collect();
                let status = match first {
                    StreamOp::Copy { from, to, bytes } => (api.cuMemcpyAsync)(to, from, bytes, stream),
                    _ => (api.cuStreamBatchMemOp_v2)(stream, batch.len() as u32, batch.as_ptr(), 0),
                };
                api.check(status, "queue work on the stream")?;
                operations = &operations[batch.len().max(1)..];
            }
            Ok(())
        })
    }

    /// The driver puts a small plain copy among the stream's commands, but not one of two dimensions.
    unsafe fn upload(&self, queue: RawQueue, from: Place, to: Place, bytes: usize) -> Result<()> {
        let stream = stream_of(queue)?;
        let end = |memory_type: u64| Copy2dEnd {
            memory_type: memory_type as u32,
            pitch: bytes,
            ..Default::default()
        };
        let copy = Copy2d {
            from: Copy2dEnd { host: from.address(), ..end(MEMORY_TYPE_HOST) },
            to: Copy2dEnd { device: to.address(), ..end(MEMORY_TYPE_DEVICE) },
            width: bytes,
            height: 1,
        };
        // SAFETY: the caller vouches for the stream and the memory.
        self.context
            .enter(|api| api.check(unsafe { (api.cuMemcpy2DAsync_v2)(&copy, stream) }, "copy to the device"))
    }

    unsafe fn is_capturing(&self, queue: RawQueue) -> Result<bool> {
        let stream = stream_of(queue)?;
        let ask = |api: &Api| {
            // SAFETY: the caller vouches for the stream.
            api.get("query the stream", |status| unsafe { (api.cuStreamIsCapturing)(stream, status) })
        };
        Ok(self.context.enter(ask)? != 0)
    }

    unsafe fn keep_with_graph(&self, queue: RawQueue, owned: Box<dyn Send>) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { graph::keep(self.context, stream_of(queue)?, owned) }
    }

    fn filler(&self) -> Box<dyn Filler> {
        Box::new(filler::CudaFiller::new(self.context, self.ordinal))
    }

    fn graph_order(&self) -> Result<Box<dyn GraphOrder>> {
        Ok(Box::new(graph::Order::new(self.context)?))
    }
}

/// A stream of our own.
pub struct Stream {
    context: Context,
    id: usize,
}

impl Stream {
    pub(super) fn new(context: Context) -> Result<Self> {
        Ok(Self { context, id: context.enter(Api::new_stream)? as usize })
    }
}

// SAFETY: `finish` synchronises the stream.
unsafe impl Queue for Stream {
    fn raw(&self) -> RawQueue {
        RawQueue::Cuda(self.id as Id)
    }

    unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        // SAFETY: the stream is ours, and the caller vouches for the operands.
        let copy =
            |api: &Api| unsafe { (api.cuMemcpyAsync)(to.address(), from.address(), bytes, self.id as Id) };
        self.context.enter(|api| api.check(copy(api), "queue a copy"))
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the stream is ours.
        let wait = |api: &Api| unsafe { (api.cuStreamSynchronize)(self.id as Id) };
        self.context.enter(|api| api.check(wait(api), "finish the stream"))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        let _ = self.context.enter(|api| Ok(unsafe { (api.cuStreamDestroy_v2)(self.id as Id) }));
    }
}
