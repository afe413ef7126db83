//! `ccl doctor`: finds out why a job does not run.

mod findings;
mod host;
mod job;
mod process;

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// A rank on this host, or what started the ranks, such as ccl run, torchrun or mpirun: show who waits for whom.
    /// Without it, check this host, and under a launcher whether every rank reaches every other
    pid: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(Args { pid, json }: Args) -> Outcome {
    match pid {
        Some(pid) => process::examine(pid, json),
        None => findings::run(json),
    }
}
