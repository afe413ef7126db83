//! Finds the GPUs, and what each of them offers.

use super::{
    abi::*,
    api::{Raw, api, collect},
};
use crate::driver::text;
use crate::{Backend, DeviceInfo};
use ccl_core::{Error, Result, error};
use std::sync::OnceLock;

/// A device or a tile as the driver shows it, which follows `ZE_FLAT_DEVICE_HIERARCHY` and `ZE_AFFINITY_MASK`.
pub struct Gpu {
    pub driver: Raw,
    pub device: Raw,
    /// The driver's index in the high half, and that of the root device in the low one.
    pub ordinal: u32,
    pub info: DeviceInfo,
    /// A tile under a composite card. It is not listed, but callers may bring it.
    pub is_subdevice: bool,
    pub has_f64: bool,
    pub largest_plain_allocation: u64,
    pub ticks_per_second: u64,
    pub tick_bits: u32,
    /// Each runs at least one work group.
    pub subslices: usize,
    /// The ordinal of the compute engines.
    pub compute_group: u32,
}

fn properties(device: Raw) -> Result<DeviceProperties> {
    // With this structure type the timer's resolution is in ticks per second.
    let mut properties =
        DeviceProperties { header: Header::new(DEVICE_PROPERTIES_1_2), ..Default::default() };
    // SAFETY: the device is the driver's, and the structure has that type's layout.
    unsafe { call!(zeDeviceGetProperties(device, &mut properties)) }?;
    Ok(properties)
}

fn describe(driver: Raw, device: Raw, ordinal: u32, is_subdevice: bool) -> Result<Option<Gpu>> {
    let properties = properties(device)?;
    if properties.kind != DEVICE_TYPE_GPU {
        return Ok(None);
    }
    let mut module = ModuleProperties::default();
    // SAFETY: the device is the driver's, and each array has the length that goes with it.
    let (memories, groups) = unsafe {
        call!(zeDeviceGetModuleProperties(device, &mut module))?;
        (
            collect(Default::default(), |count, out| call!(zeDeviceGetMemoryProperties(device, count, out)))?,
            collect(Default::default(), |count, out| {
                call!(zeDeviceGetCommandQueueGroupProperties(device, count, out))
            })?,
        )
    };
    let computes = |group: &QueueGroupProperties| group.flags & GROUP_COMPUTE != 0;
    Ok(groups.iter().position(computes).map(|compute_group| Gpu {
        driver,
        device,
        ordinal,
        info: DeviceInfo {
            backend: Backend::LevelZero,
            name: text(&properties.name),
            memory: memories.iter().map(|memory| memory.total).sum(),
            uuid: properties.uuid,
        },
        is_subdevice,
        has_f64: module.flags & MODULE_FLAG_FP64 != 0,
        largest_plain_allocation: properties.max_allocation,
        ticks_per_second: properties.timer_resolution.max(1),
        tick_bits: properties.timestamp_bits[0].clamp(1, 64),
        subslices: (properties.slices * properties.subslices_per_slice).max(1) as usize,
        compute_group: compute_group as u32,
    }))
}

fn discover() -> Result<Vec<Gpu>> {
    const GPU_ONLY: u32 = 1;
    let mut gpus = Vec::new();
    api()?;
    // SAFETY: each handle is the driver's, and each array has the length that goes with it.
    unsafe {
        call!(zeInit(GPU_ONLY))?;
        let drivers = collect(Raw::NULL, |count, out| call!(zeDriverGet(count, out)))?;
        for (driver, driver_index) in drivers.into_iter().zip(0u32..) {
            let devices = collect(Raw::NULL, |count, out| call!(zeDeviceGet(driver, count, out)))?;
            for (device, ordinal) in devices.into_iter().zip(driver_index << 16..) {
                let Some(gpu) = describe(driver, device, ordinal, false)? else { continue };
                gpus.push(gpu);
                for tile in collect(Raw::NULL, |count, out| call!(zeDeviceGetSubDevices(device, count, out)))?
                {
                    gpus.extend(describe(driver, tile, ordinal, true)?);
                }
            }
        }
    }
    if gpus.is_empty() {
        return Err(error!(Device, "Level Zero shows no GPU; ZE_AFFINITY_MASK may hide them all"));
    }
    Ok(gpus)
}

/// Every device and tile that this process sees.
pub fn all() -> Result<&'static [Gpu]> {
    static GPUS: OnceLock<Result<Vec<Gpu>>> = OnceLock::new();
    GPUS.get_or_init(discover).as_deref().map_err(Error::clone)
}

/// The devices in the driver's order.
pub fn listed() -> Result<impl Iterator<Item = &'static Gpu>> {
    Ok(all()?.iter().filter(|gpu| !gpu.is_subdevice))
}
