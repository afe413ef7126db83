//! AVX2 (with F16C) and AVX-512.
//!
//! AVX-512's own conversion to `bf16` is of no use: it flushes subnormals whatever the mode.

use super::{Lanes, Vector, methods};
use crate::kernel::memory::load;
use std::{arch::x86_64::*, mem::transmute};

pub type Avx2 = __m256i;
pub type Avx512 = __m512i;

const UPPER_HALF: i32 = -1 << 16;

macro_rules! lanes {
    ($vector:ty as $typed:ty: $float:ty, $splat:ident, $add:ident, $multiply:ident, $divide:ident,
     has_nan: |$a:ident, $b:ident| $has_nan:expr, replace_nan: $replace_nan:expr) => {
        impl Lanes<$float> for $vector {
            methods! {
                fn splat(value: $float) -> Self { transmute::<$typed, Self>($splat(value)) }
                fn add(self, other: Self) -> Self { lanes!($typed, self, other, $a, $b, $add($a, $b)) }
                fn multiply(self, other: Self) -> Self { lanes!($typed, self, other, $a, $b, $multiply($a, $b)) }
                fn divide(self, other: Self) -> Self { lanes!($typed, self, other, $a, $b, $divide($a, $b)) }
                fn replace_nan(self, nan: Self) -> Self { lanes!($typed, self, nan, $a, $b, $replace_nan) }
                fn has_nan(self, other: Self) -> bool {
                    let [$a, $b] = transmute::<[Self; 2], [$typed; 2]>([self, other]);
                    $has_nan
                }
            }
        }
    };
    ($typed:ty, $left:ident, $right:ident, $a:ident, $b:ident, $result:expr) => {{
        let [$a, $b] = transmute::<[Self; 2], [$typed; 2]>([$left, $right]);
        transmute::<$typed, Self>($result)
    }};
}

lanes!(Avx2 as __m256: f32, _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps,
    has_nan: |a, b| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b)) != 0,
    replace_nan: _mm256_blendv_ps(a, b, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a)));
lanes!(Avx2 as __m256d: f64, _mm256_set1_pd, _mm256_add_pd, _mm256_mul_pd, _mm256_div_pd,
    has_nan: |a, b| _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_UNORD_Q>(a, b)) != 0,
    replace_nan: _mm256_blendv_pd(a, b, _mm256_cmp_pd::<_CMP_UNORD_Q>(a, a)));
lanes!(Avx512 as __m512: f32, _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps,
    has_nan: |a, b| _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b) != 0,
    replace_nan: _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, a), a, b));
lanes!(Avx512 as __m512d: f64, _mm512_set1_pd, _mm512_add_pd, _mm512_mul_pd, _mm512_div_pd,
    has_nan: |a, b| _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(a, b) != 0,
    replace_nan: _mm512_mask_blend_pd(_mm512_cmp_pd_mask::<_CMP_UNORD_Q>(a, a), a, b));

impl Vector for Avx2 {
    methods! {
        fn stream(self, to: *mut u8) {
            _mm256_stream_si256(to.cast(), self)
        }
        fn widen_f16(from: *const u8) -> [Self; 2] {
            let (low, high) = (_mm256_cvtph_ps(load(from, 0)), _mm256_cvtph_ps(load(from, 16)));
            [_mm256_castps_si256(low), _mm256_castps_si256(high)]
        }
        fn narrow_f16(wide: [Self; 2]) -> Self {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(wide[0]));
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(wide[1]));
            _mm256_set_m128i(high, low)
        }
        fn widen_bf16(self) -> [Self; 2] {
            [_mm256_slli_epi32::<16>(self), _mm256_and_si256(self, _mm256_set1_epi32(UPPER_HALF))]
        }
        // Gathering the halves first rounds both vectors at once. A tie loses one where the kept half is
        // even, and then the top bit of the dropped half says whether to round up.
        fn narrow_bf16(wide: [Self; 2]) -> Self {
            let [even, odd] = wide;
            let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
            let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
            let is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
            _mm256_add_epi16(kept, _mm256_srli_epi16::<15>(_mm256_subs_epu16(dropped, is_even)))
        }
        fn unzip(ordered: [Self; 2]) -> [Self; 2] {
            let low = _mm256_castsi256_ps(_mm256_permute2x128_si256::<0x20>(ordered[0], ordered[1]));
            let high = _mm256_castsi256_ps(_mm256_permute2x128_si256::<0x31>(ordered[0], ordered[1]));
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(low, high), _mm256_shuffle_ps::<0xdd>(low, high));
            [_mm256_castps_si256(even), _mm256_castps_si256(odd)]
        }
        fn zip(parted: [Self; 2]) -> [Self; 2] {
            let low = _mm256_unpacklo_epi32(parted[0], parted[1]);
            let high = _mm256_unpackhi_epi32(parted[0], parted[1]);
            [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
        }
    }
}

impl Vector for Avx512 {
    methods! {
        fn stream(self, to: *mut u8) {
            _mm512_stream_si512(to.cast(), self)
        }
        fn widen_f16(from: *const u8) -> [Self; 2] {
            let (low, high) = (_mm512_cvtph_ps(load(from, 0)), _mm512_cvtph_ps(load(from, 32)));
            [_mm512_castps_si512(low), _mm512_castps_si512(high)]
        }
        fn narrow_f16(wide: [Self; 2]) -> Self {
            let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(wide[0]));
            let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(wide[1]));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
        fn widen_bf16(self) -> [Self; 2] {
            [_mm512_slli_epi32::<16>(self), _mm512_and_si512(self, _mm512_set1_epi32(UPPER_HALF))]
        }
        fn narrow_bf16(wide: [Self; 2]) -> Self {
            let [even, odd] = wide;
            let kept = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(even), odd);
            let dropped = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
            let is_even = _mm512_andnot_si512(kept, _mm512_set1_epi16(1));
            _mm512_add_epi16(kept, _mm512_srli_epi16::<15>(_mm512_subs_epu16(dropped, is_even)))
        }
        fn unzip(ordered: [Self; 2]) -> [Self; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            pick_twice(ordered, even, 1)
        }
        fn zip(parted: [Self; 2]) -> [Self; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            pick_twice(parted, low, 8)
        }
    }
}

methods! {
    // The lanes of `pair` at `places`, and those `further` on.
    fn pick_twice(pair: [Avx512; 2], places: Avx512, further: i32) -> [Avx512; 2] {
        let others = _mm512_add_epi32(places, _mm512_set1_epi32(further));
        [_mm512_permutex2var_epi32(pair[0], places, pair[1]), _mm512_permutex2var_epi32(pair[0], others, pair[1])]
    }
}
