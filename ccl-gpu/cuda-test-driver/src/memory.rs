//! Device memory is a memfd. A handle names its descriptor in /proc.

use crate::{
    ALREADY_MAPPED, INVALID_CONTEXT, INVALID_VALUE, OUT_OF_MEMORY, Status, current_device, engine, entries,
};
use ccl_core::sync::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::{fd::AsRawFd, unix::fs::FileExt, unix::fs::MetadataExt};

pub const TOTAL: u64 = 8 << 30;

/// So much of each allocation is filled with rubbish.
const DIRTY_BYTES: u64 = 64 << 10;

// `CUpointer_attribute`
const MEMORY_TYPE: u32 = 2;
const BUFFER_ID: u32 = 7;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPING_SIZE: u32 = 18;
const MAPPING_BASE: u32 = 19;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle {
    process: u64,
    descriptor: u64,
    inode: u64,
    base: u64,
    bytes: u64,
    device: u64,
    unused: [u64; 2],
}

enum Kind {
    Plain(File),
    Imported(Handle),
    /// Virtual memory, backed from its start by pieces of this size up to that many bytes.
    Reserved {
        piece: u64,
        backed: u64,
    },
    Pinned,
    Registered,
}

struct Region {
    kind: Kind,
    bytes: u64,
    device: u64,
    id: u64,
}

impl Region {
    fn is_on_device(&self) -> bool {
        !matches!(self.kind, Kind::Pinned | Kind::Registered)
    }
}

static REGIONS: Mutex<BTreeMap<u64, Region>> = Mutex::new(BTreeMap::new());

pub fn is_on_device(address: u64) -> bool {
    with_region(address, |_, region| region.is_on_device()) == Some(true)
}

pub fn is_imported(address: u64) -> bool {
    with_region(address, |_, region| matches!(region.kind, Kind::Imported(_))) == Some(true)
}

fn with_region<T>(address: u64, action: impl FnOnce(u64, &mut Region) -> T) -> Option<T> {
    let mut regions = REGIONS.lock();
    let (&base, region) = regions.range_mut(..=address).next_back()?;
    (address < base + region.bytes).then(|| action(base, region))
}

/// Bytes that the device may touch. Any others are a fault.
pub fn reach(address: u64, bytes: usize) -> *mut u8 {
    let found = with_region(address, |base, region| {
        let limit = if let Kind::Reserved { backed, .. } = region.kind { backed } else { region.bytes };
        (address - base + bytes as u64 <= limit).then_some(address as *mut u8)
    });
    found.flatten().unwrap_or_else(|| panic!("the device touched {bytes} bytes at {address:#x}"))
}

fn new_file(bytes: u64) -> Result<File, i32> {
    let file = File::from(memfd_create("cuda-test-driver", MemfdFlags::CLOEXEC).map_err(|_| OUT_OF_MEMORY)?);
    file.set_len(bytes).ok().filter(|()| bytes <= TOTAL).ok_or(OUT_OF_MEMORY)?;
    file.write_all_at(&vec![0xA5; bytes.min(DIRTY_BYTES) as usize], 0)
        .map(|()| file)
        .map_err(|_| OUT_OF_MEMORY)
}

fn add(file: File, bytes: u64, kind: impl FnOnce(File) -> Kind) -> Result<u64, i32> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping.
    let host = unsafe { mmap(std::ptr::null_mut(), bytes as usize, access, MapFlags::SHARED, &file, 0) }
        .map_err(|_| OUT_OF_MEMORY)?;
    let id = file.metadata().map_or(0, |file| file.ino());
    REGIONS.lock().insert(host as u64, Region { kind: kind(file), bytes, device: current_device()?, id });
    Ok(host as u64)
}

fn remove(base: u64) -> Status {
    engine::drain(current_device()?);
    let region = REGIONS.lock().remove(&base).ok_or(INVALID_VALUE)?;
    if !matches!(region.kind, Kind::Registered) {
        // SAFETY: the mapping is the region's.
        unsafe { munmap(base as *mut _, region.bytes as usize) }.map_err(|_| INVALID_VALUE)?;
    }
    Ok(())
}

fn pretends_stale_mapping(handle: Handle) -> bool {
    static SEEN: Mutex<BTreeSet<[u64; 2]>> = Mutex::new(BTreeSet::new());
    std::env::var("CUDA_TEST_DRIVER_LINK").is_ok_and(|link| link == "stale")
        && SEEN.lock().insert([handle.process, handle.bytes])
}

