//! Turns floats into a narrow [`Wire`] format, and back.
//!
//! `int8` has blocks of 32 elements with a power of two for a scale, as MXINT8 has (Open Compute Project, "Microscaling
//! Formats", 2023). With such a scale, as with `bf16`, a decoded block is encoded again without loss. So a result
//! reaches all ranks with the same bits, however many pass it on.

use super::{
    float_mode::StandardFloatMode,
    isa::Isa,
    memory::{load, store},
    number::Format,
    stages::{Stage, convert_each, stages},
};
use crate::{DataType, Wire};
use half::{bf16, f16};

/// Codes from -126 to 126 are multiples of the scale.
const MAX_CODE: f32 = 126.0;
const INFINITY_CODE: i8 = 127;
const NAN_CODE: i8 = -128;

/// Adding this to a small number leaves the nearest integer in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const ONE_BITS: u32 = 1f32.to_bits();

/// One element type in one format.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    wire: Wire,
    width: usize,
    encode: Stage,
    decode: Stage,
}

impl Codec {
    /// The elements that share a scale. Encoding may stop and go on after any multiple of this.
    pub const BLOCK: usize = 32;

    /// `None` if the format is no narrower than the type, or lacks its range.
    pub fn new(wire: Wire, dtype: DataType) -> Option<Self> {
        Self::with_isa(Isa::best(), wire, dtype)
    }

    pub(super) fn with_isa(isa: Isa, wire: Wire, dtype: DataType) -> Option<Self> {
        let (encode, decode) = match (wire, dtype) {
            (Wire::Bf16, DataType::F32) => (to_bf16::<f32>(isa), from_bf16::<f32>(isa)),
            (Wire::Int8, DataType::F32) => (to_int8::<f32>(isa), from_int8::<f32>(isa)),
            (Wire::Int8, DataType::F16) => (to_int8::<f16>(isa), from_int8::<f16>(isa)),
            (Wire::Int8, DataType::BF16) => (to_int8::<bf16>(isa), from_int8::<bf16>(isa)),
            _ => return None,
        };
        Some(Self { wire, width: dtype.size(), encode, decode })
    }

    /// The length of `count` elements, encoded.
    pub fn bytes(&self, count: usize) -> usize {
        match self.wire {
            Wire::Int8 => count + count.div_ceil(Self::BLOCK),
            _ => count * size_of::<bf16>(),
        }
    }

    /// The bytes of one element that is not encoded.
    pub fn width(&self) -> usize {
        self.width
    }

    /// # Safety
    /// `from` holds `count` elements, `to` has room for them encoded, and the two do not overlap.
    pub unsafe fn encode(&self, _mode: &StandardFloatMode, from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: by the caller's promise.
        unsafe { (self.encode)(to, from, count) }
    }

    /// Takes any bytes.
    ///
    /// # Safety
    /// `from` holds `count` encoded elements, `to` has room for them decoded, and the two do not overlap.
    pub unsafe fn decode(&self, _mode: &StandardFloatMode, from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: by the caller's promise.
        unsafe { (self.decode)(to, from, count) }
    }
}

trait Float: Format<Wide = f32> {
    const LARGEST: f32;
}

impl Float for f32 {
    const LARGEST: f32 = f32::MAX;
}

impl Float for f16 {
    const LARGEST: f32 = f16::MAX.to_f32_const();
}

impl Float for bf16 {
    const LARGEST: f32 = bf16::MAX.to_f32_const();
}

stages! {
    to_bf16<F: Float> = convert_each(|value: F| saturating_bf16(value.widen()));
    from_bf16<F: Float> = convert_each(|value: bf16| F::narrow(value.widen()));
    to_int8<F: Float> = encode_blocks(F::widen);
    from_int8<F: Float> = decode_blocks(F::narrow);
}

/// Rounding alone must not make an infinity, which would pass for an overflow.
#[inline(always)]
fn saturate<F: Float>(value: f32) -> f32 {
    if value.abs() > F::LARGEST { F::LARGEST.copysign(value) } else { value }
}

