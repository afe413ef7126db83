//! The benchmark's buffers in device memory.

use super::memory::Memory;
use crate::device::{Backend, Buffer, Device, Queue};
use crate::raw::{Call, Group, On};
use crate::{Communicator, Result};
use std::ops::Range;

/// Calls count their addresses from here, as a `cl_mem` has none.
const BASE: usize = 1 << 12;

pub struct OnDevice {
    queue: Queue,
    buffer: Buffer<u8>,
    backend: Backend,
}

impl OnDevice {
    /// A host's ranks take its devices in turn, leaving out those of another model than the first.
    pub fn new(backend: Backend, bytes: usize, comm: &Communicator) -> Result<Self> {
        let devices = backend.devices()?;
        let alike = devices.iter().take_while(|device| device.name == devices[0].name).count();
        let lower =
            comm.core().topology.neighbours(comm.rank()).iter().filter(|&&rank| rank < comm.rank()).count();
        let queue = Device::open(backend, lower % alike.max(1))?.queue()?;
        Ok(Self { buffer: queue.allocate(bytes)?, queue, backend })
    }

    fn placed<'a>(&self, call: &Call<'a>) -> (Call<'a>, On) {
        let (mut call, (memory, _)) = (call.clone(), self.buffer.raw());
        let [input, output] = [call.input, call.output].map(|address| address.addr().saturating_sub(BASE));
        (call.input, call.output) = (memory, memory);
        (call, On::new(self.queue.raw()).with_offsets(input, output))
    }
}

// SAFETY: it owns the allocation.
unsafe impl Memory for OnDevice {
    fn name(&self) -> &'static str {
        self.backend.name()
    }

    fn base(&mut self) -> *mut u8 {
        std::ptr::without_provenance_mut(BASE)
    }

    fn write(&mut self, range: Range<usize>, fill: &dyn Fn(&mut [u8])) -> Result<()> {
        let mut bytes = vec![0; range.len()];
        fill(&mut bytes);
        self.queue.write(&mut self.buffer.slice(range)?, &bytes)
    }

    fn read(&mut self, range: Range<usize>, count: &dyn Fn(&[u8]) -> usize) -> Result<usize> {
        Ok(count(&self.queue.download(&self.buffer.slice(range)?)?))
    }

    unsafe fn run(&self, comm: &Communicator, calls: &[Call], times: u64) -> Result<()> {
        let calls: Vec<_> = calls.iter().map(|call| self.placed(call)).collect();
        // SAFETY: the buffers lie in ours, and all calls have ended before this returns.
        let start = |_| unsafe {
            if let [(call, on)] = &calls[..] {
                return comm.start_on(call, on).map(drop);
            }
            let mut group = Group::default();
            calls.iter().try_for_each(|(call, on)| group.add_on(comm, call, on))?;
            group.start().into_iter().try_for_each(|request| request.map(drop))
        };
        let started = (0..times).try_for_each(start);
        started.and(comm.devices.finish()).and_then(|()| comm.check())
    }

    fn algorithm(&self, comm: &Communicator, call: &Call) -> &'static str {
        if call.collective.is_point_to_point() { "direct" } else { comm.devices.last_algorithm() }
    }
}
