//! The copying or reducing of one step, once its addresses are known.

use super::narrowing;
use super::schedule::{BoundStep, Schedule};
use crate::Result;
use crate::kernel::{self, Source, StandardFloatMode};

#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub schedule: &'a Schedule,
    pub step: &'a BoundStep,
    /// Whether to write the first destination past the caches.
    pub streams: bool,
    /// `None` for a step that only copies.
    pub mode: Option<&'a StandardFloatMode>,
}

impl Work<'_> {
    /// Runs all of the step's stretches, given the addresses of the first.
    ///
    /// # Safety
    /// Every operand is valid for every stretch.
    #[inline(always)]
    pub unsafe fn run(self, sources: &mut [Source], destinations: &mut [*mut u8]) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe {
            if let (Some(narrowed), Some(reduction)) = (&self.step.narrowed, &self.schedule.reduction) {
                return narrowing::run((self.step, narrowed), reduction, sources, destinations);
            }
            self.run_stretch(sources, destinations, self.step.count)?;
            if self.step.further.is_empty() { Ok(()) } else { self.run_further(sources, destinations) }
        }
    }

    #[inline(always)]
    unsafe fn run_stretch(self, sources: &[Source], destinations: &[*mut u8], count: usize) -> Result<()> {
        let Self { schedule, step, streams, mode } = self;
        if let (Some(reduction), Some(mode)) = (&schedule.reduction, mode) {
            // SAFETY: by the caller's promise. Plans overlap operands only exactly, which the kernels allow.
            return unsafe { reduction.combine_in(mode, sources, destinations, step.result, count, streams) };
        }
        let copy = if step.receives || destinations.len() > 1 { kernel::fetch } else { kernel::copy };
        // SAFETY: as above.
        unsafe { copy(sources[0].data, destinations, count * schedule.width(step.result), streams) };
        Ok(())
    }

    #[inline(never)]
    unsafe fn run_further(self, sources: &mut [Source], destinations: &mut [*mut u8]) -> Result<()> {
        let operands = self.step.sources.iter().chain(&self.step.destinations);
        let first: Vec<_> = operands.map(|operand| operand.offset).collect();
        let mut previous = &first;
        for stretch in &self.step.further {
            let mut distances = stretch.offsets.iter().zip(previous).map(|(new, old)| new.wrapping_sub(*old));
            sources
                .iter_mut()
                .zip(&mut distances)
                .for_each(|(from, by)| from.data = from.data.wrapping_add(by));
            destinations.iter_mut().zip(distances).for_each(|(to, by)| *to = to.wrapping_add(by));
            // SAFETY: by the caller's promise.
            unsafe { self.run_stretch(sources, destinations, stretch.count) }?;
            previous = &stretch.offsets;
        }
        Ok(())
    }
}
