//! What the kernels' tests share: buffers with guards, hard values, and a call that checks its own footprint.

mod agreement;
mod codec;
mod formats;
mod promises;

use super::{Form, Isa, Reduction, Source};
use crate::{DataType, Op};
use rand::{Rng, rngs::SmallRng};
use std::{io::Write, sync::Once};

/// The sets that this CPU can run. The others are named once, past the test harness's capture.
fn available_sets() -> Vec<Isa> {
    static REPORT: Once = Once::new();
    let (available, missing): (Vec<_>, Vec<_>) = Isa::ALL.into_iter().partition(|isa| isa.is_available());
    REPORT.call_once(|| {
        for isa in missing {
            writeln!(std::io::stderr(), "skipped: {} kernels, which this CPU cannot run", isa.name())
                .unwrap();
        }
    });
    available
}

fn operators(dtype: DataType) -> Vec<Op> {
    let mut all = vec![Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg];
    if dtype.is_float() {
        all.push(Op::PreMulSum(-0.3));
    } else {
        all.extend([Op::PreMulSum(-3.0), Op::BitAnd, Op::BitOr, Op::BitXor]);
    }
    all
}

/// Elements whose top bytes are often those of zeros, subnormals, infinities, NaNs, or of values near 1.
fn hard_values(random: &mut SmallRng, width: usize, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; width * count];
    random.fill(&mut bytes[..]);
    // Without calm stretches, every vector would hold a NaN and the path for none would never run.
    let wildness = [0.0, 0.02, 0.5][random.random_range(0..3)];
    for element in bytes.chunks_mut(width) {
        let (top, rest) = element.split_last_mut().unwrap();
        if !random.random_bool(wildness) {
            *top = *top & 0x80 | random.random_range(0x3e..0x42);
        } else if random.random_bool(0.7) {
            *top = *top & 0x80 | [0, 0, 0x7f, 0x7c][random.random_range(0..4)];
            if random.random() {
                rest.fill(0);
                if let Some(next) = rest.last_mut() {
                    *next = [0, 0x80, 0xf0][random.random_range(0..3)];
                }
            }
        }
    }
    bytes
}

/// Bytes at a chosen distance from a cache line, with guards on both sides.
struct Guarded {
    memory: Vec<u8>,
    start: usize,
    length: usize,
}

impl Guarded {
    const GUARD: u8 = 0xa5;

    fn new(content: &[u8], misalignment: usize) -> Self {
        let mut memory = vec![Self::GUARD; content.len() + 320];
        let start = memory.as_ptr().align_offset(64) + 64 + misalignment % 64;
        memory[start..][..content.len()].copy_from_slice(content);
        Self { memory, start, length: content.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn content(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (content, after) = rest.split_at(self.length);
        assert!(before.iter().chain(after).all(|&byte| byte == Self::GUARD), "wrote out of bounds");
        content
    }
}

/// How the buffers of a call lie. None of it may change the result.
#[derive(Clone, Copy, Debug, Default)]
struct Placement {
    /// Buffer `k` starts `k + 1` times this far from a cache line.
    misalignment: usize,
    more_destinations: usize,
    /// The source that is also the first destination, if its width allows.
    in_place: Option<usize>,
    stream: bool,
}

fn combine(reduction: &Reduction, inputs: &[(Form, &[u8])], result: Form, placement: Placement) -> Vec<u8> {
    let count = inputs[0].1.len() / reduction.width(inputs[0].0);
    let blank = vec![0x5a; count * reduction.width(result)];
    let contents =
        inputs.iter().map(|input| input.1).chain(vec![&blank[..]; 1 + placement.more_destinations]);
    let mut buffers: Vec<_> =
        contents.zip(1..).map(|(content, k)| Guarded::new(content, k * placement.misalignment)).collect();
    let mut written: Vec<_> = (inputs.len()..buffers.len()).collect();
    if let Some(source) = placement.in_place.filter(|&source| inputs[source].1.len() == blank.len()) {
        written[0] = source;
    }
    let sources: Vec<_> =
        inputs.iter().zip(&mut buffers).map(|(&(form, _), at)| Source { data: at.pointer(), form }).collect();
    let destinations: Vec<_> = written.iter().map(|&index| buffers[index].pointer()).collect();
    // SAFETY: every buffer holds `count` elements of its form.
    unsafe { reduction.combine(&sources, &destinations, result, count, placement.stream) }.unwrap();

    let output = buffers[written[0]].content();
    for (index, buffer) in buffers.iter().enumerate() {
        if written.contains(&index) {
            assert!(buffer.content() == output, "destinations differ");
        } else if let Some(input) = inputs.get(index) {
            assert!(buffer.content() == input.1, "a source changed");
        }
    }
    output.to_vec()
}
