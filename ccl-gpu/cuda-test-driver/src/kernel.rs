//! What kernels/combine.cl does with its lists.

use crate::engine::{Launch, wait_until, word};
use crate::memory::reach;
use ccl_core::kernel::{Form, Reduction, Source};
use ccl_core::{DataType, DataType::*, Op};
use ccl_gpu::kernel::Format;
use ccl_gpu::streams::{LEAVE, LIST_WORDS};
use std::sync::atomic::Ordering::SeqCst;

pub fn run(Launch { format, lists, words, slots, progress, cancelled, mirror }: Launch) {
    assert!(words <= LIST_WORDS, "a list of {words} words does not fit the kernel");
    let is_cancelled = || word(cancelled).load(SeqCst) != 0;
    let progress = (progress != 0).then(|| word(progress));
    loop {
        let done = progress.map_or(0, |progress| progress.load(SeqCst));
        let at = |index: usize| word(lists + 8 * (done as usize % slots * words + index) as u64).load(SeqCst);
        wait_until(|| progress.is_none() || at(0) == done + 1 || is_cancelled());
        let list: Vec<_> = [is_cancelled().into()].into_iter().chain((1..words).map(at)).collect();
        if mirror != 0 {
            return (mirror..).step_by(8).zip(list).for_each(|(to, value)| word(to).store(value, SeqCst));
        }
        if list[0] != 0 {
            return;
        }
        let mut rest = &list[2..];
        while rest[0] != 0 {
            rest = step(format, rest);
        }
        let Some(progress) = progress else { return };
        progress.store(done + 1, SeqCst);
        if list[1] & LEAVE != 0 {
            return;
        }
    }
}

fn dtype(format: Format, is_signed: bool) -> DataType {
    let pairs = [
        [U8, U8],
        [U8, I8],
        [U16, I16],
        [U32, I32],
        [U64, I64],
        [F8E4M3; 2],
        [F8E5M2; 2],
        [F16; 2],
        [BF16; 2],
        [F32; 2],
        [F64; 2],
    ];
    pairs[format as usize][usize::from(is_signed)]
}

/// Runs the first step, and gives the words after it.
fn step(format: Format, words: &[u64]) -> &[u64] {
    let (bytes, field) =
        (words[0] as usize, |shift: u32, bits: u32| (words[1] >> shift & !(!0 << bits)) as usize);
    let (sources, rest) = words[2..].split_at(field(6, 5));
    let (targets, rest) = rest.split_at(field(11, 5));
    let ops =
        [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::PreMulSum(1.0), Op::BitAnd, Op::BitOr, Op::BitXor];
    let Some(op) = ops.get(field(0, 4)) else {
        // SAFETY: the ranges are checked.
        targets.iter().for_each(|&target| unsafe {
            std::ptr::copy(reach(sources[0], bytes), reach(target, bytes), bytes)
        });
        return rest;
    };
    assert!(format != Format::Bytes, "the copying kernel cannot reduce");
    let (dtype, result) =
        (dtype(format, field(4, 1) == 1), if field(5, 1) == 1 { Form::Final } else { Form::Partial });
    let (count, reduction) =
        (bytes / dtype.size(), |op: &Op| Reduction::new(dtype, op, field(37, 27)).unwrap());
    let place = |address, form| reach(address, count * reduction(op).width(form));
    let (factors, rest) = rest.split_at(if matches!(op, Op::PreMulSum(_)) { sources.len() } else { 0 });

    // The host's kernels know one factor, so each source is scaled by itself.
    let mut scaled = vec![vec![0u64; count]; factors.len()];
    let source = |(index, &address): (usize, &u64)| {
        let form = if field(16, 16) >> index & 1 == 1 { Form::Partial } else { Form::Raw };
        let source = Source { data: place(address, form), form };
        let Some(&bits) = factors.get(index).filter(|_| form == Form::Raw) else { return source };
        let factor = match dtype {
            F64 => f64::from_bits(bits),
            _ if dtype.is_float() => f32::from_bits(bits as u32).into(),
            _ => bits as i64 as f64,
        };
        let data = scaled[index].as_mut_ptr().cast();
        // SAFETY: the source is checked, and no accumulator of such a sum is wider than a word.
        unsafe { reduction(&Op::PreMulSum(factor)).combine(&[source], &[data], Form::Partial, count, false) }
            .unwrap();
        Source { data, form: Form::Partial }
    };
    let sources: Vec<_> = sources.iter().enumerate().map(source).collect();
    let targets: Vec<_> = targets.iter().map(|&address| place(address, result)).collect();
    // SAFETY: the ranges are checked.
    unsafe { reduction(op).combine(&sources, &targets, result, count, false) }.unwrap();
    rest
}
