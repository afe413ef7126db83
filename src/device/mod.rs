//! Collectives on GPU memory, through Level Zero, CUDA or OpenCL.
//!
//! A call is queued on the device like a kernel, and returns at once. This module opens a device for programs
//! that have none; those with their own queues and memory use [`Communicator::start_on`].
//!
//! ```no_run
//! use ccl::device::{Backend, Device};
//! # fn main() -> ccl::Result<()> {
//! let comm = ccl::init()?;
//! let mut queue = Device::open(Backend::Cuda, 0)?.queue()?;
//! let mut gradients = queue.upload(&[comm.rank() as f32; 1024])?;
//! comm.on(&mut queue).allreduce(&mut gradients, ccl::Op::Avg)?;
//! let averages = queue.download(&gradients)?; // waits, and gives the call's error if it had one
//! # Ok(())
//! # }
//! ```

mod window;

use crate::lengths::Span;
use crate::raw::{self, Call, On, RawQueue};
use crate::{Communicator, PlainData, Result, validation};
use ccl_core::error;
use ccl_gpu::{Memory, MemoryKind, Place};
use std::collections::VecDeque;
use std::ops::RangeBounds;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{fmt, marker::PhantomData, ptr, sync::Arc};

pub use ccl_gpu::{Backend, DeviceInfo};
pub use window::Window;

/// A device, in a context that all who open it in this process share: with CUDA, its primary one.
#[derive(Clone)]
pub struct Device(Arc<dyn ccl_gpu::Device>);

impl Device {
    /// Opens entry `index` of [`Backend::devices`].
    pub fn open(backend: Backend, index: usize) -> Result<Self> {
        let count = backend.devices()?.len();
        if index >= count {
            return Err(error!(Device, "there is no {backend} device {index}: it has {count}"));
        }
        ccl_gpu::open(backend, index).map(Self)
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    /// A new in-order queue.
    pub fn queue(&self) -> Result<Queue> {
        Ok(Queue { inner: self.0.queue()?, calls: VecDeque::new(), device: self.clone() })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.info().fmt(f)
    }
}

/// Elements in device memory. Calls keep it alive while they are queued.
pub struct Buffer<T> {
    memory: Arc<dyn Memory>,
    /// In bytes.
    start: usize,
    len: usize,
    device: Device,
    element: PhantomData<T>,
}

impl<T: PlainData> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the elements, as a buffer that shares their memory.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let std::ops::Range { start, end } = crate::window::within(range, self.len)?;
        let (memory, device) = (self.memory.clone(), self.device.clone());
        Ok(Self {
            memory,
            start: self.start + start * size_of::<T>(),
            len: end - start,
            device,
            element: PhantomData,
        })
    }

    /// For the caller's own kernels: the device pointer or the `cl_mem`, and the first element's offset in bytes.
    pub fn raw(&self) -> (*mut u8, usize) {
        match self.memory.place() {
            Place::Object(object, _) => (object.cast(), self.start),
            place => (ptr::without_provenance_mut(place.address() as usize), self.start),
        }
    }

    /// Calls are bound as on the host, to addresses that count from the start of the buffer.
    pub(crate) fn span(&self) -> Span {
        Span { start: ptr::null_mut(), len: self.len, is_writable: true }
    }

    pub(crate) fn place(&self) -> Place {
        self.memory.place().at(self.start)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("device", &self.device.info().name).finish()
    }
}

/// The buffers of a call, or of a group.
type Kept = Arc<[Arc<dyn Memory>]>;

/// A queue of device work: a CUDA stream, an immediate command list or an OpenCL queue. Dropping it waits for it.
pub struct Queue {
    inner: Box<dyn ccl_gpu::Queue>,
    /// Calls that are not known to have ended well, each with its buffers.
    calls: VecDeque<(raw::Request, Kept)>,
    device: Device,
}

impl Queue {
    /// The driver's handles, on which the caller's own kernels can be ordered with the calls.
    pub fn raw(&self) -> RawQueue {
        self.inner.raw()
    }

    /// A new buffer of `len` elements, whose values are whatever the memory held.
    pub fn allocate<T: PlainData>(&self, len: usize) -> Result<Buffer<T>> {
        let memory =
            self.device.0.allocate(MemoryKind::Device, len.saturating_mul(size_of::<T>()).max(1))?.into();
        Ok(Buffer { memory, start: 0, len, device: self.device.clone(), element: PhantomData })
    }

    /// A new buffer that holds `elements`. It waits for the queue.
    pub fn upload<T: PlainData>(&mut self, elements: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(elements.len())?;
        self.write(&mut buffer, elements).map(|()| buffer)
    }

    /// Replaces all of `buffer`. It waits for the queue.
    pub fn write<T: PlainData>(&mut self, buffer: &mut Buffer<T>, elements: &[T]) -> Result<()> {
        if elements.len() != buffer.len {
            return Err(error!(
                InvalidArgument,
                "{} elements do not fill a buffer of {}",
                elements.len(),
                buffer.len
            ));
        }
        self.copy(buffer, Place::Host(elements.as_ptr().cast_mut().cast()), buffer.place())
    }

