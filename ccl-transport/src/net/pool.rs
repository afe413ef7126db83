//! Registered staging buffers. The last one returned is the next one lent, as it is still in the cache.

use super::{Network, Region, Span, header::HEADER};
use ccl_core::{Result, error};
use std::{
    alloc::{Layout, alloc, dealloc},
    ptr::NonNull,
};

const SMALLEST: usize = 1 << 10;
/// Idle buffers beyond this go back to the allocator.
const MOST_IDLE_BYTES: usize = 32 << 20;

/// Room for a header and a payload.
pub struct Buffer {
    data: NonNull<u8>,
    layout: Layout,
    region: Region,
}

impl Buffer {
    pub fn span(&self, offset: usize, len: usize) -> Span {
        assert!(offset + len <= self.layout.size());
        // SAFETY: the offset is inside the allocation.
        Span { data: unsafe { self.data.add(offset) }, len, region: Some(self.region) }
    }

    pub fn payload(&self) -> NonNull<u8> {
        self.span(HEADER, 0).data
    }

    pub fn capacity(&self) -> usize {
        self.layout.size() - HEADER
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.data.as_ptr(), self.layout) }
    }
}

#[derive(Default)]
pub struct Pool {
    /// By the logarithm of the capacity.
    idle: [Vec<Buffer>; 32],
    idle_bytes: usize,
}

impl Pool {
    pub fn take(&mut self, payload: usize, network: &mut dyn Network) -> Result<Buffer> {
        let capacity = payload.max(SMALLEST).next_power_of_two();
        if let Some(buffer) = self.idle[capacity.ilog2() as usize].pop() {
            self.idle_bytes -= capacity;
            return Ok(buffer);
        }
        let refused = || error!(System, "cannot allocate {capacity} bytes to stage a message");
        let layout = Layout::from_size_align(HEADER + capacity, HEADER).map_err(|_| refused())?;
        // SAFETY: the size is not zero.
        let data = NonNull::new(unsafe { alloc(layout) }).ok_or_else(refused)?;
        let mut buffer = Buffer { data, layout, region: 0 };
        buffer.region = network.register(data, layout.size())?;
        Ok(buffer)
    }

    pub fn give(&mut self, buffer: Buffer, network: &mut dyn Network) {
        if self.idle_bytes + buffer.capacity() > MOST_IDLE_BYTES {
            return network.deregister(buffer.region);
        }
        self.idle_bytes += buffer.capacity();
        self.idle[buffer.capacity().ilog2() as usize].push(buffer);
    }
}
