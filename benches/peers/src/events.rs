//! What is timed, at which sizes, and against which goals.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use std::{fmt, ops::RangeInclusive};

const K: usize = 1 << 10;
const M: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    Allreduce,
    ReduceScatter,
    Allgather,
    Broadcast,
    Alltoall,
}

impl Collective {
    pub const ALL: &[Self] =
        &[Self::Allreduce, Self::ReduceScatter, Self::Allgather, Self::Broadcast, Self::Alltoall];
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Network {
    /// Shared memory
    Shm,
    /// TCP over loopback
    Tcp,
    /// libfabric's tcp provider, against oneCCL on the same
    Ofi,
    /// Our transport on Intel MPI, against that MPI, which uses TCP over loopback
    IntelMpi,
    /// The same for Open MPI
    OpenMpi,
    /// The same for MPICH
    Mpich,
    /// Our transport on Intel MPI, against that MPI, which uses shared memory
    IntelMpiShm,
    /// The same for Open MPI
    OpenMpiShm,
    /// The same for MPICH
    MpichShm,
}

/// Bounds on the best peer's time over ours, within a range of sizes.
pub struct Goal {
    pub sizes: RangeInclusive<usize>,
    pub geometric_mean: Option<f64>,
    pub at_each_size: Option<f64>,
}

pub struct Event {
    pub network: Network,
    pub collective: Collective,
    pub ranks: usize,
    pub sizes: Vec<usize>,
    pub goals: Vec<Goal>,
}

impl Event {
    pub fn new(network: Network, collective: Collective, ranks: usize) -> Self {
        use {Collective::*, Network::*};
        let sizes: &[usize] = match (network, collective, ranks) {
            (Shm, Allreduce, 2) => &[8, 64, K, 8 * K, 64 * K, 512 * K, 4 * M, 32 * M, 256 * M],
            (_, Allreduce, 2) => &[8, 64, K, 8 * K, 64 * K, 512 * K, 4 * M, 32 * M],
            (_, Allreduce, _) => &[8, K, 8 * K, 64 * K, 512 * K, 4 * M, 32 * M],
            _ => &[64, K, 64 * K, 512 * K, 4 * M, 32 * M],
        };
        let goal = |sizes, geometric_mean, at_each_size| Goal { sizes, geometric_mean, at_each_size };
        let all = 0..=usize::MAX;
        // "No slower" is 0.9, and 0.8 where a collective only copies: peers are near the limit there, and noise decides.
        let goals = match (network, collective, ranks) {
            (Shm, Allreduce, 2) => vec![goal(all, Some(1.7), Some(0.9))],
            (Shm, ReduceScatter, 2) => vec![goal(all, Some(1.6), Some(0.9))],
            (Shm, Allgather, 2) => vec![goal(all, Some(1.25), Some(0.8))],
            (Shm, Broadcast | Alltoall, 2) => vec![goal(all, Some(1.2), Some(0.8))],
            (Shm, Allreduce, 4 | 8) => vec![goal(all, Some(1.4), None)],
            (Tcp, Allreduce, 2) => vec![goal(all, Some(1.2), Some(1.0))],
            (Ofi, Allreduce, 2) => {
                vec![goal(0..=K, Some(1.2), None), goal(K + 1..=usize::MAX, None, Some(0.9))]
            }
            (IntelMpi | OpenMpi | Mpich, Allreduce, 2) => {
                vec![goal(64 * K..=usize::MAX, None, Some(1.0 / 1.3))]
            }
            _ => Vec::new(),
        };
        let mut event = Self { network, collective, ranks, sizes: sizes.to_vec(), goals };
        let unit = event.smallest();
        event.sizes.retain(|&bytes| bytes >= unit);
        event
    }

    pub fn choose_sizes(&mut self, sizes: &[usize]) -> Result<()> {
        let (unit, mut sizes) = (self.smallest(), sizes.to_vec());
        sizes.sort_unstable();
        sizes.dedup();
        ensure!(sizes[0] >= unit, "{self} needs at least {unit} bytes");
        self.sizes = sizes;
        Ok(())
    }

    /// The bytes of one element in each block.
    fn smallest(&self) -> usize {
        let whole = matches!(self.collective, Collective::Allreduce | Collective::Broadcast);
        size_of::<f32>() * if whole { 1 } else { self.ranks }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} ranks, {}", name(self.collective), self.ranks, name(self.network))
    }
}

/// A value as the command line spells it.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub fn parse_size(text: &str) -> Result<usize> {
    let text = text.trim().to_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    let shift =
        ["K", "M", "G"].iter().position(|unit| text.ends_with(unit)).map_or(0, |index| 10 * (index + 1));
    let bytes = text.trim_end_matches(['K', 'M', 'G']).trim().parse::<usize>()?.checked_mul(1 << shift);
    bytes.filter(|&bytes| bytes <= 1 << 32).context("the most is 4G")
}

pub fn show_size(bytes: usize) -> String {
    match bytes {
        _ if bytes.is_multiple_of(M) => format!("{} MiB", bytes / M),
        _ if bytes.is_multiple_of(K) => format!("{} KiB", bytes / K),
        _ => format!("{bytes} B"),
    }
}
