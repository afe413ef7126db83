//! `ccl bench --device` and `ccl info`.

use crate::rig::*;
use ccl::device::Backend;
use serde_json::Value;
use std::process::Command;
use test_support::run;

fn ccl(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(arguments.split_whitespace());
    command
}

#[test]
fn without_a_device_the_benchmark_fails_and_info_says_why() {
    let no_drivers = tempfile::tempdir().unwrap();
    let hiding = |arguments: &str| {
        let mut command = ccl(arguments);
        command.envs([("CUDA_VISIBLE_DEVICES", "-1"), ("ZE_AFFINITY_MASK", "999")]);
        run(command.env("OCL_ICD_VENDORS", no_drivers.path()).env_remove("OCL_ICD_FILENAMES"))
    };
    let info = hiding("info").success().stdout;
    for backend in Backend::ALL {
        let why = info.split_once(&format!("  {backend}: none (")).expect(&info).1.lines().next().unwrap();
        let end = hiding(&format!("bench --device {backend} -e 8")).failure(&[why.trim_end_matches(')')]);
        assert!(end.stdout.is_empty() && !end.stderr.contains("panicked"), "{end}");
    }
    hiding("bench --device metal").failure(&["known are level-zero, cuda, opencl"]);
}

#[test]
#[ignore = "needs a device"]
fn info_lists_the_device() {
    let (info, first) = (run(&mut ccl("info")).success().stdout, &backend().devices().unwrap()[0]);
    assert!(info.contains(&format!("{} 0: {}, ", backend(), first.name)), "{info}");
}

#[test]
#[ignore = "needs a device"]
fn the_benchmark_names_the_path_that_ran() {
    let is_shared = backend() == Backend::Cuda && backend().devices().unwrap().len() == 1;
    let runs = [
        (DEFAULT, "reduce_scatter", if is_shared { "shared_device" } else { "one_shot" }),
        (SLICES, "reduce_scatter", "one_shot"),
        (DEFAULT, "allreduce", "ring"),
        (DEFAULT, "sendrecv", "direct"),
    ];
    for (path, collective, algorithm) in runs {
        let line = format!("bench --device {} --collective {collective} -b 1K -e 64K -f 64", backend());
        let mut bench = ccl(&format!("{line} --iters 2 --json"));
        let output = run(bench.envs(path.iter().copied()).env("CCL_ALLREDUCE", "ring")).success().stdout;
        assert_eq!(output.lines().count(), 2, "{output}");
        for row in output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            assert!(row["device"] == backend().name() && row["algorithm"] == algorithm, "{row}");
            assert_eq!(row["wrong"], 0);
        }
    }
}
