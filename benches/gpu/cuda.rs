//! What a program would ask of CUDA itself: graphs, and a matrix product.

use ccl::{Result, raw::RawQueue};
use ccl_gpu::{Device, Memory, MemoryKind, Queue};
use libloading::Library;
use std::sync::LazyLock;

/// Calls a function whose arguments are all words, and asserts success.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: the uses pass what the library's header asks for.
        let status = unsafe {
            let function = $library.get::<unsafe extern "C" fn($(call!(@word $argument)),*) -> i32>(stringify!($name).as_bytes());
            function.unwrap()($($argument as u64),*)
        };
        assert_eq!(status, 0, stringify!($name));
    }};
    (@word $argument:expr) => { u64 };
}

fn open(name: &str) -> Option<Library> {
    // SAFETY: NVIDIA's libraries are made to be opened by any process.
    unsafe { Library::new(name) }.ok()
}

static DRIVER: LazyLock<Library> = LazyLock::new(|| open("libcuda.so.1").unwrap());
static BLAS: LazyLock<Option<Library>> =
    LazyLock::new(|| ["libcublas.so.13", "libcublas.so.12"].into_iter().find_map(open));

/// Also makes the stream's context current.
pub fn stream_of(queue: &dyn Queue) -> u64 {
    let (RawQueue::Cuda(stream), mut context) = (queue.raw(), 0u64) else { panic!("not a CUDA queue") };
    call!(DRIVER, cuStreamGetCtx(stream, &raw mut context));
    call!(DRIVER, cuCtxSetCurrent(context));
    stream as u64
}

pub struct Graph {
    executable: u64,
    stream: u64,
}

impl Graph {
    pub fn capture(stream: u64, body: impl FnOnce() -> Result<()>) -> Result<Self> {
        const THREAD_LOCAL: u64 = 1;
        let (mut graph, mut executable) = (0u64, 0u64);
        call!(DRIVER, cuStreamBeginCapture_v2(stream, THREAD_LOCAL));
        body()?;
        call!(DRIVER, cuStreamEndCapture(stream, &raw mut graph));
        call!(DRIVER, cuGraphInstantiateWithFlags(&raw mut executable, graph, 0));
        call!(DRIVER, cuGraphDestroy(graph));
        Ok(Self { executable, stream })
    }

    pub fn replay(&self) -> Result<()> {
        call!(DRIVER, cuGraphLaunch(self.executable, self.stream));
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        call!(DRIVER, cuGraphExecDestroy(self.executable));
    }
}

/// The product of two square bf16 matrices, on a stream of its own.
pub struct Product {
    blas: &'static Library,
    handle: u64,
    queue: Box<dyn Queue>,
    matrices: Box<dyn Memory>,
}

impl Product {
    const SIDE: usize = 8192;
    const BYTES: usize = 2 * Self::SIDE * Self::SIDE;

    /// `None` without cuBLAS.
    pub fn new(device: &dyn Device) -> Result<Option<Self>> {
        let Some(blas) = &*BLAS else { return Ok(None) };
        let (queue, matrices) = (device.queue()?, device.allocate(MemoryKind::Device, 3 * Self::BYTES)?);
        let (stream, mut handle) = (stream_of(&*queue), 0u64);
        call!(DRIVER, cuMemsetD8Async(matrices.place().address(), 0x3c, 3 * Self::BYTES, stream));
        call!(blas, cublasCreate_v2(&raw mut handle));
        call!(blas, cublasSetStream_v2(handle, stream));
        Ok(Some(Self { blas, handle, queue, matrices }))
    }

    /// Microseconds for one, out of so many in a row.
    pub fn time(&mut self, count: u32) -> Result<f64> {
        const BF16: u64 = 14;
        const COMPUTE_F32: u64 = 68;
        let [a, b, c] = [0, 1, 2].map(|index| self.matrices.place().at(index * Self::BYTES).address());
        let (n, [one, zero], start) = (Self::SIDE, [1f32, 0.0], std::time::Instant::now());
        for _ in 0..count {
            call!(
                self.blas,
                cublasGemmEx(
                    self.handle,
                    0,
                    0,
                    n,
                    n,
                    n,
                    &raw const one,
                    a,
                    BF16,
                    n,
                    b,
                    BF16,
                    n,
                    &raw const zero,
                    c,
                    BF16,
                    n,
                    COMPUTE_F32,
                    -1i64
                )
            );
        }
        self.queue.finish().map(|()| start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
    }
}
