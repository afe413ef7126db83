//! `ccl bench`: times a collective and checks its results, with the flags and columns of nccl-tests.

pub(super) mod case;
pub(super) mod memory;
mod on_device;
mod pairs;
mod report;
pub(super) mod timing;
mod values;

use super::Outcome;
use super::flags::{self, seconds, size};
use crate::{Communicator, DataType, Op, Result, device::Backend};
use case::{Case, Operation};
use ccl_core::error;
use memory::Memory;
use std::{ffi::OsString, time::Duration};
use timing::{Iterations, Row};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: flags::Ranks,
    /// allreduce, reduce, broadcast, allgather(v), reduce_scatter, alltoall(v), gather, scatter, barrier or sendrecv
    #[arg(long, value_name = "NAME", default_value = "allreduce")]
    collective: Operation,
    /// The first size, counting the larger buffer [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: 256M; with --pairs, the only one, and 8M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// The factor from one size to the next
    #[arg(short = 'f', long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,
    /// i8 to u64, f16, bf16, f32, f64, f8e4m3 or f8e5m2; or nccl-tests' name, such as half
    #[arg(short, long, value_name = "TYPE", default_value = "f32", alias = "dtype")]
    datatype: DataType,
    /// sum, prod, min, max, avg, and, or, xor
    #[arg(short, long, default_value = "sum")]
    op: Op,
    /// Where the buffers are: host, level-zero, cuda or opencl
    #[arg(long, value_name = "NAME", default_value = "host", value_parser = device)]
    // With the full path, clap leaves the `Option` to the parser, for which `None` is the host.
    device: std::option::Option<Backend>,
    /// The root, where the collective has one
    #[arg(short, long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// Timed calls at each size [default: from 1000 for small sizes down to 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Calls before the timed ones [default: a fifth as many]
    #[arg(short, long, value_name = "N", alias = "warmup_iters")]
    warmup: Option<u64>,
    /// Time calls for this long in all, shared evenly among the sizes
    #[arg(long, value_name = "SECONDS", conflicts_with = "iters", value_parser = seconds)]
    duration: Option<Duration>,
    /// Time each pair of ranks by itself, and name slow ranks, hosts and links
    #[arg(long)]
    pairs: bool,
    /// Fail if the bus bandwidth at the last size, or that of any pair, is lower
    #[arg(long, value_name = "GB/S", value_parser = bandwidth)]
    min_busbw: Option<f64>,
    /// Print a JSON object for each size or pair, in place of the table
    #[arg(long)]
    json: bool,
}

fn device(text: &str) -> Result<Option<Backend>> {
    (!text.trim().eq_ignore_ascii_case("host")).then(|| text.parse()).transpose()
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().to_lowercase().trim_end_matches("gb/s").trim_end().parse().ok();
    number.filter(|&number| number >= 0.0).ok_or("it takes gigabytes a second, such as 12.5")
}

/// `command_line` starts this very benchmark again.
pub fn run(args: Args, command_line: &[OsString]) -> Outcome {
    let sizes = args.sizes()?;
    let advice = "for nccl-tests' -n, the number of timed calls, use --iters";
    let Some(ranks) = args.ranks.to_start(Some(advice))? else { return take_part(&args, &sizes) };
    args.check(ranks)?;
    args.device.map(Backend::devices).transpose()?;
    memory::check_room(args.case(sizes[sizes.len() - 1], ranks).room(), ranks)?;
    flags::start_ranks(ranks, command_line)
}

impl Args {
    /// At least one.
    fn sizes(&self) -> Result<Vec<usize>> {
        if self.collective == Operation::BARRIER {
            return Ok(vec![0]);
        }
        let usual_last = if self.pairs { 8 << 20 } else { 256 << 20 };
        let (first, last) = flags::sizes(self.minbytes, self.maxbytes, usual_last)?.into_inner();
        let next = |&bytes: &usize| {
            bytes.checked_mul(self.stepfactor as usize).map(|next| next.max(self.datatype.size()))
        };
        let sizes = std::iter::successors(Some(if self.pairs { last } else { first }), next);
        Ok(sizes.take_while(|&bytes| bytes <= last).collect())
    }

    /// Refuses once what every rank would refuse.
    fn check(&self, ranks: usize) -> Result<()> {
        if self.pairs && ranks < 2 {
            return Err(error!(InvalidArgument, "--pairs needs at least 2 ranks"));
        }
        let ranks = if self.pairs { 2 } else { ranks };
        if self.root >= ranks {
            return Err(error!(
                InvalidArgument,
                "--root is {}, but the ranks are 0 to {}",
                self.root,
                ranks - 1
            ));
        }
        let op = self.case(0, ranks).op;
        op.map_or(Ok(()), |op| ccl_core::kernel::Reduction::new(self.datatype, &op, ranks).map(drop))
    }

    fn case(&self, bytes: usize, ranks: usize) -> Case {
        Case::new(
            self.collective,
            bytes,
            self.datatype,
            &self.op,
            self.root,
            if self.pairs { 2 } else { ranks },
        )
    }

    /// For one of `rows` measurements.
    fn iterations(&self, case: &Case, rows: usize) -> Iterations {
        let calls = self.iters.unwrap_or(((64 << 20) / case.bytes().max(1)).clamp(5, 1000) as u64);
        let duration = self.duration.map(|all| all.div_f64(rows as f64));
        Iterations { warmup: self.warmup.unwrap_or(calls.div_ceil(5)), calls, duration }
    }
}

fn take_part(args: &Args, sizes: &[usize]) -> Outcome {
    let comm = crate::init()?;
    args.check(comm.size())?;
    let largest = args.case(sizes[sizes.len() - 1], comm.size());
    let mut memory = match args.device {
        Some(backend) => Box::new(on_device::OnDevice::new(backend, largest.room(), &comm)?),
        None => memory::allocate(largest.room(), &comm)?,
    };
    let mut report = report::Report::new(&comm, args.json);
    let rows = if args.pairs {
        pairs::measure(&comm, &largest, memory.as_mut(), args, &mut report)?
    } else {
        sweep(&comm, sizes, memory.as_mut(), args, &mut report)?
    };

    let wrong: usize = rows.iter().map(Row::wrong).sum();
    let judged = if args.pairs { &rows } else { &rows[rows.len() - 1..] };
    let lowest = judged.iter().map(|row| row.apart.busbw).fold(f64::INFINITY, f64::min);
    let failure = match args.min_busbw {
        _ if wrong > 0 => Some(format!("{wrong} elements were wrong")),
        Some(least) if lowest < least => {
            Some(format!("the bus bandwidth is {lowest:.3} GB/s, below --min-busbw {least}"))
        }
        _ => None,
    };
    // Before any rank exits, since a launcher then ends the rest.
    failure.iter().filter(|_| comm.rank() == 0).for_each(|failure| eprintln!("ccl: {failure}"));
    comm.close()?;
    Ok(failure.is_some().into())
}

fn sweep(
    comm: &Communicator,
    sizes: &[usize],
    memory: &mut dyn Memory,
    args: &Args,
    report: &mut report::Report,
) -> Outcome<Vec<Row>> {
    let mut rows = Vec::new();
    for &bytes in sizes {
        let case = args.case(bytes, comm.size());
        let row = timing::measure(comm, &case, memory, args.iterations(&case, sizes.len()))?;
        report.size(&case, &row, rows.is_empty())?;
        rows.push(row);
    }
    report.totals(&rows)?;
    Ok(rows)
}
