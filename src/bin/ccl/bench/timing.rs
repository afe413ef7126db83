//! Times one case on one communicator, and checks what comes out.

use super::{case::Case, memory::Memory, values::Values};
use crate::{Communicator, Op, Result};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The most calls that are timed one by one.
const MAX_SAMPLES: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct Iterations {
    pub warmup: u64,
    pub calls: u64,
    /// In place of `calls`.
    pub duration: Option<Duration>,
    pub with_percentiles: bool,
}

/// One case, as all its ranks know it.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub algorithm: String,
    pub transport: String,
    pub device: String,
    pub apart: Timing,
    pub in_place: Option<Timing>,
    pub percentiles: Option<Percentiles>,
}

/// Of single calls out of place.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Percentiles {
    /// The mean over the ranks.
    pub median_us: f64,
    /// The highest of any rank, since one rank's noise holds all up.
    pub p99_us: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub calls: u64,
    /// The mean over the ranks, as in nccl-tests.
    pub time_us: f64,
    pub fastest: RankTime,
    pub slowest: RankTime,
    /// In GB/s.
    pub algbw: f64,
    pub busbw: f64,
    /// Elements, on all ranks together.
    pub wrong: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RankTime {
    pub rank: usize,
    pub us: f64,
}

impl Row {
    pub fn wrong(&self) -> usize {
        self.apart.wrong + self.in_place.as_ref().map_or(0, |timing| timing.wrong)
    }
}

pub fn measure(
    comm: &Communicator,
    case: &Case,
    memory: &mut dyn Memory,
    mut iterations: Iterations,
) -> Result<Row> {
    if case.can_run_in_place() {
        iterations.duration = iterations.duration.map(|both| both / 2);
    }
    let mut time = |in_place| Trial { comm, case, memory, in_place }.time(iterations);
    let (apart, in_place) = (time(false)?, case.can_run_in_place().then(|| time(true)).transpose()?);
    let samples = if iterations.duration.is_some() { apart.calls.div_ceil(4) } else { apart.calls };
    let mut trial = Trial { comm, case, memory, in_place: false };
    let percentiles =
        iterations.with_percentiles.then(|| trial.sample(samples.min(MAX_SAMPLES))).transpose()?;
    let calls = case.calls(comm.rank(), memory.base(), &case.buffers(comm.rank(), false));
    let algorithm = memory.algorithm(comm, &calls[0]).to_owned();
    Ok(Row {
        algorithm,
        transport: comm.member.transports(),
        device: memory.name().to_owned(),
        apart,
        in_place,
        percentiles,
    })
}

struct Trial<'a> {
    comm: &'a Communicator,
    case: &'a Case,
    memory: &'a mut dyn Memory,
    in_place: bool,
}

