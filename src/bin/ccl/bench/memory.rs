//! Where the benchmark's buffers live, and how calls on them are made.

use crate::raw::{Call, Group};
use crate::{Communicator, Result};
use bytemuck::{Pod, Zeroable};
use ccl_core::{ErrorExt, error};
use std::ops::Range;

/// One allocation that holds both buffers. Ranges are bytes from its start.
///
/// # Safety
/// `base` is the start of the whole allocation, for as long as that lives.
pub unsafe trait Memory {
    /// As the `device` field shows it.
    fn name(&self) -> &'static str;

    fn base(&mut self) -> *mut u8;

    /// Replaces a range with what `fill` writes.
    fn write(&mut self, range: Range<usize>, fill: &dyn Fn(&mut [u8])) -> Result<()>;

    /// What `count` makes of a range.
    fn read(&mut self, range: Range<usize>, count: &dyn Fn(&[u8]) -> usize) -> Result<usize>;

    /// Makes `calls` together, `times` times over, and returns once the last has ended.
    ///
    /// # Safety
    /// The calls' buffers lie in this memory.
    unsafe fn run(&self, comm: &Communicator, calls: &[Call], times: u64) -> Result<()>;

    /// The algorithm that runs for a call on this memory.
    fn algorithm(&self, comm: &Communicator, call: &Call) -> &'static str {
        if call.collective.is_point_to_point() { "direct" } else { comm.core().algorithm(call) }
    }
}

pub fn allocate(bytes: usize, comm: &Communicator) -> Result<Box<dyn Memory>> {
    check_room(bytes, comm.core().topology.neighbours(comm.rank()).len())?;
    let (mut pages, count) = (Vec::new(), bytes.div_ceil(size_of::<Page>()));
    pages.try_reserve_exact(count).map_err(crate::Error::system(format_args!("allocate {bytes} bytes")))?;
    pages.resize(count, Page::zeroed());
    Ok(Box::new(Host(pages)))
}

/// Linux grants more memory than it has, and then kills whoever touches it.
pub fn check_room(bytes: usize, ranks: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let total = host.totalram as usize * host.mem_unit as usize;
    if bytes.saturating_mul(ranks) > total {
        let (each, total) = (bytes >> 20, total >> 20);
        return Err(error!(
            InvalidArgument,
            "{ranks} ranks need {each} MiB each, but this host has {total} MiB: lower -e"
        ));
    }
    Ok(())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

struct Host(Vec<Page>);

// SAFETY: it owns the allocation.
unsafe impl Memory for Host {
    fn name(&self) -> &'static str {
        "host"
    }

    fn base(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    fn write(&mut self, range: Range<usize>, fill: &dyn Fn(&mut [u8])) -> Result<()> {
        fill(&mut bytemuck::cast_slice_mut(&mut self.0)[range]);
        Ok(())
    }

    fn read(&mut self, range: Range<usize>, count: &dyn Fn(&[u8]) -> usize) -> Result<usize> {
        Ok(count(&bytemuck::cast_slice(&self.0)[range]))
    }

    unsafe fn run(&self, comm: &Communicator, calls: &[Call], times: u64) -> Result<()> {
        (0..times).try_for_each(|_| {
            if let [call] = calls {
                // SAFETY: by the caller's promise.
                return unsafe { comm.run(call) }.map(drop);
            }
            let mut group = Group::default();
            calls.iter().try_for_each(|call| group.add(comm, call))?;
            // SAFETY: by the caller's promise, and each request is waited for, even after one has failed.
            let ends: Vec<_> = unsafe { group.start() }.into_iter().map(|request| request?.wait()).collect();
            ends.into_iter().try_for_each(|end| end.map(drop))
        })
    }
}
