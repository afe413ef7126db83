//! `CLOCK_MONOTONIC` at a third of the cost: between two readings, the CPU's own counter stands in for it.

use rustix::time::{ClockId, clock_gettime};
use std::cell::Cell;

/// How long the counter is trusted. This bounds the harm of one that is unsteady, or differs between cores.
const TRUSTED_NANOSECONDS: u64 = 100_000;

/// The counter's rate is measured over at least this long.
const BASELINE_NANOSECONDS: u64 = 2_000_000;

/// A reading that took more ticks than this was interrupted.
const MAX_READING: u64 = 2000;

#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    nanoseconds: u64,
}

struct Clock {
    baseline: Cell<Option<Reading>>,
    last: Cell<Reading>,
    /// Nanoseconds in 2³² ticks; 0 until it is known.
    rate: Cell<u64>,
    trusted_ticks: Cell<u64>,
}

thread_local! {
    static CLOCK: Clock = const {
        Clock {
            baseline: Cell::new(None),
            last: Cell::new(Reading { ticks: 0, nanoseconds: 0 }),
            rate: Cell::new(0),
            trusted_ticks: Cell::new(0),
        }
    };
}

#[inline(always)]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    // Without a counter the rate stays unknown, and each time is a real reading.
    #[cfg(not(target_arch = "x86_64"))]
    0
}

pub(super) fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds of `CLOCK_MONOTONIC`. It can be some tens of them off, and so step back by as many.
#[inline]
pub fn now() -> u64 {
    CLOCK.with(|clock| {
        let last = clock.last.get();
        match ticks().wrapping_sub(last.ticks) {
            passed if passed < clock.trusted_ticks.get() => {
                last.nanoseconds + ((passed * clock.rate.get()) >> 32)
            }
            _ => clock.set(),
        }
    })
}

impl Clock {
    #[cold]
    fn set(&self) -> u64 {
        let (before, nanoseconds) = (ticks(), read(ClockId::Monotonic));
        let took = ticks().wrapping_sub(before);
        if took > MAX_READING {
            return nanoseconds;
        }
        let reading = Reading { ticks: before.wrapping_add(took / 2), nanoseconds };
        let baseline = self.baseline.get().unwrap_or(reading);
        let passed = nanoseconds.saturating_sub(baseline.nanoseconds);
        self.baseline.set(Some(if passed < BASELINE_NANOSECONDS { baseline } else { reading }));
        if passed >= BASELINE_NANOSECONDS {
            let ticks = reading.ticks.saturating_sub(baseline.ticks);
            let rate = (u128::from(passed) << 32).checked_div(ticks.into()).unwrap_or(0) as u64;
            self.rate.set(rate);
            self.trusted_ticks.set((TRUSTED_NANOSECONDS << 32).checked_div(rate).unwrap_or(0));
        }
        self.last.set(reading);
        nanoseconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_to_the_system_clock() {
        let start = read(ClockId::Monotonic);
        while read(ClockId::Monotonic) < start + 5 * BASELINE_NANOSECONDS {
            let (before, ours, after) = (read(ClockId::Monotonic), now(), read(ClockId::Monotonic));
            assert!((before - TRUSTED_NANOSECONDS..after + TRUSTED_NANOSECONDS).contains(&ours));
        }
    }
}
