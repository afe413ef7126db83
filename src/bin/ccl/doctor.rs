//! `ccl doctor`: finds out why a job does not run.

mod findings;
mod host;
mod job;
mod process;

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// A rank of a running job of yours on this host: show its flight record, and who waits for whom.
    /// Without it, check this host, and under a launcher whether every rank reaches every other
    pid: Option<u32>,
}

pub fn run(args: Args) -> Outcome {
    args.pid.map_or_else(findings::run, process::examine)
}
