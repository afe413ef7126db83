//! Events, and graphs. A replay runs its nodes one by one, and of those that are ready the newest first, so a
//! missing edge shows.

use crate::engine::{self, Stamp, Work, with_stream};
use crate::{INVALID_VALUE, NOT_READY, entries};
use ccl_core::sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const CAPTURE_ISOLATION: i32 = 905;
const WAIT_EXTERNAL: u32 = 1;

#[derive(Default)]
pub struct EventState {
    stamp: Option<Stamp>,
    /// If it was last recorded while capturing.
    captured: Option<Capture>,
}

/// Never freed.
type Event = &'static Mutex<EventState>;

fn record(event: Event, stream: u64) {
    let stamp = Stamp::default();
    *event.lock() = EventState { stamp: Some(stamp.clone()), captured: None };
    engine::push(stream, Work::Pass(stamp));
}

fn wait(event: Event, stream: u64) {
    event.lock().stamp.iter().for_each(|stamp| engine::push(stream, Work::Await(stamp.clone())));
}

fn time_of(event: Event) -> Result<std::time::Instant, i32> {
    event.lock().stamp.as_ref().ok_or(INVALID_VALUE)?.get().copied().ok_or(NOT_READY)
}

#[derive(Clone)]
enum Action {
    Work(Work),
    Record(Event),
    Wait(Event),
}

#[derive(Clone)]
struct Node {
    action: Action,
    /// A node's handle is its index plus one.
    follows: Vec<u64>,
}

struct UserObject {
    pointer: usize,
    destroy: unsafe extern "C" fn(usize),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: its maker has asked for this call.
        unsafe { (self.destroy)(self.pointer) };
    }
}

#[derive(Clone, Default)]
pub struct Nodes {
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
}

/// Never freed, but emptied.
type Graph = &'static Mutex<Nodes>;

fn add_node(graph: Graph, action: Action, follows: Vec<u64>) -> u64 {
    let nodes = &mut graph.lock().nodes;
    nodes.push(Node { action, follows });
    nodes.len() as u64
}

/// A stream's part in a capture.
#[derive(Clone)]
pub struct Capture {
    id: u64,
    graph: Graph,
    last_nodes: Vec<u64>,
}

impl Capture {
    pub fn id(&self) -> u64 {
        self.id
    }

    fn add(&mut self, action: Action) {
        self.last_nodes = vec![add_node(self.graph, action, std::mem::take(&mut self.last_nodes))];
    }

    pub fn add_work(&mut self, work: Work) {
        self.add(Action::Work(work));
    }
}

fn launch(graph: &Nodes, stream: u64) {
    let mut has_run = vec![false; graph.nodes.len()];
    loop {
        let is_ready = |&at: &usize| {
            !has_run[at] && graph.nodes[at].follows.iter().all(|&node| has_run[node as usize - 1])
        };
        let Some(next) = (0..has_run.len()).rev().find(is_ready) else { break };
        has_run[next] = true;
        match graph.nodes[next].action.clone() {
            Action::Work(work) => engine::push(stream, work),
            Action::Record(event) => record(event, stream),
            Action::Wait(event) => wait(event, stream),
        }
    }
    assert!(has_run.iter().all(|&has_run| has_run), "the graph has a cycle");
    engine::push(stream, Work::Release(Arc::new(graph.objects.clone())));
}

entries! {
    fn cuEventCreate(event: *mut Event, _flags: u32) { *event = Box::leak(Box::default()) }
    fn cuEventDestroy_v2(_event: Event) {}
    fn cuEventRecord(event: Event, stream: u64) {
        match with_stream(stream, |stream| stream.capture.clone()) {
            None => record(event, stream),
            captured => event.lock().captured = captured,
        }
    }
    fn cuEventQuery(event: Event) { if time_of(event) == Err(NOT_READY) { return Err(NOT_READY) } }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: Event, end: Event) {
        *milliseconds = (time_of(end)? - time_of(start)?).as_secs_f32() * 1e3;
    }
    fn cuStreamWaitEvent(stream: u64, event: Event, flags: u32) {
        let captured = event.lock().captured.clone();
        let is_captured = with_stream(stream, |stream| {
            match (&mut stream.capture, captured) {
                (Some(own), _) if flags == WAIT_EXTERNAL => own.add(Action::Wait(event)),
                (Some(own), Some(other)) if own.id == other.id => own.last_nodes.extend(other.last_nodes),
                (Some(_), _) => return Err(CAPTURE_ISOLATION),
                (own, other) => *own = other,
            }
            Ok(stream.capture.is_some())
        })?;
        if !is_captured {
            wait(event, stream);
        }
    }

    fn cuStreamBeginCapture_v2(stream: u64, _mode: u32) {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let capture = Capture { id: LAST_ID.fetch_add(1, SeqCst) + 1, graph: Box::leak(Box::default()), last_nodes: Vec::new() };
        with_stream(stream, |stream| stream.capture = Some(capture));
    }
    fn cuStreamIsCapturing(stream: u64, status: *mut u32) {
        *status = with_stream(stream, |stream| stream.capture.is_some()).into();
    }
    fn cuStreamGetCaptureInfo_v2(stream: u64, status: *mut u32, id: *mut u64, graph: *mut Graph, nodes: *mut *const u64,
        count: *mut usize) {
        with_stream(stream, |stream| {
            *status = stream.capture.is_some().into();
            if let Some(capture) = &stream.capture {
                (*id, *nodes, *count) = (capture.id, capture.last_nodes.as_ptr(), capture.last_nodes.len());
                graph.write(capture.graph);
            }
        });
    }
    fn cuStreamEndCapture(stream: u64, graph: *mut Graph) {
        let capture = with_stream(stream, |stream| stream.capture.take()).ok_or(INVALID_VALUE)?;
        engine::leave_capture(capture.id);
        graph.write(capture.graph);
    }

    fn cuGraphAddEventRecordNode(node: *mut u64, graph: Graph, follows: *const u64, count: usize, event: Event) {
        *node = add_node(graph, Action::Record(event), (0..count).map(|index| *follows.add(index)).collect());
    }
    fn cuGraphAddDependencies(graph: Graph, from: *const u64, to: *const u64, _one: usize) {
        graph.lock().nodes[*to as usize - 1].follows.push(*from);
    }
    fn cuGraphRemoveDependencies(graph: Graph, from: *const u64, to: *const u64, _one: usize) {
        let follows = &mut graph.lock().nodes[*to as usize - 1].follows;
        follows.remove(follows.iter().position(|&node| node == *from).ok_or(INVALID_VALUE)?);
    }
    fn cuUserObjectCreate(object: *mut usize, pointer: usize, destroy: unsafe extern "C" fn(usize), _count: u32, _flags: u32) {
        *object = Box::into_raw(Box::new(UserObject { pointer, destroy })) as usize;
    }
    fn cuGraphRetainUserObject(graph: Graph, object: usize, _count: u32, _moves: u32) {
        graph.lock().objects.push(Box::from_raw(object as *mut UserObject).into());
    }
    fn cuGraphInstantiateWithFlags(executable: *mut Graph, graph: Graph, _flags: u64) {
        executable.write(Box::leak(Box::new(Mutex::new(graph.lock().clone()))));
    }
    fn cuGraphLaunch(executable: Graph, stream: u64) { launch(&executable.lock(), stream) }
    fn cuGraphDestroy(graph: Graph) { *graph.lock() = Nodes::default() }
    fn cuGraphExecDestroy(executable: Graph) { *executable.lock() = Nodes::default() }
}
