//! What only CUDA has: graphs, virtual memory, and rounds through the bounce buffer.

use crate::rig::*;
use ccl::device::{Backend, Queue};
use ccl::raw::{Call, Collective::*, On, RawQueue};
use ccl::{DataType, ErrorKind, Op};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use test_support::{in_ranks, rank, start_ranks};

/// Calls the driver with arguments that are all words, and asserts success.
macro_rules! cuda {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the tests pass what the driver's header asks for.
        let status = unsafe {
            let function = DRIVER.get::<unsafe extern "C" fn($(cuda!(@word $argument)),*) -> i32>(stringify!($name).as_bytes());
            function.unwrap()($($argument as u64),*)
        };
        assert_eq!(status, 0, stringify!($name));
    }};
    (@word $argument:expr) => { u64 };
}

macro_rules! only_on_cuda {
    () => {
        if backend() != Backend::Cuda {
            return println!("skipped: not on CUDA");
        }
    };
}

mod failures;
mod graphs;
mod memory;
mod on_several_queues;

// SAFETY: the driver is made to be opened by any process.
static DRIVER: LazyLock<libloading::Library> =
    LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());

/// Also makes the stream's context current, as a program's own CUDA calls need.
fn stream_of(queue: &Queue) -> u64 {
    let RawQueue::Cuda(stream) = queue.raw() else { panic!("not a CUDA queue") };
    let mut context = 0u64;
    cuda!(cuStreamGetCtx(stream, &raw mut context));
    cuda!(cuCtxSetCurrent(context));
    stream as u64
}

struct Graph {
    executable: u64,
    stream: u64,
}

impl Graph {
    fn capture(stream: u64, body: impl FnOnce()) -> Self {
        cuda!(cuStreamBeginCapture_v2(stream, 0));
        body();
        Self::end_capture(stream)
    }

    fn end_capture(stream: u64) -> Self {
        let (mut graph, mut executable) = (0u64, 0u64);
        cuda!(cuStreamEndCapture(stream, &raw mut graph));
        cuda!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0));
        cuda!(cuGraphDestroy(graph));
        Self { executable, stream }
    }

    fn replay(&self) {
        cuda!(cuGraphLaunch(self.executable, self.stream));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        cuda!(cuGraphExecDestroy(self.executable));
    }
}

const PIECE: usize = 2 << 20;

/// A range that is reserved for `room` pieces, of which the first `pieces` are backed.
fn virtual_memory(pieces: usize, room: usize) -> u64 {
    // Pinned memory on device 0, and read and write access for that device.
    let (properties, access, mut base) = ([1u32, 0, 1, 0, 0, 0, 0, 0], [1u32, 0, 3], 0u64);
    cuda!(cuMemAddressReserve(&raw mut base, room * PIECE, 0, 0, 0));
    for piece in 0..pieces {
        let mut handle = 0u64;
        cuda!(cuMemCreate(&raw mut handle, PIECE, properties.as_ptr(), 0));
        cuda!(cuMemMap(base as usize + piece * PIECE, PIECE, 0, handle, 0));
    }
    cuda!(cuMemSetAccess(base, pieces * PIECE, access.as_ptr(), 1));
    base
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it does not come about");
        std::thread::sleep(Duration::from_millis(5));
    }
}
