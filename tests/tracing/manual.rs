//! The commands and the Rust of docs/tracing.md, read from the page.

use crate::*;

const PAGE: &str = include_str!("../../docs/tracing.md");

fn block(language: &str) -> String {
    test_support::blocks(PAGE, language).remove(0)
}

#[test]
fn the_first_commands_name_the_slow_rank() {
    let (dir, example) = (tempfile::tempdir().unwrap(), test_support::example("straggler"));
    let lines = block("sh").replace("cargo build --example straggler\n", "");
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &lines.replace("target/debug/examples/straggler", example.to_str().unwrap())]);
    let printed =
        run(shell.env("PATH", Path::new(CCL).parent().unwrap()).current_dir(dir.path())).success().stdout;
    assert_has(
        &printed,
        &["Verdict: rank 3 came last", "wrote my-trace/report.html", "wrote my-trace/trace.json"],
    );
}

#[test]
fn the_rust_is_the_example_s() {
    let example = include_str!("../../examples/straggler.rs");
    block("rust").lines().for_each(|line| assert_has(example, &[line]));
}

#[test]
fn the_summary_is_that_of_the_committed_trace() {
    let dir = files::fixture("straggler");
    assert_has(&ccl_trace(dir.path()).success().stdout, &[&block("text")]);
}
