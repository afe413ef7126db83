//! `ccl doctor`: finds out why a job does not run.

mod process;

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// A rank of a running job of yours on this host: show its flight record, and who waits for whom
    pid: u32,
}

pub fn run(args: Args) -> Outcome {
    process::examine(args.pid)
}
