//! Runs a user's own operator, on aligned copies of the operands.

use super::{Operands, Reduction, copy::copy_one, memory::Block, staged::deliver};
use crate::{CustomOp, DataType, Result, error};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    slice,
};

const MAX_ELEMENT_BYTES: usize = 1024;

pub(super) fn check(op: &CustomOp, dtype: DataType) -> Result<()> {
    if let Some(own) = op.dtype.filter(|own| *own != dtype) {
        return Err(error!(InvalidArgument, "op: this custom operator is for {own}, not {dtype}"));
    }
    if !(1..=MAX_ELEMENT_BYTES).contains(&dtype.size()) {
        return Err(error!(
            InvalidArgument,
            "op: a custom operator takes elements of 1 to {MAX_ELEMENT_BYTES} bytes, not {dtype}"
        ));
    }
    Ok(())
}

/// # Safety
/// As for [`Reduction::combine`].
pub(super) unsafe fn combine(reduction: &Reduction, op: &CustomOp, operands: &Operands) -> Result<()> {
    // SAFETY: the caller vouches for the operands.
    catch_unwind(AssertUnwindSafe(|| unsafe { reduce_blocks(reduction, op, operands) })).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = error!(Aborted, "op: the custom operator panicked: {text}");
        // The payload is the user's too, and may panic as it is dropped.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
        error
    })
}

unsafe fn reduce_blocks(reduction: &Reduction, op: &CustomOp, operands: &Operands) {
    let (mut total, mut next) = (Block::new(), Block::new());
    let (total, next) = (total.start(), next.start());
    let width = reduction.element_width;
    let per_block = Block::BYTES / width;
    for first in (0..operands.count).step_by(per_block) {
        let count = per_block.min(operands.count - first);
        let (offset, bytes) = (first * width, count * width);
        // SAFETY: the operands hold `first + count` elements, and a block is filled before it is lent.
        unsafe {
            copy_one(operands.sources[0].data.add(offset), total, bytes, false);
            for source in &operands.sources[1..] {
                copy_one(source.data.add(offset), next, bytes, false);
                (op.function)(slice::from_raw_parts_mut(total, bytes), slice::from_raw_parts(next, bytes));
            }
            deliver(reduction, operands, total, first, count);
        }
    }
}
