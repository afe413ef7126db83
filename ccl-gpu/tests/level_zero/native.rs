//! Level Zero as an application calls it, apart from the back end's own bindings.

use ccl_gpu::RawQueue;
use libloading::Library;
use std::sync::LazyLock;

// SAFETY: the loader is made to be opened by any process.
pub static LOADER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libze_loader.so.1") }.unwrap());

/// Calls a function whose parameters are all integers or pointers, and asserts that it succeeds.
macro_rules! ze {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the uses follow the signatures of ze_api.h.
        let function = unsafe {
            $crate::native::LOADER.get::<extern "C" fn($(ze!(@word $argument)),*) -> u32>(stringify!($name).as_bytes())
        };
        assert_eq!(function.unwrap()($($argument as usize),*), 0, stringify!($name));
    }};
    (@word $argument:expr) => { usize };
}
pub(crate) use ze;

/// A descriptor: its structure type, no extension, and these fields.
pub fn descriptor(stype: u32, fields: &[u32]) -> Vec<u64> {
    let words = [&[stype, 0, 0, 0], fields, &[0]].concat();
    words.chunks_exact(2).map(|pair| u64::from(pair[0]) | u64::from(pair[1]) << 32).collect()
}

/// An application's own context, with an out-of-order immediate list on its first device.
#[derive(Default)]
pub struct Application {
    pub context: usize,
    pub device: usize,
    pub list: usize,
}

impl Application {
    pub fn new() -> Self {
        let (mut driver, mut count, mut it) = (0usize, 1u32, Self::default());
        ze!(zeInit(1));
        ze!(zeDriverGet(&raw mut count, &raw mut driver));
        ze!(zeDeviceGet(driver, &raw mut count, &raw mut it.device));
        ze!(zeContextCreate(driver, descriptor(0xd, &[0]).as_ptr(), &raw mut it.context));
        Self { list: it.new_list(0), ..it }
    }

    pub fn new_list(&self, priority: u32) -> usize {
        let (asynchronous, mut list) = (descriptor(0xe, &[0, 0, 0, 2, priority]), 0usize);
        ze!(zeCommandListCreateImmediate(self.context, self.device, asynchronous.as_ptr(), &raw mut list));
        ze!(zeCommandListReset(list));
        list
    }

    /// Makes the list wait for a new event, and gives that.
    pub fn wait_for_host(&self) -> usize {
        let (mut pool, mut event) = (0usize, 0usize);
        ze!(zeEventPoolCreate(self.context, descriptor(0x10, &[1, 1]).as_ptr(), 0, 0, &raw mut pool));
        ze!(zeEventCreate(pool, descriptor(0x11, &[0, 0, 0]).as_ptr(), &raw mut event));
        ze!(zeCommandListAppendBarrier(self.list, 0, 1, &raw const event));
        event
    }

    pub fn queue(&self) -> RawQueue {
        RawQueue::LevelZero { context: self.context as _, device: self.device as _, list: self.list as _ }
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) {
        ze!(zeCommandListAppendMemoryCopy(self.list, to, from, bytes, 0, 0, 0));
    }

    pub fn synchronize(&self) {
        ze!(zeCommandListHostSynchronize(self.list, u64::MAX));
    }

    /// A reserved range of `pieces + 1` pages, with an allocation behind each but the last, and the page size.
    pub fn segments(&self, pieces: usize) -> (u64, usize) {
        let (mut page, mut start) = (0usize, 0usize);
        ze!(zeVirtualMemQueryPageSize(self.context, self.device, 2 << 20, &raw mut page));
        ze!(zeVirtualMemReserve(self.context, 0, (pieces + 1) * page, &raw mut start));
        for piece in 0..pieces {
            let (mut physical, size) = (0usize, descriptor(0x20, &[0, 0, page as u32, 0]));
            ze!(zePhysicalMemCreate(self.context, self.device, size.as_ptr(), &raw mut physical));
            ze!(zeVirtualMemMap(self.context, start + piece * page, page, physical, 0, 1));
        }
        (start as u64, page)
    }
}
