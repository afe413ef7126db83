//! The example program, and the summary that docs/tracing.md shows.

use crate::*;

#[test]
fn the_example_names_its_slow_rank() {
    let dir = tempfile::tempdir().unwrap();
    let mut job = Command::new(CCL);
    run(job.args(["run", "-n", "4"]).arg(test_support::example("straggler")).env("CCL_TRACE", dir.path()))
        .success();
    assert_has(&ccl_trace(dir.path()).success().stdout, &["Verdict: rank 3 came last"]);
}

#[test]
fn the_summary_is_that_of_the_committed_trace() {
    let summary = test_support::blocks(include_str!("../../docs/tracing.md"), "text").remove(0);
    assert_has(&ccl_trace(files::fixture("straggler").path()).success().stdout, &[&summary]);
}
