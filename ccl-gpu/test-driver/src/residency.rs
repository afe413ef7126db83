//! Device memory for kernels with indirect access, and the cache in front of peers' memory.

use crate::abi::MEMORY_DEVICE;
use crate::{lock, memory, memory::Allocation};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};
use std::sync::{Arc, Mutex};

/// So much of a mapping fits the cache.
const CACHE_BYTES: usize = 4 << 20;

static RUNNING: Mutex<usize> = Mutex::new(0);

fn protect(allocation: &Allocation, access: MprotectFlags) {
    // SAFETY: the allocation keeps its range.
    unsafe { mprotect(allocation.base as _, allocation.size, access) }.unwrap();
}

/// From now on the mapping keeps what it holds: it sees no write of the peer's, and the peer none to it.
fn cache(allocation: &Allocation) {
    let Some(file) = lock(&allocation.to_be_cached).take() else { return };
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE);
    for range in [&allocation.views.program, &allocation.views.engine] {
        // SAFETY: the pages lie within the allocation's own range.
        unsafe { mmap(range.start as _, allocation.size.min(CACHE_BYTES), access, flags, &file, 0) }.unwrap();
    }
}

pub fn run_kernel(is_indirect: bool, kernel: impl FnOnce()) {
    let on_devices = || memory::all().into_iter().filter(|allocation| allocation.kind == MEMORY_DEVICE);
    let mut running = lock(&RUNNING);
    let resident: Vec<Arc<Allocation>> = on_devices().collect();
    *running += 1;
    resident
        .iter()
        .filter(|_| is_indirect)
        .for_each(|it| protect(it, MprotectFlags::READ | MprotectFlags::WRITE));
    drop(running);
    kernel();
    let mut running = lock(&RUNNING);
    *running -= 1;
    resident.iter().for_each(|allocation| cache(allocation));
    if *running == 0 {
        on_devices().for_each(|allocation| protect(&allocation, MprotectFlags::empty()));
    }
}
