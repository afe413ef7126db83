//! `ccl tune`: times every algorithm in a real job, and writes the fastest to a file for `CCL_TUNING_FILE`.

mod report;

use super::bench::{case::Case, memory, memory::Memory, timing};
use super::{Outcome, flags, sweep};
use crate::raw::Collective::{self, *};
use crate::{Communicator, DataType, Op, Result};
use ccl_core::selection::{Method, Problem, Tuning, TuningRule, choose, parts};
use ccl_core::{Settings, error};
use report::Measurement;
use std::io::{self, Write};
use std::{ffi::OsString, fs, path::Path, path::PathBuf, time::Duration};

/// The default stays unless another takes at most this share of its time, twice. A smaller gain may be noise.
const CLEAR_GAIN: f64 = 0.95;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: flags::Ranks,
    /// The file that rank 0 writes
    #[arg(short, long, value_name = "FILE", default_value = "ccl-tuning.txt")]
    output: PathBuf,
    /// The collectives, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = sweep::collectives, default_value = "all")]
    collective: Vec<std::vec::Vec<Collective>>,
    /// Time reductions of each of these types, such as bf16,f32, and give each rules of its own
    /// [default: time f32, and use its rules for every type]
    #[arg(short, long, value_name = "TYPES", value_delimiter = ',', alias = "dtype")]
    datatype: Vec<DataType>,
    #[command(flatten)]
    sweep: sweep::Sweep,
    /// How long to time one algorithm at one size
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = flags::seconds)]
    duration: Duration,
}

/// `command_line` starts this very command again.
pub fn run(args: Args, command_line: &[OsString]) -> Outcome {
    let Some(ranks) = args.ranks.to_start(None)? else { return take_part(&args) };
    memory::check_room(args.room(ranks)?, ranks)?;
    check_writable(&args.output)?;
    flags::start_ranks(ranks, command_line)
}

/// The calls that one series of rules is for.
#[derive(Clone, Copy)]
struct Subject {
    collective: Collective,
    /// `None` for every type.
    dtype: Option<DataType>,
}

impl Subject {
    fn timed_type(self) -> DataType {
        self.dtype.unwrap_or(DataType::F32)
    }

    fn case(self, count: usize, ranks: usize) -> Result<Case> {
        let bytes = count * self.timed_type().size() * parts(self.collective, ranks);
        Ok(Case::new(self.collective.name().parse()?, bytes, self.timed_type(), &Op::Sum, 0, ranks))
    }
}

impl Args {
    /// A collective that only moves bytes is as fast for one type as for another.
    fn subjects(&self) -> Vec<Subject> {
        let mut subjects = Vec::new();
        for collective in self.collective.concat() {
            if collective.reduces() && !self.datatype.is_empty() {
                subjects
                    .extend(self.datatype.iter().map(|&dtype| Subject { collective, dtype: Some(dtype) }));
            } else {
                subjects.push(Subject { collective, dtype: None });
            }
        }
        subjects
    }

    /// Ranks agree on no size of an alltoallv, so one choice has to serve them all.
    fn counts(&self, subject: Subject, ranks: usize) -> Result<Vec<usize>> {
        let counts = self.sweep.counts(subject.collective, subject.timed_type(), ranks)?;
        Ok(if subject.collective == Alltoallv { vec![counts[counts.len() * 2 / 3]] } else { counts })
    }

    /// The memory that a rank needs for the largest case.
    fn room(&self, ranks: usize) -> Result<usize> {
        self.subjects().into_iter().try_fold(0, |most, subject| {
            let count = self.counts(subject, ranks)?.pop().unwrap_or(0);
            Ok(subject.case(count, ranks)?.room().max(most))
        })
    }
}

fn unwritable(path: &Path, cause: io::Error) -> String {
    format!("cannot write {}: {cause}", path.display())
}

/// Fails before the measuring, and leaves things as they are until its end.
fn check_writable(path: &Path) -> Result<(), String> {
    let checked = match fs::File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => fs::File::options().create(true).append(true).open(path).map(drop),
    };
    checked.map_err(|cause| unwritable(path, cause))
}

