//! What the layers around a communicator tell its tracer.

use std::ops::Range;

/// Where a rank stands in its job.
#[derive(Clone, Default)]
pub struct RankContext {
    /// How many of the job's lower ranks are threads of this process.
    pub in_process: usize,
    /// What carries the communicator's data, such as `shm+tcp`.
    pub transports: String,
}

/// What a device did for a call. Times are nanoseconds of `CLOCK_MONOTONIC`.
pub struct DeviceWork<'a> {
    /// As [`last_collective`](crate::comm::Tracer::last_collective) gave it; 0 for sends and receives.
    pub number: u64,
    pub name: &'a str,
    pub device: &'a str,
    pub algorithm: &'a str,
    pub bytes: usize,
    /// When the caller's queue came to the call.
    pub reached: u64,
    pub span: Option<Range<u64>>,
}
