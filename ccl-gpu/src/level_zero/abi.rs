//! The types and constants of `ze_api.h` that are used here. The test driver shares this file, and Intel's
//! SYCL runtime running on that driver checks the layouts from outside.

use std::{
    ffi::{c_char, c_void},
    ptr,
};

/// `ze_result_t`
pub type Status = u32;
pub const SUCCESS: Status = 0;
pub const DEVICE_LOST: Status = 0x7000_0001;
pub const OUT_OF_HOST_MEMORY: Status = 0x7000_0002;
pub const OUT_OF_DEVICE_MEMORY: Status = 0x7000_0003;
pub const MODULE_BUILD_FAILURE: Status = 0x7000_0004;
pub const UNINITIALIZED: Status = 0x7800_0001;
pub const UNSUPPORTED_FEATURE: Status = 0x7800_0003;
pub const INVALID_ARGUMENT: Status = 0x7800_0004;
pub const UNSUPPORTED_SIZE: Status = 0x7800_0009;

pub const DEVICE_TYPE_GPU: u32 = 1;
pub const DEVICE_PROPERTIES_1_2: u32 = 0x2_0006;
pub const MODULE_FLAG_FP64: u32 = 1 << 1;
pub const GROUP_COMPUTE: u32 = 1 << 0;
pub const MODE_ASYNCHRONOUS: u32 = 2;
pub const POOL_HOST_VISIBLE: u32 = 1 << 0;
pub const SCOPE_HOST: u32 = 1 << 2;
pub const FORMAT_SPIRV: u32 = 0;

/// For a device or host allocation, and for an IPC mapping.
pub const BIAS_UNCACHED: u32 = 1 << 1;
/// To host, device and shared memory.
pub const INDIRECT_ACCESS_ALL: u32 = 0b111;

pub const MEMORY_UNKNOWN: u32 = 0;
pub const MEMORY_HOST: u32 = 1;
pub const MEMORY_DEVICE: u32 = 2;

/// What every descriptor and every set of properties begins with.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Header {
    pub stype: u32,
    pub next: *mut Header,
}

/// Declares structures that begin with a [`Header`]. Their default is zero but for the structure type.
macro_rules! structures {
    ($($name:ident = $stype:literal { $($field:ident: $type:ty),* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            pub header: Header,
            $(pub $field: $type,)*
        }

        impl $name {
            pub const STYPE: u32 = $stype;
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are integers and raw pointers.
                let zero: Self = unsafe { std::mem::zeroed() };
                Self { header: Header::new(Self::STYPE), $($field: zero.$field,)* }
            }
        }
    )*};
}

impl Header {
    pub fn new(stype: u32) -> Self {
        Self { stype, next: ptr::null_mut() }
    }
}

structures! {
    DeviceProperties = 0x3 {
        kind: u32, vendor_id: u32, device_id: u32, flags: u32, subdevice_id: u32, clock_rate: u32,
        max_allocation: u64, max_contexts: u32, max_priority: u32, threads_per_eu: u32, simd_width: u32,
        eus_per_subslice: u32, subslices_per_slice: u32, slices: u32, timer_resolution: u64,
        timestamp_bits: [u32; 2], uuid: [u8; 16], name: [u8; 256]
    }
    ModuleProperties = 0x5 {
        spirv_version: u32, flags: u32, float_flags: [u32; 3], max_arguments_size: u32, printf_size: u32,
        native_uuid: [u8; 16]
    }
    QueueGroupProperties = 0x6 { flags: u32, max_fill_pattern: usize, queues: u32 }
    MemoryProperties = 0x7 { flags: u32, clock_rate: u32, bus_width: u32, total: u64, name: [u8; 256] }
    ContextDesc = 0xd { flags: u32 }
    QueueDesc = 0xe { ordinal: u32, index: u32, flags: u32, mode: u32, priority: u32 }
    EventPoolDesc = 0x10 { flags: u32, count: u32 }
    EventDesc = 0x11 { index: u32, signal: u32, wait: u32 }
    DeviceMemoryDesc = 0x15 { flags: u32, ordinal: u32 }
    HostMemoryDesc = 0x16 { flags: u32 }
    AllocationProperties = 0x17 { kind: u32, id: u64, page_size: u64 }
    ModuleDesc = 0x1b {
        format: u32, size: usize, input: *const u8, build_flags: *const c_char, constants: *const c_void
    }
    KernelDesc = 0x1d { flags: u32, name: *const c_char }
    RelaxedLimitsDesc = 0x2_0001 { flags: u32 }
}

/// `ze_ipc_mem_handle_t`. Intel's driver begins it with a file descriptor.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    pub fn descriptor(&self) -> i32 {
        i32::from_ne_bytes([self.0[0], self.0[1], self.0[2], self.0[3]])
    }

    pub fn set_descriptor(&mut self, descriptor: i32) {
        self.0[..4].copy_from_slice(&descriptor.to_ne_bytes());
    }
}
