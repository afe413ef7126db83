//! `ccl bench`, `ccl info` and `ccl doctor`, run as a user runs them.

use serde_json::Value;
use std::process::Command;
use test_support::{Finished, run};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// `line` is split at spaces; `CCL` stands for the command, and leading `NAME=value` words are variables.
fn ccl(line: &str) -> Finished {
    run(Command::new("env").args(line.split(' ').map(|word| if word == "CCL" { CCL } else { word })))
}

fn json(line: &str) -> Vec<Value> {
    let output = ccl(&format!("{line} --json")).success().stdout;
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap_or_else(|| panic!("no {field} in {row}"))
}

#[track_caller]
fn assert_close(left: f64, right: f64) {
    assert!((left - right).abs() <= 1e-9 * right, "{left} is not {right}");
}

#[test]
fn json_has_a_line_for_each_size() {
    let rows = json("CCL bench -b 8 -e 32KiB -f 8 --iters 3 --warmup 1");
    assert_eq!(
        rows.iter().map(|row| number(row, "bytes")).collect::<Vec<_>>(),
        [8.0, 64.0, 512.0, 4096.0, 32768.0]
    );
    for row in &rows {
        for (field, value) in
            [("collective", "allreduce"), ("dtype", "f32"), ("transport", "shm"), ("device", "host")]
        {
            assert_eq!(row[field], value);
        }
        assert_eq!(["ranks", "iters", "wrong"].map(|field| number(row, field)), [2.0, 3.0, 0.0]);
        assert_close(number(row, "algbw"), number(row, "bytes") / number(row, "time_us") / 1e3);
        assert!(0.0 < number(row, "median_us") && number(row, "median_us") <= number(row, "p99_us"));
        assert!(number(row, "fastest_us") <= number(row, "slowest_us"));
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let output = ccl("CCL bench -b 1k -e 2K -d HALF -o Max --iters 2").success().stdout;
    let rows: Vec<Vec<_>> = output
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(rows.len(), 2, "{output}");
    assert_eq!(rows[0][..5], ["1024", "512", "f16", "max", "-1"]);
    assert_eq!((rows[1][8], rows[1][12], rows[1].len()), ("0", "0", 18));
    assert!(rows[0][15].starts_with(char::is_alphabetic), "the algorithm keeps its column: {output}");
    assert!(rows[0][16..].iter().all(|time| time.parse::<f64>().unwrap() > 0.0), "{output}");
    assert!(output.contains("# Out of bounds values : 0 OK"), "{output}");
}

#[test]
fn every_collective_is_right_and_has_its_bus_bandwidth() {
    let factors = [
        ("allreduce", 4.0 / 3.0),
        ("reduce broadcast sendrecv", 1.0),
        ("allgather allgatherv reduce_scatter alltoall alltoallv gather scatter barrier", 2.0 / 3.0),
    ];
    for (names, factor) in factors {
        for name in names.split(' ') {
            for row in json(&format!("CCL bench -n 3 --collective {name} -b 8 -e 1M -f 50 -r 2 --iters 2")) {
                assert_eq!((row["collective"].as_str(), number(&row, "wrong")), (Some(name), 0.0));
                assert_close(number(&row, "busbw"), number(&row, "algbw") * factor);
            }
        }
    }
}

#[test]
fn every_type_and_operator_is_right() {
    for dtype in ccl::DataType::built_in() {
        let bitwise = if dtype.is_float() { "" } else { "and or xor" };
        for op in format!("sum prod min max avg {bitwise}").split_whitespace() {
            let rows = json(&format!("CCL bench -n 3 -d {dtype} -o {op} -b 4K -e 4K --iters 1 -w 0"));
            assert_eq!((&rows[0]["dtype"], &rows[0]["op"]), (&dtype.to_string().into(), &op.into()));
        }
    }
}

#[test]
fn the_narrowest_type_is_checked_on_more_ranks_than_it_can_count() {
    for op in ["sum", "avg"] {
        json(&format!("CCL_ALLREDUCE=ring CCL bench -n 11 -d f8e5m2 -o {op} -b 4K -e 4K --iters 1 -w 0"));
    }
}

#[test]
fn it_reports_the_algorithm_that_ran() {
    let rows = json("CCL_ALLREDUCE=ring:0-100;double_tree:101-max CCL bench -n 3 -b 64 -e 128 --iters 1");
    assert_eq!([&rows[0]["algorithm"], &rows[1]["algorithm"]], ["ring", "double_tree"]);
}

#[test]
fn each_listed_collective_runs_by_each_listed_algorithm_that_it_has() {
    let ran = |flags: &str| {
        let rows = json(&format!("CCL_ALLREDUCE=star CCL bench -np 3 -b 96 -e 96 --iters 1 {flags}"));
        rows.iter()
            .map(|row| format!("{} {}", row["collective"], row["algorithm"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ran("--collective allreduce,alltoall --algorithm Ring,bruck,one_shot"),
        ["allreduce ring", "allreduce one_shot", "alltoall bruck", "alltoall one_shot"]
    );
    let topology = ccl_core::Topology::new([0; 3]);
    let all = ccl_core::selection::Method::all(ccl::raw::Collective::Allgather, &topology);
    let mut expected: Vec<_> = all.iter().map(|method| format!("allgather {method}")).collect();
    expected.push("sendrecv direct".into());
    assert_eq!(ran("--collective allgather,sendrecv --algorithm all"), expected);
    assert_eq!(ran("--collective all --min-busbw 1e-9").len(), 12);
    assert_eq!(ran("--pairs --algorithm ring"), ["allreduce ring"; 3]);
}

#[test]
fn a_job_that_starts_its_own_ranks_warns_once() {
    for command in ["bench -n 3 -e 8 --iters 1", "run -n 2 CCL bench -e 8 --iters 1 --algorithm ring", "info"]
    {
        let warnings = ccl(&format!("CCL_TIMEOTU=5m CCL {command}")).success().stderr;
        assert!(warnings.lines().count() == 1 && warnings.contains("CCL_TIMEOTU"), "{command}: {warnings}");
    }
}

#[test]
fn a_duration_is_filled_with_calls() {
    let row = &json("CCL bench -b 1K -e 1K --duration 400ms")[0];
    assert!(number(row, "iters") * number(row, "slowest_us") >= 0.199e6, "half is for in place: {row}");
}

#[test]
fn under_a_launcher_it_joins_the_job() {
    let rows = json("CCL run -n 3 CCL bench -e 8 --iters 1");
    assert_eq!((rows.len(), number(&rows[0], "ranks")), (1, 3.0));
    ccl("CCL run -n 2 CCL bench -n 20").failure(&["--iters"]);
}

#[test]
fn pairs_are_each_timed_once() {
    let rows = json("CCL bench -n 3 --pairs -e 4K --iters 2");
    assert_eq!(
        rows.iter().map(|row| row["pair"].to_string()).collect::<Vec<_>>(),
        ["[0,1]", "[0,2]", "[1,2]"]
    );
    assert!(rows.iter().all(|row| number(row, "busbw") > 0.0 && number(row, "bytes") == 4096.0));
}

#[test]
fn too_little_bandwidth_fails() {
    ccl("CCL bench -b 4K -e 4K --iters 2 --min-busbw 1e-9").success();
    ccl("CCL bench -b 4K -e 4K --iters 2 --min-busbw 1e6").failure(&["below --min-busbw"]);
    ccl("CCL bench -n 3 --pairs -e 4K --iters 2 --min-busbw 1e6").failure(&["below --min-busbw"]);
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, complaint) in [
        ("-b 1M -e 1K", "above the last"),
        ("-e lots", "such as"),
        ("-e 1000T", "lower -e"),
        ("-f 1", "stepfactor"),
        ("-n 0", "ranks"),
        ("--iters 0", "iters"),
        ("--duration 0", "more than 0"),
        ("--collective allreduse", "known are allreduce"),
        ("--algorithm spiral", "ring"),
        ("--collective allreduce,gather --algorithm bruck", "--algorithm bruck is not known"),
        ("-b 8 -e 128M -f 2 -g 8", "`-n 8 --device cuda`"),
        ("-c 1", "always checked"),
        ("--check=0", "always checked"),
        ("all_gather", "--collective"),
        ("-d f128", "known are i8"),
        ("-o xor", "xor"),
        ("--collective reduce -r 2", "--root is 2"),
        ("-n 1 --pairs", "at least 2 ranks"),
    ] {
        ccl(&format!("CCL bench {arguments}")).failure(&[complaint]);
    }
    ccl("CCL_ALLREDUCE=spiral CCL bench").failure(&["CCL_ALLREDUCE", "spiral", "ring"]);
}

#[test]
fn info_gives_each_setting_with_its_source_but_no_secret() {
    let output = ccl("CCL_TIMEOUT=7 CCL_JOB_KEY=hunter2 CCL info").success().stdout;
    let has_line = |words: &str| output.lines().any(|line| line.split_whitespace().eq(words.split(' ')));
    assert!(has_line(concat!("ccl-rs ", env!("CARGO_PKG_VERSION"))), "{output}");
    assert_eq!(ccl("CCL version").success().stdout, concat!("ccl ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(has_line("CCL_TIMEOUT 7 environment") && has_line("CCL_ATL_SHM 1 default"), "{output}");
    assert!(has_line("CCL_JOB_KEY (hidden) environment") && !output.contains("hunter2"), "{output}");
    assert!(output.contains("CPU features:"), "{output}");
    assert!(ccl_core::Settings::variables().iter().all(|variable| output.contains(variable.name)));
    let object = &json("CCL_TIMEOUT=5m CCL_JOB_KEY=hunter2 CCL info")[0];
    assert_eq!(object["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(
        object["settings"]["CCL_TIMEOUT"],
        serde_json::json!({"value": "5m", "source": "environment"})
    );
    assert!(object["settings"]["CCL_TRACE"]["value"].is_null() && !object.to_string().contains("hunter2"));
    ccl("CCL_TIMEOUT=soon CCL info").failure(&["CCL_TIMEOUT=soon", "seconds"]);
}

#[test]
fn doctor_gives_its_findings_as_one_object() {
    let doctor = |line: &str| {
        let mut command = Command::new("env");
        command.args(line.split(' ').map(|word| if word == "CCL" { CCL } else { word }));
        let end = run(test_support::loopback_only(command.args(["doctor", "--json"])));
        let object: Value = serde_json::from_str(&end.stdout).unwrap_or_else(|_| panic!("{end}"));
        assert_eq!(object["ok"], end.status.success());
        object["findings"].as_array().unwrap().clone()
    };
    let problem = &doctor("CCL_TIMEOUT=soon CCL")[0];
    assert!(
        problem["status"] == "problem" && problem["topic"] == "settings" && problem["remedy"].is_string()
    );
    let findings = doctor("CCL run -n 2 CCL");
    let reach = findings.iter().find(|finding| finding["topic"] == "reach").unwrap();
    assert!(reach["status"] == "ok" && reach["ranks"] == serde_json::json!([0, 1]), "{reach}");
}
