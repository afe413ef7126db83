//! The copying or reducing of one step, once its addresses are known.

use super::schedule::{BoundStep, Schedule};
use crate::Result;
use crate::kernel::{self, Source, StandardFloatMode};

/// Runs all of a step's stretches, given the addresses of the first. `mode` is `None` for a step that only copies.
///
/// # Safety
/// Every operand is valid for every stretch.
#[inline(always)]
pub(super) unsafe fn run(
    schedule: &Schedule,
    step: &BoundStep,
    sources: &mut [Source],
    destinations: &mut [*mut u8],
    mode: Option<&StandardFloatMode>,
) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        run_stretch(schedule, step, sources, destinations, step.count, mode)?;
        if step.further.is_empty() {
            Ok(())
        } else {
            run_further(schedule, step, sources, destinations, mode)
        }
    }
}

#[inline(always)]
unsafe fn run_stretch(
    schedule: &Schedule,
    step: &BoundStep,
    sources: &[Source],
    destinations: &[*mut u8],
    count: usize,
    mode: Option<&StandardFloatMode>,
) -> Result<()> {
    if let (Some(reduction), Some(mode)) = (&schedule.reduction, mode) {
        // SAFETY: by the caller's promise. Plans overlap operands only exactly, which the kernels allow.
        return unsafe {
            reduction.combine_in(mode, sources, destinations, step.result, count, step.streams)
        };
    }
    let copy = if step.receives || destinations.len() > 1 { kernel::fetch } else { kernel::copy };
    // SAFETY: as above.
    unsafe { copy(sources[0].data, destinations, count * schedule.width(step.result), step.streams) };
    Ok(())
}

#[inline(never)]
unsafe fn run_further(
    schedule: &Schedule,
    step: &BoundStep,
    sources: &mut [Source],
    destinations: &mut [*mut u8],
    mode: Option<&StandardFloatMode>,
) -> Result<()> {
    let first: Vec<_> = step.sources.iter().chain(&step.destinations).map(|operand| operand.offset).collect();
    let mut previous = &first;
    for stretch in &step.further {
        let mut distances = stretch.offsets.iter().zip(previous).map(|(new, old)| new.wrapping_sub(*old));
        sources.iter_mut().zip(&mut distances).for_each(|(from, by)| from.data = from.data.wrapping_add(by));
        destinations.iter_mut().zip(distances).for_each(|(to, by)| *to = to.wrapping_add(by));
        // SAFETY: by the caller's promise.
        unsafe { run_stretch(schedule, step, sources, destinations, stretch.count, mode) }?;
        previous = &stretch.offsets;
    }
    Ok(())
}
