//! Counts the bytes that this process has allocated and not freed. Resident memory cannot show a small leak, as
//! it moves with the allocator's own reserves.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// A staging buffer is a header and a power of two, aligned to the header's size.
const HEADER: usize = 64;
const MIN_STAGING: usize = HEADER + 1024;

static STAGING: AtomicUsize = AtomicUsize::new(0);
static OTHER: AtomicUsize = AtomicUsize::new(0);

/// Bytes in staging buffers, whose pool fills up to a limit, and in everything else.
pub fn live_bytes() -> (u64, u64) {
    (STAGING.load(Relaxed) as u64, OTHER.load(Relaxed) as u64)
}

fn counter(layout: Layout) -> &'static AtomicUsize {
    let is_staging = layout.align() == HEADER
        && layout.size() >= MIN_STAGING
        && (layout.size() - HEADER).is_power_of_two();
    if is_staging { &STAGING } else { &OTHER }
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        counter(layout).fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        counter(layout).fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        counter(layout).fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(data, layout) }
    }
}
