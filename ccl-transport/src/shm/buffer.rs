//! A rank's send buffer in one lane. Only that rank reserves its pages, so they lie on its NUMA node.

use super::layout::Slots;
use super::{mapping::Mapping, pool::Pool};
use ccl_core::{Result, error};

/// A slot of the buffer, and where it lies in the segment.
#[derive(Clone, Copy)]
pub struct BufferSlot {
    class: usize,
    number: u32,
    pub offset: usize,
    /// How much of it has pages.
    pub bytes: usize,
    /// It is for several readers.
    pub is_published: bool,
}

impl BufferSlot {
    pub fn published(self) -> Self {
        Self { is_published: true, ..self }
    }
}

struct SizeClass {
    slots: Slots,
    pool: Pool,
    /// How much of each slot has pages.
    reserved_bytes: Vec<usize>,
}

pub struct SendBuffer([SizeClass; 2]);

impl SendBuffer {
    /// The class of shorter slots comes first.
    pub fn new(classes: [Slots; 2]) -> Self {
        Self(classes.map(|slots| SizeClass {
            slots,
            pool: Pool::new(slots.count),
            reserved_bytes: Vec::new(),
        }))
    }

    /// A slot for `len` bytes, or `None` while readers hold all. `is_released` is as for [`Pool::take`].
    pub fn take(
        &mut self,
        mapping: &Mapping,
        len: usize,
        is_released: impl FnMut(usize, u32) -> bool,
    ) -> Result<Option<BufferSlot>> {
        let class = self.0.iter().position(|class| len <= class.slots.bytes);
        let class =
            class.ok_or_else(|| error!(Unsupported, "a message of {len} bytes does not fit a slot"))?;
        let SizeClass { slots, pool, reserved_bytes } = &mut self.0[class];
        let Some(number) = pool.take(is_released) else { return Ok(None) };
        if reserved_bytes.len() == number as usize {
            reserved_bytes.push(0);
        }
        let offset = slots.offset(number as usize);
        let reserved = &mut reserved_bytes[number as usize];
        if len > *reserved {
            let bytes = len.next_power_of_two().min(slots.bytes);
            mapping.reserve(offset..offset + bytes)?;
            *reserved = bytes;
        }
        Ok(Some(BufferSlot { class, number, offset, bytes: *reserved, is_published: false }))
    }

    #[inline]
    pub fn lend(&mut self, slot: BufferSlot, peer: usize, message: u32) {
        self.0[slot.class].pool.lend(slot.number, peer, message);
    }

    pub fn give_back(&mut self, slot: BufferSlot) {
        self.0[slot.class].pool.give_back(slot.number);
    }
}
