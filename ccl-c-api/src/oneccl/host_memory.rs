//! Host memory from `onecclMemAlloc`. It is private until a window needs it, since sharing it costs a descriptor.

use ccl::{Error, Result};
use ccl_core::{ErrorExt, error, sync::Mutex};
use ccl_transport::shm::memory_file;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};
use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, ptr};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// By their addresses.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

struct Allocation {
    /// As the caller asked.
    bytes: usize,
    mapped_bytes: usize,
    file: Option<File>,
}

/// Where a buffer lies in a file that other ranks can map.
pub struct Shared {
    pub file: File,
    pub file_bytes: usize,
    pub offset: usize,
}

pub fn allocate(bytes: usize) -> Result<*mut u8> {
    let shortage = || error!(System, "cannot allocate {bytes} bytes");
    let mapped_bytes =
        bytes.max(1).checked_next_multiple_of(rustix::param::page_size()).ok_or_else(shortage)?;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), mapped_bytes, READ_WRITE, MapFlags::PRIVATE) };
    let start = start.map_err(|_| shortage())?;
    ALLOCATIONS.lock().insert(start.expose_provenance(), Allocation { bytes, mapped_bytes, file: None });
    Ok(start.cast())
}

/// Frees memory from [`allocate`], and says whether it was from there.
///
/// # Safety
/// This process has finished with the memory. Peers that mapped it keep its pages.
pub unsafe fn free(start: *mut u8) -> bool {
    let Some(allocation) = ALLOCATIONS.lock().remove(&start.addr()) else { return false };
    // SAFETY: this is the mapping that was made for it.
    let _ = unsafe { munmap(start.cast(), allocation.mapped_bytes) };
    true
}

/// `None` if the buffer does not start in memory from [`allocate`].
pub fn share(buffer: usize, bytes: usize) -> Result<Option<Shared>> {
    let mut allocations = ALLOCATIONS.lock();
    let found = allocations.range_mut(..=buffer).next_back();
    let Some((&start, allocation)) = found.filter(|(start, it)| buffer - *start < it.mapped_bytes) else {
        return Ok(None);
    };
    let offset = buffer - start;
    if offset.saturating_add(bytes) > allocation.bytes {
        let length = allocation.bytes;
        return Err(error!(
            InvalidArgument,
            "buff: {bytes} bytes from offset {offset} go past the end of its allocation of {length}"
        ));
    }
    let file = match &mut allocation.file {
        Some(file) => file,
        // SAFETY: the allocation is mapped there, and cannot be freed while the table is locked.
        none => none.insert(unsafe { move_to_file(start, allocation.mapped_bytes) }?),
    };
    let file = file.try_clone().map_err(Error::system("duplicate a descriptor"))?;
    Ok(Some(Shared { file, file_bytes: allocation.mapped_bytes, offset }))
}

/// Replaces a mapping by a shared one with the same contents.
///
/// # Safety
/// The range is one whole mapping from [`allocate`].
unsafe fn move_to_file(start: usize, bytes: usize) -> Result<File> {
    let (start, file) = (ptr::with_exposed_provenance_mut::<u8>(start), File::from(memory_file(bytes)?));
    // SAFETY: by the caller's promise. A thread that writes meanwhile faults, so that its write cannot get lost.
    unsafe {
        mprotect(start.cast(), bytes, MprotectFlags::READ).map_err(Error::system("protect the buffer"))?;
        let copied = file.write_all_at(std::slice::from_raw_parts(start, bytes), 0);
        let in_place = MapFlags::SHARED | MapFlags::FIXED;
        let moved = copied.and_then(|()| Ok(mmap(start.cast(), bytes, READ_WRITE, in_place, &file, 0)?));
        if moved.is_err() {
            let _ = mprotect(start.cast(), bytes, MprotectFlags::READ | MprotectFlags::WRITE);
        }
        moved.map(|_| file).map_err(Error::system(format_args!("move {bytes} bytes into shared memory")))
    }
}