    /// The elements of `buffer`, after [`finish`](Self::finish).
    pub fn download<T: PlainData>(&mut self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut elements = vec![<T::Bits as bytemuck::Zeroable>::zeroed(); buffer.len];
        self.copy(buffer, buffer.place(), Place::Host(elements.as_mut_ptr().cast()))?;
        validation::from_bits(elements)
    }

    fn copy<T: PlainData>(&mut self, buffer: &Buffer<T>, from: Place, to: Place) -> Result<()> {
        self.check(buffer)?;
        self.finish()?;
        if !buffer.is_empty() {
            // SAFETY: both ends have that many bytes, and are borrowed until the queue has finished.
            let submitted = unsafe { self.inner.copy(from, to, buffer.len * size_of::<T>()) };
            self.inner.finish().and(submitted)?;
        }
        Ok(())
    }

    fn check<T>(&self, buffer: &Buffer<T>) -> Result<()> {
        let is_ours = Arc::ptr_eq(&buffer.device.0, &self.device.0);
        is_ours
            .then_some(())
            .ok_or_else(|| error!(InvalidArgument, "the buffer is of another device than the queue"))
    }

    /// Waits for everything on the queue, and gives the first error of its calls since this was last asked.
    pub fn finish(&mut self) -> Result<()> {
        let ended = self.calls.iter().map(|(request, _)| request.wait().map(drop)).fold(Ok(()), Result::and);
        let finished = self.inner.finish();
        self.calls.clear();
        ended.and(finished)
    }

    fn keep(&mut self, request: raw::Request, buffers: Kept) {
        while self
            .calls
            .front()
            .is_some_and(|(request, _)| request.0.result().is_some_and(|result| result.is_ok()))
        {
            self.calls.pop_front();
        }
        self.calls.push_back((request, buffers));
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // A failed communicator has printed its error.
        let _ = self.finish();
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.raw().fmt(f)
    }
}

/// A communicator's calls on one queue. A bad argument is refused at once; other errors come from
/// [`Queue::finish`], [`Communicator::check`] and the next call.
pub struct Calls<'a> {
    pub(crate) comm: &'a Communicator,
    queue: &'a mut Queue,
    /// Within [`Calls::group`], its calls so far and their buffers.
    group: Option<(raw::Group, Vec<Arc<dyn Memory>>)>,
}

impl Communicator {
    /// The calls of this communicator on device buffers, ordered on `queue`.
    pub fn on<'a>(&'a self, queue: &'a mut Queue) -> Calls<'a> {
        Calls { comm: self, queue, group: None }
    }
}

impl Calls<'_> {
    /// `buffers` is the input and the output, or one that is both.
    pub(crate) fn add<T: PlainData>(
        &mut self,
        mut call: Call,
        bound: Result<()>,
        buffers: &[&Buffer<T>],
    ) -> Result<()> {
        let bound = bound.and_then(|()| buffers.iter().try_for_each(|buffer| self.queue.check(buffer)));
        bound.map_err(|error| match &mut self.group {
            Some((group, _)) => group.refuse(self.comm, call.collective, error),
            None => self.comm.refuse(call.collective, error),
        })?;
        let (input, output) = (buffers[0].raw(), buffers[buffers.len() - 1].raw());
        let on = On::new(self.queue.raw())
            .with_offsets(input.1 + call.input.addr(), output.1 + call.output.addr());
        (call.input, call.output) = (input.0, output.0);
        self.submit(&call, &on, buffers.iter().map(|buffer| buffer.memory.clone()).collect())
    }

    fn submit(&mut self, call: &Call, on: &On, buffers: Vec<Arc<dyn Memory>>) -> Result<()> {
        // SAFETY: the queue is borrowed, the lengths are checked, and the queue keeps the buffers.
        unsafe {
            match &mut self.group {
                Some((group, kept)) => group.add_on(self.comm, call, on).map(|()| kept.extend(buffers)),
                None => self.comm.start_on(call, on).map(|request| self.queue.keep(request, buffers.into())),
            }
        }
    }

    /// Later work of the queue waits until every rank's queue has come here.
    pub fn barrier(&mut self) -> Result<()> {
        self.submit(&Call::barrier(), &On::new(self.queue.raw()), Vec::new())
    }

    /// Starts the calls that `body` makes together, so that its sends and receives may come in any order.
    pub fn group(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.group.is_some() {
            return body(self);
        }
        self.group = Some(Default::default());
        let result = catch_unwind(AssertUnwindSafe(|| body(self)));
        let (mut group, buffers) = self.group.take().unwrap_or_default();
        if let Err(error) = result.unwrap_or_else(|panic| resume_unwind(panic)) {
            group.fail(error);
        }
        let buffers = Kept::from(buffers);
        let mut result = group.check();
        // SAFETY: as in `submit`.
        for started in unsafe { group.start() } {
            result = result.and(started.map(|request| self.queue.keep(request, buffers.clone())));
        }
        result
    }
}
