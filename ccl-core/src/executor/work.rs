//! The copying or reducing of one stretch, once its addresses are known.

use super::schedule::{BoundStep, Schedule};
use crate::Result;
use crate::kernel::{self, Source, StandardFloatMode};
use std::ops::Range;

/// A worker's least share. Below it, meeting costs more than the work.
const MIN_SHARE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub schedule: &'a Schedule,
    pub(super) step: &'a BoundStep,
    pub sources: &'a [Source],
    pub destinations: &'a [*mut u8],
    pub count: usize,
}

impl Work<'_> {
    /// `mode` is that of this thread, if it has been entered.
    ///
    /// # Safety
    /// Every operand is valid for `count` elements of its form.
    #[inline(always)]
    pub unsafe fn run(&self, mode: Option<&StandardFloatMode>) -> Result<()> {
        let Self { schedule, step, sources, destinations, count } = *self;
        // SAFETY: by the caller's promise. Plans overlap operands only exactly, which the kernels allow.
        unsafe {
            match (&schedule.reduction, mode) {
                (Some(reduction), Some(mode)) => {
                    reduction.combine_in(mode, sources, destinations, step.result, count, step.streams)
                }
                (Some(_), None) if !step.is_copy => self.run_in_standard_mode(),
                _ => {
                    let copy =
                        if step.receives || destinations.len() > 1 { kernel::fetch } else { kernel::copy };
                    copy(sources[0].data, destinations, count * schedule.width(step.result), step.streams);
                    Ok(())
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn run_in_standard_mode(&self) -> Result<()> {
        // SAFETY: as for `run`.
        unsafe { self.run(Some(&StandardFloatMode::enter())) }
    }

    /// How many workers it could keep busy.
    #[inline]
    pub fn shares(&self) -> usize {
        self.count * self.schedule.chunking.width * self.sources.len() / MIN_SHARE_BYTES
    }

    #[inline]
    pub fn is_worth_sharing(&self) -> bool {
        self.shares() > 1
    }

    /// Runs some of the elements, with their addresses in the two buffers given.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_part(
        &self,
        part: Range<usize>,
        sources: &mut Vec<Source>,
        destinations: &mut Vec<*mut u8>,
    ) -> Result<()> {
        let skipped = |form| part.start * self.schedule.width(form);
        sources.clear();
        sources.extend(
            self.sources
                .iter()
                .map(|from| Source { data: from.data.wrapping_add(skipped(from.form)), ..*from }),
        );
        destinations.clear();
        destinations.extend(self.destinations.iter().map(|to| to.wrapping_add(skipped(self.step.result))));
        // SAFETY: the part lies within the whole.
        unsafe { Work { sources, destinations, count: part.len(), ..*self }.run(None) }
    }
}

/// Runs a step's stretches after the first, whose addresses are given.
///
/// # Safety
/// As for [`Work::run`], for every stretch.
#[inline(never)]
pub(super) unsafe fn run_further(
    schedule: &Schedule,
    step: &BoundStep,
    sources: &mut [Source],
    destinations: &mut [*mut u8],
) -> Result<()> {
    let mut offsets: Vec<_> =
        step.sources.iter().chain(&step.destinations).map(|operand| operand.offset).collect();
    for stretch in &step.further {
        let mut moves = offsets
            .iter_mut()
            .zip(&stretch.offsets)
            .map(|(old, &new)| new.wrapping_sub(std::mem::replace(old, new)));
        sources.iter_mut().zip(&mut moves).for_each(|(from, by)| from.data = from.data.wrapping_add(by));
        destinations.iter_mut().zip(moves).for_each(|(to, by)| *to = to.wrapping_add(by));
        // SAFETY: by the caller's promise.
        unsafe { Work { schedule, step, sources, destinations, count: stretch.count }.run(None) }?;
    }
    Ok(())
}
