//! Guards the hot path with a count, which unlike a time is the same on a busy machine.

use crate::{Shell, Suite, components::valgrind, install, target_dir};
use anyhow::{Context, Result, ensure};
use std::{fs, process::Command};
use test_support::Process;

/// A little above the count, for other compilers and C libraries. Lower it when the count falls.
const BUDGET: u64 = 520;

pub const SUITE: Suite = Suite {
    name: "instructions",
    about: "the instructions of one 8-byte allreduce on 2 ranks, through libccl.so.2",
    needs: &[&valgrind::VALGRIND],
    minutes: 30,
    run,
};

fn run(shell: &Shell) -> Result<()> {
    let dir = target_dir().join("instructions");
    let [program, bootstrap, profile] =
        ["allreduce", "bootstrap", "callgrind.out"].map(|name| dir.join(name));
    install::libraries(shell, &dir, install::Profile::Release)?;
    let mut compile = Command::new("cc");
    compile.args([
        "-O2",
        "tests/instructions/allreduce.c",
        "benches/peers/drivers/c_api.c",
        "-Ibenches/peers/drivers",
    ]);
    compile.arg("-I").arg(dir.join("include")).arg("-L").arg(dir.join("lib"));
    shell.run(compile.args(["-lccl", "-o"]).arg(&program))?;

    fs::write(&bootstrap, "")?;
    let mut other = Command::new(&program);
    let _other = Process::start(other.arg(&bootstrap).arg("1").env("LD_LIBRARY_PATH", dir.join("lib")))?;
    let mut counted = Command::new("valgrind");
    counted.args(["--quiet", "--tool=callgrind", "--combine-dumps=yes"]);
    counted.args(["--toggle-collect=library_allreduce", "--dump-after=library_allreduce"]);
    counted.arg(format!("--callgrind-out-file={}", profile.display()));
    shell.run(counted.arg(&program).arg(&bootstrap).arg("0").env("LD_LIBRARY_PATH", dir.join("lib")))?;

    // Each call has a part of its own. The first builds the plan, and any may have had to wait.
    let parts = fs::read_to_string(&profile)?;
    let counts = parts.lines().filter_map(|line| line.strip_prefix("totals: ")?.trim().parse::<u64>().ok());
    let least = counts.filter(|&count| count > 0).min().context("callgrind counted nothing")?;
    println!("one allreduce takes {least} instructions; the budget is {BUDGET}");
    ensure!(least <= BUDGET, "the hot path has grown; {} shows where", profile.display());
    Ok(())
}
