//! Timestamps on a command list, and their times by the host's clock.

use super::{Context, api::Raw, memory::Memory, queue::barrier};
use crate::{MemoryKind, Place};
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use std::{ptr, sync::Arc};

/// How many marks can be outstanding.
const STAMPS: usize = 4096;

/// What a stamp holds until the device has written it.
const UNWRITTEN: u64 = u64::MAX;

const SECOND: i128 = 1_000_000_000;

/// Both clocks at one moment.
#[derive(Clone, Copy)]
pub struct Clock {
    nanoseconds: i128,
    ticks: u64,
    ticks_per_second: i128,
    tick_bits: u32,
}

fn now() -> i128 {
    crate::driver::monotonic().into()
}

impl Clock {
    /// May wait for the device.
    pub fn read(context: &Context) -> Result<Self> {
        let (before, mut ticks) = (now(), 0);
        // SAFETY: the device is alive. The driver's own host time is by another clock.
        unsafe { call!(zeDeviceGetGlobalTimestamps(context.gpu.device, &mut 0, &mut ticks)) }?;
        let (ticks_per_second, tick_bits) = (context.gpu.ticks_per_second.into(), context.gpu.tick_bits);
        Ok(Self { nanoseconds: (before + now()) / 2, ticks, ticks_per_second, tick_bits })
    }

    /// Whether the clocks may have drifted apart.
    pub fn is_old(&self) -> bool {
        now() - self.nanoseconds > SECOND
    }

    /// `CLOCK_MONOTONIC` at a recent timestamp.
    pub fn host_time(&self, stamp: u64) -> u64 {
        self.host_time_near(stamp, now())
    }

    /// The device's counter wraps, so of all the times that the stamp may mean this takes the nearest.
    fn host_time_near(&self, stamp: u64, near: i128) -> u64 {
        let elapsed = (near - self.nanoseconds) * self.ticks_per_second / SECOND;
        let unused = 64 - self.tick_bits;
        let ahead = (stamp.wrapping_sub(self.ticks).wrapping_sub(elapsed as u64) << unused) as i64 >> unused;
        (self.nanoseconds + (elapsed + i128::from(ahead)) * SECOND / self.ticks_per_second) as u64
    }
}

/// The pinned words that the device writes its clock to.
pub struct Stamps {
    memory: Memory,
    free: Mutex<Vec<usize>>,
    clock: Mutex<Clock>,
}

impl Stamps {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            memory: context.allocate(MemoryKind::Pinned, 8 * STAMPS)?,
            free: Mutex::new((0..STAMPS).collect()),
            clock: Mutex::new(Clock::read(context)?),
        }))
    }

    /// # Safety
    /// The list is of this context, and no other thread is using it.
    pub unsafe fn mark(self: &Arc<Self>, list: Raw) -> Result<Mark> {
        let mut free = self.free.lock();
        // With no mark outstanding, no traced call can be waiting on the device.
        if free.len() == STAMPS && self.clock.lock().is_old() {
            *self.clock.lock() = Clock::read(&self.memory.context)?;
        }
        let index = free.pop().ok_or_else(|| error!(Device, "{STAMPS} timestamps are outstanding"))?;
        drop(free);
        let mark = Mark { stamps: self.clone(), index };
        let address = mark.place().address();
        // SAFETY: the word is this mark's, and is given back only once the device has written it.
        unsafe {
            (address as *mut u64).write_volatile(UNWRITTEN);
            barrier(list, Raw::NULL)?;
            call!(zeCommandListAppendWriteGlobalTimestamp(list, address, Raw::NULL, 0, ptr::null()))?;
        }
        Ok(mark)
    }
}

pub struct Mark {
    stamps: Arc<Stamps>,
    index: usize,
}

impl Mark {
    fn place(&self) -> Place {
        self.stamps.memory.place.at(8 * self.index)
    }

    fn stamp(&self) -> Option<u64> {
        // SAFETY: the word is pinned memory of ours.
        Some(unsafe { (self.place().address() as *const u64).read_volatile() }).filter(|&it| it != UNWRITTEN)
    }
}

impl crate::Mark for Mark {
    fn time(&self) -> Result<Option<u64>> {
        Ok(self.stamp().map(|stamp| self.stamps.clock.lock().host_time(stamp)))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        match self.stamp() {
            Some(_) => self.stamps.free.lock().push(self.index),
            None => std::mem::forget(self.stamps.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_placed_across_wraps_of_the_counter() {
        let clock = Clock { nanoseconds: 5_000, ticks: 250, ticks_per_second: SECOND / 10, tick_bits: 8 };
        assert_eq!(clock.host_time_near(4, 5_200), 5_100);
        assert_eq!(clock.host_time_near(4, 5_200 + 3 * 2_560), 5_100 + 3 * 2_560);
    }
}
