//! Whole jobs, started as users start them.

mod launchers;
mod run;
mod slurm;

use std::{ffi::OsString, process::Command};
use test_support::{Finished, this_test};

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

/// Joins the job and sums over it. An error ends the process.
fn join() {
    let sum = || -> ccl_core::Result<String> {
        let mut seat = ccl_transport::bootstrap::from_launcher(ccl_core::Settings::global()?)?;
        let since = std::time::Instant::now();
        let limit = ccl_core::Settings::global()?.timeout.unwrap();
        let all = seat.exchange(&[seat.rank() as u8 + 1], &mut |m| {
            if since.elapsed() > limit { Err(ccl_core::error!(Timeout, "missing {m:?}")) } else { Ok(()) }
        })?;
        Ok(format!("rank {} of {} has {}\n", seat.rank(), seat.size(), all.concat().iter().sum::<u8>()))
    };
    match sum() {
        Ok(line) => print!("{line}"),
        Err(error) => {
            eprint!("{}", format!("{:?}: {error}\n", error.kind()));
            std::process::exit(1);
        }
    }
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
