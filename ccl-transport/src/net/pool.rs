//! Registered staging buffers. The last one returned is the next one lent, as it is still in the cache.

use super::{Network, Region, Span, header::HEADER};
use ccl_core::{Result, error};
use rustix::mm::{Advice, madvise};
use std::{
    alloc::{Layout, alloc, dealloc},
    ptr::NonNull,
    time::{Duration, Instant},
};

const MIN_SIZE: usize = 1 << 10;
/// Idle buffers beyond this go back to the allocator.
const MAX_IDLE_BYTES: usize = 32 << 20;
/// So do those that lie idle this long, or the pool would keep what its busiest moment needed. It outlasts a
/// training step, since registering a buffer again is slow.
const MAX_IDLE: Duration = Duration::from_secs(10);
/// The clock is read once in so many returns.
const RETURNS_PER_TRIM: u32 = 256;

/// Room for a header and a payload.
pub struct Buffer {
    data: NonNull<u8>,
    layout: Layout,
    capacity: usize,
    region: Region,
}

impl Buffer {
    /// A buffer that is `pinned` has pages of its own, which a forked child does not get. Otherwise the NIC could be
    /// left with the child's copy.
    fn new(capacity: usize, pinned: bool) -> Result<Self> {
        let refused = || error!(System, "cannot allocate {capacity} bytes to stage a message");
        let align = if pinned { rustix::param::page_size() } else { HEADER };
        let layout = Layout::from_size_align(HEADER + capacity, align).map_err(|_| refused())?.pad_to_align();
        // SAFETY: the size is not zero.
        let data = NonNull::new(unsafe { alloc(layout) }).ok_or_else(refused)?;
        let buffer = Self { data, layout, capacity, region: 0 };
        buffer.advise(Advice::LinuxDontFork).map_err(|_| refused())?;
        Ok(buffer)
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        if self.layout.align() == HEADER {
            return Ok(());
        }
        // SAFETY: the pages are this buffer's alone, and the advice leaves their contents as they are.
        unsafe { madvise(self.data.as_ptr().cast(), self.layout.size(), advice) }
    }

    pub fn span(&self, offset: usize, len: usize) -> Span {
        assert!(offset + len <= self.layout.size());
        // SAFETY: the offset is inside the allocation.
        Span { data: unsafe { self.data.add(offset) }, len, region: Some(self.region) }
    }

    pub fn payload(&self) -> NonNull<u8> {
        self.span(HEADER, 0).data
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // The allocator must never hand out pages that a child would lack.
        if self.advise(Advice::LinuxDoFork).is_ok() {
            // SAFETY: it was allocated with this layout.
            unsafe { dealloc(self.data.as_ptr(), self.layout) }
        }
    }
}

/// The idle buffers of one capacity.
#[derive(Default)]
struct SizeClass {
    buffers: Vec<Buffer>,
    /// So many at the bottom have not been lent since the last trim.
    unused: usize,
}

#[derive(Default)]
pub struct Pool {
    /// By the logarithm of the capacity.
    idle: [SizeClass; 32],
    idle_bytes: usize,
    returns: u32,
    trimmed_at: Option<Instant>,
}

impl Pool {
    pub fn take(&mut self, payload: usize, network: &mut dyn Network) -> Result<Buffer> {
        let capacity = payload.max(MIN_SIZE).next_power_of_two();
        if let Some(buffer) = self.pop(capacity) {
            return Ok(buffer);
        }
        let mut buffer = Buffer::new(capacity, network.pins_memory())?;
        buffer.region = network.register(buffer.data, buffer.layout.size()).or_else(|_| {
            // Idle buffers count against `ulimit -l` too.
            for class in std::mem::take(&mut self.idle) {
                class.buffers.iter().for_each(|idle| network.deregister(idle.region));
            }
            self.idle_bytes = 0;
            network.register(buffer.data, buffer.layout.size())
        })?;
        Ok(buffer)
    }

    pub fn give(&mut self, buffer: Buffer, network: &mut dyn Network) {
        self.returns = self.returns.wrapping_add(1);
        if self.returns.is_multiple_of(RETURNS_PER_TRIM) {
            self.trim(Instant::now(), |buffer| network.deregister(buffer.region));
        }
        if self.idle_bytes + buffer.capacity() > MAX_IDLE_BYTES {
            return network.deregister(buffer.region);
        }
        self.push(buffer);
    }

    fn pop(&mut self, capacity: usize) -> Option<Buffer> {
        let class = &mut self.idle[capacity.ilog2() as usize];
        let buffer = class.buffers.pop()?;
        class.unused = class.unused.min(class.buffers.len());
        self.idle_bytes -= capacity;
        Some(buffer)
    }

    fn push(&mut self, buffer: Buffer) {
        self.idle_bytes += buffer.capacity();
        self.idle[buffer.capacity().ilog2() as usize].buffers.push(buffer);
    }

    fn trim(&mut self, now: Instant, mut release: impl FnMut(Buffer)) {
        if self.trimmed_at.is_some_and(|last| now - last < MAX_IDLE) {
            return;
        }
        self.trimmed_at = Some(now);
        for class in &mut self.idle {
            for buffer in class.buffers.drain(..class.unused) {
                self.idle_bytes -= buffer.capacity();
                release(buffer);
            }
            class.unused = class.buffers.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_buffers_that_lay_idle_for_a_whole_period_are_freed() {
        let (mut pool, start) = (Pool::default(), Instant::now());
        let freed_after = |pool: &mut Pool, time: Duration| {
            let mut capacities = Vec::new();
            pool.trim(start + time, |buffer| capacities.push(buffer.capacity()));
            capacities
        };
        for capacity in [1024, 1024, 1024, 4096] {
            pool.push(Buffer::new(capacity, false).unwrap());
        }
        assert_eq!(freed_after(&mut pool, Duration::ZERO), []);
        for buffer in [1024, 1024].map(|capacity| pool.pop(capacity).unwrap()) {
            pool.push(buffer);
        }
        assert_eq!(freed_after(&mut pool, MAX_IDLE / 2), []);
        assert_eq!(freed_after(&mut pool, MAX_IDLE), [1024, 4096]);
        assert_eq!(pool.idle_bytes, 2048);
        assert_eq!(freed_after(&mut pool, 2 * MAX_IDLE), [1024, 1024]);
        assert_eq!(pool.idle_bytes, 0);
    }
}
