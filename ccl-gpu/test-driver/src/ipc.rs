//! IPC handles that behave as Intel's do where `pidfd_getfd` is denied: the program carries the descriptor
//! to the importer, patches it in, and closes it afterwards.

use crate::{
    Out,
    abi::*,
    engine, give, lock,
    memory::{self, Allocation, Views},
    setting_is,
    topology::{Context, Device, Place},
};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;

/// An export and a free both hold this while they wait for the device.
pub static LOCK: Mutex<()> = Mutex::new(());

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
    let _lock = lock(&LOCK);
    engine::wait_for_submitted(false);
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
    flags: u32,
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
            return INVALID_ARGUMENT;
        }
    }
    let is_linked_by = |link| {
        allocation.place.is_some_and(|place| place.card != device.place.card)
            && setting_is("ZE_TEST_DRIVER_LINK", link)
    };
    let rubbish = is_linked_by("broken").then(|| memory::new_file(size));
    if allocation.place.is_some_and(|place| place != device.place)
        && (flags & BIAS_UNCACHED == 0 || is_linked_by("stale"))
    {
        *lock(&allocation.to_be_cached) = file.try_clone_to_owned().ok();
    }
    give(out, allocation.publish(rubbish.as_ref().map_or(file, AsFd::as_fd)))
}

pub extern "C" fn close(_: &Context, address: usize) -> Status {
    let _lock = lock(&LOCK);
    engine::wait_for_submitted(true);
    match memory::remove(address) {
        Some(allocation) if allocation.file.is_none() => SUCCESS,
        _ => misuse!("zeMemCloseIpcHandle of {address:#x}, which was not opened from a handle"),
    }
}
