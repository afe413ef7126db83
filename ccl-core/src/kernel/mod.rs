//! Host kernels that reduce and copy. docs/arithmetic.md has the rules that they follow.
//!
//! `number` defines the arithmetic. Any reduction can run as a few simple loops over a block in the cache
//! (`staged`). Sums and averages of the common floats instead take one pass through registers (`fused`).

mod codec;
mod copy;
mod custom;
mod float_mode;
mod fused;
mod group;
mod isa;
mod memory;
mod number;
mod processor;
mod shape;
mod simd;
mod staged;
mod stages;
#[cfg(test)]
mod tests;

pub use codec::Codec;
pub use copy::{copy, copy_one, fetch, fetch_one};
pub use float_mode::StandardFloatMode;
pub use isa::{cpu_features, instruction_set};
pub use memory::{PREFETCH_BYTES, prefetch, prefetch_bulk, prefetch_for_writing};
pub use processor::Processor;

use crate::{CustomOp, DataType, Op, Result, error};
use fused::Fused;
use isa::Isa;
use stages::Stages;

/// Up to here a rank count is exact in `f32`, and no integer average overflows.
const MAX_RANKS: usize = 1 << 23;

/// How far a value has come in a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// One rank's untouched elements.
    Raw,
    /// Some ranks' elements combined, in the accumulator's type.
    Partial,
    /// The result, in the element's type.
    Final,
}

/// One operand of [`Reduction::combine`].
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub data: *const u8,
    /// [`Form::Raw`] or [`Form::Partial`].
    pub form: Form,
}

/// An operator on a type, with its kernels chosen for this CPU.
#[derive(Clone, Debug)]
pub struct Reduction {
    element_width: usize,
    partial_width: usize,
    scales_input: bool,
    method: Method,
}

#[derive(Clone, Debug)]
enum Method {
    Fused(Fused),
    Staged(Stages),
    Custom(CustomOp),
}

/// The arguments of one [`Reduction::combine`].
#[derive(Clone, Copy)]
struct Operands<'a> {
    sources: &'a [Source],
    destinations: &'a [*mut u8],
    result: Form,
    count: usize,
    stream_first: bool,
}

impl Reduction {
    /// Checks that `op` applies to `dtype`. An average divides by `ranks`.
    pub fn new(dtype: DataType, op: &Op, ranks: usize) -> Result<Self> {
        Self::with_isa(Isa::best(), dtype, op, ranks)
    }

    fn with_isa(isa: Isa, dtype: DataType, op: &Op, ranks: usize) -> Result<Self> {
        let element_width = dtype.size();
        if let Op::Custom(custom) = op {
            custom::check(custom, dtype)?;
            let method = Method::Custom(custom.clone());
            return Ok(Self { element_width, partial_width: element_width, scales_input: false, method });
        }
        if matches!(op, Op::Avg) && !(1..=MAX_RANKS).contains(&ranks) {
            return Err(error!(InvalidArgument, "op: avg takes 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        let stages = Stages::new(isa, dtype, op, ranks)?;
        let partial_width = stages.width;
        let fused = Fused::new(isa, dtype, op, ranks, stages.constant);
        let method = fused.map_or(Method::Staged(stages), Method::Fused);
        Ok(Self { element_width, partial_width, scales_input: matches!(op, Op::PreMulSum(_)), method })
    }

    /// Bytes of one element in that form.
    #[inline]
    pub fn width(&self, form: Form) -> usize {
        if form == Form::Partial { self.partial_width } else { self.element_width }
    }

    /// Whether raw sources are multiplied by this rank's factor, so that no other rank may take them raw.
    #[inline]
    pub fn scales_input(&self) -> bool {
        self.scales_input
    }

    /// Reduces `count` elements of `sources` from the left, and writes them as `result` to each destination.
    ///
    /// `stream_first` writes the first destination past the caches. Only a custom operator can fail.
    ///
    /// # Safety
    /// There is at least one source and one destination, each valid for `count` elements of its form.
    /// A destination may be exactly a source of the same width; nothing else overlaps a destination.
    #[inline]
    pub unsafe fn combine(
        &self,
        sources: &[Source],
        destinations: &[*mut u8],
        result: Form,
        count: usize,
        stream_first: bool,
    ) -> Result<()> {
        let mode = StandardFloatMode::enter();
        // SAFETY: the caller vouches for the operands.
        unsafe { self.combine_in(&mode, sources, destinations, result, count, stream_first) }
    }

    /// [`combine`](Self::combine) for a caller that entered the mode earlier, such as while waiting for a peer.
    /// Reading the mode is most of the cost of a tiny reduction.
    ///
    /// # Safety
    /// As for [`combine`](Self::combine).
    #[inline(always)]
    pub unsafe fn combine_in(
        &self,
        _mode: &StandardFloatMode,
        sources: &[Source],
        destinations: &[*mut u8],
        result: Form,
        count: usize,
        stream_first: bool,
    ) -> Result<()> {
        debug_assert!(!sources.is_empty() && !destinations.is_empty() && result != Form::Raw);
        let operands = Operands { sources, destinations, result, count, stream_first };
        // SAFETY: the caller vouches for the operands.
        unsafe {
            match &self.method {
                Method::Fused(fused) => fused.combine(operands),
                Method::Staged(stages) => staged::combine(self, stages, &{ operands }),
                Method::Custom(op) => custom::combine(self, op, &{ operands })?,
            }
        }
        if stream_first {
            memory::finish_streaming();
        }
        Ok(())
    }

    /// [`combine_in`](Self::combine_in) for two raw sources and one final destination, with no list of operands.
    ///
    /// # Safety
    /// As for [`combine`](Self::combine).
    #[inline(always)]
    pub unsafe fn combine_pair(
        &self,
        mode: &StandardFloatMode,
        left: *const u8,
        right: *const u8,
        destination: *mut u8,
        count: usize,
    ) -> Result<()> {
        if let (Method::Fused(fused), false) = (&self.method, self.scales_input) {
            // SAFETY: the caller vouches for the operands.
            unsafe { fused.combine_pair(left, right, destination, count) };
            return Ok(());
        }
        let sources = [left, right].map(|data| Source { data, form: Form::Raw });
        // SAFETY: as above.
        unsafe { self.combine_in(mode, &sources, &[destination], Form::Final, count, false) }
    }
}
