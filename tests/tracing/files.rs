//! Folders with something wrong in them, and the trace of version 1 that every release has to open.

use crate::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::path::PathBuf;

/// examples/straggler.rs on 4 ranks, and a job of 3 ranks on two clocks with devices, sends and a failure.
pub fn fixture(name: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for entry in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tracing/version-1").join(name))
            .unwrap()
    {
        let entry = entry.unwrap();
        fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
    }
    dir
}

fn file_of(dir: &TempDir, rank: usize) -> PathBuf {
    let mut paths = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_str().unwrap().contains(&format!("/rank-{rank}-"))).unwrap()
}

fn edit(dir: &TempDir, rank: usize, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file_of(dir, rank)).unwrap();
    change(&mut bytes);
    fs::write(file_of(dir, rank), bytes).unwrap();
}

/// The warnings are printed and on the page, and the slow rank is still named.
#[track_caller]
fn assert_warns(dir: &TempDir, warnings: &[&str]) {
    let Finished { stdout, stderr, .. } = ccl_trace(dir.path()).success();
    assert_has(&stdout, &["Verdict: rank 3 came last"]);
    assert_has(&stderr, warnings);
    assert_has(&fs::read_to_string(dir.path().join("report.html")).unwrap(), warnings);
}

#[test]
fn the_outputs_go_where_they_are_asked_to_and_the_summary_can_be_json() {
    let (dir, elsewhere) = (fixture("straggler"), tempfile::tempdir().unwrap());
    let trace = |flags: &[&str]| {
        let mut command = Command::new(CCL);
        run(command.arg("trace").args(flags).env("CCL_TRACE", dir.path()).current_dir(&elsewhere)).success()
    };
    let summary: Value =
        serde_json::from_str(&trace(&["--json", "-o", "new/folder", "-o", "one.html"]).stdout).unwrap();
    assert_eq!(
        summary["files"],
        serde_json::json!(["new/folder/report.html", "new/folder/trace.json", "one.html"])
    );
    assert!(chrome(&elsewhere.path().join("new/folder"))["traceEvents"].is_array());
    assert_has(&fs::read_to_string(elsewhere.path().join("one.html")).unwrap(), &["rank 3 came last"]);
    assert_eq!(dir.path().read_dir().unwrap().count(), 4);

    let job = &summary["jobs"][0];
    assert!(job["slow_ranks"] == serde_json::json!([3]) && job["stop"].is_null(), "{job}");
    assert!(job["ranks"][3]["calls"] == 38 && job["ranges"][0]["name"] == "step", "{job}");
    assert_eq!((number(&job["ranks"][3]["cost_us"]) / 1e3).round(), 185.0);

    trace(&["-o", dir.path().join("mine.json").to_str().unwrap()]);
    assert_eq!(trace(&[]).stderr, "");
    assert_has(&trace(&[file_of(&dir, 1).to_str().unwrap()]).stdout, &["4 ranks on 1 host"]);
}

#[test]
fn version_1_opens() {
    let dir = fixture("straggler");
    for _with_its_outputs_there in [false, true] {
        let Finished { stdout, stderr, .. } = ccl_trace(dir.path()).success();
        assert_eq!(stderr, "");
        assert_has(
            &stdout,
            &["Verdict: rank 3 came last to 100% of allreduces", "4 ranks on 1 host, 152 calls", "step"],
        );
    }
    let dir = fixture("failure");
    let Finished { stdout, stderr, .. } = ccl_trace(dir.path()).success();
    assert_eq!(stderr, "");
    assert_has(
        &stdout,
        &["the job failed in barrier #", "because of rank 2", "clocks are aligned", "send/recv"],
    );
    assert!(!events(dir.path(), 0, "device").is_empty());
}

