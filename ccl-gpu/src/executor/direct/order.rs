//! Calls that use the same FIFOs run one after the other, on whichever queues and in whichever graphs they are.

use super::{control::Status, runtime::Runtime};
use crate::executor::call::CallerQueue;
use crate::streams::GraphOrder;
use ccl_core::Result;
use std::sync::Arc;
use std::thread::{self, ThreadId};

struct Previous {
    /// Its queue, and its thread, which can have a default stream of its own.
    queue: (usize, ThreadId),
    status: Arc<Status>,
    number: u64,
}

#[derive(Default)]
pub struct Order {
    /// The last call that was not captured.
    previous: Option<Previous>,
    /// From the first capture on. Replays are unknown to the host, so only events can order them.
    graphs: Option<Box<dyn GraphOrder>>,
}

impl Order {
    /// # Safety
    /// The runtime's device owns the queue.
    pub unsafe fn before_call(
        &mut self,
        runtime: &Runtime,
        queue: &CallerQueue,
        is_capturing: bool,
    ) -> Result<()> {
        if let Some(previous) = self.previous.as_ref().filter(|it| !it.status.has_finished(it.number))
            && (is_capturing || previous.queue != (queue.id(), thread::current().id()))
        {
            // SAFETY: by the caller's promise.
            unsafe { runtime.await_call(queue, &previous.status, previous.number) }?;
        }
        let Some((streams, stream)) = runtime.stream(queue) else { return Ok(()) };
        if is_capturing && self.graphs.is_none() {
            self.graphs = Some(streams.graph_order()?);
        }
        // SAFETY: by the caller's promise.
        self.graphs.as_mut().map_or(Ok(()), |graphs| unsafe { graphs.before_call(stream) })
    }

    /// `ordinary` is the call's status and number, unless it is captured.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn after_call(
        &mut self,
        queue: &CallerQueue,
        ordinary: Option<(&Arc<Status>, u64)>,
    ) -> Result<()> {
        if let Some((status, number)) = ordinary {
            let queue = (queue.id(), thread::current().id());
            self.previous = Some(Previous { queue, status: status.clone(), number });
        }
        match (&mut self.graphs, queue) {
            // SAFETY: by the caller's promise.
            (Some(graphs), CallerQueue::Raw(stream)) => unsafe { graphs.after_call(*stream) },
            _ => Ok(()),
        }
    }

    /// Whether no replay is queued or running.
    pub fn has_no_replay(&self) -> bool {
        self.graphs.as_ref().is_none_or(|graphs| graphs.is_idle())
    }
}
