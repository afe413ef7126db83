//! The commands that make the figures of docs/performance.md, read from the page.

use crate::components::{fabrics, network_tools, peers, python};
use crate::manual::{Page, typed, without_comment};
use crate::{Shell, Suite};
use anyhow::{Result, ensure};

pub const SUITE: Suite = Suite {
    name: "benchmarks",
    about: "every benchmark, in a short form; with TEST_IN_FULL=1, those of docs/performance.md as written",
    needs: &[
        &fabrics::DEBIAN_MPI,
        &network_tools::COMPONENT,
        &peers::ONECCL,
        &peers::OPEN_MPI,
        &peers::MPICH,
        &python::TOOLS,
        &python::NEWEST_PYTORCH,
    ],
    minutes: 90,
    run,
};

/// Short forms of the benchmarks whose figures the page leaves out.
const OTHERS: [&str; 8] = [
    "cargo bench --quiet --workspace --profile test --bench kernels",
    "cargo test --quiet --workspace --bench network_faults -- abort death",
    "TEST_TRIALS=1 cargo test --quiet --workspace --bench recovery",
    "cargo peers --quick -s 1K --contestants ccl-rust,limit",
    "cargo xtask bench-pytorch --debug overhead --share 0",
    "cargo xtask bench-pytorch --debug inference --share 0 --peer dist",
    "cargo xtask bench-pytorch --debug steps ddp --model tiny --steps 2",
    "cargo xtask bench-pytorch --debug wire --model tiny --steps 2",
];

fn run(shell: &Shell) -> Result<()> {
    let page = Page::read("docs/performance.md")?;
    let lines = page.blocks.iter().flat_map(|block| block.text.lines()).map(without_comment);
    // The suite `cuda` runs the benchmark that needs a GPU.
    let lines: Vec<_> = lines.filter(|it| it.starts_with("cargo ") && !it.contains("--bench gpu")).collect();
    ensure!(!lines.is_empty(), "the page has no commands");
    let in_full = std::env::var_os("TEST_IN_FULL").is_some();
    for line in lines {
        shell.run(&mut typed(&if in_full { line.to_owned() } else { shortened(line) }))?;
    }
    OTHERS.iter().try_for_each(|line| shell.run(&mut typed(line)))
}

/// A form that takes the same path on builds that other suites have made. Its figures mean nothing.
fn shortened(line: &str) -> String {
    if line.starts_with("cargo peers") {
        let mut line = line.replace(" --turns 3", "").replace("docs/peers.svg", "target/peers/trial.svg");
        for (flag, value) in [(" --quick", ""), (" -s", " 1K")] {
            if !line.contains(flag) {
                line.extend([flag, value]);
            }
        }
        line
    } else if line.contains("bench-pytorch") {
        line.replace("bench-pytorch", "bench-pytorch --debug") + " --share 0"
    } else if line.starts_with("cargo bench --bench costs") {
        "cargo bench --quiet --workspace --profile test --bench costs -- start fusion failures".to_owned()
    } else if line.starts_with("cargo bench --bench links") {
        "cargo bench --quiet --workspace --profile test --bench links -- --short".to_owned()
    } else {
        line.replace("cargo bench", "cargo bench --quiet --workspace --profile test")
    }
}
