//! Element types and reduction operators.

use super::{attempt, ccl_rs_status};
use crate::{
    arguments::{non_null, required},
    handles::Table,
};
use ccl::{DataType, Op, Result};
use ccl_core::error;
use std::ffi::{c_int, c_void};

/// The type of a buffer's elements: one of these, or CCL_RS_OPAQUE(bytes).
pub type ccl_rs_dtype = u32;
pub const CCL_RS_I8: ccl_rs_dtype = 0;
pub const CCL_RS_U8: ccl_rs_dtype = 1;
pub const CCL_RS_I16: ccl_rs_dtype = 2;
pub const CCL_RS_U16: ccl_rs_dtype = 3;
pub const CCL_RS_I32: ccl_rs_dtype = 4;
pub const CCL_RS_U32: ccl_rs_dtype = 5;
pub const CCL_RS_I64: ccl_rs_dtype = 6;
pub const CCL_RS_U64: ccl_rs_dtype = 7;
pub const CCL_RS_F16: ccl_rs_dtype = 8;
pub const CCL_RS_F32: ccl_rs_dtype = 9;
pub const CCL_RS_F64: ccl_rs_dtype = 10;
pub const CCL_RS_BF16: ccl_rs_dtype = 11;
pub const CCL_RS_F8E4M3: ccl_rs_dtype = 12;
pub const CCL_RS_F8E5M2: ccl_rs_dtype = 13;
/// What CCL_RS_OPAQUE adds to the size.
const OPAQUE: ccl_rs_dtype = 1 << 16;

/// A reduction: one of these, or what ccl_rs_op_create or ccl_rs_op_create_premul_sum made.
pub type ccl_rs_op = u64;
pub const CCL_RS_SUM: ccl_rs_op = 0;
pub const CCL_RS_PROD: ccl_rs_op = 1;
pub const CCL_RS_MIN: ccl_rs_op = 2;
pub const CCL_RS_MAX: ccl_rs_op = 3;
pub const CCL_RS_AVG: ccl_rs_op = 4;
pub const CCL_RS_BIT_AND: ccl_rs_op = 5;
pub const CCL_RS_BIT_OR: ccl_rs_op = 6;
pub const CCL_RS_BIT_XOR: ccl_rs_op = 7;

/// Folds count elements of next into total, one by one, and returns 0; any other value fails the communicator.
/// It is called on pieces of the buffer, aligned to 64 bytes, possibly from several other threads at once.
pub type ccl_rs_fold = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        total: *mut c_void,
        next: *const c_void,
        count: usize,
    ) -> c_int,
>;

struct Made {
    op: Op,
    /// The one type that it is for, if it is for one.
    dtype: Option<DataType>,
    /// The address of a factor in device memory.
    factor_at: Option<usize>,
}

static OPERATORS: Table<Made> = Table::new("operator", 0xCE);

#[inline]
pub fn data_type(dtype: ccl_rs_dtype) -> Result<DataType> {
    Ok(match dtype {
        CCL_RS_I8 => DataType::I8,
        CCL_RS_U8 => DataType::U8,
        CCL_RS_I16 => DataType::I16,
        CCL_RS_U16 => DataType::U16,
        CCL_RS_I32 => DataType::I32,
        CCL_RS_U32 => DataType::U32,
        CCL_RS_I64 => DataType::I64,
        CCL_RS_U64 => DataType::U64,
        CCL_RS_F16 => DataType::F16,
        CCL_RS_F32 => DataType::F32,
        CCL_RS_F64 => DataType::F64,
        CCL_RS_BF16 => DataType::BF16,
        CCL_RS_F8E4M3 => DataType::F8E4M3,
        CCL_RS_F8E5M2 => DataType::F8E5M2,
        _ if dtype > OPAQUE && dtype < 2 * OPAQUE => DataType::Opaque((dtype - OPAQUE) as u16),
        _ => {
            return Err(error!(
                InvalidArgument,
                "dtype is {dtype}, which is neither built in nor opaque of 1 to 65535 bytes"
            ));
        }
    })
}

