//! The `ccl` command: a file for each subcommand, with its `Args` and its `run`.

mod bench;
mod doctor;
mod flags;
mod habits;
mod info;
mod run;
mod sim;
mod sweep;
mod trace;
mod tune;
mod words;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};
use std::ffi::OsString;

/// A subcommand's exit code, or a failure to print.
type Outcome<T = u8> = Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(name = "ccl", version, about)]
enum Subcommand {
    /// Start the ranks of a job on this host
    Run(run::Args),
    /// Time collectives and check their results
    Bench(bench::Args),
    /// Measure every algorithm in a job, and write the fastest to a file for CCL_TUNING_FILE
    Tune(tune::Args),
    /// Run every algorithm's plans on a virtual cluster, and compare them with the lower bound
    Sim(sim::Args),
    /// Show the version, the CPU's features, the devices, and every setting with its value and source
    Info(info::Args),
    /// Find out why a job is stuck or does not start
    Doctor(doctor::Args),
    /// Show where the time of a traced job went, and which rank made the others wait
    Trace(trace::Args),
}

/// Runs the command with `arguments` and returns its exit code.
///
/// `program` is the command line that starts this command again, for subcommands that are their own ranks.
pub fn main(program: &[OsString], mut arguments: Vec<OsString>) -> u8 {
    habits::respell(&Subcommand::command(), &mut arguments);
    let subcommand = match Subcommand::try_parse_from(["ccl".into()].into_iter().chain(arguments.clone())) {
        Ok(subcommand) => subcommand,
        Err(mut usage) => {
            if let Some(tip) = habits::tip(&arguments, &usage) {
                usage.remove(ContextKind::SuggestedArg);
                usage.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let outcome = match subcommand {
        Subcommand::Run(args) => run::run(args),
        Subcommand::Bench(args) => bench::run(args, &[program, &arguments].concat()),
        Subcommand::Doctor(args) => doctor::run(args),
        Subcommand::Sim(args) => sim::run(args),
        Subcommand::Tune(args) => tune::run(args, &[program, &arguments].concat()),
        Subcommand::Trace(args) => trace::run(args),
        Subcommand::Info(args) => info::run(args),
    };
    outcome.unwrap_or_else(|failure| {
        // A reader that has seen enough, as `head` has, is no news to the user.
        let cause = failure.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        if cause != Some(std::io::ErrorKind::BrokenPipe) {
            eprintln!("ccl: {failure}");
        }
        1
    })
}
