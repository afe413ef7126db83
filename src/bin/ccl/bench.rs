//! `ccl bench`: times a collective and checks its results, with the flags and columns of nccl-tests.

pub(super) mod case;
pub(super) mod memory;
mod on_device;
mod pairs;
mod report;
mod selection;
pub(super) mod timing;
mod values;

use super::Outcome;
use super::flags::{self, seconds, size};
use crate::{Communicator, DataType, Op, Result, device::Backend};
use case::{Case, Operation};
use ccl_core::error;
use memory::Memory;
use selection::Table;
use std::{ffi::OsString, time::Duration};
use timing::{Iterations, Row};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: flags::Ranks,
    /// allreduce, reduce, broadcast, allgather(v), reduce_scatter, alltoall(v), gather, scatter, barrier, sendrecv
    /// or all; several are separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = "allreduce", value_parser = selection::operations)]
    collective: Vec<std::vec::Vec<Operation>>,
    /// Force an algorithm such as ring, or each of several, or all [default: the library's choice]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', alias = "algo")]
    algorithm: Vec<String>,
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
    /// Time calls for this long in all, such as 30s or 5m, shared evenly among the rows
    #[arg(long, value_name = "TIME", conflicts_with = "iters", value_parser = seconds)]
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
    let advice = "for nccl-tests' -n, the number of timed calls, use --iters";
    let Some(ranks) = args.ranks.to_start(Some(advice))? else { return take_part(&args) };
    args.check(ranks)?;
    args.device.map(Backend::devices).transpose()?;
    memory::check_room(args.room(ranks)?, ranks)?;
    flags::start_ranks(ranks, command_line)
}

impl Args {
    fn operations(&self) -> Vec<Operation> {
        self.collective.concat()
    }

    /// At least one.
    fn sizes(&self, operation: Operation) -> Result<Vec<usize>> {
        if operation == Operation::BARRIER {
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
        selection::check(&self.operations(), &self.algorithm)?;
        if self.operations().iter().any(|operation| operation.collective().reduces()) {
            ccl_core::kernel::Reduction::new(self.datatype, &self.op, ranks)?;
        }
        Ok(())
    }

    fn case(&self, operation: Operation, bytes: usize, ranks: usize) -> Case {
        Case::new(operation, bytes, self.datatype, &self.op, self.root, if self.pairs { 2 } else { ranks })
    }

    /// The memory that a rank needs for the largest case.
    fn room(&self, ranks: usize) -> Result<usize> {
        self.operations().into_iter().try_fold(0, |most, operation| {
            let largest = self.sizes(operation)?.pop().unwrap_or(0);
            Ok(self.case(operation, largest, ranks).room().max(most))
        })
    }
}

/// One rank's run of all tables.
struct Bench<'a> {
    args: &'a Args,
    memory: Box<dyn Memory>,
    report: report::Report,
    /// The share of `--duration` that each table has.
    table_duration: Option<Duration>,
}

fn take_part(args: &Args) -> Outcome {
    let comm = crate::init()?;
    args.check(comm.size())?;
    let room = args.room(comm.size())?;
    let memory = match args.device {
        Some(backend) => Box::new(on_device::OnDevice::new(backend, room, &comm)?),
        None => memory::allocate(room, &comm)?,
    };
    let tables = selection::tables(&args.operations(), &args.algorithm, &comm.core().topology);
    let table_duration = args.duration.map(|all| all.div_f64(tables.len() as f64));
    let mut bench = Bench { args, memory, report: report::Report::new(&comm, args.json), table_duration };

    let mut has_failed = false;
    for table in &tables {
        let forced = table.options().map(|options| options.init()).transpose()?;
        let rows = bench.measure(forced.as_ref().unwrap_or(&comm), table.operation)?;
        forced.map(Communicator::close).transpose()?;
        // Among other collectives, a barrier is not held to a bandwidth.
        let min_busbw = args.min_busbw.filter(|_| table.operation != Operation::BARRIER || tables.len() == 1);
        let Some(failure) = judge(&rows, args.pairs, min_busbw) else { continue };
        has_failed = true;
        // Before any rank exits, since a launcher then ends the rest.
        if comm.rank() == 0 {
            let Table { operation, algorithm } = table;
            let algorithm = algorithm.as_ref().map_or(String::new(), |name| format!(" by {name}"));
            eprintln!("ccl: {}{algorithm}: {failure}", operation.name());
        }
    }
    comm.close()?;
    Ok(has_failed.into())
}

/// Why a table fails the run, if it does.
fn judge(rows: &[Row], are_pairs: bool, min_busbw: Option<f64>) -> Option<String> {
    let wrong: usize = rows.iter().map(Row::wrong).sum();
    let judged = if are_pairs { rows } else { &rows[rows.len() - 1..] };
    let lowest = judged.iter().map(|row| row.apart.busbw).fold(f64::INFINITY, f64::min);
    match min_busbw {
        _ if wrong > 0 => Some(format!("{wrong} elements were wrong")),
        Some(least) if lowest < least => {
            Some(format!("the bus bandwidth is {lowest:.3} GB/s, below --min-busbw {least}"))
        }
        _ => None,
    }
}

impl Bench<'_> {
    /// For one of a table's `rows` measurements.
    fn iterations(&self, case: &Case, rows: usize) -> Iterations {
        let calls = self.args.iters.unwrap_or(((64 << 20) / case.bytes().max(1)).clamp(5, 1000) as u64);
        let duration = self.table_duration.map(|table| table.div_f64(rows as f64));
        let warmup = self.args.warmup.unwrap_or(calls.div_ceil(5));
        Iterations { warmup, calls, duration, with_percentiles: true }
    }

    fn measure(&mut self, comm: &Communicator, operation: Operation) -> Outcome<Vec<Row>> {
        let sizes = self.args.sizes(operation)?;
        if self.args.pairs {
            let case = self.args.case(operation, sizes[0], comm.size());
            return pairs::measure(comm, &case, self);
        }
        let mut rows = Vec::new();
        for &bytes in &sizes {
            let case = self.args.case(operation, bytes, comm.size());
            let iterations = self.iterations(&case, sizes.len());
            let row = timing::measure(comm, &case, self.memory.as_mut(), iterations)?;
            self.report.size(&case, &row, rows.is_empty())?;
            rows.push(row);
        }
        self.report.totals(&rows)?;
        Ok(rows)
    }
}