#[inline(always)]
fn saturating_bf16(value: f32) -> bf16 {
    bf16::narrow(if value.is_infinite() { value } else { saturate::<bf16>(value) })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct EncodedBlock {
    /// The exponent field of the scale, as an `f32`.
    exponent: u8,
    codes: [i8; Codec::BLOCK],
}

#[inline(always)]
fn encode_block<F: Float>(block: [F; Codec::BLOCK], widen: &impl Fn(F) -> f32) -> EncodedBlock {
    let (mut values, mut largest) = ([0.0; Codec::BLOCK], 0);
    for index in 0..Codec::BLOCK {
        values[index] = widen(block[index]);
        // The bits of magnitudes are ordered as the magnitudes are.
        let magnitude = values[index].abs().to_bits();
        largest = largest.max(if magnitude < f32::INFINITY.to_bits() { magnitude } else { 0 });
    }
    // The least normal power of two that leaves the largest code at `MAX_CODE` or below.
    let above = (largest + ONE_BITS).saturating_sub(MAX_CODE.to_bits());
    let exponent = above.div_ceil(1 << FRACTION_BITS).max(1);
    let inverse = f32::from_bits(2 * ONE_BITS - (exponent << FRACTION_BITS));
    let mut codes = [0; Codec::BLOCK];
    for index in 0..Codec::BLOCK {
        let limit = f32::from(INFINITY_CODE);
        let scaled = values[index] * inverse;
        let scaled = if scaled > limit { limit } else { scaled };
        let scaled = if scaled < -limit { -limit } else { scaled };
        let scaled = if scaled.is_nan() { f32::from(NAN_CODE) } else { scaled };
        codes[index] = (scaled + ROUNDER).to_bits() as i8;
    }
    EncodedBlock { exponent: exponent as u8, codes }
}

#[inline(always)]
fn decode_block<F: Float>(block: EncodedBlock, narrow: &impl Fn(f32) -> F) -> [F; Codec::BLOCK] {
    let scale = f32::from_bits(u32::from(block.exponent) << FRACTION_BITS);
    let mut values = [F::zeroed(); Codec::BLOCK];
    for (value, code) in values.iter_mut().zip(block.codes) {
        let code = f32::from(code);
        let special = if code == f32::from(NAN_CODE) { f32::NAN } else { f32::INFINITY.copysign(code) };
        *value = narrow(if code.abs() > MAX_CODE { special } else { saturate::<F>(code * scale) });
    }
    values
}

#[inline(always)]
unsafe fn encode_blocks<F: Float>(output: *mut u8, input: *const u8, count: usize, widen: impl Fn(F) -> f32) {
    let (blocks, rest) = (count / Codec::BLOCK, count % Codec::BLOCK);
    let (plain, encoded) = (size_of::<[F; Codec::BLOCK]>(), size_of::<EncodedBlock>());
    // SAFETY: both buffers hold the whole blocks, and then `rest` elements of one more.
    unsafe {
        for block in 0..blocks {
            store(output, block * encoded, encode_block(load(input, block * plain), &widen));
        }
        if rest > 0 {
            let mut last = [F::zeroed(); Codec::BLOCK];
            input.add(blocks * plain).copy_to(last.as_mut_ptr().cast(), rest * size_of::<F>());
            let last = encode_block(last, &widen);
            output.add(blocks * encoded).copy_from((&raw const last).cast(), 1 + rest);
        }
    }
}

#[inline(always)]
unsafe fn decode_blocks<F: Float>(
    output: *mut u8,
    input: *const u8,
    count: usize,
    narrow: impl Fn(f32) -> F,
) {
    let (blocks, rest) = (count / Codec::BLOCK, count % Codec::BLOCK);
    let (plain, encoded) = (size_of::<[F; Codec::BLOCK]>(), size_of::<EncodedBlock>());
    // SAFETY: both buffers hold the whole blocks, and then `rest` elements of one more.
    unsafe {
        for block in 0..blocks {
            store(output, block * plain, decode_block(load(input, block * encoded), &narrow));
        }
        if rest > 0 {
            let mut last = EncodedBlock { exponent: 0, codes: [0; Codec::BLOCK] };
            input.add(blocks * encoded).copy_to((&raw mut last).cast(), 1 + rest);
            let last = decode_block(last, &narrow);
            output.add(blocks * plain).copy_from(last.as_ptr().cast(), rest * size_of::<F>());
        }
    }
}
