//! The test binary, started again as the ranks of a job.

use crate::{Finished, Process};
use std::{net::TcpListener, ops::Range, process::Command};

const RANK_VARIABLE: &str = "TEST_RANK";

/// A command that runs only the calling test again. Call it from the test's own thread.
pub fn this_test() -> Command {
    let thread = std::thread::current();
    let name = thread.name().filter(|name| *name != "main").expect("not on a test's own thread");
    let mut command = Command::new(std::env::current_exe().expect("cannot find the test binary"));
    command.args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
    command
}

/// This process's rank, if [`start_ranks`] started it.
pub fn rank() -> Option<usize> {
    std::env::var(RANK_VARIABLE).ok()?.parse().ok()
}

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).expect("no free port").port()
}

/// The calling test as one of `size` ranks that meet at a loopback port.
pub fn rank_command(own: usize, size: usize, port: u16) -> Command {
    assert!(rank().is_none(), "a rank must not start ranks");
    let mut command = this_test();
    command
        .env(RANK_VARIABLE, own.to_string())
        .env("RANK", own.to_string())
        .env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
    command
}

/// `ccl run --replace` with the calling test as `ranks`, of `size` in all. If they are not all, the command has to
/// [enter](crate::Hosts::enter) a host. `ccl` is the command's file.
pub fn replacing(ccl: &str, ranks: Range<usize>, size: usize, replacements: usize) -> Command {
    let mut script = format!("export RANK=$((LOCAL_RANK + {})) WORLD_SIZE={size}; ", ranks.start);
    if ranks.len() < size {
        script += &format!("export MASTER_ADDR={} MASTER_PORT=29500; ", crate::Hosts::ipv4(0));
    }
    script += &format!(r#"{RANK_VARIABLE}=$RANK exec "$0" "$@""#);
    let (mut command, test) = (Command::new(ccl), this_test());
    command.args([
        "run",
        "--bind",
        "none",
        "-n",
        &ranks.len().to_string(),
        "--replace",
        &replacements.to_string(),
    ]);
    command.args(["sh", "-c", &script]).arg(test.get_program()).args(test.get_args());
    command
}

/// Starts the calling test `size` times, with `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` set.
///
/// `configure` sees each rank's command before it starts. The test tells its two roles apart by [`rank`].
pub fn start_ranks(size: usize, mut configure: impl FnMut(usize, &mut Command)) -> Vec<Process> {
    let port = free_port();
    let start = |rank: usize| {
        let mut command = rank_command(rank, size, port);
        configure(rank, &mut command);
        Process::spawn(&mut command)
    };
    (0..size).map(start).collect()
}

/// Waits for all, and asserts that they succeed. It shows every one that failed.
#[track_caller]
pub fn succeed(ranks: impl IntoIterator<Item = Process>) -> Vec<Finished> {
    let ends: Vec<_> = ranks.into_iter().map(Process::finish).collect();
    let failures: Vec<_> = ends.iter().filter(|end| !end.status.success()).map(ToString::to_string).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    ends
}

/// Runs `body` in `size` processes that have `variables` set, and asserts that all succeed.
///
/// A rank exits after the first `body` that it meets, so calls in one test may differ only in size and variables.
#[track_caller]
pub fn in_ranks(size: usize, variables: &[(&str, &str)], body: impl FnOnce(usize)) {
    if let Some(rank) = rank() {
        body(rank);
        std::process::exit(0);
    }
    let ends = succeed(start_ranks(size, |_, command| _ = command.envs(variables.iter().copied())));
    assert!(ends[0].stdout.contains("running 1 test"), "the ranks did not find their test: {}", ends[0]);
}