fn open(handle: Handle) -> Result<u64, i32> {
    let overlaps = |region: &Region| {
        matches!(region.kind, Kind::Imported(old)
            if old.process == handle.process && old.inode != handle.inode && old.base < handle.base + handle.bytes && handle.base < old.base + old.bytes)
    };
    if handle.process == u64::from(std::process::id()) {
        return Err(INVALID_CONTEXT);
    } else if REGIONS.lock().values().any(overlaps) || pretends_stale_mapping(handle) {
        return Err(ALREADY_MAPPED);
    }
    let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
    let is_it =
        |metadata: std::io::Result<std::fs::Metadata>| metadata.is_ok_and(|file| file.ino() == handle.inode);
    let file =
        is_it(std::fs::metadata(&path)).then(|| File::options().read(true).write(true).open(path).ok());
    let file = file.flatten().filter(|file| is_it(file.metadata())).ok_or(INVALID_VALUE)?;
    let is_broken = handle.device != current_device()?
        && std::env::var("CUDA_TEST_DRIVER_LINK").is_ok_and(|link| link == "broken");
    add(if is_broken { new_file(handle.bytes)? } else { file }, handle.bytes, |_| Kind::Imported(handle))
}

fn attribute(attribute: u32, address: u64, base: u64, region: &Region) -> u64 {
    let (mapping, mapping_bytes) = match region.kind {
        Kind::Reserved { backed, .. } if address >= base + backed => return 0,
        Kind::Reserved { piece, .. } => (address - (address - base) % piece, piece),
        _ => (base, region.bytes),
    };
    match attribute {
        MEMORY_TYPE => 1 + u64::from(region.is_on_device()),
        BUFFER_ID => region.id,
        DEVICE_ORDINAL => region.device,
        IS_LEGACY_IPC_CAPABLE => matches!(region.kind, Kind::Plain(_)).into(),
        RANGE_START => base,
        RANGE_SIZE => region.bytes,
        MAPPING_SIZE => mapping_bytes,
        MAPPING_BASE => mapping,
        _ => 0,
    }
}

entries! {
    fn cuMemAlloc_v2(address: *mut u64, bytes: u64) { *address = add(new_file(bytes)?, bytes, Kind::Plain)? }
    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let used: u64 = REGIONS.lock().values().filter(|region| region.is_on_device()).map(|region| region.bytes).sum();
        (*free, *total) = (TOTAL.saturating_sub(used), TOTAL);
    }
    fn cuMemFree_v2(address: u64) { remove(address)? }
    fn cuMemHostAlloc(address: *mut u64, bytes: u64, _flags: u32) {
        *address = add(new_file(bytes)?, bytes, |_| Kind::Pinned)?;
        (*address as *mut u8).write_bytes(0xA5, bytes as usize);
    }
    fn cuMemFreeHost(address: u64) { remove(address)? }
    fn cuMemHostRegister_v2(address: u64, bytes: u64, _flags: u32) {
        REGIONS.lock().insert(address, Region { kind: Kind::Registered, bytes, device: 0, id: 0 });
    }
    fn cuMemHostUnregister(address: u64) { remove(address)? }
    fn cuMemHostGetDevicePointer_v2(on_device: *mut u64, address: u64, _flags: u32) { *on_device = address }
    fn cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut u64, address: u64) {
        for index in 0..count as usize {
            let value = with_region(address, |base, region| attribute(*attributes.add(index), address, base, region));
            **values.add(index) = value.unwrap_or(0);
        }
    }

    fn cuIpcGetMemHandle(handle: *mut Handle, address: u64) {
        let export = |base, region: &mut Region| {
            let Region { kind: Kind::Plain(file), bytes, device, id, .. } = region else { return None };
            let (process, descriptor) = (std::process::id().into(), file.as_raw_fd() as u64);
            Some(Handle { process, descriptor, inode: *id, base, bytes: *bytes, device: *device, unused: [0; 2] })
        };
        handle.write_unaligned(with_region(address, export).flatten().ok_or(INVALID_VALUE)?);
    }
    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: Handle, _flags: u32) { *address = open(handle)? }
    fn cuIpcCloseMemHandle(address: u64) { remove(address)? }

    fn cuMemAllocAsync(address: *mut u64, bytes: u64, _stream: u64) {
        *address = add(new_file(bytes)?, bytes, |_| Kind::Reserved { piece: bytes, backed: bytes })?;
    }
    fn cuMemFreeAsync(address: u64, _stream: u64) { remove(address)? }
    fn cuMemAddressReserve(address: *mut u64, bytes: u64, _alignment: u64, _wanted: u64, _flags: u64) {
        *address = add(new_file(bytes)?, bytes, |_| Kind::Reserved { piece: 0, backed: 0 })?;
    }
    fn cuMemCreate(handle: *mut u64, bytes: u64, _properties: u64, _flags: u64) { *handle = bytes }
    fn cuMemMap(address: u64, bytes: u64, _offset: u64, _handle: u64, _flags: u64) {
        let back = |base, region: &mut Region| region.kind = Kind::Reserved { piece: bytes, backed: address + bytes - base };
        with_region(address, back).ok_or(INVALID_VALUE)?;
    }
    fn cuMemSetAccess(_address: u64, _bytes: u64, _access: u64, _count: u64) {}
}
