//! A `sycl::queue` as a queue of the device executor.

use super::plugin::{Native, Object, Plugin, plugin};
use crate::dispatch;
use ccl::raw::{On, RawQueue};
use ccl_core::{Result, error, sync::Mutex};
use ccl_gpu::program::{GROUP_SIZE, Launch};
use ccl_gpu::{Device, Execution, ForeignQueue, HostEvent, Place};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{ffi::c_void, ptr};

/// Flags lie a cache line apart, since the device writes some while the host clears others.
const FLAG_SPACING: usize = 64;
const FLAGS_AT_A_TIME: usize = 64;

/// With opened stream blocks on more queues than this, some of those queues are taken to be gone.
const MAX_QUEUES: usize = 256;

/// A device in a SYCL context. Like the plug-in's own, it lasts as long as the process.
struct ContextDevice {
    plugin: &'static Plugin,
    object: Object,
    device: Arc<dyn Device>,
    /// Cleared bytes of host USM.
    flags: Mutex<Vec<&'static AtomicU8>>,
}

static CONTEXT_DEVICES: Mutex<Vec<&'static ContextDevice>> = Mutex::new(Vec::new());

/// Stream blocks that are open, and that their queue may not have passed yet.
static OPENED: Mutex<BTreeMap<usize, VecDeque<BlockParts>>> = Mutex::new(BTreeMap::new());

impl ContextDevice {
    fn of(plugin: &'static Plugin, object: Object, native: Native) -> Result<&'static Self> {
        let mut sites = CONTEXT_DEVICES.lock();
        if let Some(site) = sites.iter().find(|site| site.object == object) {
            return Ok(site);
        }
        let queue = match native.opencl_queue {
            0 => RawQueue::LevelZero {
                context: native.context as _,
                device: native.device as _,
                list: ptr::null_mut(),
            },
            queue => RawQueue::OpenCl(queue as _),
        };
        // SAFETY: the plug-in keeps these handles for ever.
        let device = unsafe { ccl_gpu::adopt(queue) }?;
        let site = Box::leak(Box::new(Self { plugin, object, device, flags: Mutex::default() }));
        sites.push(site);
        Ok(site)
    }

    fn take_flag(&self) -> Result<&'static AtomicU8> {
        if let Some(flag) = self.flags.lock().pop() {
            return Ok(flag);
        }
        let (mut start, bytes) = (ptr::null_mut(), FLAG_SPACING * FLAGS_AT_A_TIME);
        // SAFETY: the site is the plug-in's, and the host memory that it gives is never freed.
        let flags = unsafe {
            let allocated = (self.plugin.allocate)(self.object, bytes, true, &mut start).into_result();
            allocated.map_err(|cause| error!(Device, "cannot allocate SYCL host memory: {cause}"))?;
            start.write_bytes(0, bytes);
            std::slice::from_raw_parts(start.cast::<AtomicU8>(), bytes)
        };
        self.flags.lock().extend(flags.iter().step_by(FLAG_SPACING).skip(1));
        Ok(&flags[0])
    }
}

/// All that a queue uses until it has passed a stream block.
struct BlockParts {
    site: &'static ContextDevice,
    object: Object,
    flag: &'static AtomicU8,
    host_event: Box<dyn HostEvent>,
}

/// Gives back the blocks that a queue has passed. It may take the runtime's lock on that queue, which a thread
/// that waits for the queue keeps, so only a thread that is submitting to the queue does it.
fn retire(queue: usize) {
    loop {
        let Some(parts) = OPENED.lock().get_mut(&queue).and_then(VecDeque::pop_front) else {
            OPENED.lock().retain(|_, blocks| !blocks.is_empty());
            return;
        };
        let mut is_deleted = false;
        // SAFETY: the object is the plug-in's, and is not used again once deleted. If this fails it is kept.
        let _ = unsafe { (parts.site.plugin.retire)(parts.object, &mut is_deleted) };
        if !is_deleted {
            return OPENED.lock().entry(queue).or_default().push_front(parts);
        }
        parts.flag.store(0, Ordering::Release);
        parts.site.flags.lock().push(parts.flag);
    }
}

/// It makes no call to the SYCL runtime, so any thread may ask or open it.
struct StreamBlock {
    queue: usize,
    parts: Option<BlockParts>,
}

impl ccl_gpu::StreamBlock for StreamBlock {
    fn reached(&mut self) -> Result<bool> {
        Ok(self.parts.as_ref().is_none_or(|parts| parts.flag.load(Ordering::Acquire) != 0))
    }
}

impl Drop for StreamBlock {
    fn drop(&mut self) {
        if let Some(mut parts) = self.parts.take() {
            parts.host_event.open();
            OPENED.lock().entry(self.queue).or_default().push_back(parts);
        }
    }
}

struct Queue {
    site: &'static ContextDevice,
    /// The caller's own, or in a group that of a [`QueueCopy`].
    object: Object,
    identity: usize,
    is_recording: bool,
}

impl Queue {
    /// # Safety
    /// `object` points to a `sycl::queue`.
    unsafe fn new(plugin: &'static Plugin, object: Object) -> Result<Self> {
        let (mut site, mut native) = (0, Native::default());
        let (mut identity, mut is_recording) = (0, false);
        // SAFETY: by the caller's promise.
        let described = unsafe {
            (plugin.describe_queue)(object, &mut site, &mut native, &mut identity, &mut is_recording)
        };
        described.into_result().map_err(|cause| error!(InvalidArgument, "stream: {cause}"))?;
        Ok(Self { site: ContextDevice::of(plugin, site, native)?, object, identity, is_recording })
    }
}

