//! The simple loops of which every built-in reduction is made, and which of them each one takes.
//!
//! Each loop is written once, and the compiler vectorises it for each instruction set.

use super::{
    float_mode::StandardFloatMode,
    isa::Isa,
    memory::{load, store},
    number::{Accumulator, Format},
};
use crate::{DataType, F8E4M3, F8E5M2, Op, Result, error};
use half::{bf16, f16};
use std::hint::black_box;

/// A loop over `count` elements of `output`, and of `input` unless that is a single constant.
pub(super) type Stage = unsafe fn(output: *mut u8, input: *const u8, count: usize);

/// Room for one value of any accumulator.
pub(super) type Constant = [u8; 16];

/// A reduction, as the steps that an element takes.
#[derive(Clone, Debug)]
pub(super) struct Stages {
    /// Bytes in the accumulator.
    pub width: usize,
    pub widen: Option<Stage>,
    pub scale: Option<Stage>,
    pub reduce: Stage,
    pub divide: Option<Stage>,
    pub narrow: Option<Stage>,
    /// The input of `scale` or `divide`.
    pub constant: Constant,
}

impl Stages {
    pub(super) fn new(isa: Isa, dtype: DataType, op: &Op, ranks: usize) -> Result<Self> {
        if let Op::PreMulSum(factor) = op
            && !dtype.is_float()
            && factor.fract() != 0.0
        {
            return Err(error!(InvalidArgument, "op: {op} of {dtype} needs a whole factor, not {factor}"));
        }
        let stages = match dtype {
            DataType::I8 => integer::<i8, u8>(isa, op, ranks),
            DataType::U8 => integer::<u8, u8>(isa, op, ranks),
            DataType::I16 => integer::<i16, u16>(isa, op, ranks),
            DataType::U16 => integer::<u16, u16>(isa, op, ranks),
            DataType::I32 => integer::<i32, u32>(isa, op, ranks),
            DataType::U32 => integer::<u32, u32>(isa, op, ranks),
            DataType::I64 => integer::<i64, u64>(isa, op, ranks),
            DataType::U64 => integer::<u64, u64>(isa, op, ranks),
            DataType::F16 => float::<f16>(isa, op, ranks),
            DataType::BF16 => float::<bf16>(isa, op, ranks),
            DataType::F32 => float::<f32>(isa, op, ranks),
            DataType::F64 => float::<f64>(isa, op, ranks),
            DataType::F8E4M3 => float::<F8E4M3>(isa, op, ranks),
            DataType::F8E5M2 => float::<F8E5M2>(isa, op, ranks),
            DataType::Opaque(_) => {
                return Err(error!(InvalidArgument, "op: {dtype} needs a custom operator, not {op}"));
            }
        };
        stages.ok_or_else(|| error!(InvalidArgument, "op: {op} is for integers, not {dtype}"))
    }

    fn reducing<T>(reduce: Stage) -> Self {
        let width = size_of::<T>();
        Self { width, widen: None, scale: None, reduce, divide: None, narrow: None, constant: [0; 16] }
    }

