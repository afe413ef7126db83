//! IPC handles that behave as Intel's do where `pidfd_getfd` is denied: the program carries the descriptor
//! to the importer, patches it in, and closes it afterwards.

use crate::{
    Out,
    abi::*,
    give, lock,
    memory::{self, Allocation, Views},
    topology::{Context, Device, Place},
};
use rustix::fd::{AsRawFd, BorrowedFd};

/// Offsets in a handle: a copy of the exporter's descriptor, the kind of memory, its card and its tile.
const ORIGINAL: usize = 22;
const KIND: usize = 30;
const CARD: usize = 31;
const TILE: usize = 32;

pub extern "C" fn get(context: &Context, address: usize, out: Out<IpcHandle>) -> Status {
    let Some(allocation) = memory::find(address) else { return INVALID_ARGUMENT };
    context.require(allocation.context, "exported memory");
    if address != allocation.base {
        misuse!("zeMemGetIpcHandle of {address:#x}, which is not the start of its allocation");
    }
    let Some(file) = allocation.file.as_ref().filter(|_| allocation.kind != memory::MEMORY_SHARED) else {
        return INVALID_ARGUMENT;
    };
    let mut exported = lock(&allocation.exported);
    let (descriptor, uses) = exported.get_or_insert_with(|| (file.try_clone().unwrap(), 0));
    *uses += 1;
    let mut handle = IpcHandle([0; 64]);
    handle.set_descriptor(descriptor.as_raw_fd());
    handle.0.copy_within(..4, ORIGINAL);
    handle.0[KIND] = allocation.kind as u8;
    if let Some(place) = allocation.place {
        (handle.0[CARD], handle.0[TILE]) = (place.card, place.tile.map_or(0, |tile| tile + 1));
    }
    give(out, handle)
}

pub extern "C" fn put(_: &Context, handle: IpcHandle) -> Status {
    for allocation in memory::all() {
        let mut exported = lock(&allocation.exported);
        if let Some((_, uses)) = exported.as_mut().filter(|it| it.0.as_raw_fd() == handle.descriptor()) {
            *uses -= 1;
            exported.take_if(|it| it.1 == 0);
            return SUCCESS;
        }
    }
    misuse!("zeMemPutIpcHandle of a handle whose memory was freed, or that was put already")
}

pub extern "C" fn open(
    context: &Context,
    device: &'static Device,
    handle: IpcHandle,
    _flags: u32,
    out: Out<usize>,
) -> Status {
    if handle.0[..4] == handle.0[ORIGINAL..][..4] {
        return INVALID_ARGUMENT;
    }
    // SAFETY: the caller keeps the descriptor open during the call; a wrong number fails `fstat`.
    let file = unsafe { BorrowedFd::borrow_raw(handle.descriptor()) };
    let Ok(size @ 1..) = rustix::fs::fstat(file).map(|stat| stat.st_size as usize) else {
        return INVALID_ARGUMENT;
    };
    let mut allocation =
        Allocation::new(*context, handle.0[KIND].into(), Some(device), Views::new(size), size);
    if let Some(place) = &mut allocation.place {
        *place = Place { card: handle.0[CARD], tile: handle.0[TILE].checked_sub(1) };
        if !device.place.reaches(*place) {
            misuse!("{:?} opened memory on {place:?}, to which it has no access", device.place);
        }
    }
    give(out, allocation.publish(file))
}

pub extern "C" fn close(_: &Context, address: usize) -> Status {
    match memory::remove(address) {
        Some(allocation) if allocation.file.is_none() => SUCCESS,
        _ => misuse!("zeMemCloseIpcHandle of {address:#x}, which was not opened from a handle"),
    }
}
