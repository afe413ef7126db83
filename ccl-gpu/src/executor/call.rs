//! A call on device memory, and the checks of its arguments.

use super::exit::DriverUser;
use crate::{Allocation, Device, Memory, Place, RawQueue, StreamBlock};
use crate::{kernel::Arithmetic, program::Launch};
use ccl_core::comm::{Comm, Extent, OwnedCall, extent};
use ccl_core::signature::{Purpose, Signature, UserCall};
use ccl_core::{Call, Collective, ErrorExt, Op, Result, error};
use std::{ffi::c_void, fmt, sync::Arc};

/// Indices into whatever a call has for each of its two buffers.
pub(super) const INPUT: usize = 0;
pub(super) const OUTPUT: usize = 1;

/// A queue of a runtime that lies above a back end, such as SYCL's. Its buffers are pointers.
pub trait ForeignQueue: Send + Sync {
    /// It has no [`Streams`](crate::Streams).
    fn device(&self) -> Arc<dyn Device>;

    /// The same for all objects that stand for one queue.
    fn id(&self) -> usize;

    /// Whether it is recording a graph.
    fn is_recording(&self) -> bool;

    /// As [`StagedDevice::block`](crate::StagedDevice::block).
    fn block(&self) -> Result<Box<dyn StreamBlock>>;

    /// As [`KernelDevice::launch`](crate::KernelDevice::launch), with what `native_kernel` gave.
    ///
    /// # Safety
    /// The launch's memory is valid until it has run.
    unsafe fn launch(&self, native: [*mut c_void; 2], launch: &Launch) -> Result<()>;
}

#[derive(Clone)]
pub(super) enum CallerQueue {
    Raw(RawQueue),
    Foreign(Arc<dyn ForeignQueue>),
}

impl CallerQueue {
    pub fn id(&self) -> usize {
        match self {
            Self::Raw(RawQueue::LevelZero { list: id, .. } | RawQueue::Cuda(id) | RawQueue::OpenCl(id)) => {
                id.addr()
            }
            Self::Foreign(queue) => queue.id(),
        }
    }

    /// For a call that the host has to carry out.
    pub fn check_is_not_recording(&self) -> Result<()> {
        match self {
            Self::Foreign(queue) if queue.is_recording() => Err(error!(
                InvalidArgument,
                "stream: it is recording a SYCL graph, which on OpenCL cannot replay a call"
            )),
            _ => Ok(()),
        }
    }
}

/// The queue that a raw call is ordered on.
///
/// The call's `input` and `output` are then device pointers, or on an OpenCL queue each a `cl_mem`.
#[derive(Clone)]
pub struct On {
    pub(super) queue: CallerQueue,
    offsets: [usize; 2],
    factor_at: Option<Place>,
    wraps_averages: bool,
}

impl On {
    /// The call starts after the queue's earlier work, and its later work waits for the call.
    pub fn new(queue: RawQueue) -> Self {
        Self::queue(CallerQueue::Raw(queue))
    }

    /// Where the buffers start, in bytes from their `cl_mem` or pointer.
    pub fn with_offsets(self, input: usize, output: usize) -> Self {
        Self { offsets: [input, output], ..self }
    }

    pub(super) fn queue(queue: CallerQueue) -> Self {
        Self { queue, offsets: [0; 2], factor_at: None, wraps_averages: false }
    }
}

/// With `factor_at`, a pre-multiplied sum reads its factor, one element, from that device address once the queue
/// has come to the call.
pub fn with_factor_at(on: On, factor_at: Option<usize>) -> On {
    On { factor_at: factor_at.map(|address| Place::Pointer(address as u64)), ..on }
}

/// An average of integers then wraps its sum in the element's type before it divides, as NCCL's does.
pub fn with_wrapping_averages(on: On) -> On {
    On { wraps_averages: true, ..on }
}

/// `factor_at` is as for [`with_factor_at`].
pub fn on_foreign(queue: Arc<dyn ForeignQueue>, factor_at: Option<usize>) -> On {
    with_factor_at(On::queue(CallerQueue::Foreign(queue)), factor_at)
}

impl fmt::Debug for On {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "On({:#x}, offsets {:?})", self.queue.id(), self.offsets)
    }
}

