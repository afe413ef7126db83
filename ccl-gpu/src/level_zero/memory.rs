//! Allocates memory, and looks at the caller's.

use super::{Context, abi::*, api::Raw};
use crate::{Allocation, MemoryKind, Place, driver};
use ccl_core::{ErrorExt, Result, error};
use std::{ptr, sync::Arc};

const ALIGNMENT: usize = 64;

/// An allocation of ours, or a mapping of a peer's.
pub struct Memory {
    pub context: Arc<Context>,
    pub place: Place,
    pub imported: bool,
}

// SAFETY: only the drop releases it.
unsafe impl crate::Memory for Memory {
    fn place(&self) -> Place {
        self.place
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (context, address) = (self.context.raw, self.place.address());
        // SAFETY: the context is alive, and nothing unfinished uses the memory.
        unsafe {
            if self.imported {
                status!(zeMemCloseIpcHandle(context, address))
            } else {
                status!(zeMemFree(context, address))
            }
        };
    }
}

/// What the driver knows of an address.
pub struct Found {
    pub kind: u32,
    pub device: Raw,
    /// Small allocations share the id of their pool, and differ in base.
    pub allocation: Allocation,
}

impl Found {
    pub fn end(&self) -> u64 {
        self.allocation.base + self.allocation.bytes
    }
}

impl Context {
    pub fn allocate(self: &Arc<Self>, kind: MemoryKind, bytes: usize) -> Result<Memory> {
        const ANY_SIZE: u32 = 1;
        let mut relaxed = RelaxedLimitsDesc { flags: ANY_SIZE, ..Default::default() };
        let next = if bytes as u64 > self.gpu.largest_plain_allocation {
            (&raw mut relaxed).cast()
        } else {
            ptr::null_mut()
        };
        let (mut on_device, mut on_host, mut address) =
            (DeviceMemoryDesc::default(), HostMemoryDesc::default(), 0);
        (on_device.header.next, on_host.header.next) = (next, next);
        // No cache of this device sees what a peer or the host writes while a kernel runs.
        if kind != MemoryKind::Device {
            (on_device.flags, on_host.flags) = (BIAS_UNCACHED, BIAS_UNCACHED);
        }
        // SAFETY: the context and device are alive, and the descriptors outlive the call.
        let place = unsafe {
            match kind {
                MemoryKind::Device | MemoryKind::PeerWritable => call!(zeMemAllocDevice(
                    self.raw,
                    &on_device,
                    bytes,
                    ALIGNMENT,
                    self.gpu.device,
                    &mut address
                ))
                .map(|()| Place::Pointer(address)),
                MemoryKind::Pinned => {
                    call!(zeMemAllocHost(self.raw, &on_host, bytes, ALIGNMENT, &mut address))
                        .map(|()| Place::Host(address as _))
                }
            }
        };
        let place = place.map_err(|failure| failure.within(format_args!("cannot allocate {bytes} bytes")))?;
        Ok(Memory { context: self.clone(), place, imported: false })
    }

    pub fn find(&self, address: u64) -> Option<Found> {
        let (mut properties, mut device, mut base, mut bytes) =
            (AllocationProperties::default(), Raw::NULL, 0, 0);
        // SAFETY: the context is alive, and these queries take any address.
        let known = unsafe {
            status!(zeMemGetAllocProperties(self.raw, address, &mut properties, &mut device)) == SUCCESS
                && properties.kind != MEMORY_UNKNOWN
                && status!(zeMemGetAddressRange(self.raw, address, &mut base, &mut bytes)) == SUCCESS
        };
        known.then_some(Found {
            kind: properties.kind,
            device,
            allocation: Allocation { base, bytes, id: properties.id },
        })
    }

    /// Whether the bytes lie in one reserved range, which may have several allocations behind it.
    pub fn is_virtual(&self, address: u64, bytes: usize) -> bool {
        // SAFETY: the context is alive, and this query takes any address.
        unsafe {
            status!(zeVirtualMemGetAccessAttribute(self.raw, address, bytes, &mut 0, &mut 0)) == SUCCESS
        }
    }

    pub fn locate(&self, place: Place, bytes: usize) -> Result<Option<Allocation>> {
        let address = place.address();
        let found = if matches!(place, Place::Object(..)) { None } else { self.find(address) };
        let first = found.ok_or_else(|| driver::unknown_pointer(address, "Level Zero"))?;
        let is_virtual = self.is_virtual(address, bytes);
        let mut end = first.end();
        while end.saturating_sub(address) < bytes as u64 {
            let next = self.find(end).filter(|next| is_virtual && next.end() > end);
            end = next.ok_or_else(|| driver::past_allocation(address, bytes, end))?.end();
        }
        let elsewhere = first.kind != MEMORY_HOST && ![Raw::NULL, self.gpu.device].contains(&first.device);
        if elsewhere && !self.peers.iter().any(|peer| peer.device == first.device) {
            return Err(error!(
                InvalidArgument,
                "{address:#x} is on another device, which the queue's cannot reach"
            ));
        }
        Ok(Some(first.allocation).filter(|_| first.kind == MEMORY_DEVICE && !elsewhere && !is_virtual))
    }
}
