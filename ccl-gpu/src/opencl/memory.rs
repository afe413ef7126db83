//! Allocates buffers, and looks at the caller's.

use super::{ClDevice, api::*, queue::ClQueue};
use crate::{DeviceInfo, Memory, MemoryKind, Place};
use ccl_core::{Result, error};
use std::ptr::null_mut;

pub struct Buffer {
    object: Owned,
    /// The address of a pinned buffer, and the queue that mapped it.
    mapping: Option<(Place, ClQueue)>,
}

impl Buffer {
    pub(super) fn new(device: &ClDevice, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let (api, is_pinned) = (device.api, kind == MemoryKind::Pinned);
        // NVIDIA's driver accepts any size, and looks for the memory only at its first use.
        if bytes as u64 > device.info.memory {
            let DeviceInfo { name, memory, .. } = &device.info;
            return Err(error!(Device, "cannot allocate {bytes} bytes: {name} has {memory} bytes of memory"));
        }
        let flags = MEM_READ_WRITE | if is_pinned { MEM_ALLOC_HOST_PTR } else { 0 };
        // SAFETY: the context is ours.
        let create = |status: &mut _| unsafe {
            (api.clCreateBuffer)(device.context.id, flags, bytes, null_mut(), status)
        };
        let object = Owned::new(api.clReleaseMemObject, format_args!("allocate {bytes} bytes"), create)?;
        let map = || ClQueue::new(device, false).and_then(|queue| Ok((queue.map(object.id, bytes)?, queue)));
        let mapping = is_pinned.then(map).transpose()?;
        Ok(Self { object, mapping })
    }

    /// # Safety
    /// `object` is a valid buffer.
    pub unsafe fn retain(api: &Api, object: Id) -> Result<Self> {
        // SAFETY: by the caller's promise.
        unsafe { Owned::retain(object, api.clRetainMemObject, api.clReleaseMemObject, "retain a buffer") }
            .map(|object| Self { object, mapping: None })
    }
}

// SAFETY: the buffer and its mapping are kept until the drop.
unsafe impl Memory for Buffer {
    fn place(&self) -> Place {
        self.mapping.as_ref().map_or(Place::Object(self.object.id, 0), |mapping| mapping.0)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((place, queue)) = &mut self.mapping {
            queue.unmap(self.object.id, place.address() as *mut u8);
        }
    }
}

/// Checks that the bytes lie in a buffer of the device's context, which the host may read and write.
pub(super) fn check_object(device: &ClDevice, object: Id, offset: usize, bytes: usize) -> Result<()> {
    let query = device.api.clGetMemObjectInfo;
    // SAFETY: the caller of the collective vouches for the object.
    let (context, flags, size): (usize, u64, usize) = unsafe {
        if object.is_null() || info(query, object, MEM_TYPE) != Ok(MEM_OBJECT_BUFFER) {
            return Err(error!(InvalidArgument, "{object:?} is not an OpenCL buffer"));
        }
        (info(query, object, MEM_CONTEXT)?, info(query, object, MEM_FLAGS)?, info(query, object, MEM_SIZE)?)
    };
    if context != device.context.id as usize {
        Err(error!(InvalidArgument, "the cl_mem belongs to another context than the queue"))
    } else if flags & MEM_HOST_RESTRICTED != 0 {
        Err(error!(InvalidArgument, "the cl_mem has a CL_MEM_HOST_* flag, so it cannot be staged"))
    } else if offset.checked_add(bytes).is_none_or(|end| end > size) {
        Err(error!(InvalidArgument, "{bytes} bytes from offset {offset} reach past its allocation of {size}"))
    } else {
        Ok(())
    }
}