/// A buffer of at least one byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub place: Place,
    /// If it can be exported.
    pub allocation: Option<Allocation>,
}

/// A call whose arguments have been checked, and whose kernel is ready.
pub(super) struct DeviceCall {
    arguments: OwnedCall,
    pub queue: CallerQueue,
    /// The address of its [`Device`], which tells that from others.
    pub context: usize,
    pub extent: Extent,
    /// The input and the output.
    pub buffers: [Option<Buffer>; 2],
    pub arithmetic: Arithmetic,
    pub factor: u64,
    pub factor_at: Option<Place>,
    pub retained: Vec<Arc<dyn Memory>>,
    /// On OpenCL.
    _driver_user: Option<DriverUser>,
}

impl DeviceCall {
    pub fn new(
        comm: &Comm,
        device: &Arc<dyn Device>,
        call: &Call,
        on: &On,
        driver_user: Option<DriverUser>,
    ) -> Result<Self> {
        let extent = extent(call, comm.rank, comm.size())?;
        let (mut arithmetic, factor) = match call.collective.reduces() {
            true => Arithmetic::new(call.dtype, &call.op, comm.size())?,
            false => (Arithmetic::COPY, 0),
        };
        arithmetic.wraps = on.wraps_averages && call.collective.reduces() && matches!(call.op, Op::Avg);
        let are_objects = matches!(on.queue, CallerQueue::Raw(RawQueue::OpenCl(_)));
        let locate = |name, start: *const u8, offset: usize, bytes| {
            if bytes == 0 || start.is_null() {
                return Ok(None);
            }
            let place = match are_objects {
                true => Place::Object(start.cast_mut().cast(), offset),
                false => Place::Pointer(start.addr().saturating_add(offset) as u64),
            };
            let allocation = device.locate(place, bytes).map_err(|error| error.within(name))?;
            Result::Ok(Some(Buffer { place, allocation }))
        };
        let buffers = [
            locate("input", call.input, on.offsets[INPUT], extent.input)?,
            locate("output", call.output, on.offsets[OUTPUT], extent.output)?,
        ];

        validate(comm, call, buffers)?;
        let factor_at = on.factor_at.filter(|_| arithmetic.scales());
        if let Some(place) = factor_at {
            device.locate(place, call.dtype.size()).map_err(|error| error.within("factor"))?;
        }
        device.prepare(arithmetic.format())?;
        let retained = buffers
            .iter()
            .flatten()
            .filter_map(|buffer| device.retain(buffer.place))
            .map(Arc::from)
            .collect();
        Ok(Self {
            arguments: OwnedCall::new(call),
            queue: on.queue.clone(),
            context: Arc::as_ptr(device).addr(),
            extent,
            buffers,
            arithmetic,
            factor,
            factor_at,
            retained,
            _driver_user: driver_user,
        })
    }

    pub fn arguments(&self) -> Call<'_> {
        self.arguments.get()
    }

    pub fn collective(&self) -> Collective {
        self.arguments().collective
    }

    pub fn signature(&self) -> Signature {
        Signature::new(&self.arguments(), Purpose::Device)
    }

    pub fn user_call(&self) -> UserCall {
        UserCall::new(&self.arguments(), Purpose::Device)
    }

    /// The input and the output. An empty one has a place that nothing uses.
    pub fn places(&self) -> [Place; 2] {
        self.buffers.map(|buffer| buffer.map_or(Place::Pointer(0), |buffer| buffer.place))
    }
}

/// The host's checks for null and for overlap, which hold once each `cl_mem` has addresses of its own.
fn validate(comm: &Comm, call: &Call, buffers: [Option<Buffer>; 2]) -> Result<()> {
    const OUTPUT_OBJECT: usize = 1 << 60;
    const OTHER_OBJECT: usize = 1 << 61;
    let [input, output] = buffers.map(|buffer| match buffer.map(|buffer| buffer.place) {
        Some(Place::Object(object, offset)) if object == call.output.cast() => OUTPUT_OBJECT + offset,
        Some(Place::Object(_, offset)) => OTHER_OBJECT + offset,
        place => place.map_or(0, |place| place.address() as usize),
    });
    let mut addressed = call.clone();
    (addressed.input, addressed.output) = (input as *const u8, output as *mut u8);
    comm.validate(&addressed).map(drop)
}
