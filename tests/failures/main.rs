//! The promises of docs/failures.md, on one host.

mod chaos;
#[path = "../collective_check/mod.rs"]
mod collective_check;
mod death;
mod descriptors;
mod grow;
mod lateness;
mod mismatch;
mod operators;
mod panics;
mod recovery;
mod repair;
mod windows;

use ccl::{Communicator, Error, ErrorKind, Options, Result};
use test_support::Process;

/// Runs `body` on threads as ranks, and gives each one's result. No rank leaves before all have one.
fn outcomes<T: Send>(size: usize, body: impl Fn(&Communicator) -> Result<T> + Sync) -> Vec<Result<T>> {
    let options = Options::new().set("CCL_TIMEOUT", "120");
    options
        .local(size, |comm| Ok((body(&comm), comm)))
        .unwrap()
        .into_iter()
        .map(|(result, _)| result)
        .collect()
}

#[track_caller]
fn failed<T>(result: &Result<T>, kind: ErrorKind, words: &str) -> Error {
    let Err(error) = result else { panic!("no error, where one should say {words:?}") };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "wanted {kind:?} {words:?}, got {error:?}"
    );
    error.clone()
}

/// How errors name a rank.
fn named(rank: usize, process: &Process) -> String {
    format!(
        "rank {rank} (host {}, pid {})",
        rustix::system::uname().nodename().to_string_lossy(),
        process.id()
    )
}

fn die() -> ! {
    loop {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
}
