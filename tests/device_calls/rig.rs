//! A rank with a device, and a check that a call there leaves the very bytes that it leaves on the host.

#[path = "../collective_check/cases.rs"]
mod cases;

pub use cases::COLLECTIVES;

use cases::{first_difference, uneven};
use ccl::device::{Backend, Buffer, Device, Queue};
use ccl::raw::{Call, Collective, Collective::*, On, Request};
use ccl::{Communicator, DataType, Op};
use ccl_core::comm::extent;

pub const DEFAULT: &[(&str, &str)] = &[];
pub const SLICES: &[(&str, &str)] = &[("CCL_DEVICE_PATH", "slices")];
pub const STAGED: &[(&str, &str)] = &[("CCL_DEVICE_PATH", "staged")];
pub const OVER_TCP: &[(&str, &str)] = &[("CCL_ATL_SHM", "0"), ("CCL_ATL_TRANSPORT", "tcp")];

const GUARD: usize = 64;

pub fn backend() -> Backend {
    std::env::var("TEST_DEVICE").expect("TEST_DEVICE names the back end").parse().unwrap()
}

pub fn has_one_queue() -> bool {
    std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|queues| queues == "1")
}

/// The settings that lead this back end down different paths on one host.
pub fn paths() -> Vec<&'static [(&'static str, &'static str)]> {
    if backend() == Backend::OpenCl { vec![DEFAULT] } else { vec![DEFAULT, SLICES, STAGED] }
}

/// Bytes that differ for each seed. As floats they are finite and near 1, so their sum depends on its order.
pub fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut word = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state ^ state >> 29) & 0x87ff_87ff_87ff_87ff | 0x3800_3800_3800_3800).to_le_bytes()
    };
    // A prime period keeps large buffers quick to make, and still shows every misplaced stretch.
    let period: Vec<_> = (0..bytes.div_ceil(8).min(8191)).flat_map(|_| word()).collect();
    let mut all = period.repeat(bytes.div_ceil(period.len().max(1)));
    all.truncate(bytes);
    all
}

#[derive(Clone, Debug)]
pub struct Case {
    pub collective: Collective,
    pub count: usize,
    pub dtype: DataType,
    pub op: Op,
    pub root: usize,
    pub in_place: bool,
    /// The bytes by which the buffers are out of line.
    pub skew: usize,
}

impl Case {
    pub fn new(collective: Collective, count: usize) -> Self {
        Self { collective, count, dtype: DataType::F32, op: Op::Sum, root: 0, in_place: false, skew: 0 }
    }
}

pub struct Rig {
    pub queue: Queue,
    /// The input's allocation and the output's, which stay the same from call to call.
    pub arenas: [Buffer<u8>; 2],
    pub comm: Communicator,
    pub device: Device,
    calls: u64,
}

impl Rig {
    pub fn new(bytes: usize) -> Self {
        Self::with(ccl::init().unwrap(), 0, bytes)
    }

    pub fn with(comm: Communicator, device: usize, bytes: usize) -> Self {
        let device = Device::open(backend(), device).unwrap();
        let mut queue = device.queue().unwrap();
        let arenas = [0, 1].map(|_| queue.upload(&vec![0; bytes + 4 * GUARD]).unwrap());
        Self { queue, arenas, comm, device, calls: 0 }
    }

    /// Starts `call` on these buffers, at these offsets in bytes.
    pub fn start(&self, call: &Call, buffers: [&Buffer<u8>; 2], offsets: [usize; 2]) -> ccl::Result<Request> {
        let (mut call, [input, output]) = (call.clone(), buffers.map(Buffer::raw));
        (call.input, call.output) = (input.0, output.0);
        let on = On::new(self.queue.raw()).with_offsets(input.1 + offsets[0], output.1 + offsets[1]);
        // SAFETY: the tests wait for the queue before they drop a buffer.
        unsafe { self.comm.start_on(&call, &on) }
    }

    pub fn check(&mut self, case: &Case) {
        self.check_through(case, |rig, call, buffers, offsets| {
            rig.start(call, buffers, offsets).unwrap().wait().map(drop).unwrap()
        });
    }

    /// `run` makes the call on the device, as [`start`](Self::start) does.
    pub fn check_through(
        &mut self,
        case: &Case,
        run: impl FnOnce(&Self, &Call, [&Buffer<u8>; 2], [usize; 2]),
    ) {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let receiver = if case.collective == Allgatherv { 0 } else { rank };
        let (sent, received): (Vec<_>, Vec<_>) = (0..size)
            .map(|peer| (uneven(case.count, rank, peer), uneven(case.count, peer, receiver)))
            .unzip();
        let count = if case.collective == Barrier { 0 } else { case.count };
        let mut call = Call::new(case.collective, std::ptr::null(), std::ptr::null_mut(), count, case.dtype)
            .with_op(case.op.clone())
            .with_root(case.root % size)
            .with_counts(&sent, &received);
        let extent = extent(&call, rank, size).unwrap();
        let shift = extent.in_place.filter(|_| case.in_place);
        let (start, sides) = (GUARD + case.skew, [0, usize::from(shift.is_none())]);
        let uses_both = extent.input > 0 && extent.output > 0;
        let shift = shift.filter(|_| uses_both).unwrap_or(0);
        let offsets = [start + (-shift).max(0) as usize, start + shift.max(0) as usize];

        self.calls += 1;
        let bytes = extent.larger() + 3 * GUARD;
        let mut host = [0, 1].map(|side| noise(self.calls << 16 | (2 * rank + side) as u64, bytes));
        let mut buffers = self.arenas.each_ref().map(|arena| arena.slice(..bytes).unwrap());
        buffers.iter_mut().zip(&host).for_each(|(buffer, host)| self.queue.write(buffer, host).unwrap());
        run(self, &call, sides.map(|side| &buffers[side]), offsets);

        let starts = host.each_mut().map(|host| host.as_mut_ptr());
        (call.input, call.output) =
            (starts[0].wrapping_add(offsets[0]), starts[sides[1]].wrapping_add(offsets[1]));
        // SAFETY: both vectors have room for the larger buffer after their guard.
        unsafe { self.comm.run(&call) }.unwrap();
        for (buffer, wanted) in buffers.iter().zip(&host) {
            let got = self.queue.download(buffer).unwrap();
            let first_wrong = || first_difference(&got, wanted);
            assert!(got == *wanted, "{case:?} on rank {rank} of {size}: byte {:?} is wrong", first_wrong());
        }
    }

    /// Every collective, in place and out of place, with roots that go round.
    pub fn check_all(&mut self, counts: &[usize]) {
        for (root, (&count, collective)) in
            counts.iter().flat_map(|count| COLLECTIVES.map(|each| (count, each))).enumerate()
        {
            for in_place in [false, true] {
                self.check(&Case { root, in_place, ..Case::new(collective, count) });
            }
        }
    }
}
