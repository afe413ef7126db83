//! A shared mapping of a memory file.

use ccl_core::{Error, ErrorExt, Result, error, fork::Generation};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsFd, OwnedFd};
use std::{ops::Range, ptr::NonNull};

/// A file of zeroes, which takes no memory until its pages are reserved or touched.
pub fn memory_file(bytes: usize) -> Result<OwnedFd> {
    // A larger file would raise SIGXFSZ, which ends the process.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < bytes as u64) {
        return Err(error!(
            System,
            "cannot allocate {bytes} bytes of shared memory: files are limited to {limit} bytes; raise ulimit -f"
        ));
    }
    let file = memfd_create("ccl-rs", MemfdFlags::CLOEXEC).map_err(Error::system("create shared memory"))?;
    ftruncate(&file, bytes as u64)
        .map_err(Error::system(format_args!("allocate {bytes} bytes of shared memory")))?;
    Ok(file)
}

pub struct Mapping {
    base: NonNull<u8>,
    bytes: usize,
    made_in: Generation,
}

// SAFETY: it only hands out addresses; what lies there is atomics, or is guarded by them.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd, bytes: usize) -> Result<Self> {
        let size = fstat(&file).map_err(Error::system("examine shared memory"))?.st_size;
        if size as u64 != bytes as u64 {
            return Err(error!(Mismatch, "shared memory has {size} bytes where {bytes} were expected"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) };
        let base = base.map_err(Error::system(format_args!("map {bytes} bytes of shared memory")))?;
        // Neither a forked child nor a core dump should hold on to it, or fill its holes.
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is the new mapping, and the advice changes none of its contents.
            let _ = unsafe { madvise(base, bytes, advice) };
        }
        let base = NonNull::new(base.cast())
            .ok_or_else(|| error!(System, "shared memory was mapped at address 0"))?;
        Ok(Self { base, bytes, made_in: Generation::current() })
    }

    #[inline]
    pub fn at(&self, offset: usize) -> NonNull<u8> {
        debug_assert!(offset <= self.bytes);
        self.base.map_addr(|base| base.saturating_add(offset))
    }

    /// Gets the pages now, so that a shortage is an error here and not a SIGBUS later.
    pub fn reserve(&self, range: Range<usize>) -> Result<()> {
        let start = range.start / rustix::param::page_size() * rustix::param::page_size();
        // SAFETY: the range is within the mapping, and its contents stay.
        match retry_on_intr(|| unsafe {
            madvise(self.at(start).as_ptr().cast(), range.end - start, Advice::LinuxPopulateWrite)
        }) {
            // Before Linux 5.14 the pages come when they are touched.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(_) => {
                Err(error!(System, "there is no memory for {} more bytes of shared memory", range.len()))
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.made_in.is_inherited() {
            // SAFETY: whoever holds an address into the mapping also holds the mapping.
            let _ = unsafe { munmap(self.base.as_ptr().cast(), self.bytes) };
        }
    }
}
