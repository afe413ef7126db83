//! Reserved ranges with several physical allocations behind them, as PyTorch's expandable segments are.

use crate::{
    Out,
    abi::*,
    give, lock,
    memory::{self, Allocation, Views},
    topology::{Context, Device},
};
use rustix::fd::OwnedFd;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

structures! {
    PhysicalDesc = 0x20 { flags: u32, size: usize }
}

pub struct Physical {
    device: &'static Device,
    file: OwnedFd,
}

static RESERVED: Mutex<BTreeMap<usize, Arc<Views>>> = Mutex::new(BTreeMap::new());

fn reservation(address: usize, size: usize) -> Option<Arc<Views>> {
    let before = lock(&RESERVED).range(..=address).next_back()?.1.clone();
    Some(before).filter(|views| address.saturating_add(size) <= views.program.end())
}

pub extern "C" fn access(
    _: &Context,
    address: usize,
    size: usize,
    access: Out<u32>,
    length: Out<usize>,
) -> Status {
    const READ_WRITE: u32 = 1;
    let Some(views) = reservation(address, size) else { return INVALID_ARGUMENT };
    length.write(views.program.end() - address);
    give(access, READ_WRITE)
}

pub extern "C" fn create(
    _: &Context,
    device: &'static Device,
    desc: &PhysicalDesc,
    out: Out<Box<Physical>>,
) -> Status {
    give(out, Box::new(Physical { device, file: memory::new_file(desc.size) }))
}

pub extern "C" fn destroy(_: &Context, _: Box<Physical>) -> Status {
    SUCCESS
}

pub extern "C" fn page_size(_: &Context, _: &Device, _size: usize, out: Out<usize>) -> Status {
    give(out, 64 << 10)
}

pub extern "C" fn reserve(_: &Context, _hint: usize, size: usize, out: Out<usize>) -> Status {
    let views = Views::new(size);
    let start = views.program.start;
    lock(&RESERVED).insert(start, views);
    give(out, start)
}

pub extern "C" fn free(_: &Context, address: usize) -> Status {
    lock(&RESERVED).remove(&address).map_or(INVALID_ARGUMENT, |_| SUCCESS)
}

pub extern "C" fn map(
    context: &Context,
    address: usize,
    size: usize,
    physical: &Physical,
    offset: usize,
) -> Status {
    if offset != 0 {
        return UNSUPPORTED_FEATURE;
    }
    let Some(views) = reservation(address, size) else { return INVALID_ARGUMENT };
    let mut allocation = Allocation::new(*context, MEMORY_DEVICE, Some(physical.device), views, size);
    (allocation.base, allocation.file) = (address, physical.file.try_clone().ok());
    allocation.publish(&physical.file);
    SUCCESS
}

pub extern "C" fn unmap(_: &Context, mut address: usize, size: usize) -> Status {
    let end = address + size;
    while address < end {
        let Some(piece) = memory::remove(address) else { return INVALID_ARGUMENT };
        address += piece.size;
    }
    SUCCESS
}
