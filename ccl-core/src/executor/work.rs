//! The copying or folding of one stretch, once its addresses are known.

use super::program::{BoundStep, Program};
use crate::Result;
use crate::kernel::{self, Source};
use std::ops::Range;

/// A worker's least share. Below it, meeting costs more than the work.
const LEAST_SHARE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub program: &'a Program,
    pub(super) step: &'a BoundStep,
    pub sources: &'a [Source],
    pub destinations: &'a [*mut u8],
    pub count: usize,
}

impl Work<'_> {
    /// # Safety
    /// Every operand is valid for `count` elements of its form.
    #[inline(always)]
    pub unsafe fn run(&self) -> Result<()> {
        let Self { program, step, sources, destinations, count } = *self;
        // SAFETY: by the caller's promise. Plans overlap operands only exactly, which the kernels allow.
        unsafe {
            match &program.reduction {
                Some(reduction) if !step.is_copy => {
                    reduction.combine(sources, destinations, step.result, count, step.streams)
                }
                _ => {
                    kernel::copy(
                        sources[0].data,
                        destinations,
                        count * program.width(step.result),
                        step.streams,
                    );
                    Ok(())
                }
            }
        }
    }

    /// How many workers it could keep busy.
    #[inline]
    pub fn shares(&self) -> usize {
        self.count * self.program.tiling.width * self.sources.len() / LEAST_SHARE_BYTES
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
        let skipped = |form| part.start * self.program.width(form);
        sources.clear();
        sources.extend(
            self.sources
                .iter()
                .map(|from| Source { data: from.data.wrapping_add(skipped(from.form)), ..*from }),
        );
        destinations.clear();
        destinations.extend(self.destinations.iter().map(|to| to.wrapping_add(skipped(self.step.result))));
        // SAFETY: the part lies within the whole.
        unsafe { Work { sources, destinations, count: part.len(), ..*self }.run() }
    }
}
