//! Finds the GPUs, and what each of them offers.

use super::{
    abi::*,
    api::{Raw, api, collect},
    engines::Engines,
};
use crate::driver::text;
use crate::{Backend, DeviceInfo, kernel::Grid};
use ccl_core::{Error, Result, error};
use std::sync::OnceLock;

/// A device or a tile as the driver shows it, which follows `ZE_FLAT_DEVICE_HIERARCHY` and `ZE_AFFINITY_MASK`.
pub struct Gpu {
    pub driver: Raw,
    pub device: Raw,
    pub info: DeviceInfo,
    /// A tile under a composite card. It is not listed, but callers may bring it.
    pub is_subdevice: bool,
    pub has_f64: bool,
    pub can_replay: bool,
    pub largest_plain_allocation: u64,
    pub ticks_per_second: u64,
    pub tick_bits: u32,
    pub grid: Grid,
    pub engines: Engines,
}

fn properties(device: Raw) -> Result<DeviceProperties> {
    // With this structure type the timer's resolution is in ticks per second.
    let mut properties =
        DeviceProperties { header: Header::new(DEVICE_PROPERTIES_1_2), ..Default::default() };
    // SAFETY: the device is the driver's, and the structure has that type's layout.
    unsafe { call!(zeDeviceGetProperties(device, &mut properties)) }?;
    Ok(properties)
}

fn describe(driver: Raw, device: Raw, is_subdevice: bool, can_replay: bool) -> Result<Option<Gpu>> {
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
    let subslices = properties.slices * properties.subslices_per_slice;
    let threads = (subslices * properties.eus_per_subslice * properties.threads_per_eu) as usize;
    Ok(Engines::choose(device, &groups).map(|engines| Gpu {
        driver,
        device,
        info: DeviceInfo {
            backend: Backend::LevelZero,
            name: text(&properties.name),
            memory: memories.iter().map(|memory| memory.total).sum(),
            uuid: properties.uuid,
        },
        is_subdevice,
        has_f64: module.flags & MODULE_FLAG_FP64 != 0,
        can_replay,
        largest_plain_allocation: properties.max_allocation,
        ticks_per_second: properties.timer_resolution.max(1),
        tick_bits: properties.timestamp_bits[0].clamp(1, 64),
        // A group takes 8 or 16 hardware threads, so this fills the device two to four times.
        grid: Grid { group_size: 256, most_groups: (threads / 4).max(1), is_cpu: false },
        engines,
    }))
}

fn discover() -> Result<Vec<Gpu>> {
    const GPU_ONLY: u32 = 1;
    let mut gpus = Vec::new();
    api()?;
    // SAFETY: each handle is the driver's, and each array has the length that goes with it.
    unsafe {
        call!(zeInit(GPU_ONLY))?;
        for driver in collect(Raw::NULL, |count, out| call!(zeDriverGet(count, out)))? {
            let extensions = collect(Extension { name: [0; 256], version: 0 }, |count, out| {
                call!(zeDriverGetExtensionProperties(driver, count, out))
            })?;
            let can_replay = extensions.iter().any(|extension| text(&extension.name) == REPLAY_EXTENSION)
                && api()?.zeCommandListImmediateAppendCommandListsExp.is_some();
            for device in collect(Raw::NULL, |count, out| call!(zeDeviceGet(driver, count, out)))? {
                let card = gpus.len();
                let Some(gpu) = describe(driver, device, false, can_replay)? else { continue };
                gpus.push(gpu);
                for tile in collect(Raw::NULL, |count, out| call!(zeDeviceGetSubDevices(device, count, out)))?
                {
                    gpus.extend(describe(driver, tile, true, can_replay)?);
                }
                // A composite card has a single compute ring, whatever the priority. Its tiles have their own.
                if let [card, first_tile, ..] = &mut gpus[card..] {
                    card.engines = Engines { usual: card.engines.usual, ..first_tile.engines };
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
