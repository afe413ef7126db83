//! The sizes that `ccl sim` and `ccl tune` go through.

use super::bench::case::Operation;
use super::flags::{self, size};
use crate::{DataType, Result, raw::Collective};
use ccl_core::{error, selection::parts};

const MAX_BYTES: usize = 1 << 40;

#[derive(clap::Args)]
pub struct Sweep {
    /// The first size, counting the larger buffer [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: 128M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// The factor from one size to the next
    #[arg(short = 'f', long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(2..))]
    pub stepfactor: u32,
}

impl Sweep {
    /// The counts for those sizes, rising: at least one, and at least 1 unless it is a barrier's.
    pub fn counts(&self, collective: Collective, dtype: DataType, ranks: usize) -> Result<Vec<usize>> {
        let (first, last) = flags::sizes(self.minbytes, self.maxbytes, 128 << 20)?.into_inner();
        if last > MAX_BYTES {
            return Err(error!(InvalidArgument, "a size is at most 1 TiB, not {last} bytes"));
        }
        if collective == Collective::Barrier {
            return Ok(vec![0]);
        }
        let sizes =
            std::iter::successors(Some(first), |bytes| bytes.max(&1).checked_mul(self.stepfactor as usize));
        let count = |bytes: usize| (bytes / dtype.size() / parts(collective, ranks)).max(1);
        let mut counts: Vec<_> = sizes.take_while(|&bytes| bytes <= last).map(count).collect();
        counts.dedup();
        Ok(counts)
    }
}

/// Send and receive have no algorithms.
pub fn collective(text: &str) -> Result<Collective, String> {
    match text.trim().parse::<Collective>() {
        Ok(call) if call.is_point_to_point() => Err(format!("{call} has no algorithms to choose from")),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// One collective, or `all`.
pub fn collectives(text: &str) -> Result<Vec<Collective>, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        let all = Operation::all().into_iter().map(Operation::collective);
        return Ok(all.filter(|collective| !collective.is_point_to_point()).collect());
    }
    collective(text).map(|collective| vec![collective])
}
