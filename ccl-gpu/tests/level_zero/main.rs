//! The Level Zero back end, below the collectives. The suites of xtask set the driver up.

mod any_driver;
mod intel_software;
mod native;
mod test_driver;

use bytemuck::{cast_slice, cast_slice_mut};
use ccl_core::{DataType, Op, kernel::Form};
use ccl_gpu::{
    Backend, Device, Execution, KernelDevice, Memory, MemoryKind, Place, Queue, Reducer,
    kernel::{Arithmetic, Combine, Source},
};
use std::{sync::Arc, thread, time::Duration, time::Instant};

struct Gpu {
    device: Arc<dyn KernelDevice>,
    queue: Box<dyn Queue>,
    reducer: Reducer,
}

impl Gpu {
    fn open(index: usize) -> Self {
        Self::on(ccl_gpu::open(Backend::LevelZero, index).unwrap())
    }

    fn on(device: Arc<dyn Device>) -> Self {
        let reducer = Reducer::new(device.clone()).unwrap();
        let Execution::Kernels(device) = device.execution() else { panic!("it runs no kernels") };
        Self { queue: device.queue().unwrap(), reducer, device }
    }

    fn copy(&mut self, from: Place, to: Place, bytes: usize) {
        // SAFETY: the tests keep their operands until the queue has finished.
        unsafe { self.queue.copy(from, to, bytes) }.unwrap();
        self.queue.finish().unwrap();
    }

    fn sum(&mut self, sources: &[Place], target: Place, count: usize) {
        let combine = Combine {
            arithmetic: Arithmetic::new(DataType::U32, &Op::Sum, sources.len()).unwrap().0,
            factor: 0,
            count,
            sources: sources.iter().copied().map(Source::raw).collect(),
            targets: vec![target],
            result: Form::Final,
        };
        // SAFETY: the tests keep their operands.
        unsafe { self.reducer.run(&combine) }.unwrap();
    }

    fn write(&mut self, to: Place, values: &[u32]) {
        let from = Place::Host(cast_slice::<_, u8>(values).as_ptr().cast_mut());
        self.copy(from, to, size_of_val(values));
    }

    fn holding(&mut self, values: &[u32]) -> Box<dyn Memory> {
        let memory = self.device.allocate(MemoryKind::Device, size_of_val(values)).unwrap();
        self.write(memory.place(), values);
        memory
    }

    fn read(&mut self, from: Place, count: usize) -> Vec<u32> {
        let mut values = vec![0u32; count];
        let to = Place::Host(cast_slice_mut::<_, u8>(&mut values).as_mut_ptr());
        self.copy(from, to, 4 * count);
        values
    }
}

fn multiples(factor: u32, count: usize) -> Vec<u32> {
    (1..=count as u32).map(|index| index.wrapping_mul(factor)).collect()
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < test_support::DEADLINE, "the device does not get there");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn assert_refused<T>(result: ccl_core::Result<T>, words: &str) {
    let message = result.err().expect("it was not refused").to_string();
    assert!(message.contains(words), "{message}");
}
