//! Allocations. Each is a memfd; the address that the program gets for device memory can be touched only while a
//! kernel with indirect access runs, and the engine otherwise works through a second mapping.

use crate::{
    Out,
    abi::*,
    engine, give, ipc, lock,
    topology::{Context, Device, Place},
};
use rustix::{
    fd::{AsFd, OwnedFd},
    fs::{MemfdFlags, ftruncate, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
};
use std::{
    collections::BTreeMap,
    ptr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

pub const MEMORY_SHARED: u32 = 3;

/// The memory of one device, and the largest allocation that needs no relaxed limits.
pub const TOTAL: usize = 4 << 30;
pub const ALLOCATION_LIMIT: usize = 1 << 30;

static ALLOCATIONS: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

/// A range of addresses, out of reach until a file is mapped into it.
pub struct Range {
    pub start: usize,
    size: usize,
}

impl Range {
    const GUARD: usize = 4096;

    pub fn reserve(size: usize) -> Self {
        let (size, flags) = (size + Self::GUARD, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), flags) };
        Self { start: start.unwrap() as usize, size }
    }

    pub fn end(&self) -> usize {
        self.start + self.size - Self::GUARD
    }

    pub fn map(&self, offset: usize, size: usize, file: impl AsFd, access: ProtFlags) {
        assert!(self.start + offset + size <= self.end());
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the pages lie within this range.
        unsafe { mmap((self.start + offset) as _, size, access, flags, file, 0) }.unwrap();
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and commands that use it keep it alive.
        unsafe { munmap(self.start as _, self.size) }.unwrap();
    }
}

/// The program's addresses and the engine's, for one allocation or for a virtual range of several.
pub struct Views {
    pub program: Range,
    pub engine: Range,
}

impl Views {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { program: Range::reserve(size), engine: Range::reserve(size) })
    }
}

pub struct Allocation {
    pub id: u64,
    pub base: usize,
    pub size: usize,
    pub kind: u32,
    pub context: Context,
    pub device: Option<&'static Device>,
    /// Where the bytes are, which for imported memory is not `device`.
    pub place: Option<Place>,
    /// Absent for imported memory.
    pub file: Option<OwnedFd>,
    /// The descriptor in this allocation's IPC handle, and how often the handle was taken.
    pub exported: Mutex<Option<(OwnedFd, usize)>>,
    /// For imported memory that the next kernel will leave in the cache, its file.
    pub to_be_cached: Mutex<Option<OwnedFd>>,
    pub views: Arc<Views>,
}

impl Allocation {
    pub fn new(
        context: Context,
        kind: u32,
        device: Option<&'static Device>,
        views: Arc<Views>,
        size: usize,
    ) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let place = device.filter(|_| kind == MEMORY_DEVICE).map(|device| device.place);
        let (base, exported) = (views.program.start, Mutex::default());
        Self {
            id,
            base,
            size,
            kind,
            context,
            device,
            place,
            file: None,
            exported,
            to_be_cached: Mutex::default(),
            views,
        }
    }

    /// Backs the allocation with `file`, makes it known, and gives its address.
    pub fn publish(self, file: impl AsFd) -> usize {
        let (base, offset) = (self.base, self.base - self.views.program.start);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        self.views.engine.map(offset, self.size, &file, access);
        self.views.program.map(
            offset,
            self.size,
            &file,
            if self.kind == MEMORY_DEVICE { ProtFlags::empty() } else { access },
        );
        lock(&ALLOCATIONS).insert(base, Arc::new(self));
        base
    }
}

pub fn new_file(size: usize) -> OwnedFd {
    let file = memfd_create("ze-test-driver", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, size as u64).unwrap();
    // Fresh device memory is not zero.
    rustix::io::write(&file, &vec![0xa5; size.min(1 << 20)]).unwrap();
    file
}

pub fn find(address: usize) -> Option<Arc<Allocation>> {
    let all = lock(&ALLOCATIONS);
    all.range(..=address).next_back().map(|entry| entry.1.clone()).filter(|it| address < it.base + it.size)
}

pub fn all() -> Vec<Arc<Allocation>> {
    lock(&ALLOCATIONS).values().cloned().collect()
}

pub fn remove(address: usize) -> Option<Arc<Allocation>> {
    lock(&ALLOCATIONS).remove(&address)
}

/// An address that a command will use. It is looked up when appended, and has to outlive the command.
#[derive(Clone)]
pub struct Operand {
    address: usize,
    allocation: Option<Weak<Allocation>>,
}

