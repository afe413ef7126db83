//! Two cards of two tiles, as `ZE_FLAT_DEVICE_HIERARCHY` and `ZE_AFFINITY_MASK` show them.

use crate::{Array, Out, abi::*, give, setting_is};
use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering},
};

/// A tile, or a whole card.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Place {
    pub card: u8,
    pub tile: Option<u8>,
}

impl Place {
    pub fn contains(self, other: Self) -> bool {
        self == other || self == Self { tile: None, ..other }
    }

    /// Tiles of a card reach each other; between the cards, only the two first tiles are linked.
    pub fn reaches(self, other: Self) -> bool {
        self.card == other.card || (self.tile, other.tile) == (Some(0), Some(0))
    }
}

pub struct Device {
    pub place: Place,
    pub is_subdevice: bool,
    pub subdevices: Vec<Device>,
}

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mask = std::env::var("ZE_AFFINITY_MASK").unwrap_or_default();
    let shown = |name: String| mask.is_empty() || mask.split(',').any(|entry| entry.trim() == name);
    let tile = |card, tile, is_subdevice| Device {
        place: Place { card, tile: Some(tile) },
        is_subdevice,
        subdevices: Vec::new(),
    };
    if !setting_is("ZE_FLAT_DEVICE_HIERARCHY", "composite") {
        let indices = (0..4).filter(|index: &u8| shown(index.to_string()));
        return indices.map(|index| tile(index / 2, index % 2, false)).collect();
    }
    let card = |card: u8| {
        let shown = |tile: &u8| shown(card.to_string()) || shown(format!("{card}.{tile}"));
        match (0..2).filter(shown).collect::<Vec<_>>()[..] {
            [] => None,
            [only] => Some(tile(card, only, false)),
            _ => Some(Device {
                place: Place { card, tile: None },
                is_subdevice: false,
                subdevices: vec![tile(card, 0, true), tile(card, 1, true)],
            }),
        }
    };
    (0..2).filter_map(card).collect()
});

/// Objects remember the number of their context, and may only be used within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(u64);

impl Context {
    pub fn require(self, other: Self, object: &str) {
        if self != other {
            misuse!("{object} belongs to another context");
        }
    }
}

pub extern "C" fn init_drivers(count: &mut u32, drivers: Array<*const Vec<Device>>) -> Status {
    drivers.answer(count, &[&*DEVICES], |slot, driver| *slot = *driver)
}

pub extern "C" fn devices(_driver: usize, count: &mut u32, devices: Array<*const Device>) -> Status {
    devices.answer(count, &DEVICES, |slot, device| *slot = device)
}

pub extern "C" fn subdevices(device: &Device, count: &mut u32, devices: Array<*const Device>) -> Status {
    devices.answer(count, &device.subdevices, |slot, device| *slot = device)
}

pub extern "C" fn root_device(device: &Device, root: Out<Option<&Device>>) -> Status {
    give(root, DEVICES.iter().find(|root| device.is_subdevice && root.place.card == device.place.card))
}

pub extern "C" fn can_access_peer(device: &Device, peer: &Device, answer: Out<u8>) -> Status {
    give(answer, device.place.reaches(peer.place).into())
}

pub extern "C" fn create_context(_driver: usize, _: &ContextDesc, context: Out<Box<Context>>) -> Status {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    give(context, Box::new(Context(NEXT.fetch_add(1, Ordering::Relaxed))))
}
