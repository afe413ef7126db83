//! One rank of the benchmark: its buffers, its calls, and how they are timed.

use ccl::device::Backend;
use ccl::raw::{Call, Collective, Collective::*, Group, On};
use ccl::{Communicator, DataType, Op, Result};
use ccl_gpu::{Device, Memory, MemoryKind, Place, Queue};
use std::{sync::Arc, time::Instant};

const REPEATS: usize = 5;
const WARM_UPS: usize = 2;

pub struct Rank {
    pub comm: Communicator,
    pub queue: Box<dyn Queue>,
    /// The input and the output.
    pub buffers: [Box<dyn Memory>; 2],
    pub device: Arc<dyn Device>,
}

fn value(rank: usize, index: usize) -> f32 {
    (index % 8191 * (rank + 1)) as f32
}

impl Rank {
    pub fn new(comm: Communicator, bytes: usize) -> Result<Self> {
        let device = ccl_gpu::open(Backend::Cuda, 0)?;
        let allocate = || device.allocate(MemoryKind::Device, bytes);
        let mut rank = Self { comm, queue: device.queue()?, buffers: [allocate()?, allocate()?], device };
        // As in any CUDA program, the thread has its context current.
        crate::cuda::stream_of(&*rank.queue);
        let mut values: Vec<_> = (0..bytes / 4).map(|index| value(rank.comm.rank(), index)).collect();
        rank.copy(Place::Host(values.as_mut_ptr().cast()), rank.buffers[0].place(), bytes)?;
        rank.queue.finish().map(|()| rank)
    }

    pub fn copy(&mut self, from: Place, to: Place, bytes: usize) -> Result<()> {
        // SAFETY: the ends are our buffers, or a vector that is kept until the queue has finished.
        unsafe { self.queue.copy(from, to, bytes) }
    }

    /// Queues a call whose larger buffer has `bytes`. A send is from rank 0 to rank 1.
    pub fn call(&mut self, collective: Collective, bytes: usize) -> Result<()> {
        let [input, output] = self.buffers.each_ref().map(|buffer| buffer.place().address() as *mut u8);
        let (size, count, on) = (self.comm.size(), bytes / 4, On::new(self.queue.raw()));
        let counts = vec![count / size; size];
        let call = match collective {
            Send if self.comm.rank() == 0 => Call::send(input, count, DataType::F32, 1, 0),
            Send => Call::recv(output, count, DataType::F32, 0, 0),
            Allreduce | Broadcast => Call::new(collective, input, output, count, DataType::F32),
            _ => Call::new(collective, input, output, count / size, DataType::F32)
                .with_counts(&counts, &counts),
        };
        // SAFETY: the buffers outlive the queue's work.
        unsafe { self.comm.start_on(&call, &on) }.map(drop)
    }

    /// Queues a send to the other of two ranks, and a receive from it.
    pub fn exchange(&mut self, bytes: usize) -> Result<()> {
        let [input, output] = self.buffers.each_ref().map(|buffer| buffer.place().address() as *mut u8);
        let (peer, on, mut group) = (1 - self.comm.rank(), On::new(self.queue.raw()), Group::default());
        // SAFETY: the buffers outlive the queue's work.
        unsafe {
            group.add_on(&self.comm, &Call::send(input, bytes, DataType::U8, peer, 0), &on)?;
            group.add_on(&self.comm, &Call::recv(output, bytes, DataType::U8, peer, 0), &on)?;
            group.start().into_iter().try_for_each(|started| started.map(drop))
        }
    }

    /// Microseconds a step: the median over repeats of the slowest rank's mean.
    pub fn time(&mut self, steps: u32, mut step: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        let mut times = [0.0; WARM_UPS + REPEATS];
        for time in &mut times {
            self.comm.barrier()?;
            let start = Instant::now();
            (0..steps).try_for_each(|_| step(self))?;
            self.queue.finish()?;
            *time = start.elapsed().as_secs_f64() * 1e6 / f64::from(steps);
        }
        self.comm.allreduce(&mut times, Op::Max)?;
        times[WARM_UPS..].sort_by(f64::total_cmp);
        Ok(times[WARM_UPS + REPEATS / 2])
    }

    pub fn time_call(&mut self, steps: u32, collective: Collective, bytes: usize) -> Result<f64> {
        self.time(steps, |rank| rank.call(collective, bytes))
    }

    /// After an allreduce of `bytes`.
    pub fn check_sums(&mut self, bytes: usize) -> Result<()> {
        let (mut sums, size) = (vec![0f32; bytes / 4], self.comm.size());
        self.copy(self.buffers[1].place(), Place::Host(sums.as_mut_ptr().cast()), bytes)?;
        self.queue.finish()?;
        let is_right = |(index, &sum): (usize, &f32)| sum == value(size * (size + 1) / 2 - 1, index);
        assert!(sums.iter().enumerate().all(is_right), "wrong sums");
        Ok(())
    }

    pub fn report(&self, line: std::fmt::Arguments) {
        if self.comm.rank() == 0 {
            println!("{line}");
        }
    }

    /// Freeing memory waits for all streams of a process, so no thread does it before the others have finished.
    pub fn close(self) -> Result<()> {
        self.comm.close()
    }
}