impl Operand {
    pub fn new(address: usize, size: usize, context: Context, user: Place) -> Self {
        let Some(first) = find(address) else { return Self { address, allocation: None } };
        context.require(first.context, "memory");
        if first.place.is_some_and(|place| !user.reaches(place)) {
            misuse!("{user:?} has no access to memory on {:?}", first.place);
        }
        let mut end = first.base + first.size;
        while end < address + size {
            match find(end).filter(|next| Arc::ptr_eq(&next.views, &first.views)) {
                Some(next) => end += next.size,
                None => misuse!("{size} bytes at {address:#x} run past their allocation"),
            }
        }
        Self { address, allocation: Some(Arc::downgrade(&first)) }
    }

    pub fn is_allocated(&self) -> bool {
        self.allocation.is_some()
    }

    /// The address for the engine. `held` keeps it mapped.
    pub fn resolve(&self, held: &mut Vec<Arc<Views>>) -> *mut u8 {
        let Some(allocation) = &self.allocation else { return self.address as _ };
        let Some(allocation) = allocation.upgrade() else {
            misuse!("memory at {:#x} was freed before a command that uses it ran", self.address)
        };
        let views = &allocation.views;
        held.push(views.clone());
        (views.engine.start + (self.address - views.program.start)) as _
    }
}

fn allocate(
    context: &Context,
    kind: u32,
    device: Option<&'static Device>,
    size: usize,
    align: usize,
) -> Result<usize, Status> {
    let beside = |other: &&Arc<Allocation>| {
        other.file.is_some() && other.device.map(|it| it.place) == device.map(|it| it.place)
    };
    if size > TOTAL - all().iter().filter(beside).map(|other| other.size).sum::<usize>().min(TOTAL) {
        return Err(if device.is_some() { OUT_OF_DEVICE_MEMORY } else { OUT_OF_HOST_MEMORY });
    }
    let slack = if align > 4096 { align } else { 0 };
    let mut allocation = Allocation::new(*context, kind, device, Views::new(size + slack), size);
    allocation.base = allocation.base.next_multiple_of(align.max(1));
    let file = new_file(size);
    allocation.file = Some(file.try_clone().unwrap());
    Ok(allocation.publish(file))
}

fn answer(out: Out<usize>, address: Result<usize, Status>) -> Status {
    address.map_or_else(|status| status, |address| give(out, address))
}

pub extern "C" fn allocate_device(
    context: &Context,
    desc: &DeviceMemoryDesc,
    size: usize,
    align: usize,
    device: &'static Device,
    out: Out<usize>,
) -> Status {
    if size > ALLOCATION_LIMIT && !desc.header.has_extension(RelaxedLimitsDesc::STYPE) {
        return UNSUPPORTED_SIZE;
    }
    answer(out, allocate(context, MEMORY_DEVICE, Some(device), size, align))
}

pub extern "C" fn allocate_host(
    context: &Context,
    _: &HostMemoryDesc,
    size: usize,
    align: usize,
    out: Out<usize>,
) -> Status {
    answer(out, allocate(context, MEMORY_HOST, None, size, align))
}

pub extern "C" fn allocate_shared(
    context: &Context,
    _: &DeviceMemoryDesc,
    _: &HostMemoryDesc,
    size: usize,
    align: usize,
    device: Option<&'static Device>,
    out: Out<usize>,
) -> Status {
    answer(out, allocate(context, MEMORY_SHARED, device, size, align))
}

pub extern "C" fn free(context: &Context, address: usize) -> Status {
    let _lock = lock(&ipc::LOCK);
    engine::wait_for_submitted(true);
    match remove(address) {
        Some(allocation) if allocation.file.is_some() => context.require(allocation.context, "freed memory"),
        _ => misuse!("zeMemFree of {address:#x}, which is not an allocation of this process"),
    }
    SUCCESS
}

/// Stricter than any policy: no copy may still have to use the memory.
pub extern "C" fn free_with_policy(context: &Context, _: &Header, address: usize) -> Status {
    free(context, address)
}

pub extern "C" fn properties(
    context: &Context,
    address: usize,
    out: &mut AllocationProperties,
    device: Option<Out<Option<&Device>>>,
) -> Status {
    let found = find(address).filter(|allocation| allocation.context == *context);
    (out.kind, out.id) = found.as_ref().map_or((MEMORY_UNKNOWN, 0), |found| (found.kind, found.id));
    out.page_size = 4096;
    device.map_or(SUCCESS, |device| give(device, found.and_then(|found| found.device)))
}

pub extern "C" fn address_range(
    _: &Context,
    address: usize,
    base: Option<Out<usize>>,
    size: Option<Out<usize>>,
) -> Status {
    let Some(found) = find(address) else { return INVALID_ARGUMENT };
    base.map(|base| base.write(found.base));
    size.map_or(SUCCESS, |size| give(size, found.size))
}
