//! Runs any built-in reduction, one stage after the other on a block that stays in the cache.

use super::{Form, Operands, Reduction, Source, copy::copy_one, memory::Block, stages::Stages};

/// # Safety
/// As for [`Reduction::combine`].
pub(super) unsafe fn combine(reduction: &Reduction, stages: &Stages, operands: &Operands) {
    let (mut total, mut spare) = (Block::new(), Block::new());
    let (total, spare) = (total.start(), spare.start());
    let constant = stages.constant.as_ptr();
    let mut done = 0;
    while done < operands.count {
        let count = (operands.count - done).min(Block::BYTES >> stages.width.trailing_zeros());
        let start = |source: &Source| source.data.wrapping_add(done * reduction.width(source.form));
        // SAFETY: the operands hold `done + count` elements, and the blocks `count` accumulators.
        unsafe {
            let accumulators = |source: &Source, block: *mut u8| {
                let is_raw = source.form == Form::Raw;
                match stages.widen {
                    Some(widen) if is_raw => widen(block, start(source), count),
                    _ => copy_one(start(source), block, count * stages.width, false),
                }
                if let (Some(scale), true) = (stages.scale, is_raw) {
                    scale(block, constant, count);
                }
            };
            accumulators(&operands.sources[0], total);
            for source in &operands.sources[1..] {
                if source.form == Form::Raw && (stages.widen.is_some() || stages.scale.is_some()) {
                    accumulators(source, spare);
                    (stages.reduce)(total, spare, count);
                } else {
                    (stages.reduce)(total, start(source), count);
                }
            }
            let mut result = total;
            if operands.result == Form::Final {
                if let Some(divide) = stages.divide {
                    divide(total, constant, count);
                }
                if let Some(narrow) = stages.narrow {
                    narrow(spare, total, count);
                    result = spare;
                }
            }
            deliver(reduction, operands, result, done, count);
        }
        done += count;
    }
}

/// Copies the result for the `count` elements from `first` on to each destination.
///
/// # Safety
/// `block` and the destinations hold those elements.
#[inline(always)]
pub(super) unsafe fn deliver(
    reduction: &Reduction,
    operands: &Operands,
    block: *const u8,
    first: usize,
    count: usize,
) {
    let width = reduction.width(operands.result);
    for (place, destination) in operands.destinations.iter().enumerate() {
        let to = destination.wrapping_add(first * width);
        // SAFETY: the caller vouches for both.
        unsafe { copy_one(block, to, count * width, place == 0 && operands.stream_first) }
    }
}
