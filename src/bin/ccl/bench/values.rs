//! What each rank puts in, and what must come out. None of it uses the library's own kernels.
//!
//! Values are whole numbers, so small that every partial result is exact in the element's type: all algorithms
//! must then give the same bits.

use crate::{DataType, Op};
use half::{bf16, f16};

/// A block repeats after this many elements. No chunk or slot size is a multiple of this prime.
const PERIOD: usize = 4093;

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
    /// Differs from call to call, so that an earlier call's result is a wrong one.
    pub salt: u64,
}

impl Values {
    pub fn fill(&self, block: &mut [u8], content: Content) {
        let period = self.period(content, block.len());
        block.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    /// How many elements of `block` are not as they should be.
    pub fn count_wrong(&self, block: &[u8], content: Content) -> usize {
        let (period, width) = (self.period(content, block.len()), self.dtype.size());
        let wrong_in = |chunk: &[u8]| {
            chunk.chunks(width).zip(period.chunks(width)).filter(|(got, right)| got != right).count()
        };
        block.chunks(period.len()).filter(|chunk| !period.starts_with(chunk)).map(wrong_in).sum()
    }

    fn period(&self, content: Content, block_bytes: usize) -> Vec<u8> {
        let (mut bytes, width) = (Vec::new(), self.dtype.size());
        for index in 0..(block_bytes / width).clamp(1, PERIOD) {
            let value = match content {
                Content::Input { rank, block } => self.input(rank, block, index) as f64,
                Content::Reduced { block } => self.reduced(block, index),
            };
            bytes.extend(&encode(value, self.dtype).to_le_bytes()[..width]);
        }
        bytes
    }

    fn input(&self, rank: usize, block: usize, index: usize) -> u64 {
        let random =
            [rank, block, index].iter().fold(mix(self.salt), |state, &word| mix(state ^ word as u64));
        let (limit, turn) = (exact_up_to(self.dtype), (rank + index) % self.ranks);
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
        let values = Values { dtype: DataType::F32, op: Some(Op::Sum), ranks: 3, salt: 1 };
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
