//! NEON.

use super::{Lanes, Vector, methods};
use crate::kernel::memory::load;
use std::arch::{aarch64::*, asm};

pub type Neon = uint32x4_t;

macro_rules! lanes {
    ($float:ty, $typed:ident, $bits:ident, $splat:ident, $add:ident, $multiply:ident, $divide:ident) => {
        impl Lanes<$float> for Neon {
            methods! {
                fn splat(value: $float) -> Self { $bits($splat(value)) }
                fn add(self, other: Self) -> Self { $bits($add($typed(self), $typed(other))) }
                fn multiply(self, other: Self) -> Self { $bits($multiply($typed(self), $typed(other))) }
                fn divide(self, other: Self) -> Self { $bits($divide($typed(self), $typed(other))) }
                fn has_nan(self, other: Self) -> bool {
                    vminvq_u32(vandq_u32(is_number::<$float>(self), is_number::<$float>(other))) == 0
                }
                fn replace_nan(self, nan: Self) -> Self { vbslq_u32(is_number::<$float>(self), self, nan) }
            }
        }
    };
}

lanes!(f32, vreinterpretq_f32_u32, vreinterpretq_u32_f32, vdupq_n_f32, vaddq_f32, vmulq_f32, vdivq_f32);
lanes!(f64, vreinterpretq_f64_u32, vreinterpretq_u32_f64, vdupq_n_f64, vaddq_f64, vmulq_f64, vdivq_f64);

/// All ones in the lanes of `T` that are not NaN.
#[inline]
#[target_feature(enable = "neon")]
fn is_number<T>(lanes: Neon) -> Neon {
    let (single, double) = (vreinterpretq_f32_u32(lanes), vreinterpretq_f64_u32(lanes));
    if size_of::<T>() == 4 {
        vceqq_f32(single, single)
    } else {
        vreinterpretq_u32_u64(vceqq_f64(double, double))
    }
}

// The intrinsics for `f16` need a newer Rust than this crate does, and there is none for `stnp`.
impl Vector for Neon {
    methods! {
        fn stream(self, to: *mut u8) {
            let (low, high) = (vget_low_u32(self), vget_high_u32(self));
            asm!("stnp {:d}, {:d}, [{}]", in(vreg) low, in(vreg) high, in(reg) to, options(nostack))
        }
        fn widen_f16(from: *const u8) -> [Self; 2] {
            let (low, high);
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                low = out(vreg) low, high = lateout(vreg) high, halves = in(vreg) load::<Self>(from, 0),
                options(pure, nomem, nostack),
            );
            [low, high]
        }
        fn narrow_f16(wide: [Self; 2]) -> Self {
            let halves;
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                halves = out(vreg) halves, low = in(vreg) wide[0], high = in(vreg) wide[1],
                options(pure, nomem, nostack),
            );
            halves
        }
        fn widen_bf16(self) -> [Self; 2] {
            [vshlq_n_u32::<16>(self), vandq_u32(self, vdupq_n_u32(0xffff_0000))]
        }
        // A tie loses one where the kept half is even, and then the top bit of the dropped half rounds up.
        fn narrow_bf16(wide: [Self; 2]) -> Self {
            let (even, odd) = (vreinterpretq_u16_u32(wide[0]), vreinterpretq_u16_u32(wide[1]));
            let (dropped, kept) = (vtrn1q_u16(even, odd), vtrn2q_u16(even, odd));
            let is_even = vbicq_u16(vdupq_n_u16(1), kept);
            vreinterpretq_u32_u16(vsraq_n_u16::<15>(kept, vqsubq_u16(dropped, is_even)))
        }
        fn unzip(ordered: [Self; 2]) -> [Self; 2] {
            [vuzp1q_u32(ordered[0], ordered[1]), vuzp2q_u32(ordered[0], ordered[1])]
        }
        fn zip(parted: [Self; 2]) -> [Self; 2] {
            [vzip1q_u32(parted[0], parted[1]), vzip2q_u32(parted[0], parted[1])]
        }
    }
}
