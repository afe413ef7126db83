//! What each rank puts in, and what must come out. None of it uses the library's own kernels.
//!
//! Values are whole numbers, so small that every partial result is exact in the element's type: all algorithms
//! must then give the same bits.

use crate::{DataType, Op, Wire};
use half::{bf16, f16};

/// A block repeats after this many elements. No chunk or slot size is a multiple of this prime.
const PERIOD: usize = 4093;

/// A narrow wire carries whole numbers up to here unchanged.
const MAX_EXACT_ON_ANY_WIRE: u64 = 126;

#[derive(Clone, Copy)]
pub enum Content {
    /// One block of one rank's input.
    Input { rank: usize, block: usize },
    /// That block of all ranks, reduced.
    Reduced { block: usize },
}

pub struct Values {
    pub dtype: DataType,
    /// `None` where data only moves.
    pub op: Option<Op>,
    pub ranks: usize,
    pub wire: Wire,
    /// Differs from call to call, so that an earlier call's result is a wrong one.
    pub salt: u64,
}

impl Values {
    pub fn fill(&self, block: &mut [u8], content: Content) {
        let period = self.period(content, block.len(), 0.0);
        block.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    /// How many elements of `block` are not as they should be.
    pub fn count_wrong(&self, block: &[u8], content: Content) -> usize {
        // An average is no whole number, so the wire rounds it once. The sum that it comes from is exact.
        let is_rounded =
            self.is_narrowed() && matches!((&self.op, content), (Some(Op::Avg), Content::Reduced { .. }));
        let slack = if is_rounded { 1.0 / self.ranks as f64 } else { 0.0 };
        let least = self.period(content, block.len(), -slack);
        let most = if is_rounded { self.period(content, block.len(), slack) } else { least.clone() };
        let width = self.dtype.size();
        // The bits of numbers that are not negative are ordered as the numbers are.
        let is_below = |one: &[u8], other: &[u8]| one.iter().rev().lt(other.iter().rev());
        let wrong_in = |chunk: &[u8]| {
            let elements = chunk.chunks(width).zip(least.chunks(width).zip(most.chunks(width)));
            elements.filter(|(got, (least, most))| is_below(got, least) || is_below(most, got)).count()
        };
        block.chunks(least.len()).filter(|chunk| !least.starts_with(chunk)).map(wrong_in).sum()
    }

    fn is_narrowed(&self) -> bool {
        self.wire != Wire::Exact && self.dtype.is_float() && self.dtype != DataType::F64
    }

    fn period(&self, content: Content, block_bytes: usize, shift: f64) -> Vec<u8> {
        let (mut bytes, width) = (Vec::new(), self.dtype.size());
        for index in 0..(block_bytes / width).clamp(1, PERIOD) {
            let value = match content {
                Content::Input { rank, block } => self.input(rank, block, index) as f64,
                Content::Reduced { block } => self.reduced(block, index),
            };
            bytes.extend(&encode(value + shift, self.dtype).to_le_bytes()[..width]);
        }
        bytes
    }

    fn input(&self, rank: usize, block: usize, index: usize) -> u64 {
        let random =
            [rank, block, index].iter().fold(mix(self.salt), |state, &word| mix(state ^ word as u64));
        let (limit, turn) = (exact_up_to(self.dtype), (rank + index) % self.ranks);
        let limit = if self.is_narrowed() { limit.min(MAX_EXACT_ON_ANY_WIRE) } else { limit };
        match self.op {
            // Where not all ranks fit into one exact sum, they take turns from element to element.
            Some(Op::Sum | Op::Avg) => {
                let terms = (self.ranks as u64).min(limit / 2);
                if (turn as u64) < terms { 1 + random % (limit / terms) } else { 0 }
            }
            Some(Op::Prod) => 1 + [1 + random % 2, random % 2].get(turn).unwrap_or(&0),
            _ => 1 + random % limit,
        }
    }

    fn reduced(&self, block: usize, index: usize) -> f64 {
        let combine = |total: u64, next: u64| match self.op {
            Some(Op::Prod) => total * next,
            Some(Op::Min) => total.min(next),
            Some(Op::Max) => total.max(next),
            Some(Op::BitAnd) => total & next,
            Some(Op::BitOr) => total | next,
            Some(Op::BitXor) => total ^ next,
            _ => total + next,
        };
        let total =
            (0..self.ranks).map(|rank| self.input(rank, block, index)).reduce(combine).unwrap_or(0) as f64;
        if matches!(self.op, Some(Op::Avg)) { total / self.ranks as f64 } else { total }
    }
}

/// The finaliser of SplitMix64.
fn mix(state: u64) -> u64 {
    let state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}

/// The type holds every whole number up to here.
fn exact_up_to(dtype: DataType) -> u64 {
    match dtype {
        DataType::F8E5M2 => 8,
        DataType::F8E4M3 => 16,
        DataType::BF16 => 256,
        DataType::F16 => 2048,
        _ => (1 << (8 * dtype.size() - 1).min(24)) - 1,
    }
}

/// The bits of a value that is not negative: floats rounded to nearest, integers toward zero.
fn encode(value: f64, dtype: DataType) -> u64 {
    match dtype {
        DataType::F64 => value.to_bits(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F8E4M3 => encode_fp8(value, 3, -6),
        DataType::F8E5M2 => encode_fp8(value, 2, -14),
        _ => value as u64,
    }
}

fn encode_fp8(value: f64, fraction_bits: i32, least_exponent: i32) -> u64 {
    let exponent = (value.log2().floor() as i32).max(least_exponent);
    // A normal number's leading 1 adds the 1 that the exponent field lacks, and rounding up carries into it.
    let significand = (value * 2f64.powi(fraction_bits - exponent)).round_ties_even() as u64;
    (((exponent - least_exponent) as u64) << fraction_bits) + significand
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_planted_fault_is_counted() {
        let values = Values { dtype: DataType::F32, op: Some(Op::Sum), ranks: 3, wire: Wire::Exact, salt: 1 };
        let (content, mut block) = (Content::Reduced { block: 0 }, vec![0; 4 * 10_000]);
        values.fill(&mut block, content);
        assert_eq!(values.count_wrong(&block, content), 0);
        assert_eq!(values.count_wrong(&block, Content::Input { rank: 0, block: 0 }), 10_000);
        assert_eq!(Values { salt: 2, op: Some(Op::Sum), ..values }.count_wrong(&block, content), 10_000);
        block[0] ^= 1;
        block[4 * 10_000 - 1] ^= 1;
        assert_eq!(values.count_wrong(&block, content), 2);
    }
}
