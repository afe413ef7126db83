//! Sums and averages of `f32`, `f64`, `f16` and `bf16`, in one pass through registers.
//!
//! One body serves every instruction set, format and number of operands.

use super::{
    Form, Operands, Source,
    group::{Group, Output, Scalars, Twice, Vectors},
    isa::Isa,
    memory::{CACHE_LINE, load},
    number::Format,
    simd,
    stages::Constant,
};
use crate::{DataType, Op};
use half::{bf16, f16};

type Kernel = unsafe fn(&Fused, &Operands);

/// A kernel, with what it does besides adding.
#[derive(Clone, Debug)]
pub(super) struct Fused {
    kernel: Kernel,
    scaling: Scaling,
    constant: Constant,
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
        let kernel = match dtype {
            DataType::F32 => kernel::<f32>(isa),
            DataType::F64 => kernel::<f64>(isa),
            DataType::F16 => kernel::<f16>(isa),
            DataType::BF16 => kernel::<bf16>(isa),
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
        Some(Self { kernel, scaling, constant })
    }

    /// # Safety
    /// As for [`Reduction::combine`](super::Reduction::combine).
    #[inline(always)]
    pub(super) unsafe fn combine(&self, operands: &Operands) {
        // SAFETY: the kernel is for this CPU, and the caller vouches for the operands.
        unsafe { (self.kernel)(self, operands) }
    }
}

#[cfg(target_arch = "x86_64")]
fn kernel<F: Format>(isa: Isa) -> Option<Kernel>
where
    Vectors<simd::x86::Avx2>: Group<F>,
    Vectors<simd::x86::Avx512>: Group<F>,
{
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn avx2<F: Format, G: Group<F>>(fused: &Fused, operands: &Operands) {
        // SAFETY: the caller vouches for the CPU and the operands.
        unsafe { sum::<F, G>(fused, operands) }
    }
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512<F: Format, G: Group<F>>(fused: &Fused, operands: &Operands) {
        // SAFETY: the caller vouches for the CPU and the operands.
        unsafe { sum::<F, G>(fused, operands) }
    }
    match isa {
        Isa::Avx512 => Some(avx512::<F, Vectors<simd::x86::Avx512>>),
        Isa::Avx2 => Some(avx2::<F, Vectors<simd::x86::Avx2>>),
        _ => None,
    }
}

#[cfg(target_arch = "aarch64")]
fn kernel<F: Format>(isa: Isa) -> Option<Kernel>
where
    Vectors<simd::neon::Neon>: Group<F>,
{
    (isa == Isa::Neon).then_some(sum::<F, Vectors<simd::neon::Neon>>)
}

/// Covers the elements with groups of falling size.
#[inline(always)]
unsafe fn sum<F: Format, G: Group<F>>(fused: &Fused, operands: &Operands) {
    let count = operands.count;
    let mut done = 0;
    // SAFETY: the caller vouches for the CPU and the operands, and streams start on a cache line.
    unsafe {
        if count >= G::ELEMENTS {
            let mut stream = false;
            if operands.stream_first {
                let width =
                    if operands.result == Form::Final { size_of::<F>() } else { size_of::<F::Wide>() };
                let gap = operands.destinations[0].addr().wrapping_neg() % CACHE_LINE;
                stream = gap.is_multiple_of(width);
                done = ends::<F>(fused, operands, 0, count.min(gap / width));
            }
            done = sweep::<F, Twice<Twice<G>>>(fused, operands, done, count, stream);
            done = sweep::<F, G>(fused, operands, done, count, stream);
        }
        if done < count {
            ends::<F>(fused, operands, done, count);
        }
    }
}

/// Does the few elements in `start..end` that fill no vector. All instruction sets share it.
#[inline(never)]
unsafe fn ends<F: Format>(fused: &Fused, operands: &Operands, start: usize, end: usize) -> usize {
    // SAFETY: the caller vouches for the operands.
    unsafe {
        let done = sweep::<F, Scalars<F::Wide, 4>>(fused, operands, start, end, false);
        let done = sweep::<F, Scalars<F::Wide, 2>>(fused, operands, done, end, false);
        sweep::<F, Scalars<F::Wide, 1>>(fused, operands, done, end, false)
    }
}

/// Does as many whole groups as fit in `start..end`, and says where it stopped.
#[inline(always)]
unsafe fn sweep<F: Format, G: Group<F>>(
    fused: &Fused,
    operands: &Operands,
    start: usize,
    end: usize,
    stream: bool,
) -> usize {
    let &Operands { sources, destinations, result, .. } = operands;
    let mut index = start;
    // SAFETY: there is a source, and the group at `index` ends within every operand.
    unsafe {
        let (first, others) = sources.split_first().unwrap_unchecked();
        let (scaling, constant) = (fused.scaling, load::<F::Wide>(fused.constant.as_ptr(), 0));
        while end.wrapping_sub(index) >= G::ELEMENTS {
            let mut total = read::<F, G>(first, index, scaling, constant);
            for source in others {
                total = total.add(read::<F, G>(source, index, scaling, constant));
            }
            if result == Form::Final {
                match scaling {
                    Scaling::MultiplyFinal => total = total.multiply(constant),
                    Scaling::DivideFinal => total = total.divide(constant),
                    _ => {}
                }
                if total.has_nan() {
                    total = total.fix_nan();
                }
                write(total.into_final(), destinations, index.wrapping_mul(size_of::<F>()), stream);
            } else {
                write(total.into_partial(), destinations, index.wrapping_mul(size_of::<F::Wide>()), stream);
            }
            index = index.wrapping_add(G::ELEMENTS);
        }
    }
    index
}

#[inline(always)]
unsafe fn read<F: Format, G: Group<F>>(
    source: &Source,
    index: usize,
    scaling: Scaling,
    constant: F::Wide,
) -> G {
    // SAFETY: the caller vouches for the group at `index`.
    unsafe {
        if source.form == Form::Partial {
            return G::load_partial(source.data.wrapping_add(index.wrapping_mul(size_of::<F::Wide>())));
        }
        let raw = G::load_raw(source.data.wrapping_add(index.wrapping_mul(size_of::<F>())));
        if scaling == Scaling::MultiplyRaw { raw.multiply(constant) } else { raw }
    }
}

#[inline(always)]
unsafe fn write(output: impl Output, destinations: &[*mut u8], offset: usize, stream: bool) {
    // SAFETY: there is a destination, and the caller vouches for `offset` in each.
    unsafe {
        let (first, others) = destinations.split_first().unwrap_unchecked();
        if stream {
            output.stream(first.wrapping_add(offset))
        } else {
            output.store(first.wrapping_add(offset))
        }
        for destination in others {
            output.store(destination.wrapping_add(offset));
        }
    }
}
