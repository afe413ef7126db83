//! The one queue that all streams share, and the thread that works it off.

use crate::{kernel, memory};
use ccl_core::sync::Mutex;
use ccl_gpu::kernel::Format;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock, mpsc};
use std::{thread, time::Duration, time::Instant};

#[derive(Clone, Copy)]
pub struct Launch {
    pub format: Format,
    pub lists: u64,
    pub words: usize,
    pub slots: usize,
    pub progress: u64,
    pub cancelled: u64,
    pub mirror: u64,
}

#[derive(Clone, Copy)]
pub enum Work {
    Wait(u64, u64),
    Write(u64, u64),
    WriteHalf(u64, u32),
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    Run(Launch),
    /// Gives an event the time.
    Stamp(&'static OnceLock<Instant>),
}

#[derive(Default)]
struct Stream {
    /// `None` for a default stream.
    device: Option<u64>,
    last: u64,
    captured: Option<Vec<Work>>,
}

static STREAMS: Mutex<BTreeMap<u64, Stream>> = Mutex::new(BTreeMap::new());
static PUSHED: AtomicU64 = AtomicU64::new(0);
static DONE: AtomicU64 = AtomicU64::new(0);

static QUEUE: LazyLock<mpsc::Sender<Work>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        for work in receiver {
            if std::panic::catch_unwind(|| run(work)).is_err() {
                std::process::abort();
            }
            DONE.fetch_add(1, SeqCst);
        }
    });
    sender
});

pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut nap = Duration::from_micros(20);
    while !holds() {
        thread::sleep(nap);
        nap = Duration::from_millis(2).min(nap * 5 / 4);
    }
}

/// A word that the device can reach.
pub fn word(address: u64) -> &'static AtomicU64 {
    // SAFETY: the range is checked, and freeing it waits for the queue.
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
        Work::Stamp(event) => _ = event.set(Instant::now()),
        Work::Run(launch) => kernel::run(launch),
    }
}

fn with_stream<T>(stream: u64, action: impl FnOnce(&mut Stream) -> T) -> T {
    action(STREAMS.lock().entry(stream).or_default())
}

pub fn new_stream(device: u64) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x100);
    let stream = NEXT.fetch_add(1, SeqCst);
    with_stream(stream, |new| new.device = Some(device));
    stream
}

pub fn device_of(stream: u64) -> Option<u64> {
    with_stream(stream, |stream| stream.device)
}

pub fn push(stream: u64, work: Work) {
    with_stream(stream, |stream| match &mut stream.captured {
        Some(graph) => graph.push(work),
        None => {
            stream.last = PUSHED.fetch_add(1, SeqCst) + 1;
            QUEUE.send(work).expect("the queue's thread has gone");
        }
    });
}

pub fn has_finished(stream: u64) -> bool {
    with_stream(stream, |stream| DONE.load(SeqCst) >= stream.last)
}

pub fn drain() {
    let last = PUSHED.load(SeqCst);
    wait_until(|| DONE.load(SeqCst) >= last);
}

pub fn is_capturing(stream: u64) -> bool {
    with_stream(stream, |stream| stream.captured.is_some())
}

pub fn begin_capture(stream: u64) {
    with_stream(stream, |stream| stream.captured = Some(Vec::new()));
}

pub fn end_capture(stream: u64) -> Vec<Work> {
    with_stream(stream, |stream| stream.captured.take().expect("the stream is not capturing"))
}
