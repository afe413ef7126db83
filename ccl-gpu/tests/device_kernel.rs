//! The device kernel gives the bits of the host's, on the back end that `TEST_DEVICE` names.

use ccl_core::kernel::{self as host, Form, Reduction};
use ccl_core::{DataType, Op};
use ccl_gpu::kernel::{Arithmetic, Combine, Source};
use ccl_gpu::{Backend, Memory, MemoryKind, Place, Queue, Reducer};
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// Every operand has a lane of this many bytes, the same on the host and on the device.
const LANE: usize = 3 << 19;
const LANES: usize = 6;

struct Twin {
    queue: Box<dyn Queue>,
    reducer: Reducer,
    memory: Box<dyn Memory>,
    host: Vec<u8>,
    random: SmallRng,
}

impl Twin {
    fn new() -> Self {
        let backend: Backend = std::env::var("TEST_DEVICE").unwrap().parse().unwrap();
        backend.devices().unwrap();
        let device = ccl_gpu::open(backend, 0).unwrap();
        let (queue, memory) =
            (device.queue().unwrap(), device.allocate(MemoryKind::Device, LANES * LANE).unwrap());
        let reducer = Reducer::new(device).unwrap();
        let mut twin =
            Self { queue, reducer, memory, host: vec![0; LANES * LANE], random: SmallRng::seed_from_u64(1) };
        twin.upload(0, LANES * LANE);
        twin
    }

    fn copy(&mut self, from: Place, to: Place, bytes: usize) {
        // SAFETY: all operands lie in the twin's memory, or in a vector that outlives the wait.
        unsafe { self.queue.copy(from, to, bytes) }.unwrap();
        self.queue.finish().unwrap();
    }

    fn upload(&mut self, at: usize, bytes: usize) {
        let from = Place::Host(self.host[at..].as_mut_ptr());
        self.copy(from, self.memory.place().at(at), bytes);
    }

    /// Random bits, with many bytes that make zeros, subnormals, infinities, NaNs and near neighbours.
    fn fill(&mut self, at: usize, bytes: usize) {
        const EDGES: [u8; 10] = [0, 0, 0x80, 0x7F, 0xFF, 0x3F, 0x40, 0x3C, 0x7C, 0xF0];
        for byte in &mut self.host[at..][..bytes] {
            *byte = *EDGES.get(self.random.random_range(0..16)).unwrap_or(&self.random.random());
        }
        self.upload(at, bytes);
    }

    /// Runs one step on both sides, and compares final results and what lies round them.
    fn combine(
        &mut self,
        (dtype, op): (DataType, &Op),
        count: usize,
        sources: &[(usize, Form)],
        to: &[usize],
        result: Form,
    ) {
        let ranks = 3;
        let (arithmetic, factor) = Arithmetic::new(dtype, op, ranks).unwrap();
        let (base, host) = (self.memory.place(), self.host.as_mut_ptr());
        let source = |&(at, form): &(usize, Form)| Source { place: base.at(at), form };
        let targets = to.iter().map(|&at| base.at(at)).collect();
        let combine = Combine {
            arithmetic,
            factor,
            count,
            sources: sources.iter().map(source).collect(),
            targets,
            result,
        };
        // SAFETY: all operands lie in the twin's memory.
        unsafe { self.reducer.run(&combine) }.unwrap();

        let from: Vec<_> =
            sources.iter().map(|&(at, form)| host::Source { data: host.wrapping_add(at), form }).collect();
        let targets: Vec<_> = to.iter().map(|&at| host.wrapping_add(at)).collect();
        // SAFETY: each operand lies in its own lane, unless it is exactly a source.
        unsafe { Reduction::new(dtype, op, ranks).unwrap().combine(&from, &targets, result, count, false) }
            .unwrap();
        for &at in to.iter().filter(|_| result == Form::Final) {
            let mut got = vec![0; count * dtype.size() + 32];
            self.copy(base.at(at - 16), Place::Host(got.as_mut_ptr()), got.len());
            let wrong = got.iter().zip(&self.host[at - 16..]).position(|(got, wanted)| got != wanted);
            assert_eq!(wrong, None, "{op} of {count} {dtype} from {sources:?} to {at}");
        }
    }
}

fn operators(dtype: DataType) -> Vec<Op> {
    let own = if dtype.is_float() {
        vec![Op::PreMulSum(0.3)]
    } else {
        vec![Op::PreMulSum(-3.0), Op::BitAnd, Op::BitOr, Op::BitXor]
    };
    [vec![Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg], own].concat()
}

#[test]
#[ignore = "needs a device"]
fn every_type_and_operator_at_any_alignment() {
    let mut twin = Twin::new();
    for dtype in DataType::built_in() {
        for (count, skew) in [(66_001, 0), (1031, dtype.size()), (35, 1), (1, 3)] {
            let [a, b, c, out, other] = [0, 1, 2, 3, 4].map(|lane| lane * LANE + 64 + lane * skew);
            [a, b, c].into_iter().for_each(|at| twin.fill(at, count * dtype.size()));
            for op in &operators(dtype) {
                let (what, partial) = ((dtype, op), 5 * LANE);
                twin.combine(
                    what,
                    count,
                    &[(a, Form::Raw), (b, Form::Raw), (c, Form::Raw)],
                    &[out, other],
                    Form::Final,
                );
                twin.combine(what, count, &[(b, Form::Raw), (c, Form::Raw)], &[partial], Form::Partial);
                twin.combine(what, count, &[(out, Form::Raw), (partial, Form::Partial)], &[out], Form::Final);
                twin.combine(what, count, &[(a, Form::Raw)], &[out], Form::Final);
            }
        }
    }
}
