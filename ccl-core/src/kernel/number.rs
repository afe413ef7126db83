//! The arithmetic of one element: the definition that every kernel must match.
//!
//! Nothing here branches in a way that would keep a loop from being vectorised.

use crate::{F8E4M3, F8E5M2};
use bytemuck::Pod;
use half::{bf16, f16};

/// A type in which elements are combined.
pub(super) trait Accumulator: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn from_ranks(ranks: usize) -> Self;
    /// Floats round; integers, which get only whole factors, wrap.
    fn from_factor(factor: f64) -> Self;
}

macro_rules! integer_accumulators {
    ($($int:ty),*) => {$(
        impl Accumulator for $int {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn over(self, other: Self) -> Self { self / other }
            #[inline(always)]
            fn least(self, other: Self) -> Self { if other < self { other } else { self } }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { if other > self { other } else { self } }
            #[inline]
            fn from_ranks(ranks: usize) -> Self { ranks as Self }
            #[inline]
            fn from_factor(factor: f64) -> Self { (factor % (1u128 << 64) as f64) as i128 as Self }
        }
    )*};
}

integer_accumulators!(i8, u8, i16, u16, i32, u32, i64, u64, i128);

macro_rules! float_accumulators {
    ($($float:ty: nan $nan:literal),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn over(self, other: Self) -> Self { self / other }
            /// The two choices differ only for zeros and NaNs, where their union is -0 or a NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let another = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | another.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline]
            fn from_ranks(ranks: usize) -> Self { ranks as Self }
            #[inline]
            fn from_factor(factor: f64) -> Self { factor as Self }
        }

        impl Format for $float {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self { self }
            #[inline(always)]
            fn narrow(wide: Self) -> Self { if wide.is_nan() { Self::from_bits($nan) } else { wide } }
        }
    )*};
}

float_accumulators!(f32: nan 0x7fc0_0000, f64: nan 0x7ff8_0000_0000_0000);

/// An element type, with the way to its accumulator and back. Integers go this way only to be averaged.
pub(super) trait Format: Pod {
    type Wide: Accumulator;
    /// Exact.
    fn widen(self) -> Self::Wide;
    /// Rounds to nearest even, and gives every NaN the same bits.
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! integer_formats {
    ($($int:ty => $wide:ty),*) => {$(
        impl Format for $int {
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide { self as $wide }
            #[inline(always)]
            fn narrow(wide: $wide) -> Self { wide as Self }
        }
    )*};
}

integer_formats!(i8 => i32, u8 => i32, i16 => i64, u16 => i64, i32 => i64, u32 => i64, i64 => i128, u64 => i128);

/// Drops the `dropped` lowest bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

impl Format for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self::from_bits(round_off(f32::narrow(wide).to_bits(), 16) as u16)
    }
}

/// A float with fewer exponent bits than `f32`.
struct Layout {
    exponent_bits: u32,
    fraction_bits: u32,
    /// The first code past the finite ones: infinity, or `nan` if the type has none.
    overflow: u32,
    nan: u32,
}

impl Layout {
    /// What `f32`'s exponent field holds more than ours, for the same value.
    #[inline(always)]
    const fn rebias(&self) -> u32 {
        128 - (1 << (self.exponent_bits - 1))
    }

    /// The `f32` whose last place is worth our smallest subnormal: adding it rounds to our subnormals.
    #[inline(always)]
    const fn subnormal_anchor(&self) -> f32 {
        f32::from_bits((self.rebias() + 24 - self.fraction_bits) << 23)
    }

    #[inline(always)]
    fn decode(&self, code: u32) -> f32 {
        let sign_place = self.exponent_bits + self.fraction_bits;
        let magnitude = code & ((1 << sign_place) - 1);
        let anchor = self.subnormal_anchor();
        let subnormal = f32::from_bits(anchor.to_bits() | magnitude) - anchor;
        let normal = f32::from_bits((magnitude << (23 - self.fraction_bits)) + (self.rebias() << 23));
        let finite = if magnitude >> self.fraction_bits == 0 { subnormal } else { normal };
        let is_infinite = magnitude == self.overflow && self.overflow != self.nan;
        let special = if is_infinite { f32::INFINITY } else { f32::NAN };
        let value = if magnitude < self.overflow { finite } else { special };
        f32::from_bits(value.to_bits() | code >> sign_place << 31)
    }

    #[inline(always)]
    fn encode(&self, value: f32) -> u32 {
        let size = value.abs();
        let anchor = self.subnormal_anchor();
        let subnormal = (size + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let normal = round_off(size.to_bits().wrapping_sub(self.rebias() << 23), 23 - self.fraction_bits);
        let is_subnormal = size < f32::from_bits((self.rebias() + 1) << 23);
        let magnitude = if is_subnormal { subnormal } else { normal.least(self.overflow) };
        let sign = value.to_bits() >> 31 << (self.exponent_bits + self.fraction_bits);
        if value.is_nan() | (magnitude == self.nan) { self.nan } else { sign | magnitude }
    }
}

macro_rules! small_float_formats {
    ($($float:ty: $bits:ty, $layout:expr;)*) => {$(
        impl Format for $float {
            type Wide = f32;
            #[inline(always)]
            fn widen(self) -> f32 { $layout.decode(bytemuck::cast::<Self, $bits>(self).into()) }
            #[inline(always)]
            fn narrow(wide: f32) -> Self { bytemuck::cast($layout.encode(wide) as $bits) }
        }
    )*};
}

small_float_formats! {
    f16: u16, Layout { exponent_bits: 5, fraction_bits: 10, overflow: 0x7c00, nan: 0x7e00 };
    F8E5M2: u8, Layout { exponent_bits: 5, fraction_bits: 2, overflow: 0x7c, nan: 0x7e };
    F8E4M3: u8, Layout { exponent_bits: 4, fraction_bits: 3, overflow: 0x7f, nan: 0x7f };
}
