//! Turns the device's timestamps into the host's time.

use super::Context;
use ccl_core::Result;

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
    /// May wait for the callers' engine, so no stream block may be closed.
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
