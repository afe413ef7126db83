//! The way from a back end or a caller's queue to a [`Device`].

use crate::{Backend, Device, DeviceInfo, RawQueue, cuda, level_zero, opencl};
use ccl_core::Result;
use std::sync::Arc;

impl Backend {
    /// The devices that this back end finds, GPUs first, or why it finds none.
    pub fn devices(self) -> Result<Vec<DeviceInfo>> {
        match self {
            Self::LevelZero => level_zero::devices(),
            Self::Cuda => cuda::devices(),
            Self::OpenCl => opencl::devices(),
        }
    }
}

/// Entry `index` of [`Backend::devices`], which the caller has checked, in a context that all
/// who open it in this process share.
pub fn open(backend: Backend, index: usize) -> Result<Arc<dyn Device>> {
    match backend {
        Backend::LevelZero => level_zero::open(index),
        Backend::Cuda => cuda::open(index),
        Backend::OpenCl => opencl::open(index),
    }
}

/// The device of `queue`, in the caller's own context.
///
/// # Safety
/// The handles are valid.
pub unsafe fn adopt(queue: RawQueue) -> Result<Arc<dyn Device>> {
    match queue {
        // SAFETY: the caller vouches for the context and the device.
        RawQueue::LevelZero { context, device, .. } => unsafe { level_zero::adopt(context, device) },
        // SAFETY: the caller vouches for the stream.
        RawQueue::Cuda(stream) => unsafe { cuda::adopt(stream) },
        // SAFETY: the caller vouches for the queue.
        RawQueue::OpenCl(queue) => unsafe { opencl::adopt(queue) },
    }
}