/// With the address of its factor, if that is in device memory.
#[inline]
pub fn operator(op: ccl_rs_op, dtype: DataType) -> Result<(Op, Option<usize>)> {
    let built_in = match op {
        CCL_RS_SUM => Op::Sum,
        CCL_RS_PROD => Op::Prod,
        CCL_RS_MIN => Op::Min,
        CCL_RS_MAX => Op::Max,
        CCL_RS_AVG => Op::Avg,
        CCL_RS_BIT_AND => Op::BitAnd,
        CCL_RS_BIT_OR => Op::BitOr,
        CCL_RS_BIT_XOR => Op::BitXor,
        _ => return made(op, dtype),
    };
    Ok((built_in, None))
}

#[inline(never)]
fn made(op: ccl_rs_op, dtype: DataType) -> Result<(Op, Option<usize>)> {
    match &*OPERATORS.get(op)? {
        Made { dtype: Some(own), .. } if *own != dtype => {
            Err(error!(InvalidArgument, "the operator was made for {own}, not {dtype}"))
        }
        made => Ok((made.op.clone(), made.factor_at)),
    }
}

/// Bytes in one element, or 0 if dtype is no type.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_dtype_size(dtype: ccl_rs_dtype) -> usize {
    data_type(dtype).map_or(0, DataType::size)
}

/// An operator for host buffers of dtype, whose elements have at most 1024 bytes. fold must be associative, and
/// commutative too across hosts. context must stay valid until the calls that use the operator have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_op_create(
    dtype: ccl_rs_dtype,
    fold: ccl_rs_fold,
    context: *mut c_void,
    op: Option<&mut ccl_rs_op>,
) -> ccl_rs_status {
    attempt("ccl_rs_op_create", || {
        let (dtype, fold, op) = (data_type(dtype)?, required(fold, "fold")?, required(op, "op")?);
        let context = context.expose_provenance();
        let custom = Op::custom_bytes(move |total, next| {
            let (context, count) =
                (std::ptr::with_exposed_provenance_mut(context), total.len() / dtype.size());
            // SAFETY: the function takes these arguments, by the C caller's promise.
            let code = unsafe { fold(context, total.as_mut_ptr().cast(), next.as_ptr().cast(), count) };
            if code != 0 {
                // An operator fails by unwinding into the kernel that called it. This way prints nothing.
                std::panic::resume_unwind(Box::new(format!("its function returned {code}")));
            }
        });
        *op = OPERATORS.insert(Made { op: custom, dtype: Some(dtype), factor_at: None })?;
        Ok(())
    })
}

/// The sum of each rank's elements times that rank's own factor, which must be whole for integers.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_op_create_premul_sum(factor: f64, op: Option<&mut ccl_rs_op>) -> ccl_rs_status {
    attempt("ccl_rs_op_create_premul_sum", || {
        let op = required(op, "op")?;
        *op = OPERATORS.insert(Made { op: Op::PreMulSum(factor), dtype: None, factor_at: None })?;
        Ok(())
    })
}

/// The same for calls on a queue, where factor is one element of dtype in device memory. It is read when the queue
/// comes to a call.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_op_create_device_premul_sum(
    factor: *const c_void,
    dtype: ccl_rs_dtype,
    op: Option<&mut ccl_rs_op>,
) -> ccl_rs_status {
    attempt("ccl_rs_op_create_device_premul_sum", || {
        let (op, factor_at) = (required(op, "op")?, Some(non_null(factor, "factor")?.addr()));
        *op = OPERATORS.insert(Made { op: Op::PreMulSum(1.0), dtype: Some(data_type(dtype)?), factor_at })?;
        Ok(())
    })
}

/// Calls that have been made with op go on.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_op_destroy(op: ccl_rs_op) -> ccl_rs_status {
    attempt("ccl_rs_op_destroy", || match op {
        ..=CCL_RS_BIT_XOR => Err(error!(InvalidArgument, "op {op} is built in, and cannot be destroyed")),
        _ => OPERATORS.remove(op).map(drop),
    })
}