impl Trial<'_> {
    fn time(mut self, iterations: Iterations) -> Result<Timing> {
        self.prepare(0)?;
        self.run(1)?;
        let mut wrong = self.count_wrong(0)?;
        self.run(iterations.warmup)?;

        self.prepare(1)?;
        let (calls, elapsed) = match iterations.duration {
            Some(duration) => self.run_for(duration)?,
            None => (iterations.calls, self.run(iterations.calls)?),
        };
        // In place, each call has fed on the result of the one before.
        if !self.in_place {
            wrong += self.count_wrong(1)?;
        }

        let mut all = vec![[0.0; 2]; self.comm.size()];
        self.comm.allgather_into(
            &[elapsed.as_secs_f64() * 1e6 / calls as f64, wrong as f64],
            all.as_flattened_mut(),
        )?;
        let mut times: Vec<_> =
            all.iter().enumerate().map(|(rank, &[us, _])| RankTime { rank, us }).collect();
        times.sort_by(|left, right| left.us.total_cmp(&right.us));
        let time_us = times.iter().map(|time| time.us).sum::<f64>() / times.len() as f64;
        let (algbw, wrong) =
            (self.case.bytes() as f64 / time_us / 1e3, all.iter().map(|[_, wrong]| *wrong as usize).sum());
        let (fastest, slowest) = (times[0], times[times.len() - 1]);
        Ok(Timing { calls, time_us, fastest, slowest, algbw, busbw: algbw * self.case.bus_factor(), wrong })
    }

    fn run(&mut self, times: u64) -> Result<Duration> {
        let rank = self.comm.rank();
        let calls = self.case.calls(rank, self.memory.base(), &self.case.buffers(rank, self.in_place));
        self.comm.barrier()?;
        let start = Instant::now();
        // SAFETY: the memory has the room that the largest case asked for.
        unsafe { self.memory.run(self.comm, &calls, times) }?;
        Ok(start.elapsed())
    }

    /// Times further calls one by one. Among those that give the mean, reading the clock would slow short calls,
    /// and waiting for each call would leave a device idle.
    fn sample(&mut self, count: u64) -> Result<Percentiles> {
        self.prepare(0)?;
        let rank = self.comm.rank();
        let calls = self.case.calls(rank, self.memory.base(), &self.case.buffers(rank, self.in_place));
        let mut times = vec![Duration::MAX; count as usize + 1];
        self.comm.barrier()?;
        let mut start = Instant::now();
        for time in &mut times {
            // SAFETY: as in `run`.
            unsafe { self.memory.run(self.comm, &calls, 1) }?;
            let end = Instant::now();
            *time = end - start;
            start = end;
        }
        // The first call also waits for the last rank to leave the barrier.
        let times = &mut times[1..];
        times.sort();
        let mut all = vec![[0.0; 2]; self.comm.size()];
        self.comm.allgather_into(&[[50, 99].map(|percent| percentile(times, percent))], &mut all)?;
        Ok(Percentiles {
            median_us: all.iter().map(|[median, _]| median).sum::<f64>() / all.len() as f64,
            p99_us: all.iter().map(|&[_, p99]| p99).fold(0.0, f64::max),
        })
    }

    /// Runs growing batches, since the ranks have to agree on when to stop.
    fn run_for(&mut self, duration: Duration) -> Result<(u64, Duration)> {
        let (mut calls, mut elapsed, mut batch) = (0, Duration::ZERO, 1);
        loop {
            elapsed += self.run(batch)?;
            calls += batch;
            let mut used = [elapsed.div_duration_f64(duration)];
            self.comm.allreduce(&mut used, Op::Max)?;
            if used[0] >= 1.0 {
                return Ok((calls, elapsed));
            }
            batch = ((calls as f64 * (1.0 / used[0] - 1.0)) as u64).clamp(1, calls);
        }
    }

    fn values(&self, round: u64) -> Values {
        let salt = (self.case.count as u64) << 2 | u64::from(self.in_place) << 1 | round;
        Values {
            dtype: self.case.dtype,
            op: self.case.op.clone(),
            ranks: self.case.ranks,
            wire: self.comm.wire(),
            salt,
        }
    }

    /// Poisons the output with bytes that are no right value of any type, and writes the input.
    fn prepare(&mut self, round: u64) -> Result<()> {
        let ([input, output], values) =
            (self.case.buffers(self.comm.rank(), self.in_place), self.values(round));
        output.blocks().try_for_each(|(range, _)| self.memory.write(range, &|block| block.fill(0xFF)))?;
        input
            .blocks()
            .try_for_each(|(range, content)| self.memory.write(range, &|block| values.fill(block, content)))
    }

    fn count_wrong(&mut self, round: u64) -> Result<usize> {
        let ([_, output], values) = (self.case.buffers(self.comm.rank(), self.in_place), self.values(round));
        output
            .blocks()
            .map(|(range, content)| self.memory.read(range, &|block| values.count_wrong(block, content)))
            .sum()
    }
}

/// In microseconds, by the nearest-rank method.
fn percentile(sorted: &[Duration], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e6
}

#[cfg(test)]
mod tests {
    use super::{super::memory, *};
    use crate::{DataType, raw::Call};
    use std::ops::Range;

    /// On rank 1, the last element of each call is not delivered.
    struct Lossy(Box<dyn Memory>);

    // SAFETY: it passes on the base of the memory that it wraps.
    unsafe impl Memory for Lossy {
        fn name(&self) -> &'static str {
            "lossy"
        }

        fn base(&mut self) -> *mut u8 {
            self.0.base()
        }

        fn write(&mut self, range: Range<usize>, fill: &dyn Fn(&mut [u8])) -> Result<()> {
            self.0.write(range, fill)
        }

        fn read(&mut self, range: Range<usize>, count: &dyn Fn(&[u8]) -> usize) -> Result<usize> {
            self.0.read(range, count)
        }

        unsafe fn run(&self, comm: &Communicator, calls: &[Call], times: u64) -> Result<()> {
            let last = calls[0].output.wrapping_add(calls[0].count - 1);
            // SAFETY: by the caller's promise; the elements are bytes.
            unsafe {
                let before = last.read();
                self.0.run(comm, calls, times)?;
                if comm.rank() == 1 {
                    last.write(before);
                }
            }
            Ok(())
        }
    }

    #[test]
    fn rare_slow_calls_show_in_the_high_percentile_alone() {
        let times =
            |fast, slow| [vec![Duration::from_secs(1); fast], vec![Duration::from_secs(9); slow]].concat();
        for (times, expected) in
            [(times(98, 2), [1e6, 9e6]), (times(99, 1), [1e6, 1e6]), (times(4, 1), [1e6, 9e6])]
        {
            assert_eq!([50, 99].map(|percent| percentile(&times, percent)), expected);
        }
    }

    #[test]
    fn every_rank_learns_of_an_element_lost_on_one() {
        let counts = crate::local(3, |comm| {
            let case = Case::new("allreduce".parse()?, 5000, DataType::U8, &Op::Sum, 0, 3);
            let mut memory = Lossy(memory::allocate(case.room(), &comm)?);
            let row = measure(
                &comm,
                &case,
                &mut memory,
                Iterations { warmup: 1, calls: 2, duration: None, with_percentiles: false },
            )?;
            Ok((row.apart.wrong, row.wrong()))
        });
        assert_eq!(counts.unwrap(), [(2, 3); 3]);
    }
}
