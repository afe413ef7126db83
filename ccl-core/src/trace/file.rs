//! Appending to a trace file without a system call for each record.
//!
//! Records go straight into a mapped window at the file's end, so the kernel has them even if the process is
//! killed. The window is first written with zeros, which is where a full disk shows. A file system that needs
//! new room to overwrite a page would report that by SIGBUS, so there the window is plain memory, and
//! [`TraceFile::flush`] writes it out.

use super::format::{Header, MAGIC, MAX_NUMBER, VERSION, put_number};
use rustix::fs::{FallocateFlags, fallocate, fstatfs};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use rustix::{io::Errno, param::page_size};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{Ordering::Release, fence};
use std::{fs::File, io, path::Path, ptr};

/// Windows grow with the file, up to this.
const MAX_WINDOW: usize = 256 << 10;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub struct TraceFile {
    file: File,
    header: Header,
    pub is_mapped: bool,
    window: *mut u8,
    /// Where the window lies in the file.
    offset: u64,
    capacity: usize,
    used: usize,
    /// Of a window that is plain memory, the bytes that the file has.
    flushed: usize,
}

// SAFETY: the window is this value's alone.
unsafe impl Send for TraceFile {}

/// Whether a page that was written once can be written again on a full disk.
fn overwrites_in_place(file: &File) -> bool {
    const EXT4: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAY: u32 = 0x794c_7630;
    match fstatfs(file).map(|system| system.f_type as u32) {
        Ok(EXT4 | XFS | TMPFS) => true,
        // An overlay hides what is under it. ext4 and XFS know this operation, which an empty file then fails.
        Ok(OVERLAY) => fallocate(file, FallocateFlags::COLLAPSE_RANGE, 0, 4096) == Err(Errno::INVAL),
        _ => false,
    }
}

/// Writing past `ulimit -f` would raise SIGXFSZ.
fn check_length(length: u64) -> io::Result<()> {
    let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|limit| length <= limit);
    if is_allowed { Ok(()) } else { Err(Errno::FBIG.into()) }
}

impl TraceFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let used = size_of::<Header>();
        check_length(used as u64)?;
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        let header = Header { magic: MAGIC, version: VERSION, gave_up: 0, length: used as u64 };
        let (is_mapped, window) = (overwrites_in_place(&file), ptr::null_mut());
        let created = Self { file, header, is_mapped, window, offset: 0, capacity: 0, used, flushed: used };
        created.write_header().map(|()| created)
    }

    fn write_header(&self) -> io::Result<()> {
        self.file.write_all_at(bytemuck::bytes_of(&self.header), 0)
    }

    pub fn is_deleted(&self) -> bool {
        !self.file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    pub fn append(&mut self, record: &[u8]) -> io::Result<()> {
        let Some((&tag, rest)) = record.split_first() else { return Ok(()) };
        // SAFETY: this writes as much as it asks room for.
        unsafe {
            self.append_with(tag, rest.len(), |place| {
                ptr::copy_nonoverlapping(rest.as_ptr(), place, rest.len());
                place.add(rest.len())
            })
        }
    }

    #[inline(always)]
    pub fn append_numbers<const N: usize>(
        &mut self,
        tag: u8,
        numbers: [u64; N],
        step: i64,
    ) -> io::Result<()> {
        // SAFETY: there is room for each number, and for the step.
        unsafe {
            self.append_with(tag, (N + 1) * MAX_NUMBER, |place| {
                let place = numbers.into_iter().fold(place, |place, number| put_number(place, number));
                put_number(place, ((step << 1) ^ (step >> 63)) as u64)
            })
        }
    }

    /// A reader sees all of the record or none, since its tag is not 0 and is written last.
    ///
    /// # Safety
    /// `fill` writes at most `room` bytes, and gives their end.
    #[inline(always)]
    unsafe fn append_with(
        &mut self,
        tag: u8,
        room: usize,
        fill: impl FnOnce(*mut u8) -> *mut u8,
    ) -> io::Result<()> {
        if self.used + 1 + room > self.capacity {
            self.slide(1 + room)?;
        }
        // SAFETY: the window has room for the record.
        unsafe {
            let place = self.window.add(self.used);
            self.used = fill(place.add(1)).offset_from_unsigned(self.window);
            fence(Release);
            place.write_volatile(tag);
        }
        Ok(())
    }

    /// Moves the window on, so that it has room for `bytes` more.
    #[cold]
    fn slide(&mut self, bytes: usize) -> io::Result<()> {
        self.flush()?;
        let used = self.used % page_size();
        let offset = self.offset + (self.used - used) as u64;
        let capacity = (offset as usize).min(MAX_WINDOW).max(used + bytes).next_multiple_of(page_size());
        let (end, access) = (offset + capacity as u64, ProtFlags::READ | ProtFlags::WRITE);
        check_length(end)?;
        let window = if self.is_mapped {
            for start in (self.header.length..end).step_by(ZEROS.len()) {
                self.file.write_all_at(&ZEROS[..ZEROS.len().min((end - start) as usize)], start)?;
            }
            self.header.length = self.header.length.max(end);
            self.write_header()?;
            // SAFETY: a new mapping, of a range that the file has. The advice only saves page faults.
            unsafe {
                let window = mmap(ptr::null_mut(), capacity, access, MapFlags::SHARED, &self.file, offset)?;
                let _ = madvise(window, capacity, Advice::LinuxPopulateWrite);
                window
            }
        } else {
            // SAFETY: a new mapping.
            unsafe {
                mmap_anonymous(ptr::null_mut(), capacity, access, MapFlags::PRIVATE | MapFlags::POPULATE)
            }?
        };
        self.unmap();
        (self.window, self.offset, self.capacity) = (window.cast(), offset, capacity);
        (self.used, self.flushed) = (used, used);
        Ok(())
    }

    /// Hands the kernel whatever it does not have yet.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_mapped || self.flushed == self.used {
            return Ok(());
        }
        // SAFETY: these bytes of the window have been written.
        let fresh =
            unsafe { std::slice::from_raw_parts(self.window.add(self.flushed), self.used - self.flushed) };
        self.file.write_all_at(fresh, self.offset + self.flushed as u64)?;
        (self.flushed, self.header.length) = (self.used, self.offset + self.used as u64);
        self.write_header()
    }

    /// Tells readers why the file ends early, if the disk still takes that.
    pub fn give_up(mut self, cause: &io::Error) {
        self.header.gave_up = cause.raw_os_error().unwrap_or(libc::EIO) as u32;
        let _ = self.write_header();
    }

    fn unmap(&mut self) {
        if !self.window.is_null() {
            // SAFETY: the mapping is ours, and the callers forget it.
            let _ = unsafe { munmap(self.window.cast(), self.capacity) };
        }
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        self.unmap();
    }
}