#[test]
fn a_file_that_is_cut_off_is_read_up_to_there() {
    let dir = fixture("straggler");
    edit(&dir, 1, |bytes| bytes.truncate(700));
    assert_warns(&dir, &["rank-1-", "is cut off: it has 700 of its"]);
    assert!((1..38).contains(&events(dir.path(), 1, "collective").len()));
    edit(&dir, 1, |bytes| bytes.truncate(10));
    assert_warns(&dir, &["is cut off after 10 bytes", "rank 1 of 4 is missing"]);
    edit(&dir, 1, Vec::clear);
    assert_warns(&dir, &["is empty"]);
}

#[test]
fn foreign_newer_and_copied_files_are_left_out() {
    let dir = fixture("straggler");
    edit(&dir, 0, |bytes| bytes[8] = 2);
    fs::copy(file_of(&dir, 2), file_of(&dir, 2).with_extension("ccltrace.bak")).unwrap();
    fs::write(dir.path().join("notes.txt"), "to do\r\n").unwrap();
    fs::create_dir(dir.path().join("old")).unwrap();
    assert_warns(
        &dir,
        &[
            "has version 2 of the trace format",
            "bak is a copy of rank-2-",
            "notes.txt is not a ccl trace file",
            "old is not a file",
        ],
    );
}

#[test]
fn missing_ranks_are_named() {
    let dir = fixture("straggler");
    (0..2).for_each(|rank| fs::remove_file(file_of(&dir, rank)).unwrap());
    assert_warns(&dir, &["ranks 0-1 of 4 are missing"]);
    assert_eq!(events(dir.path(), 2, "collective").len(), 38);
}

#[test]
fn two_jobs_are_shown_apart() {
    let dir = fixture("straggler");
    traced(dir.path()).local(2, |comm| comm.barrier()).unwrap();
    assert_warns(&dir, &["the folder holds 2 jobs"]);
    let mut calls = [0, 1_000_000].map(|pid| events(dir.path(), pid, "collective").len());
    calls.sort();
    assert_eq!(calls, [1, 38]);
}

#[test]
fn a_folder_without_a_trace_is_an_error() {
    let dir = tempfile::tempdir().unwrap();
    ccl_trace(dir.path()).failure(&["has no trace that can be read"]);
    ccl_trace(&dir.path().join("absent")).failure(&["cannot read the folder", "No such file"]);
}

#[test]
fn damage_never_crashes_the_reader() {
    let dir = fixture("straggler");
    edit(&dir, 1, |bytes| bytes[600..640].fill(0xff));
    assert_warns(&dir, &["is damaged at byte"]);
    let rounds = std::env::var("TEST_FUZZ_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds {
        let (dir, mut random) = (fixture("failure"), SmallRng::seed_from_u64(seed));
        edit(&dir, seed as usize % 3, |bytes| {
            let at = random.random_range(24..bytes.iter().rposition(|&byte| byte != 0).unwrap());
            // The second kind of damage makes a number huge, and leaves the records after it whole.
            match seed % 2 {
                0 => bytes[at] = random.random(),
                _ => drop(bytes.splice(at..at, vec![0xff; random.random_range(1..9)])),
            }
        });
        ccl_trace(dir.path()).success();
        chrome(dir.path());
    }
}

#[test]
fn a_folder_that_cannot_be_written_or_a_limit_on_file_size_costs_a_warning() {
    if test_support::rank().is_some() {
        let (comm, limit) = (ccl::init().unwrap(), Rlimit { current: Some(20_000), maximum: None });
        setrlimit(Resource::Fsize, limit).unwrap();
        return (0..5000).for_each(|_| comm.barrier().unwrap());
    }
    let dir = tempfile::tempdir().unwrap();
    for (folder, cause) in [(dir.path(), "File too large"), (Path::new("/dev/null/trace"), "Not a directory")]
    {
        let rank = test_support::start_ranks(1, |_, command| _ = command.env("CCL_TRACE", folder)).remove(0);
        assert_has(&rank.finish().success().stderr, &["CCL_TRACE: cannot write", cause]);
    }
}