fn take_part(args: &Args) -> Outcome {
    let comm = crate::init()?;
    let mut out: Box<dyn Write> = Box::new(io::sink());
    if comm.rank() == 0 {
        check_writable(&args.output)?;
        out = Box::new(io::stdout());
    }
    let settings = &comm.core().settings;
    let reproducible = [("CCL_REPRODUCIBLE", if settings.reproducible { "1" } else { "0" })];
    let defaults = Settings::new(reproducible.into_iter().collect())?;
    let mut tuner =
        Tuner { comm: &comm, args, defaults, memory: memory::allocate(args.room(comm.size())?, &comm)? };

    let has_types = args.subjects().iter().any(|subject| subject.dtype.is_some());
    let mut text = format!("# Measured over {}.\n{}\n", comm.member.transports(), TuningRule::COLUMNS);
    write!(out, "{text}")?;
    let mut measurements = Vec::new();
    for subject in args.subjects() {
        tuner.tune(subject, &mut |measurement| {
            let line = format!("{measurement}\n");
            measurements.push(measurement);
            text += &line;
            out.write_all(line.as_bytes())
        })?;
    }
    if comm.rank() == 0 {
        let text = format!("{}\n{text}", Tuning::heading(has_types));
        fs::write(&args.output, text).map_err(|cause| unwritable(&args.output, cause))?;
    }
    write!(out, "{}", report::summary(&measurements, &args.output))?;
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

/// A method, and its microseconds a call.
#[derive(Clone, Copy)]
struct Timed {
    method: Method,
    us: f64,
}

impl Tuner<'_> {
    /// Finds a rule for each size. All ranks see the same times, and so take the same turns.
    fn tune(
        &mut self,
        subject: Subject,
        found: &mut dyn FnMut(Measurement) -> io::Result<()>,
    ) -> Outcome<()> {
        let Subject { collective, dtype } = subject;
        let topology = &*self.comm.core().topology;
        let (hosts, ranks) = (topology.hosts().len(), topology.size());
        let counts = self.args.counts(subject, ranks)?;
        // A size speaks for those that are nearer to it, by ratio, than to the next.
        let reach = f64::from(self.args.sweep.stepfactor).sqrt();
        let first_bytes = counts[0] * subject.timed_type().size();
        let mut from = if first_bytes <= 8 { 0 } else { (first_bytes as f64 / reach) as usize };
        for count in counts {
            let case = subject.case(count, ranks)?;
            let call = &case.calls(0, self.memory.base(), &case.buffers(0, false))[0];
            let problem = Problem::new(call, topology, self.comm.core().wire());
            let keeps_bits = self.defaults.reproducible || topology.is_one_host();
            let mut methods = Method::all(collective, topology);
            methods.retain(|&it| {
                problem.keeps_wire(it) && (!keeps_bits || it.is_reproducible(collective, topology))
            });

            let default = choose(problem, &self.defaults).method();
            let (best, default) = self.fastest(&case, default, &methods)?;
            let last = if problem.bytes == 0 { usize::MAX } else { (problem.bytes as f64 * reach) as usize };
            let bytes = if problem.bytes == 0 { 0..=last } else { from..=last };
            from = last.saturating_add(1);
            let rule = TuningRule { collective, dtype, hosts, ranks, bytes, method: best.method };
            found(Measurement { rule, bytes: case.bytes(), us: best.us, default })?;
        }
        Ok(())
    }

    /// Gives the winner, and the default.
    fn fastest(&mut self, case: &Case, default: Method, methods: &[Method]) -> Result<(Timed, Timed)> {
        let usual = self.time(case, default)?;
        let mut best = usual;
        for &method in methods.iter().filter(|&&method| method != default) {
            let timed = self.time(case, method)?;
            if timed.us < best.us.min(usual.us * CLEAR_GAIN) {
                best = timed;
            }
        }
        if best.method == default {
            return Ok((usual, usual));
        }
        let usual = self.time(case, default)?;
        let best = self.time(case, best.method)?;
        Ok((if best.us < usual.us * CLEAR_GAIN { best } else { usual }, usual))
    }

    /// On the slowest rank, in place and out of place alike.
    fn time(&mut self, case: &Case, method: Method) -> Result<Timed> {
        let (collective, duration) = (case.operation.collective(), Some(self.args.duration));
        self.comm.core().try_method(collective, method);
        let iterations = timing::Iterations { warmup: 1, calls: 1, duration, with_percentiles: false };
        let row = timing::measure(self.comm, case, self.memory.as_mut(), iterations)?;
        if row.wrong() > 0 {
            return Err(error!(System, "{} elements of {collective} by {method} were wrong", row.wrong()));
        }
        let in_place = row.in_place.as_ref().unwrap_or(&row.apart);
        Ok(Timed { method, us: f64::midpoint(row.apart.slowest.us, in_place.slowest.us) })
    }
}
