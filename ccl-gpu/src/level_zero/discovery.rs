//! Finds the GPUs, and what each of them offers.

use super::{
    abi::*,
    api::{Raw, api, collect},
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Engine {
    pub ordinal: u32,
    pub index: u32,
    pub priority: u32,
}

/// Intel's driver puts all lists of an engine into one ring, where a list that waits can stop those behind
/// it. Work that a held queue waits for therefore goes to rings that callers hardly use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engines {
    pub usual: Engine,
    /// The last compute engine; where there is only one, its second ring, which is for low priority.
    pub side: Engine,
    /// The last link copy engine. The main one is left alone, as SYCL queues its own copies there.
    pub copy: Option<Engine>,
}

impl Engines {
    fn choose(groups: &[QueueGroupProperties]) -> Option<Self> {
        let last = |ordinal: usize| Engine {
            ordinal: ordinal as u32,
            index: groups[ordinal].queues.saturating_sub(1),
            priority: 0,
        };
        let mut side = last(groups.iter().position(|group| group.flags & GROUP_COMPUTE != 0)?);
        let usual = Engine { index: 0, ..side };
        if side == usual {
            side.priority = PRIORITY_LOW;
        }
        let links = |group: &QueueGroupProperties| {
            group.flags & (GROUP_COMPUTE | GROUP_COPY) == GROUP_COPY && group.queues > 1
        };
        Some(Self { usual, side, copy: groups.iter().position(links).map(last) })
    }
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
    Ok(Engines::choose(&groups).map(|engines| Gpu {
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
                gpus.extend(describe(driver, device, false, can_replay)?);
                for tile in collect(Raw::NULL, |count, out| call!(zeDeviceGetSubDevices(device, count, out)))?
                {
                    gpus.extend(describe(driver, tile, true, can_replay)?);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(groups: &[(u32, u32)]) -> Option<Engines> {
        let group =
            |&(flags, queues): &(u32, u32)| QueueGroupProperties { flags, queues, ..Default::default() };
        Engines::choose(&groups.iter().map(group).collect::<Vec<_>>())
    }

    #[test]
    fn side_work_avoids_the_rings_that_callers_use() {
        let both = GROUP_COMPUTE | GROUP_COPY;
        let max = choose(&[(both, 4), (GROUP_COPY, 1), (GROUP_COPY, 7)]).unwrap();
        assert_eq!(max.side, Engine { ordinal: 0, index: 3, priority: 0 });
        assert_eq!(max.copy, Some(Engine { ordinal: 2, index: 6, priority: 0 }));
        let arc = choose(&[(GROUP_COPY, 1), (both, 1)]).unwrap();
        assert_eq!(arc.usual, Engine { ordinal: 1, index: 0, priority: 0 });
        assert_eq!((arc.side, arc.copy), (Engine { priority: PRIORITY_LOW, ..arc.usual }, None));
        assert_eq!(choose(&[(GROUP_COPY, 1)]), None);
    }
}
