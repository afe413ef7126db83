//! Streams, and the queues that run them. Each queue is a thread.

use crate::{graph::Capture, kernel, memory};
use ccl_core::sync::Mutex;
use ccl_gpu::program::Arguments;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::{thread, time::Duration, time::Instant};

/// A point on a stream, which gets the time when the stream passes it.
pub type Stamp = Arc<OnceLock<Instant>>;

#[derive(Clone)]
pub enum Work {
    Wait(u64, u64),
    Write(u64, u64),
    WriteHalf(u64, u32),
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        value: u8,
        bytes: usize,
    },
    Run {
        entry: kernel::Entry,
        blocks: u32,
        arguments: Arguments,
    },
    Pass(Stamp),
    Await(Stamp),
    /// Drops something once all earlier work has run.
    Release(#[expect(dead_code)] Arc<dyn Send + Sync>),
}

/// How much has been pushed, and how much of that has run.
#[derive(Default)]
struct Counts {
    pushed: AtomicU64,
    done: AtomicU64,
}

type Queue = mpsc::Sender<(Work, Arc<Counts>)>;

#[derive(Default)]
pub struct Stream {
    /// `None` for a default stream.
    device: Option<u64>,
    /// It is not of the primary context, and shares no queue with that.
    is_apart: bool,
    queue: Option<Queue>,
    counts: Arc<Counts>,
    pub capture: Option<Capture>,
}

static STREAMS: Mutex<BTreeMap<u64, Stream>> = Mutex::new(BTreeMap::new());

fn new_queue() -> Queue {
    let (sender, receiver) = mpsc::channel::<(Work, Arc<Counts>)>();
    thread::spawn(move || {
        for (work, counts) in receiver {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(work))).is_err() {
                std::process::abort();
            }
            counts.done.fetch_add(1, SeqCst);
        }
    });
    sender
}

static ONLY_QUEUE: LazyLock<Option<Queue>> = LazyLock::new(|| {
    std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|count| count == "1").then(new_queue)
});

pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut nap = Duration::from_micros(20);
    while !holds() {
        thread::sleep(nap);
        nap = Duration::from_millis(2).min(nap * 5 / 4);
    }
}

/// A word that the device can reach.
fn word(address: u64) -> &'static AtomicU64 {
    // SAFETY: the range is checked, and freeing it waits for the queues.
    unsafe { AtomicU64::from_ptr(memory::reach(address, 8).cast()) }
}

fn run(work: Work) {
    match work {
        Work::Wait(address, value) => wait_until(|| word(address).load(SeqCst) >= value),
        Work::Write(address, value) => word(address).store(value, SeqCst),
        Work::WriteHalf(address, value) => {
            // SAFETY: as for `word`.
            unsafe { AtomicU32::from_ptr(memory::reach(address, 4).cast()) }.store(value, SeqCst)
        }
        Work::Copy { from, to, bytes } => {
            let reach = |address| {
                if memory::is_on_device(address) { memory::reach(address, bytes) } else { address as *mut u8 }
            };
            // SAFETY: device ranges are checked, and the caller vouches for the host's.
            unsafe { std::ptr::copy(reach(from), reach(to), bytes) };
        }
        // SAFETY: the range is checked.
        Work::Fill { to, value, bytes } => unsafe { memory::reach(to, bytes).write_bytes(value, bytes) },
        Work::Pass(stamp) => _ = stamp.set(Instant::now()),
        Work::Await(stamp) => wait_until(|| stamp.get().is_some()),
        Work::Run { entry, blocks, arguments } => kernel::run(entry, blocks, &arguments),
        Work::Release(_) => {}
    }
}

pub fn with_stream<T>(stream: u64, action: impl FnOnce(&mut Stream) -> T) -> T {
    action(STREAMS.lock().entry(stream).or_default())
}

/// Ends the capture on every stream that has joined it.
pub fn leave_capture(id: u64) {
    STREAMS.lock().values_mut().for_each(|stream| _ = stream.capture.take_if(|capture| capture.id() == id));
}

pub fn new_stream(device: u64, is_primary: bool) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x100);
    let stream = NEXT.fetch_add(1, SeqCst);
    with_stream(stream, |new| (new.device, new.is_apart) = (Some(device), !is_primary));
    stream
}

/// Its thread ends once its work has run.
pub fn destroy(stream: u64) {
    with_stream(stream, |stream| stream.queue = None);
}

pub fn device_of(stream: u64) -> Option<u64> {
    with_stream(stream, |stream| stream.device)
}

pub fn push(stream: u64, work: Work) {
    with_stream(stream, |stream| match &mut stream.capture {
        Some(capture) => capture.add_work(work),
        None => {
            stream.counts.pushed.fetch_add(1, SeqCst);
            let shared = ONLY_QUEUE.as_ref().filter(|_| !stream.is_apart);
            let queue = shared.unwrap_or_else(|| stream.queue.get_or_insert_with(new_queue));
            queue.send((work, stream.counts.clone())).expect("the queue's thread has gone");
        }
    });
}

/// For a copy engine, which no other stream holds up.
pub fn push_apart(stream: u64, work: Work) {
    if has_finished(stream) { run(work) } else { push(stream, work) }
}

pub fn has_finished(stream: u64) -> bool {
    with_stream(stream, |stream| stream.counts.done.load(SeqCst) == stream.counts.pushed.load(SeqCst))
}

/// The threads that are in [`drain`].
static DRAINING: AtomicU32 = AtomicU32::new(0);

/// Waits for the lock of the primary context.
pub fn wait_for_lock() {
    wait_until(|| DRAINING.load(SeqCst) == 0);
}

/// Waits for what the streams of this device have been given so far.
pub fn drain(device: u64) {
    DRAINING.fetch_add(1, SeqCst);
    let so_far = |stream: &Stream| (stream.counts.clone(), stream.counts.pushed.load(SeqCst));
    let is_of_device = |stream: &&Stream| stream.device.is_none_or(|own| own == device);
    let all: Vec<_> = STREAMS.lock().values().filter(is_of_device).map(so_far).collect();
    wait_until(|| all.iter().all(|(counts, pushed)| counts.done.load(SeqCst) >= *pushed));
    DRAINING.fetch_sub(1, SeqCst);
}
