//! Calls in CUDA graphs: their order among a lane's other calls, and what a graph keeps alive.

use super::{Context, api::*, event::Event};
use crate::{RawQueue, streams::GraphOrder};
use ccl_core::{Result, error};
use std::ptr;

/// The graph that a stream is recording.
struct Capture {
    id: u64,
    graph: Id,
    /// The nodes that the stream's next one will follow.
    last_nodes: Vec<Id>,
}

/// # Safety
/// The thread is in the stream's context.
unsafe fn capture_of(api: &Api, stream: Id) -> Result<Option<Capture>> {
    let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
    let (mut nodes, mut count) = (ptr::null(), 0);
    // SAFETY: the driver's array has that length, and is valid until the stream's next call.
    unsafe {
        let result =
            (api.cuStreamGetCaptureInfo_v2)(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count);
        api.check(result, "query the stream")?;
        let last_nodes = (0..count).map(|index| *nodes.add(index)).collect();
        Ok((status != 0).then_some(Capture { id, graph, last_nodes }))
    }
}

/// # Safety
/// The stream is of the context.
pub(super) unsafe fn keep(context: Context, stream: Id, owned: Box<dyn Send>) -> Result<()> {
    unsafe extern "C" fn destroy(owned: Id) {
        // SAFETY: the driver passes the box from below, once.
        drop(unsafe { Box::from_raw(owned.cast::<Box<dyn Send>>()) });
    }
    let action = "tie the call to its graph";
    // SAFETY: the caller vouches for the stream, and the graph takes over the object's one reference.
    context.enter(|api| unsafe {
        let capture = capture_of(api, stream)?
            .ok_or_else(|| error!(Device, "cannot {action}: the capture has ended"))?;
        let owned = Box::into_raw(Box::new(owned)).cast();
        let object = api.get(action, |object| {
            (api.cuUserObjectCreate)(object, owned, destroy, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC)
        })?;
        api.check((api.cuGraphRetainUserObject)(capture.graph, object, 1, GRAPH_USER_OBJECT_MOVE), action)
    })
}

/// The last capture that had a call of the lane.
struct Recording {
    id: u64,
    /// The node that records `last_call`, and those that it follows.
    record_node: usize,
    follows: Vec<usize>,
}

/// Each ordinary call, and each graph as a whole, waits for one event and then records it again.
pub struct Order {
    context: Context,
    last_call: Event,
    /// Recorded only while capturing, where waiting for it adds an edge from one call to the next.
    last_captured: Event,
    recording: Option<Recording>,
}

impl Order {
    pub(super) fn new(context: Context) -> Result<Self> {
        let last_call = Event::new(context, EVENT_DISABLE_TIMING)?;
        let last_captured = Event::new(context, EVENT_DISABLE_TIMING)?;
        Ok(Self { context, last_call, last_captured, recording: None })
    }

    /// Has the graph record `last_call` behind its newest call. That is one node for the graph, and off the path of
    /// its kernels, as a node between two of them would cost more than a small call does.
    unsafe fn record_at_end(&mut self, api: &Api, capture: Capture) -> Result<()> {
        let (graph, nodes) = (capture.graph, &capture.last_nodes);
        let action = "order the graph";
        // SAFETY: the nodes are of this graph, and each array has the length that goes with it.
        let record_node = unsafe {
            match self.recording.take().filter(|recording| recording.id == capture.id) {
                Some(Recording { record_node, follows, .. }) => {
                    let record = record_node as Id;
                    for before in follows {
                        api.check(
                            (api.cuGraphRemoveDependencies)(graph, &(before as Id), &record, 1),
                            action,
                        )?;
                    }
                    for before in nodes {
                        api.check((api.cuGraphAddDependencies)(graph, before, &record, 1), action)?;
                    }
                    record
                }
                None => api.get(action, |node| {
                    let event = self.last_call.id as Id;
                    (api.cuGraphAddEventRecordNode)(node, graph, nodes.as_ptr(), nodes.len(), event)
                })?,
            }
        };
        let follows = nodes.iter().map(|node| node.addr()).collect();
        self.recording = Some(Recording { id: capture.id, record_node: record_node.addr(), follows });
        Ok(())
    }
}

impl GraphOrder for Order {
    unsafe fn before_call(&mut self, queue: RawQueue) -> Result<()> {
        let stream = stream_of(queue)?;
        // SAFETY: the caller vouches for the stream, and the events are ours.
        self.context.enter(|api| unsafe {
            let (event, flags) = match (capture_of(api, stream)?, &self.recording) {
                (None, _) => (&self.last_call, 0),
                (Some(capture), Some(recording)) if capture.id == recording.id => (&self.last_captured, 0),
                (Some(_), _) => (&self.last_call, EVENT_WAIT_EXTERNAL),
            };
            api.check((api.cuStreamWaitEvent)(stream, event.id as Id, flags), "order the call")
        })
    }

    unsafe fn after_call(&mut self, queue: RawQueue) -> Result<()> {
        let stream = stream_of(queue)?;
        // SAFETY: the caller vouches for the stream, and the events are ours.
        self.context.enter(|api| unsafe {
            let capture = capture_of(api, stream)?;
            let event = if capture.is_some() { &self.last_captured } else { &self.last_call };
            api.check((api.cuEventRecord)(event.id as Id, stream), "order the call")?;
            capture.map_or(Ok(()), |capture| self.record_at_end(api, capture))
        })
    }

    fn is_idle(&self) -> bool {
        self.last_call.has_passed() != Ok(false)
    }
}
