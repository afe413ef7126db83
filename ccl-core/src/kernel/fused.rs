//! Sums and averages of `f32`, `f64`, `f16` and `bf16`, in one pass through registers.
//!
//! One body serves every instruction set, format and number of operands.

use super::{
    Form, Operands,
    group::{Group, Scalars, Twice, Vectors},
    isa::Isa,
    memory::{CACHE_LINE, PREFETCH_BYTES, load},
    number::Format,
    processor::Processor,
    shape::{Many, Pair, Shape},
    simd,
    stages::Constant,
};
use crate::{DataType, Op};
use half::{bf16, f16};

/// A reduction's kernels, with what they do besides adding.
#[derive(Clone, Debug)]
pub(super) struct Fused {
    kernels: Kernels,
    scaling: Scaling,
    constant: Constant,
    /// Whether to take the destinations' lines ahead of the stores.
    claims: bool,
}

#[derive(Clone, Debug)]
struct Kernels {
    /// Takes two raw sources, two final destinations (which may be one) and the count, all in registers.
    pair: unsafe fn(&Fused, *const u8, *const u8, *mut u8, *mut u8, usize),
    any: unsafe fn(&Fused, &Operands),
}

/// What is done with the constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scaling {
    None,
    MultiplyRaw,
    MultiplyFinal,
    DivideFinal,
}

impl Fused {
    /// `constant` is the factor or the rank count, in the accumulator's type.
    pub(super) fn new(isa: Isa, dtype: DataType, op: &Op, ranks: usize, constant: Constant) -> Option<Self> {
        let kernels = match dtype {
            DataType::F32 => kernels::<f32>(isa),
            DataType::F64 => kernels::<f64>(isa),
            DataType::F16 => kernels::<f16>(isa),
            DataType::BF16 => kernels::<bf16>(isa),
            _ => None,
        }?;
        let (scaling, constant) = match op {
            Op::Sum => (Scaling::None, constant),
            Op::PreMulSum(_) => (Scaling::MultiplyRaw, constant),
            // This reciprocal is exact, so the product has the bits of the quotient.
            Op::Avg if ranks.is_power_of_two() => {
                let reciprocal = 1.0 / ranks as f64;
                let is_double = dtype == DataType::F64;
                let bits = if is_double {
                    bytemuck::cast([reciprocal; 2])
                } else {
                    bytemuck::cast([reciprocal as f32; 4])
                };
                (Scaling::MultiplyFinal, bits)
            }
            Op::Avg => (Scaling::DivideFinal, constant),
            _ => return None,
        };
        Some(Self { kernels, scaling, constant, claims: Processor::here().gains_by_claiming() })
    }

    /// # Safety
    /// As for [`Reduction::combine`](super::Reduction::combine).
    #[inline(always)]
    pub(super) unsafe fn combine(&self, operands: Operands) {
        // SAFETY: the kernels are for this CPU, and the caller vouches for the operands.
        unsafe {
            match (operands.sources, operands.destinations) {
                ([left, right], &[first @ second] | &[first, second])
                    if self.is_plain(&operands) && !operands.stream_first =>
                {
                    (self.kernels.pair)(self, left.data, right.data, first, second, operands.count)
                }
                _ => (self.kernels.any)(self, &{ operands }),
            }
        }
    }

    /// # Safety
    /// As for [`Reduction::combine_pair`](super::Reduction::combine_pair), and raw sources are not scaled.
    #[inline(always)]
    pub(super) unsafe fn combine_pair(&self, left: *const u8, right: *const u8, to: *mut u8, count: usize) {
        // SAFETY: the kernels are for this CPU, and the caller vouches for the operands.
        unsafe { (self.kernels.pair)(self, left, right, to, to, count) }
    }

    /// Whether raw sources go unscaled into a final result, as in most calls within a host.
    #[inline(always)]
    fn is_plain(&self, operands: &Operands) -> bool {
        operands.result == Form::Final
            && self.scaling != Scaling::MultiplyRaw
            && operands.sources.iter().all(|source| source.form == Form::Raw)
    }
}

/// Defines `kernels`, which compiles the bodies below for each instruction set of an architecture.
macro_rules! instruction_sets {
    ($($isa:ident: $vector:ty, $features:literal;)*) => {
        fn kernels<F: Format>(isa: Isa) -> Option<Kernels>
        where
            $(Vectors<$vector>: Group<F>,)*
        {
            $(if isa == Isa::$isa {
                #[target_feature(enable = $features)]
                unsafe fn pair<F: Format, G: Group<F>>(
                    fused: &Fused, left: *const u8, right: *const u8, first: *mut u8, second: *mut u8, count: usize,
                ) {
                    // SAFETY: the caller vouches for the CPU and the operands.
                    unsafe {
                        if count >= G::ELEMENTS {
                            return long_pair::<F, G>(fused, left, right, first, second, count);
                        }
                        reduce_scalars::<F>(fused, Pair { left, right, first, second }, 0, count)
                    }
                }
                /// Apart, so that a short sum does not save the registers that this needs.
                #[target_feature(enable = $features)]
                #[inline(never)]
                unsafe fn long_pair<F: Format, G: Group<F>>(
                    fused: &Fused, left: *const u8, right: *const u8, first: *mut u8, second: *mut u8, count: usize,
                ) {
                    // SAFETY: the caller vouches for the CPU and the operands.
                    unsafe { sum_pair::<F, G>(fused, Pair { left, right, first, second }, count) }
                }
                #[target_feature(enable = $features)]
                unsafe fn any<F: Format, G: Group<F>>(fused: &Fused, operands: &Operands) {
                    // SAFETY: the caller vouches for the CPU and the operands.
                    unsafe { sum_any::<F, G>(fused, operands) }
                }
                return Some(Kernels { pair: pair::<F, Vectors<$vector>>, any: any::<F, Vectors<$vector>> });
            })*
            None
        }
    };
}

