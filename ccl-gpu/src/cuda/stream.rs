//! Work on CUDA streams: the caller's, and our own.

use super::{CudaDevice, api::*};
use crate::kernel::Combine;
use crate::streams::{self, LIST_FRAME, LIST_WORDS, Lists, Order};
use crate::{Command, Device, Memory, MemoryKind, Place, Queue, RawQueue, Streams};
use ccl_core::{Result, error};
use std::sync::{Arc, atomic::Ordering::Relaxed};

fn stream_of(queue: RawQueue) -> Result<Id> {
    let RawQueue::Cuda(stream) = queue else {
        return Err(error!(InvalidArgument, "queue: not a CUDA stream"));
    };
    Ok(stream)
}

fn memory_operation(order: &Order) -> Option<MemoryOperation> {
    let (operation, address, value) = match *order {
        Order::Wait { word, value } => (WAIT_VALUE_64, word, value),
        Order::Write { word, value } => (WRITE_VALUE_64, word, value),
        Order::Set { word, value } => (WRITE_VALUE_32, word, value.into()),
        Order::Copy { .. } | Order::Run(_) => return None,
    };
    Some(MemoryOperation { operation, address, value, ..Default::default() })
}

impl Streams for CudaDevice {
    unsafe fn mark(&self, queue: RawQueue) -> Result<Box<dyn streams::Mark>> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.clock.lock().mark(self.context, stream_of(queue)?) }
    }

    unsafe fn register(&self, host: *mut u8, bytes: usize) -> Result<Box<dyn Memory>> {
        let (host, action) = (host as u64, "pin shared memory");
        // SAFETY: the caller vouches for the mapping.
        self.context.enter(|api| unsafe {
            api.check((api.cuMemHostRegister_v2)(host, bytes, HOST_MAPPED), action)?;
            let address = api.get(action, |at| (api.cuMemHostGetDevicePointer_v2)(at, host, 0));
            let memory = self.context.memory(
                Place::Pointer(*address.as_ref().unwrap_or(&0)),
                api.cuMemHostUnregister,
                host,
            );
            address.map(|_| memory)
        })
    }

    unsafe fn is_capturing(&self, queue: RawQueue) -> Result<bool> {
        let stream = stream_of(queue)?;
        let ask = |api: &Api| {
            // SAFETY: the caller vouches for the stream.
            api.get("query the stream", |status| unsafe { (api.cuStreamIsCapturing)(stream, status) })
        };
        Ok(self.context.enter(ask)? != 0)
    }

    unsafe fn enqueue(&self, queue: RawQueue, mut orders: &[Order]) -> Result<()> {
        let stream = stream_of(queue)?;
        // SAFETY: the caller vouches for the stream and the memory.
        self.context.enter(|api| unsafe {
            while let Some(first) = orders.first() {
                let batch: Vec<_> = orders.iter().take(MAX_BATCH).map_while(memory_operation).collect();
                let status = match first {
                    &Order::Copy { from, to, bytes } => (api.cuMemcpyAsync)(to, from, bytes, stream),
                    Order::Run(lists) => self.launch(stream, lists)?,
                    _ => (api.cuStreamBatchMemOp_v2)(stream, batch.len() as u32, batch.as_ptr(), 0),
                };
                api.check(status, "queue work on the stream")?;
                orders = &orders[batch.len().max(1)..];
            }
            Ok(())
        })
    }
}

/// A stream of our own. It serves programs that bring none, and the trial of peers.
pub struct Stream {
    id: usize,
    submitted: usize,
    /// Lists of launches that may not have run yet, after a word that never cancels them.
    lists: Box<dyn Memory>,
    mirror: Box<dyn Memory>,
    words_used: usize,
    device: Arc<CudaDevice>,
}

const STREAM_WORDS: usize = 1 << 14;

impl Stream {
    pub(super) fn new(device: Arc<CudaDevice>) -> Result<Self> {
        let lists = device.allocate(MemoryKind::Pinned, 8 * STREAM_WORDS)?;
        let mirror = device.allocate(MemoryKind::Device, 8 * LIST_WORDS)?;
        // SAFETY: the memory is ours.
        unsafe { streams::words_at(lists.place(), 1)[0].store(0, Relaxed) };
        let id = device.context.enter(Api::new_stream)?;
        Ok(Self { id: id as usize, submitted: 0, lists, mirror, words_used: 1, device })
    }

    fn launch_of(&mut self, command: &Command, combine: &Combine) -> Result<Order> {
        let mut steps = Vec::new();
        streams::encode(command, &mut steps);
        let words = steps.len() + LIST_FRAME;
        if self.words_used + words > STREAM_WORDS {
            self.finish()?;
        }
        let (base, first) = (self.lists.place(), self.lists.place().at(8 * self.words_used));
        // SAFETY: these words are within our allocation, and no launch uses them.
        streams::write_list(unsafe { streams::words_at(first, words) }, 0, 0, &steps);
        self.words_used += words;
        let (format, bytes, cancelled) = (combine.format(), combine.bytes(), base.address());
        Ok(Order::Run(Lists {
            format,
            first: first.address(),
            words: words as u32,
            slots: 1,
            progress: 0,
            cancelled,
            bytes,
            mirror: self.mirror.place().address(),
        }))
    }
}

impl Queue for Stream {
    fn raw(&self) -> RawQueue {
        RawQueue::Cuda(self.id as Id)
    }

    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        for command in commands {
            let order = match command {
                &Command::Copy { from, to, bytes } => {
                    Order::Copy { from: from.address(), to: to.address(), bytes }
                }
                Command::Combine(combine) => self.launch_of(command, combine)?,
            };
            // SAFETY: the stream is ours, and the caller vouches for the operands.
            unsafe { self.device.enqueue(self.raw(), &[order]) }?;
        }
        self.submitted += 1;
        Ok(())
    }

    /// Counts them all until the last has finished.
    fn pending(&mut self) -> Result<usize> {
        // SAFETY: the stream is ours.
        let status = self.device.context.enter(|api| Ok(unsafe { (api.cuStreamQuery)(self.id as Id) }))?;
        if status != ERROR_NOT_READY {
            self.finish()?;
        }
        Ok(self.submitted)
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the stream is ours.
        let wait =
            |api: &Api| api.check(unsafe { (api.cuStreamSynchronize)(self.id as Id) }, "finish the stream");
        self.device.context.enter(wait)?;
        (self.submitted, self.words_used) = (0, 1);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours; the driver lets its work finish, and freeing the lists waits for that.
        let _ = self.device.context.enter(|api| Ok(unsafe { (api.cuStreamDestroy_v2)(self.id as Id) }));
    }
}
