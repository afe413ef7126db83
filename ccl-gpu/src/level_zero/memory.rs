//! Allocates memory, and looks at the caller's.

use super::{Context, abi::*, api::Raw};
use crate::{Allocation, MemoryKind, Place, driver};
use ccl_core::{ErrorExt, Result, error, thread};
use parking_lot::Mutex;
use std::{
    ptr,
    sync::{Arc, mpsc},
};

const ALIGNMENT: usize = 64;

/// An allocation of ours, or a mapping of a peer's.
pub struct Memory {
    pub context: Arc<Context>,
    pub place: Place,
    pub imported: bool,
}

impl crate::Memory for Memory {
    fn place(&self) -> Place {
        self.place
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let release =
            Release { context: self.context.raw, address: self.place.address(), imported: self.imported };
        if self.context.gates.any_closed() {
            self.context.releaser.defer(release);
        } else {
            drop(release);
        }
    }
}

/// Gives memory back on drop.
struct Release {
    context: Raw,
    address: u64,
    imported: bool,
}

impl Drop for Release {
    fn drop(&mut self) {
        // SAFETY: the context is alive, and nothing unfinished uses the memory.
        unsafe {
            if self.imported {
                status!(zeMemCloseIpcHandle(self.context, self.address))
            } else {
                status!(zeMemFree(self.context, self.address))
            }
        };
    }
}

/// Intel's driver counts all memory as used by a kernel with indirect access, as SYCL's are, and waits for it
/// before it frees. Such a kernel may stand behind a stream block, so the thread that opens stream blocks must not free then.
#[derive(Default)]
pub struct Releaser(Mutex<Option<Worker>>);

struct Worker {
    releases: mpsc::Sender<Release>,
    /// Disconnects when the thread has ended.
    ended: mpsc::Receiver<()>,
}

impl Releaser {
    fn defer(&self, release: Release) {
        let mut worker = self.0.lock();
        if worker.is_none() {
            let ((releases, queued), (alive, ended)) = (mpsc::channel(), mpsc::channel());
            let serve = move || {
                queued.into_iter().for_each(drop);
                drop(alive);
            };
            *worker = thread::spawn("ccl-ze-free", serve).ok().map(|()| Worker { releases, ended });
        }
        if let Some(worker) = &*worker {
            let _ = worker.releases.send(release);
        }
    }
}

impl Drop for Releaser {
    fn drop(&mut self) {
        if let Some(Worker { releases, ended }) = self.0.get_mut().take() {
            drop(releases);
            let _ = ended.recv();
        }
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
        // SAFETY: the context and device are alive, and the descriptors outlive the call.
        let place = unsafe {
            match kind {
                MemoryKind::Device => call!(zeMemAllocDevice(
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
