//! What the driver and its devices say about themselves: near enough to a Data Center GPU Max for SYCL.

use crate::{Array, Out, abi::*, give, memory, setting_is, topology::Device};
use std::ffi::{CStr, c_char, c_void};

const GROUP_COPY: u32 = 1 << 1;

#[repr(C)]
pub struct Extension {
    name: [u8; 256],
    version: u32,
}

/// Flags and engine count of each queue group: compute, the main copy engine, and link copy engines.
pub const QUEUE_GROUPS: [(u32, u32); 3] = [(GROUP_COMPUTE | GROUP_COPY, 1), (GROUP_COPY, 1), (GROUP_COPY, 3)];

/// Nanoseconds of a tick of the devices' clock, and the width of its counter.
const TICK: u64 = 80;
const TICK_BITS: u32 = 32;

structures! {
    DriverProperties = 0x1 { uuid: [u8; 16], version: u32 }
    ComputeProperties = 0x4 {
        max_group_total: u32, max_group_size: [u32; 3], max_group_count: [u32; 3], local_memory: u32,
        subgroup_size_count: u32, subgroup_sizes: [u32; 8]
    }
    AccessProperties = 0x8 { capabilities: [u32; 5] }
    PeerProperties = 0xb { flags: u32 }
}

fn name(text: &str) -> [u8; 256] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

/// Whether the devices have f64, which Arc cards lack.
pub fn has_f64() -> bool {
    !setting_is("ZE_TEST_DRIVER_F64", "0")
}

pub extern "C" fn api_version(_driver: usize, version: Out<u32>) -> Status {
    give(version, 1 << 16 | 13)
}

pub extern "C" fn driver(_driver: usize, out: &mut DriverProperties) -> Status {
    (out.uuid, out.version) = (*b"ccl test driver.", 1 << 24 | 6 << 16 | 33_000);
    SUCCESS
}

pub extern "C" fn extensions(_driver: usize, count: &mut u32, out: Array<Extension>) -> Status {
    let names = [
        "ZE_experimental_event_pool_counter_based",
        "ZE_experimental_global_offset",
        "ZE_experimental_immediate_command_list_append",
        "ZE_experimental_relaxed_allocation_limits",
    ];
    out.answer(count, &names, |slot, text| *slot = Extension { name: name(text), version: 1 << 16 })
}

pub extern "C" fn extension_function(_driver: usize, name: *const c_char, out: Out<*const c_void>) -> Status {
    // SAFETY: the API passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"zexCounterBasedEventCreate2" => give(out, crate::event::create_counter_based as *const c_void),
        _ => INVALID_ARGUMENT,
    }
}

pub extern "C" fn device(device: &Device, out: &mut DeviceProperties) -> Status {
    let place = device.place;
    let mut uuid = *b"ccl test device.";
    (uuid[14], uuid[15]) = (place.card, place.tile.map_or(0, |tile| tile + 1));
    *out = DeviceProperties {
        header: out.header,
        kind: DEVICE_TYPE_GPU,
        vendor_id: 0x8086,
        device_id: 0x0bd5,
        flags: u32::from(device.is_subdevice) << 1,
        subdevice_id: place.tile.unwrap_or(0).into(),
        max_allocation: memory::ALLOCATION_LIMIT as u64,
        threads_per_eu: 8,
        simd_width: 8,
        eus_per_subslice: 8,
        subslices_per_slice: 2,
        slices: 1,
        timer_resolution: if out.header.stype == DEVICE_PROPERTIES_1_2 { 1_000_000_000 / TICK } else { TICK },
        timestamp_bits: [TICK_BITS; 2],
        uuid,
        name: name("Test driver GPU"),
        ..Default::default()
    };
    SUCCESS
}

pub extern "C" fn compute(_: &Device, out: &mut ComputeProperties) -> Status {
    (out.max_group_total, out.max_group_size, out.max_group_count) = (1024, [1024; 3], [u32::MAX; 3]);
    (out.local_memory, out.subgroup_size_count, out.subgroup_sizes) = (1 << 16, 1, [16; 8]);
    SUCCESS
}

pub extern "C" fn module(_: &Device, out: &mut ModuleProperties) -> Status {
    (out.spirv_version, out.flags) = (1 << 16 | 2, if has_f64() { MODULE_FLAG_FP64 } else { 0 });
    (out.float_flags, out.max_arguments_size) = ([0x7f; 3], 2048);
    SUCCESS
}

pub extern "C" fn queue_groups(_: &Device, count: &mut u32, out: Array<QueueGroupProperties>) -> Status {
    out.answer(count, &QUEUE_GROUPS, |slot, &(flags, queues)| {
        (slot.flags, slot.queues) = (flags, queues);
        slot.max_fill_pattern = if flags & GROUP_COMPUTE == 0 { 1 } else { 128 };
    })
}

pub extern "C" fn memories(_: &Device, count: &mut u32, out: Array<MemoryProperties>) -> Status {
    out.answer(count, &["memfd"], |slot, text| (slot.total, slot.name) = (memory::TOTAL as u64, name(text)))
}

pub extern "C" fn access(_: &Device, out: &mut AccessProperties) -> Status {
    // Host, device and shared allocations can be read and written; ordinary memory cannot.
    out.capabilities = [1, 1, 1, 0, 0];
    SUCCESS
}

pub extern "C" fn peer(device: &Device, peer: &Device, out: &mut PeerProperties) -> Status {
    out.flags = device.place.reaches(peer.place).into();
    SUCCESS
}

pub fn ticks() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    (time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64) / TICK % (1 << TICK_BITS)
}

pub extern "C" fn timestamps(_: &Device, host: Out<u64>, device: Out<u64>) -> Status {
    host.write(ticks() * TICK);
    give(device, ticks())
}
