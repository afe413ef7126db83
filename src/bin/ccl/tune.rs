//! `ccl tune`: times every algorithm in a real job, and writes the fastest to a file for `CCL_TUNING_FILE`.

use super::bench::{case::Case, memory, memory::Memory, timing};
use super::{Outcome, flags, sweep};
use crate::raw::Collective::{self, *};
use crate::{Communicator, DataType, Op, Result};
use ccl_core::selection::{Method, Problem, Tuning, TuningRule, choose, parts};
use ccl_core::{Settings, error};
use std::{ffi::OsString, fs, io::Write, path::PathBuf, time::Duration};

/// The default stays unless another takes at most this share of its time, twice. A smaller gain may be noise.
const CLEAR_GAIN: f64 = 0.95;

const EVERY_COLLECTIVE: &str = "allreduce,reduce,broadcast,allgather,allgatherv,reduce_scatter,alltoall,alltoallv,gather,scatter,barrier";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: flags::Ranks,
    /// The file that rank 0 writes
    #[arg(short, long, value_name = "FILE", default_value = "ccl-tuning.txt")]
    output: PathBuf,
    /// The collectives, separated by commas [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = sweep::collective, default_value = EVERY_COLLECTIVE, hide_default_value = true)]
    collective: Vec<Collective>,
    #[command(flatten)]
    sweep: sweep::Sweep,
    /// How long to time one algorithm at one size
    #[arg(long, value_name = "SECONDS", default_value = "0.05", value_parser = flags::seconds)]
    duration: Duration,
}

/// `command_line` starts this very command again.
pub fn run(args: Args, command_line: &[OsString]) -> Outcome {
    let Some(ranks) = args.ranks.to_start(None)? else { return take_part(&args) };
    memory::check_room(args.room(ranks)?, ranks)?;
    flags::start_ranks(ranks, command_line)
}

fn case(collective: Collective, count: usize, ranks: usize) -> Result<Case> {
    let bytes = count * size_of::<f32>() * parts(collective, ranks);
    Ok(Case::new(collective.name().parse()?, bytes, DataType::F32, &Op::Sum, 0, ranks))
}

impl Args {
    /// Ranks agree on no size of an alltoallv, so one choice has to serve them all.
    fn counts(&self, collective: Collective, ranks: usize) -> Result<Vec<usize>> {
        let counts = self.sweep.counts(collective, ranks)?;
        Ok(if collective == Alltoallv { vec![counts[counts.len() * 2 / 3]] } else { counts })
    }

    /// The memory that a rank needs for the largest case.
    fn room(&self, ranks: usize) -> Result<usize> {
        self.collective.iter().try_fold(0, |most, &collective| {
            let count = self.counts(collective, ranks)?.pop().unwrap_or(0);
            Ok(case(collective, count, ranks)?.room().max(most))
        })
    }
}

fn take_part(args: &Args) -> Outcome {
    let comm = crate::init()?;
    let unwritable = |cause| format!("cannot write {}: {cause}", args.output.display());
    if comm.rank() == 0 {
        // Fails before the measuring, and leaves an earlier file as it is until the end.
        fs::File::options().create(true).append(true).open(&args.output).map_err(unwritable)?;
    }
    let settings = &comm.core().settings;
    let reproducible = [("CCL_REPRODUCIBLE", if settings.reproducible { "1" } else { "0" })];
    let defaults = Settings::new(reproducible.into_iter().collect())?;
    let mut tuner =
        Tuner { comm: &comm, args, defaults, memory: memory::allocate(args.room(comm.size())?, &comm)? };

    let mut text = format!("{}\n# Measured over {}.\n", Tuning::heading(), comm.member.transports());
    for &collective in &args.collective {
        let lines = tuner.tune(collective)?;
        if comm.rank() == 0 {
            std::io::stdout().write_all(lines.as_bytes())?;
        }
        text += &lines;
    }
    if comm.rank() == 0 {
        fs::write(&args.output, text).map_err(unwritable)?;
        writeln!(std::io::stdout(), "# To use these, set CCL_TUNING_FILE={}", args.output.display())?;
    }
    comm.close()?;
    Ok(0)
}

struct Tuner<'a> {
    comm: &'a Communicator,
    args: &'a Args,
    /// What holds with no file and nothing forced.
    defaults: Settings,
    memory: Box<dyn Memory>,
}

struct Winner {
    method: Method,
    /// In microseconds: its own time, and the default's.
    time: f64,
    usual: f64,
}

impl Tuner<'_> {
    /// A line for each size. All ranks see the same times, and so take the same turns.
    fn tune(&mut self, collective: Collective) -> Result<String> {
        let topology = &*self.comm.core().topology;
        let (hosts, ranks) = (topology.hosts().len(), topology.size());
        let mut methods = Method::all(collective, topology);
        if self.defaults.reproducible || topology.is_one_host() {
            methods.retain(|method| method.is_reproducible(collective, topology));
        }
        let (counts, mut lines) = (self.args.counts(collective, ranks)?, String::new());
        // A size speaks for those that are nearer to it, by ratio, than to the next.
        let reach = f64::from(self.args.sweep.stepfactor).sqrt();
        let mut from =
            if counts[0] <= 2 { 0 } else { ((counts[0] * size_of::<f32>()) as f64 / reach) as usize };
        for count in counts {
            let (case, bytes) =
                (case(collective, count, ranks)?, Problem::of_f32(collective, count, topology).bytes);
            let default = choose(Problem::of_bytes(collective, bytes, topology), &self.defaults).method();
            let Winner { method, time, usual } = self.fastest(collective, &case, default, &methods)?;
            let last = (bytes as f64 * reach) as usize;
            let bytes =
                if bytes == 0 { 0..=usize::MAX } else { std::mem::replace(&mut from, last + 1)..=last };
            let rule = TuningRule { collective, hosts, ranks, bytes, method }.to_string();
            let gain = if method == default {
                "the default".to_owned()
            } else {
                format!("{default} takes {usual:.1}")
            };
            lines += &format!("{rule:<82} # {time:.1} us; {gain}\n");
        }
        Ok(lines)
    }

    fn fastest(
        &mut self,
        collective: Collective,
        case: &Case,
        default: Method,
        methods: &[Method],
    ) -> Result<Winner> {
        let usual = self.time(collective, case, default)?;
        let mut best = (default, usual * CLEAR_GAIN);
        for &method in methods.iter().filter(|&&method| method != default) {
            let time = self.time(collective, case, method)?;
            best = if time < best.1 { (method, time) } else { best };
        }
        if best.0 == default {
            return Ok(Winner { method: default, time: usual, usual });
        }
        let (usual, time) = (self.time(collective, case, default)?, self.time(collective, case, best.0)?);
        let (method, time) = if time < usual * CLEAR_GAIN { (best.0, time) } else { (default, usual) };
        Ok(Winner { method, time, usual })
    }

    /// Microseconds a call on the slowest rank, in place and out of place alike.
    fn time(&mut self, collective: Collective, case: &Case, method: Method) -> Result<f64> {
        self.comm.core().try_method(collective, method);
        let iterations = timing::Iterations { warmup: 1, calls: 1, duration: Some(self.args.duration) };
        let row = timing::measure(self.comm, case, self.memory.as_mut(), iterations)?;
        if row.wrong() > 0 {
            return Err(error!(System, "{} elements of {collective} by {method} were wrong", row.wrong()));
        }
        Ok(f64::midpoint(row.apart.slowest.us, row.in_place.as_ref().unwrap_or(&row.apart).slowest.us))
    }
}
