//! Built-in operators, and the pre-multiplied sums that callers make.

use super::Face;
use crate::{
    arguments::required,
    comm_state::{PreMulSum, State},
};
use ccl::{DataType, Op, Result, bf16, f16, raw::Call};
use ccl_core::error;
use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

const SCALAR_DEVICE: c_int = 0;
const SCALAR_HOST_IMMEDIATE: c_int = 1;
/// Above `NumOps`, and above the small numbers that a wrong enum is likely to be.
const FIRST_MADE: u32 = 1 << 10;

#[inline(always)]
pub fn built_in(op: c_int) -> Option<Op> {
    Some(match op {
        0 => Op::Sum,
        1 => Op::Prod,
        2 => Op::Max,
        3 => Op::Min,
        4 => Op::Avg,
        _ => return None,
    })
}

/// Gives the address of a factor that is in device memory.
pub fn set_operator(state: &State, op: c_int, call: &mut Call) -> Result<Option<usize>> {
    let factor_at;
    (call.op, factor_at) = match built_in(op) {
        Some(op) => (op, None),
        None => made(state, op, call.dtype).map(|made| (Op::PreMulSum(made.factor), made.factor_at))?,
    };
    Ok(factor_at)
}

fn made(state: &State, op: c_int, dtype: DataType) -> Result<PreMulSum> {
    let made = *state.operators.lock().get(&op).ok_or_else(|| unknown(op))?;
    if made.dtype != dtype {
        return Err(error!(InvalidArgument, "redop {op} was made for {}, not {dtype}", made.dtype));
    }
    Ok(made)
}

fn unknown(op: c_int) -> ccl::Error {
    error!(InvalidArgument, "redop {op} was not made on this communicator, or has been destroyed")
}

/// Its exponent has one bit less than that of an f16, so its bias is 8 less.
fn e4m3(bits: u16) -> f64 {
    let (sign, magnitude) = (bits & 0x80, bits & 0x7f);
    if magnitude == 0x7f { f64::NAN } else { f64::from(f16::from_bits(sign << 8 | magnitude << 7)) * 256.0 }
}

/// # Safety
/// `scalar` is one element of `dtype` in host memory.
unsafe fn read_factor(scalar: NonNull<c_void>, dtype: DataType) -> Result<f64> {
    let mut bytes = [0; 8];
    // SAFETY: by the caller's promise; no type of these faces is wider than 8 bytes.
    unsafe { scalar.cast::<u8>().as_ptr().copy_to(bytes.as_mut_ptr(), dtype.size()) };
    let bits = u64::from_le_bytes(bytes);
    let whole: i128 = match dtype {
        DataType::F16 => return Ok(f16::from_bits(bits as u16).into()),
        DataType::BF16 => return Ok(bf16::from_bits(bits as u16).into()),
        DataType::F8E4M3 => return Ok(e4m3(bits as u16)),
        DataType::F8E5M2 => return Ok(f16::from_bits((bits as u16) << 8).into()),
        DataType::F32 => return Ok(f32::from_bits(bits as u32).into()),
        DataType::F64 => return Ok(f64::from_bits(bits)),
        // Products wrap, so the sign that a narrower type's top bit stands for makes no difference.
        _ => (bits as i64).into(),
    };
    if whole as f64 as i128 != whole {
        return Err(error!(InvalidArgument, "the scalar {whole} has more than 53 significant bits"));
    }
    Ok(whole as f64)
}

/// Makes a pre-multiplied sum, and gives its number.
///
/// # Safety
/// `scalar` is null or one element of `datatype`, where `residence` says.
pub unsafe fn create(
    face: Face,
    state: &State,
    scalar: Option<NonNull<c_void>>,
    datatype: c_int,
    residence: c_int,
) -> Result<c_int> {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let (scalar, dtype) = (required(scalar, "scalar")?, face.data_type(datatype)?);
    let (factor, factor_at) = match residence {
        // SAFETY: by the caller's promise.
        SCALAR_HOST_IMMEDIATE => (unsafe { read_factor(scalar, dtype) }?, None),
        SCALAR_DEVICE => (1.0, Some(scalar.addr().get())),
        _ => {
            let prefix = face.prefix;
            return Err(error!(
                InvalidArgument,
                "residence is {residence}, which is no {prefix}ScalarResidence_t"
            ));
        }
    };
    let mut operators = state.operators.lock();
    // A number comes round again after 2^30 operators.
    let mut numbers =
        std::iter::repeat_with(|| (FIRST_MADE + MADE.fetch_add(1, Relaxed) % (1 << 30)) as c_int);
    let op = numbers.find(|number| !operators.contains_key(number)).unwrap_or_default();
    operators.insert(op, PreMulSum { dtype, factor, factor_at });
    Ok(op)
}

pub fn destroy(state: &State, op: c_int) -> Result<()> {
    state.operators.lock().remove(&op).map(drop).ok_or_else(|| unknown(op))
}
