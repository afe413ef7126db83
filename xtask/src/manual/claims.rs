//! What runs each snippet of the docs.

use super::snippets::Snippet;
use Group::*;
use Runner::*;

/// The commands that one suite of `suites/manual.rs` runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    Everyday,
    Benchmarks,
}

pub enum Runner {
    /// The test or the suite in this file.
    #[cfg_attr(not(test), expect(dead_code, reason = "the test below checks that the file is there"))]
    By(&'static str),
    /// With the function that makes the command's short form.
    Suite(Group, fn(&str) -> String),
}

type Claim = (&'static str, Runner);

/// The first that fits counts. A pattern is how `PAGE KIND TEXT` begins, or after `* ` how the text alone does.
#[rustfmt::skip]
const CLAIMS: &[Claim] = &[
    ("README.md sh cargo run", Suite(Everyday, str::to_owned)),
    ("README.md rust", By("src/lib.rs")),
    ("README.md python", By("python/tests/pytorch/test_page.py")),
    ("README.md inline ccl-rs = ", By("xtask/src/suites/installing.rs")),
    ("README.md inline cargo install --git", By("xtask/src/suites/installing.rs")),
    ("README.md inline pip install git+", By("xtask/src/suites/installing.rs")),
    ("docs/algorithms.md sh", By("tests/scale/manual.rs")),
    ("docs/algorithms.md console", By("tests/scale/manual.rs")),
    ("docs/c.md c ", By("ccl-c-api/tests/installed/manual.rs")),
    ("docs/c.md sh", By("ccl-c-api/tests/installed/manual.rs")),
    ("docs/command.md sh", Suite(Everyday, str::to_owned)),
    ("docs/fabrics.md sh CCL_ATL_TRANSPORT=ofi", By("tests/fabrics/manual.rs")),
    ("docs/fabrics.md sh CCL_ATL_TRANSPORT=mpi", By("tests/fabrics/manual.rs")),
    ("docs/fabrics.md rust let comm = unsafe { ccl::Communicator::from_mpi", By("tests/fabrics/mpi.rs")),
    ("docs/frameworks.md sh pip install", By("xtask/src/suites/installing.rs")),
    ("docs/frameworks.md sh source", By("xtask/src/suites/python.rs")),
    ("docs/frameworks.md sh CCL_TORCH_REPLACE=gloo torchrun", By("python/tests/frameworks/test_frameworks.py")),
    ("docs/frameworks.md sh torchrun", By("python/tests/frameworks/test_frameworks.py")),
    ("docs/frameworks.md python", By("python/tests/frameworks/test_frameworks.py")),
    ("docs/from-oneccl.md c ", By("ccl-c-api/tests/installed/manual.rs")),
    ("docs/from-oneccl.md cpp", By("ccl-c-api/tests/installed/manual.rs")),
    ("docs/from-oneccl.md sh", By("ccl-c-api/tests/installed/manual.rs")),
    ("docs/gpus.md sh ccl", By("tests/device_calls/command.rs")),
    ("docs/gpus.md rust", By("tests/device_calls/command.rs")),
    ("docs/networks.md text mpirun", By("tests/starting/manual.rs")),
    ("docs/networks.md text CCL_", By("tests/starting/manual.rs")),
    ("docs/python.md sh pip install", By("xtask/src/suites/installing.rs")),
    ("docs/python.md sh ccl run", By("python/tests/arrays/test_page.py")),
    ("docs/python.md python", By("python/tests/arrays/test_page.py")),
    ("docs/pytorch.md python", By("python/tests/pytorch/test_page.py")),
    ("docs/pytorch.md sh python examples/python/finetune.py", By("python/tests/frameworks/test_frameworks.py")),
    ("docs/pytorch.md sh torchrun", By("python/tests/frameworks/test_frameworks.py")),
    ("docs/starting.md sh ccl run", By("tests/starting/manual.rs")),
    ("docs/starting.md sh mpirun", By("tests/starting/manual.rs")),
    ("docs/starting.md sh torchrun", By("tests/starting/manual.rs")),
    ("docs/starting.md sh RANK=0", By("tests/starting/manual.rs")),
    ("docs/starting.md sh srun", By("tests/starting/slurm.rs")),
    ("docs/surviving.md python", By("python/tests/arrays/test_page.py")),
    ("docs/surviving.md sh ccl run", By("python/tests/frameworks/test_repair.py")),
    ("docs/sycl.md cpp", By("xtask/src/suites/sycl.rs")),
    ("docs/sycl.md sh CMPLR_ROOT=", By("xtask/src/suites/sycl.rs")),
    ("docs/tracing.md sh", By("tests/tracing/manual.rs")),
    ("docs/tracing.md rust", By("tests/tracing/manual.rs")),
    ("docs/windows.md rust", By("tests/device_calls/windows.rs")),
    ("docs/windows.md python", By("python/tests/arrays/test_page.py")),
    ("examples/candle/src/main.rs", Suite(Everyday, candle)),
    ("examples/repair.rs", By("tests/failures/repair.rs")),
    ("examples/survive.rs", By("tests/failures/recovery.rs")),

    ("* cargo xtask test", By("xtask/src/suites/mod.rs")),
    ("* cargo xtask install", By("xtask/src/suites/sycl.rs")),
    ("* cargo xtask kernels", By("xtask/src/suites/gpu.rs")),
    ("* cargo xtask wheel", By("xtask/src/suites/python.rs")),
    ("* cargo xtask list", Suite(Everyday, str::to_owned)),
    ("* cargo xtask mpi-plugins", Suite(Everyday, str::to_owned)),
    ("* cargo build", By("xtask/src/suites/package.rs")),
    ("* cargo install --path", Suite(Everyday, install_aside)),
    ("* cargo doc", Suite(Everyday, reference)),
    ("* cargo test --workspace", By("xtask/src/suites/workspace.rs")),
    ("* cargo test --test scale model::", Suite(Benchmarks, finds_tests)),
    ("* cargo test --bench network_faults", Suite(Benchmarks, |line| on_test_build(line) + " abort death")),
    ("* cargo test --bench recovery", Suite(Benchmarks, |line| "TEST_TRIALS=1 ".to_owned() + &on_test_build(line))),
    ("* cargo test", Suite(Everyday, finds_tests)),
    ("* cargo bench --bench gpu", By("xtask/src/suites/gpu.rs")),
    ("* cargo bench --bench costs", Suite(Benchmarks, |line| on_test_build(line) + " -- start fusion failures")),
    ("* cargo bench", Suite(Benchmarks, on_test_build)),
    ("* cargo peers", Suite(Benchmarks, one_turn)),
    ("* ccl sim", Suite(Benchmarks, |line| line.replace("1024", "128"))),
    ("* cargo xtask bench-pytorch SCRIPT", By("xtask/src/suites/manual.rs")),
    ("* cargo xtask bench-pytorch all_reduce", Suite(Benchmarks, |line| on_debug_wheel(line) + " --share 0")),
    ("* cargo xtask bench-pytorch overhead", Suite(Benchmarks, |line| on_debug_wheel(line) + " --share 0")),
    ("* cargo xtask bench-pytorch inference", Suite(Benchmarks, |line| on_debug_wheel(line) + " --share 0 --peer dist")),
    ("* cargo xtask bench-pytorch steps", Suite(Benchmarks, few_steps)),
];

pub fn claim(snippet: &Snippet) -> Option<&'static Claim> {
    let Snippet { page, kind, text } = snippet;
    CLAIMS.iter().find(|(pattern, _)| match pattern.strip_prefix("* ") {
        Some(start) => text.starts_with(start),
        None => format!("{page} {kind} {text}").starts_with(pattern),
    })
}

/// Builds first, since `ccl run` would give the compiler only one rank's cores. The model has to learn.
fn candle(line: &str) -> String {
    let line = line.replace("--release", "--quiet --target-dir target");
    let arguments = line.split_once("cargo run").unwrap_or_default().1;
    format!("cargo build{arguments}; {line} | grep 'step 300  loss 0.00'")
}

/// The README's first command has built this already.
fn install_aside(line: &str) -> String {
    format!("{line} --locked --force --root target/tmp/installed; target/tmp/installed/bin/ccl --version")
}

fn reference(line: &str) -> String {
    format!("RUSTDOCFLAGS=-Dwarnings {}", line.replace("--open", "--no-deps"))
}

/// Selects the whole workspace and no optimisation, so that the build is that of the plain tests.
fn on_test_build(line: &str) -> String {
    let mut words: Vec<_> = line.split(' ').collect();
    if let Some(at) = words.iter().position(|&word| word == "-p") {
        words.drain(at..at + 2);
    }
    format!("cargo {} --quiet --workspace --profile test {}", words[1], words[2..].join(" "))
}

/// For tests that other suites run, or that take minutes.
fn finds_tests(line: &str) -> String {
    format!(
        "{}{} --list | grep --count ': test'",
        on_test_build(line),
        if line.contains(" -- ") { "" } else { " --" }
    )
}

fn one_turn(line: &str) -> String {
    let mut line = line.replace(" --turns 3", "").replace(" --turns 6", "");
    for (flag, value) in [(" --quick", ""), (" -s", " 1K"), (" --plot", " target/peers/trial.svg")] {
        if !line.contains(flag) {
            line = format!("{line}{flag}{value}");
        }
    }
    line
}

fn on_debug_wheel(line: &str) -> String {
    line.replace("bench-pytorch", "bench-pytorch --debug")
}

/// The suite `frameworks` runs every one of these scripts.
fn few_steps(line: &str) -> String {
    on_debug_wheel(line).replace(" trainer zero1 zero2", "") + " --model tiny --steps 2"
}

#[cfg(test)]
mod tests {
    use super::{super::snippets, *};

    #[test]
    fn every_snippet_is_claimed_and_every_claim_is_used() {
        let snippets = snippets::all().unwrap();
        let unclaimed = snippets.iter().filter(|snippet| claim(snippet).is_none());
        let unclaimed: Vec<_> = unclaimed.map(|it| format!("{} {} {}", it.page, it.kind, it.text)).collect();
        assert!(unclaimed.is_empty(), "have a test run these, and add them to {}: {unclaimed:#?}", file!());
        let used: Vec<_> = snippets.iter().filter_map(claim).map(|(pattern, _)| pattern).collect();
        for (pattern, runner) in CLAIMS {
            assert!(used.contains(&pattern), "no page has {pattern}");
            if let By(file) = runner {
                assert!(crate::root().join(file).exists(), "there is no {file}");
            }
        }
    }

    #[test]
    fn the_docs_name_only_suites_that_exist() {
        for Snippet { page, text, .. } in snippets::all().unwrap() {
            for name in text.strip_prefix("cargo xtask test").unwrap_or_default().split_whitespace() {
                let exists = crate::suites::ALL.iter().any(|suite| suite.name == name);
                assert!(exists || name == "NAME", "{page} names the suite {name}");
            }
        }
    }
}
