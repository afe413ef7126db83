//! Whole jobs, started as users start them.

mod clusters;
mod hosts;
mod imitated;
mod keys;
mod launchers;
mod run;
mod slurm;

use ccl::{Communicator, Op};
use std::{ffi::OsString, io::Write, process::Command};
use test_support::{Finished, Process, this_test};

/// Makes the calling test the program of `launcher`, in which [`is_rank`] is true.
fn as_ranks(launcher: &mut Command) -> &mut Command {
    let test = this_test();
    let words: Vec<OsString> =
        [test.get_program()].into_iter().chain(test.get_args()).map(Into::into).collect();
    launcher.args(words).env("TEST_IS_RANK", "1")
}

fn is_rank() -> bool {
    std::env::var_os("TEST_IS_RANK").is_some()
}

/// Sums over a communicator and prints the result. An error ends the process.
fn report(communicator: ccl::Result<Communicator>) {
    let line = communicator.and_then(|comm| {
        let mut sum = [comm.rank() as u32 + 1];
        comm.allreduce(&mut sum, Op::Sum)?;
        let line = format!("rank {} of {} has {}\n", comm.rank(), comm.size(), sum[0]);
        comm.close().map(|()| line)
    });
    // One write a line keeps the ranks' lines apart.
    match line {
        Ok(line) => print!("{line}"),
        Err(error) => {
            std::io::stderr().write_all(format!("{:?}: {error}\n", error.kind()).as_bytes()).unwrap();
            std::process::exit(1);
        }
    }
}

fn join() {
    report(ccl::init());
}

/// In a rank, joins twice and exits. Elsewhere it does nothing.
fn serve_as_rank() {
    if is_rank() {
        join();
        join();
        std::process::exit(0);
    }
}

/// Asserts that each of `size` ranks joined `times` times, and that the library said nothing.
#[track_caller]
fn assert_joined(job: Finished, size: usize, times: usize) {
    let job = job.success();
    for rank in 0..size {
        let line = format!("rank {rank} of {size} has {}\n", size * (size + 1) / 2);
        assert_eq!(job.stdout.matches(&line).count(), times, "{job}");
    }
    assert!(!job.stderr.contains("ccl "), "{job}");
}

/// The same for ranks that were started one by one.
#[track_caller]
fn assert_all_joined(ranks: Vec<Process>, times: usize) {
    let size = ranks.len();
    let merge = |mut job: Finished, rank: Finished| {
        job.stdout += &rank.stdout;
        job.stderr += &rank.stderr;
        job
    };
    assert_joined(test_support::succeed(ranks).into_iter().reduce(merge).unwrap(), size, times);
}
