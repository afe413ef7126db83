//! `CCL_TRACE` and `ccl trace`, as a user runs them.

mod collector;
mod files;
mod machines;
mod manual;
mod page;
mod recording;
mod verdicts;

use ccl::{Communicator, Op, Options};
use serde_json::Value;
use std::{fs, path::Path, process::Command, thread::sleep, time::Duration};
use tempfile::TempDir;
use test_support::{Finished, run};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

fn ccl_trace(dir: &Path) -> Finished {
    run(Command::new(CCL).arg("trace").arg(dir))
}

fn traced(dir: &Path) -> Options {
    Options::new().set("CCL_TRACE", dir.to_str().unwrap())
}

/// Traces a job of threads into a new folder.
fn record(size: usize, body: impl Fn(&Communicator) -> ccl::Result<()> + Sync) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    traced(dir.path()).local(size, |comm| body(&comm).and_then(|()| comm.close())).unwrap();
    dir
}

/// Steps of computing and an allreduce. A rank computes for 60 ms longer where `is_slow(step)`.
fn train(comm: &Communicator, steps: usize, is_slow: impl Fn(usize) -> bool) -> ccl::Result<()> {
    (0..steps).try_for_each(|step| {
        sleep(Duration::from_millis(if is_slow(step) { 61 } else { 1 }));
        comm.allreduce(&mut [1.0f32; 256], Op::Sum)
    })
}

fn chrome(dir: &Path) -> Value {
    serde_json::from_slice(&fs::read(dir.join("trace.json")).unwrap()).unwrap()
}

/// A rank's events of one category, in the order of their starts.
fn events(dir: &Path, rank: u64, category: &str) -> Vec<Value> {
    let Value::Array(mut all) = chrome(dir)["traceEvents"].take() else { panic!("no traceEvents") };
    all.retain(|event| event["pid"] == rank && event["cat"] == category);
    all.sort_by(|one, other| number(&one["ts"]).total_cmp(&number(&other["ts"])));
    all
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn end(event: &Value) -> f64 {
    number(&event["ts"]) + number(&event["dur"])
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}