impl ForeignQueue for Queue {
    fn device(&self) -> Arc<dyn Device> {
        self.site.device.clone()
    }

    fn id(&self) -> usize {
        self.identity
    }

    fn is_recording(&self) -> bool {
        self.is_recording
    }

    unsafe fn launch(&self, native: [*mut c_void; 2], launch: &Launch) -> Result<()> {
        let Self { site, object, .. } = *self;
        // SAFETY: the queue is alive, the site keeps the kernel, and the caller vouches for the launch's memory.
        let launched = unsafe {
            (site.plugin.launch)(object, site.object, &native, launch.blocks, GROUP_SIZE, &launch.arguments)
        };
        launched
            .into_result()
            .map_err(|cause| error!(Device, "cannot launch the kernel on the SYCL queue: {cause}"))
    }

    fn block(&self) -> Result<Box<dyn ccl_gpu::StreamBlock>> {
        let Execution::Staged(device) = self.device().execution() else {
            return Err(error!(Unsupported, "only an OpenCL queue can be blocked"));
        };
        retire(self.identity);
        if OPENED.lock().len() > MAX_QUEUES {
            let all: Vec<_> = OPENED.lock().keys().copied().collect();
            all.into_iter().for_each(retire);
        }
        let (site, mut object) = (self.site, 0);
        let (flag, mut host_event) = (site.take_flag()?, device.host_event()?);
        // SAFETY: the queue is alive, and the flag and the event are kept until it has passed them.
        match unsafe { (site.plugin.block)(self.object, flag.as_ptr(), host_event.raw(), &mut object) }
            .into_result()
        {
            Ok(()) => Ok(Box::new(StreamBlock {
                queue: self.identity,
                parts: Some(BlockParts { site, object, flag, host_event }),
            })),
            Err(cause) => {
                // The queue may have taken a part of the stream block.
                host_event.open();
                std::mem::forget(host_event);
                Err(error!(Device, "cannot order the call on the SYCL queue: {cause}"))
            }
        }
    }
}

/// Our copy of a caller's `sycl::queue`, whose own may be gone when a group ends. Dropping the last copy can
/// wait for the queue, so the calling thread keeps it, and not the call.
struct QueueCopy(&'static Plugin, Object);

impl Drop for QueueCopy {
    fn drop(&mut self) {
        // SAFETY: the copy is ours.
        unsafe { (self.0.delete_queue)(self.1) }
    }
}

/// # Safety
/// `stream` points to a `sycl::queue`, which lives until the call has started or joined the thread's group.
pub unsafe fn on_queue(stream: *mut c_void, factor_at: Option<usize>) -> Result<On> {
    let plugin = plugin()?.ok_or_else(|| {
        error!(
            InvalidArgument,
            "stream: it is not null, but the program has no SYCL runtime; pass null for host memory"
        )
    })?;
    // SAFETY: by the caller's promise.
    let mut queue = unsafe { Queue::new(plugin, stream as Object) }?;
    if dispatch::in_group() {
        // SAFETY: by the caller's promise.
        let copied = unsafe { (plugin.copy_queue)(stream as Object, &mut queue.object) };
        copied.into_result().map_err(|cause| error!(InvalidArgument, "stream: {cause}"))?;
        dispatch::keep_queue(QueueCopy(plugin, queue.object))?;
    }
    Ok(ccl_gpu::on_foreign(Arc::new(queue), factor_at))
}

/// # Safety
/// `stream` points to a `sycl::queue`, if the program has a SYCL runtime.
pub unsafe fn is_recording(stream: *mut c_void) -> bool {
    let plugin = match plugin() {
        Ok(Some(plugin)) => plugin,
        Ok(None) | Err(_) => return false,
    };
    let mut is_recording = false;
    // SAFETY: by the caller's promise. The plug-in answers this question before any that can fail.
    let _ = unsafe {
        (plugin.describe_queue)(stream as Object, &mut 0, &mut Native::default(), &mut 0, &mut is_recording)
    };
    is_recording
}

/// A queue of the device that these bytes lie on, and whether other ranks can map that device's memory.
/// Level Zero lets every context claim a pointer, so the context that the communicator already uses is preferred.
pub fn queue_for_memory(
    comm: &ccl::Communicator,
    address: usize,
    bytes: usize,
) -> Result<Option<(On, bool)>> {
    let Some(plugin) = plugin()? else { return Ok(None) };
    let mut candidates = Vec::new();
    loop {
        let mut object = 0;
        let found = (plugin.queue_for_memory)(address, candidates.len(), &mut object);
        found.into_result().map_err(|cause| error!(InvalidArgument, "buff: {cause}"))?;
        if object == 0 {
            break;
        }
        // SAFETY: the plug-in keeps this queue for ever.
        candidates.push(unsafe { Queue::new(plugin, object) }?);
    }
    let used = candidates.iter().position(|queue| ccl::internal::devices(comm).uses(&queue.site.device));
    let Some(queue) = candidates.into_iter().nth(used.unwrap_or(0)) else { return Ok(None) };
    queue.site.device.locate(Place::Pointer(address as u64), bytes)?;
    let can_be_mapped = !matches!(queue.device().execution(), Execution::Staged(_));
    Ok(Some((ccl_gpu::on_foreign(Arc::new(queue), None), can_be_mapped)))
}