    fn with_constant<T: Accumulator>(mut self, value: T) -> Self {
        self.constant[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        self
    }

    fn converting<F: Format>(self, isa: Isa) -> Self {
        let widen = (size_of::<F>() < self.width).then(|| widen::<F>(isa));
        Self { widen, narrow: Some(narrow::<F>(isa)), ..self }
    }
}

/// `Bits` is the unsigned type of the same size, whose loops serve wherever the sign does not matter.
fn integer<T, Bits>(isa: Isa, op: &Op, ranks: usize) -> Option<Stages>
where
    T: Accumulator + Format,
    Bits: Accumulator + Bitwise,
{
    Some(match op {
        Op::Avg => average::<T::Wide>(isa, ranks).converting::<T>(isa),
        Op::Min | Op::Max => extreme::<T>(isa, op),
        Op::BitAnd => Stages::reducing::<T>(and::<Bits>(isa)),
        Op::BitOr => Stages::reducing::<T>(or::<Bits>(isa)),
        Op::BitXor => Stages::reducing::<T>(xor::<Bits>(isa)),
        _ => sum_or_product::<Bits>(isa, op)?,
    })
}

fn float<F: Format>(isa: Isa, op: &Op, ranks: usize) -> Option<Stages> {
    let stages = match op {
        Op::Avg => average::<F::Wide>(isa, ranks),
        Op::Min | Op::Max => extreme::<F::Wide>(isa, op),
        _ => sum_or_product::<F::Wide>(isa, op)?,
    };
    Some(stages.converting::<F>(isa))
}

fn average<T: Accumulator>(isa: Isa, ranks: usize) -> Stages {
    let sum = Stages::reducing::<T>(add::<T>(isa));
    Stages { divide: Some(divide::<T>(isa)), ..sum }.with_constant(T::from_ranks(ranks))
}

fn extreme<T: Accumulator>(isa: Isa, op: &Op) -> Stages {
    Stages::reducing::<T>(if matches!(op, Op::Min) { least::<T>(isa) } else { greatest::<T>(isa) })
}

fn sum_or_product<T: Accumulator>(isa: Isa, op: &Op) -> Option<Stages> {
    let sum = Stages::reducing::<T>(add::<T>(isa));
    match *op {
        Op::Sum => Some(sum),
        Op::Prod => Some(Stages::reducing::<T>(multiply::<T>(isa))),
        Op::PreMulSum(factor) => {
            let _mode = StandardFloatMode::enter();
            // The compiler must not move the rounding out from under the mode.
            let factor = black_box(T::from_factor(black_box(factor)));
            Some(Stages { scale: Some(scale::<T>(isa)), ..sum }.with_constant(factor))
        }
        _ => None,
    }
}

trait Bitwise:
    Copy + std::ops::BitAnd<Output = Self> + std::ops::BitOr<Output = Self> + std::ops::BitXor<Output = Self>
{
}

impl Bitwise for u8 {}
impl Bitwise for u16 {}
impl Bitwise for u32 {}
impl Bitwise for u64 {}

/// Defines functions that give a [`Stage`] compiled for an instruction set, from the loop that it runs.
macro_rules! stages {
    ($($name:ident<$type:ident: $bound:ident> = $each:ident($function:expr);)*) => {$(
        fn $name<$type: $bound>(isa: Isa) -> Stage {
            stages!(@version baseline, $type: $bound, $each($function));
            #[cfg(target_arch = "x86_64")]
            stages!(@version #[target_feature(enable = "avx2")] avx2, $type: $bound, $each($function));
            #[cfg(target_arch = "x86_64")]
            stages!(@version #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
                avx512, $type: $bound, $each($function));
            match isa {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => avx512::<$type>,
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => avx2::<$type>,
                // NEON is part of the baseline of its architecture.
                _ => baseline::<$type>,
            }
        }
    )*};
    (@version $(#[$features:meta])? $name:ident, $type:ident: $bound:ident, $each:ident($function:expr)) => {
        $(#[$features])?
        unsafe fn $name<$type: $bound>(output: *mut u8, input: *const u8, count: usize) {
            // SAFETY: the caller of a stage vouches for its buffers.
            unsafe { $each(output, input, count, $function) }
        }
    };
}

pub(super) use stages;

stages! {
    widen<F: Format> = convert_each(F::widen);
    narrow<F: Format> = convert_each(F::narrow);
    scale<T: Accumulator> = apply_constant(T::times);
    divide<T: Accumulator> = apply_constant(T::over);
    add<T: Accumulator> = reduce_each(T::plus);
    multiply<T: Accumulator> = reduce_each(T::times);
    least<T: Accumulator> = reduce_each(T::least);
    greatest<T: Accumulator> = reduce_each(T::greatest);
    and<T: Bitwise> = reduce_each(T::bitand);
    or<T: Bitwise> = reduce_each(T::bitor);
    xor<T: Bitwise> = reduce_each(T::bitxor);
}

#[inline(always)]
pub(super) unsafe fn convert_each<A: Copy, B: Copy>(
    output: *mut u8,
    input: *const u8,
    count: usize,
    f: impl Fn(A) -> B,
) {
    for index in 0..count {
        let (from, to) = (index.wrapping_mul(size_of::<A>()), index.wrapping_mul(size_of::<B>()));
        // SAFETY: both buffers hold `count` elements.
        unsafe { store(output, to, f(load(input, from))) }
    }
}

#[inline(always)]
unsafe fn reduce_each<T: Copy>(output: *mut u8, input: *const u8, count: usize, f: impl Fn(T, T) -> T) {
    for index in 0..count {
        let at = index.wrapping_mul(size_of::<T>());
        // SAFETY: both buffers hold `count` elements.
        unsafe { store(output, at, f(load(output, at), load(input, at))) }
    }
}

#[inline(always)]
unsafe fn apply_constant<T: Copy>(output: *mut u8, input: *const u8, count: usize, f: impl Fn(T, T) -> T) {
    // SAFETY: `input` holds one element, and `output` holds `count`.
    unsafe {
        let constant = load(input, 0);
        convert_each(output, output, count, |value| f(value, constant));
    }
}