#[cfg(target_arch = "x86_64")]
instruction_sets! {
    Avx512: simd::x86::Avx512, "avx512f,avx512bw,avx512dq,avx512vl";
    Avx2: simd::x86::Avx2, "avx2,f16c";
}

#[cfg(target_arch = "aarch64")]
instruction_sets! {
    Neon: simd::neon::Neon, "neon";
}

#[inline(always)]
unsafe fn sum_pair<F: Format, G: Group<F>>(fused: &Fused, pair: Pair, count: usize) {
    // SAFETY: the caller vouches for the CPU and the operands.
    unsafe {
        let done = reduce_groups::<F, Twice<Twice<G>>>(fused, pair, 0, count);
        let done = reduce_groups::<F, G>(fused, pair, done, count);
        reduce_scalars::<F>(fused, pair, done, count);
    }
}

#[inline(always)]
unsafe fn sum_any<F: Format, G: Group<F>>(fused: &Fused, operands: &Operands) {
    let count = operands.count;
    let mut mixed = Many::<false> { operands: *operands, stream: false };
    let mut done = 0;
    // SAFETY: the caller vouches for the CPU and the operands, and streams start on a cache line.
    unsafe {
        if count >= G::ELEMENTS {
            if operands.stream_first {
                let is_final = operands.result == Form::Final;
                let width = if is_final { size_of::<F>() } else { size_of::<F::Wide>() };
                let gap = operands.destinations[0].addr().wrapping_neg() % CACHE_LINE;
                mixed.stream = gap.is_multiple_of(width);
                done = count.min(gap / width);
                sum_ends::<F>(fused, operands, 0, done);
            }
            done = if fused.is_plain(operands) {
                let plain = Many::<true> { operands: *operands, stream: mixed.stream };
                reduce_groups::<F, Twice<Twice<G>>>(fused, plain, done, count)
            } else {
                reduce_groups::<F, Twice<G>>(fused, mixed, done, count)
            };
            done = reduce_groups::<F, G>(fused, mixed, done, count);
        }
        if done < count {
            sum_ends::<F>(fused, operands, done, count);
        }
    }
}

/// Does the few elements in `start..end` that fill no vector. All instruction sets share it.
#[inline(never)]
unsafe fn sum_ends<F: Format>(fused: &Fused, operands: &Operands, start: usize, end: usize) {
    // SAFETY: the caller vouches for the operands.
    unsafe { reduce_scalars::<F>(fused, Many::<false> { operands: *operands, stream: false }, start, end) }
}

#[inline(always)]
unsafe fn reduce_scalars<F: Format>(fused: &Fused, shape: impl Shape, start: usize, end: usize) {
    // SAFETY: the caller vouches for the operands.
    unsafe {
        let mut done = reduce_groups::<F, Scalars<F::Wide, 4>>(fused, shape, start, end);
        if end.wrapping_sub(done) >= 2 {
            step::<F, Scalars<F::Wide, 2>>(fused, shape, done);
            done = done.wrapping_add(2);
        }
        if done < end {
            step::<F, Scalars<F::Wide, 1>>(fused, shape, done);
        }
    }
}

/// Does as many whole groups as fit in `start..end`, and says where it stopped.
#[inline(always)]
unsafe fn reduce_groups<F: Format, G: Group<F>>(
    fused: &Fused,
    shape: impl Shape,
    start: usize,
    end: usize,
) -> usize {
    let mut index = start;
    while end.wrapping_sub(index) >= G::ELEMENTS {
        let (group_bytes, mut line) = (const { G::ELEMENTS * size_of::<F>() }, 0);
        while line + CACHE_LINE <= group_bytes
            && end.wrapping_sub(index) > const { PREFETCH_BYTES / size_of::<F>() }
        {
            let offset = index.wrapping_mul(size_of::<F>()).wrapping_add(PREFETCH_BYTES + line);
            if fused.claims {
                shape.claim(offset);
            }
            shape.prefetch(offset);
            line += CACHE_LINE;
        }
        // SAFETY: the group at `index` ends within every operand.
        unsafe { step::<F, G>(fused, shape, index) };
        index = index.wrapping_add(G::ELEMENTS);
    }
    index
}

/// Does the group that starts at element `index`. It reads every source before it writes.
#[inline(always)]
unsafe fn step<F: Format, G: Group<F>>(fused: &Fused, shape: impl Shape, index: usize) {
    // SAFETY: the caller vouches for the CPU and for that group.
    unsafe {
        let constant = load::<F::Wide>(fused.constant.as_ptr(), 0);
        let factor = if fused.scaling == Scaling::MultiplyRaw { Some(constant) } else { None };
        let mut total = shape.sum::<F, G>(index, factor);
        if !shape.is_final() {
            return shape.write(total.into_partial(), index.wrapping_mul(size_of::<F::Wide>()));
        }
        if fused.scaling == Scaling::MultiplyFinal {
            total = total.multiply(constant);
        } else if fused.scaling == Scaling::DivideFinal {
            rarely();
            total = total.divide(constant);
        }
        if total.has_nan() {
            rarely();
            total = total.fix_nan();
        }
        shape.write(total.into_final(), index.wrapping_mul(size_of::<F>()));
    }
}

/// Moves the branch that calls it out of the straight path.
#[cold]
#[inline(always)]
fn rarely() {}
