//! Allocates memory, looks at the caller's, and maps that of peers.

use super::{Context, CudaDevice, api::*, devices};
use crate::driver::past_allocation;
use crate::{Allocation, Handle, Memory, MemoryKind, Place};
use ccl_core::{Result, error};
use std::os::fd::{FromRawFd, OwnedFd};

impl Context {
    pub fn allocate(self, kind: MemoryKind, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: each call only writes the address.
        self.enter(|api| unsafe {
            Ok(if kind != MemoryKind::Pinned {
                let address =
                    api.get(format_args!("allocate {bytes} bytes"), |at| (api.cuMemAlloc_v2)(at, bytes))?;
                self.memory(Place::Pointer(address), api.cuMemFree_v2, address)
            } else {
                let address = api.get(format_args!("pin {bytes} bytes"), |at| {
                    (api.cuMemHostAlloc)(at, bytes, HOST_MAPPED)
                })?;
                self.memory(Place::Host(address as *mut u8), api.cuMemFreeHost, address)
            })
        })
    }

    /// Where the device sees pinned host memory. Registered memory may have another address there.
    pub fn address_on_device(self, host: u64) -> Result<u64> {
        // SAFETY: the call only writes the address.
        self.enter(|api| unsafe {
            api.get("map pinned memory", |at| (api.cuMemHostGetDevicePointer_v2)(at, host, 0))
        })
    }

    /// Memory at `place` that `release(key)` gives back.
    pub fn memory(
        self,
        place: Place,
        release: unsafe extern "C" fn(u64) -> i32,
        key: u64,
    ) -> Box<dyn Memory> {
        Box::new(CudaMemory { context: self, place, release, key })
    }
}

struct CudaMemory {
    context: Context,
    place: Place,
    release: unsafe extern "C" fn(u64) -> i32,
    key: u64,
}

// SAFETY: only the drop releases it.
unsafe impl Memory for CudaMemory {
    fn place(&self) -> Place {
        self.place
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours and unused. If the context has gone, so has the memory.
        let _ = self.context.enter(|_| Ok(unsafe { (self.release)(self.key) }));
    }
}

/// As [`Device::locate`](crate::Device::locate), for the device of that ordinal.
pub fn locate(context: Context, ordinal: i32, address: u64, bytes: usize) -> Result<Option<Allocation>> {
    let (api, end) = (context.api, address.saturating_add(bytes as u64));
    let first = api.pointer(address)?;
    let is_pinned = first.memory_type == MEMORY_TYPE_HOST && !first.is_managed;
    if is_pinned && context.address_on_device(address) == Ok(address) {
        let is_within = end <= first.range.end;
        return is_within.then_some(None).ok_or_else(|| past_allocation(address, bytes, first.range.end));
    }
    if first.memory_type != MEMORY_TYPE_DEVICE && !first.is_managed {
        return Err(error!(InvalidArgument, "{address:#x} is not CUDA device memory, or pinned and mapped"));
    }
    if first.ordinal != ordinal && !first.is_managed {
        let theirs = first.ordinal;
        return Err(error!(
            InvalidArgument,
            "{address:#x} is on CUDA device {theirs}, the stream on {ordinal}"
        ));
    }
    if end > first.range.end {
        return Err(past_allocation(address, bytes, first.range.end));
    }
    if first.is_exportable {
        let (base, id) = (first.range.start, first.buffer_id);
        return Ok(Some(Allocation { base, bytes: first.range.end - base, id }));
    }
    // A reservation of virtual memory may be backed piece by piece, and only in part.
    let mut backed = first.mapping_end;
    while backed > address && backed < end {
        let next = api.pointer(backed)?.mapping_end;
        if next <= backed {
            return Err(past_allocation(address, bytes, backed));
        }
        backed = next;
    }
    Ok(None)
}

impl CudaDevice {
    pub fn has_peer_access(&self, uuid: [u8; 16]) -> bool {
        let api = self.context.api;
        let peer = devices().unwrap_or_default().iter().position(|device| device.uuid == uuid);
        peer.is_none_or(|peer| {
            // SAFETY: both ordinals are those of devices.
            let ask = |can| unsafe { (api.cuDeviceCanAccessPeer)(can, self.ordinal, peer as i32) };
            uuid == self.info.uuid || api.get("ask for peer access", ask) == Ok(1)
        })
    }

    pub fn enable_peer_access(&self, context: usize) -> bool {
        // SAFETY: a rank of this process is using that context.
        let status = self.context.enter(|api| Ok(unsafe { (api.cuCtxEnablePeerAccess)(context as Id, 0) }));
        matches!(status, Ok(0 | ERROR_PEER_ACCESS_ALREADY_ENABLED))
    }

    pub fn ipc_handle(&self, base: u64) -> Result<Handle> {
        let mut handle = IpcHandle([0; 64]);
        self.context.enter(|api| {
            // SAFETY: the call only writes the handle.
            api.check(unsafe { (api.cuIpcGetMemHandle)(&mut handle, base) }, "export memory")
        })?;
        Ok(Handle { bytes: handle.0, descriptor: None })
    }

    /// It needs NVIDIA's open kernel module.
    pub fn dmabuf(&self, address: u64, bytes: usize) -> Result<OwnedFd> {
        // SAFETY: the call only writes a descriptor, which is then ours.
        self.context.enter(|api| unsafe {
            let export =
                |file| (api.cuMemGetHandleForAddressRange)(file, address, bytes, RANGE_HANDLE_DMA_BUF, 0);
            api.get("export a dma-buf", export).map(|file| OwnedFd::from_raw_fd(file))
        })
    }

    pub fn open_ipc_handle(&self, handle: Handle) -> Result<Box<dyn Memory>> {
        self.context.enter(|api| {
            // SAFETY: the driver checks the handle.
            let open = |at| unsafe {
                (api.cuIpcOpenMemHandle_v2)(at, IpcHandle(handle.bytes), IPC_LAZY_ENABLE_PEER_ACCESS)
            };
            let address = api.get("map a peer's memory", open)?;
            Ok(self.context.memory(Place::Pointer(address), api.cuIpcCloseMemHandle, address))
        })
    }
}
