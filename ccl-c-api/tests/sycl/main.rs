//! Runs program.cpp on Intel's SYCL runtimes. The suite `sycl` builds it, and sets the test driver up.

use std::{env, fs, path::Path, path::PathBuf, process::Command};
use test_support::{Finished, Process, cache_dir, run};

const HEALTHY: &str = "manual every_call wrong_queue many_calls out_of_order_queue xccl early_exit";
const FAILING: &str = "wrong_arguments mismatch death";

#[derive(Clone, Copy)]
enum Adapter {
    OpenCl,
    LevelZero,
    LevelZeroV2,
    /// Whichever the runtime chooses for the system's own driver.
    Hardware,
}

fn prefix() -> PathBuf {
    env::var_os("TEST_SYCL_PREFIX").expect("run `cargo xtask test sycl`").into()
}

fn command(program: impl AsRef<Path>, runtime: &str, adapter: Adapter, ccl_folder: &Path) -> Command {
    let (mut command, lib) = (Command::new(program.as_ref()), cache_dir().join(runtime).join("lib"));
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [ccl_folder.to_owned(), lib.clone()].into_iter().chain(env::split_paths(&inherited));
    command
        .env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap())
        .env("ONEAPI_DEVICE_SELECTOR", "level_zero:*");
    match adapter {
        Adapter::OpenCl => command
            .env("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")
            .env("OCL_ICD_FILENAMES", lib.join("libintelocl.so"))
            .env("OCL_ICD_VENDORS", &lib),
        Adapter::LevelZero | Adapter::LevelZeroV2 => command
            .env("SYCL_UR_USE_LEVEL_ZERO_V2", if matches!(adapter, Adapter::LevelZero) { "0" } else { "1" })
            .env("OCL_ICD_VENDORS", cache_dir().join("level-zero/etc/OpenCL/vendors")),
        Adapter::Hardware => &mut command,
    };
    command
}

fn start(
    runtime: &str,
    adapter: Adapter,
    size: usize,
    scenarios: &str,
    variables: &[(&str, &str)],
    ccl_folder: &Path,
) -> Vec<Finished> {
    let folder = tempfile::tempdir().unwrap();
    let rank = |rank: usize| {
        let mut command = command(prefix().join(runtime), runtime, adapter, ccl_folder);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string()).env("CCL_KVS_IFACE", "lo");
        Process::spawn(command.envs(variables.iter().copied()).arg(folder.path()).args(scenarios.split(' ')))
    };
    (0..size).map(rank).collect::<Vec<_>>().into_iter().map(Process::finish).collect()
}

/// Gives what rank 0 wrote to stderr, but for the warnings of a stalled machine.
fn passes(
    runtime: &str,
    adapter: Adapter,
    size: usize,
    scenarios: &str,
    variables: &[(&str, &str)],
) -> String {
    let ranks = start(runtime, adapter, size, scenarios, variables, &prefix().join("lib"));
    let report = ranks.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    assert!(ranks.iter().all(|rank| rank.status.success()), "{report}");
    let is_on_test_driver = matches!(adapter, Adapter::LevelZero | Adapter::LevelZeroV2);
    let passed = format!("passed on {}", if is_on_test_driver { "Test driver" } else { "" });
    assert_eq!(ranks[0].stdout.matches(&passed).count(), scenarios.split(' ').count(), "{report}");
    ranks[0].stderr.split_inclusive('\n').filter(|line| !line.contains("still waiting after")).collect()
}

fn passes_all(runtime: &str, adapter: Adapter, size: usize, variables: &[(&str, &str)]) {
    assert_eq!(passes(runtime, adapter, size, HEALTHY, variables), "");
    // PyTorch ignores return codes, so the library has to print a failure without being asked.
    let printed = passes(runtime, adapter, size, FAILING, variables);
    let unasked: Vec<_> = printed.lines().filter(|line| line.starts_with("ccl error: rank 0: ")).collect();
    assert!(unasked.len() == 2 && unasked.iter().all(|line| line.contains("rank 1")), "{printed}");
}

macro_rules! configurations {
    ($($name:ident: $runtime:literal, $adapter:ident, $size:literal, $variables:expr;)*) => {$(
        #[test]
        #[ignore = "needs a SYCL runtime"]
        fn $name() {
            passes_all($runtime, Adapter::$adapter, $size, &$variables);
            passes($runtime, Adapter::$adapter, 1, "one_process", &[]);
        }
    )*};
}

const COMPOSITE: (&str, &str) = ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE");

// Ranks 0 and 1 are on one card; rank 2 cannot reach rank 1; with one device all ranks share it.
configurations! {
    sycl_8_on_opencl: "sycl-8", OpenCl, 2, [];
    sycl_9_on_opencl: "sycl-9", OpenCl, 2, [];
    sycl_8_on_level_zero: "sycl-8", LevelZero, 2, [COMPOSITE, ("ONEAPI_DEVICE_SELECTOR", "level_zero:*.*")];
    sycl_9_on_level_zero: "sycl-9", LevelZero, 3, [];
    sycl_8_on_level_zero_v2: "sycl-8", LevelZeroV2, 2, [COMPOSITE, ("ZE_AFFINITY_MASK", "0")];
    sycl_9_on_level_zero_v2: "sycl-9", LevelZeroV2, 2, [];
}

#[test]
#[ignore = "needs a SYCL runtime and an Intel GPU"]
fn on_hardware() {
    passes_all("sycl-9", Adapter::Hardware, 2, &[("TEST_ON_HARDWARE", "1")]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_call_outlives_its_queue_object_and_its_communicator() {
    assert_eq!(passes("sycl-9", Adapter::LevelZeroV2, 2, "short_lives", &[]), "");
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn op_sync_makes_a_call_end_before_it_returns() {
    for adapter in [Adapter::OpenCl, Adapter::LevelZeroV2] {
        assert_eq!(passes("sycl-9", adapter, 2, "op_sync", &[("CCL_OP_SYNC", "1")]), "");
    }
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_call_works_after_the_threads_variables_are_gone() {
    assert_eq!(passes("sycl-9", Adapter::LevelZeroV2, 2, "call_at_exit", &[]), "");
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_recorded_graph_replays_its_call() {
    assert_eq!(passes("sycl-9", Adapter::LevelZeroV2, 2, "graph", &[]), "");
}

fn is_ended_unless_the_setting_says_otherwise(scenario: &str, size: usize, why: &str) {
    let adapter = Adapter::LevelZeroV2;
    let end = start("sycl-9", adapter, size, scenario, &[], &prefix().join("lib")).remove(0).failure(&[why]);
    assert!(!end.stdout.contains("passed"), "{end}");
    passes("sycl-9", adapter, size, scenario, &[("CCL_ON_DEVICE_ERROR", "release")]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_program_that_never_asks_for_an_error_is_ended() {
    is_ended_unless_the_setting_says_otherwise("never_asks", 2, "has not taken the error");
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_program_that_goes_on_past_a_refused_call_is_ended() {
    is_ended_unless_the_setting_says_otherwise("ignores_a_refusal", 1, "goes on past a refused call");
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_missing_plugin_is_an_error_that_says_how_to_get_it() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["libccl.so.2", "libccl_rs.so.0", "libccl_sycl8.so"] {
        fs::copy(prefix().join("lib").join(file), folder.path().join(file)).unwrap();
    }
    let rank = start("sycl-9", Adapter::OpenCl, 1, "xccl", &[], folder.path()).remove(0);
    rank.failure(&["no plug-in for libsycl.so.9", "CMPLR_ROOT", "cargo xtask install"]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn python_passes_a_dpctl_queue() {
    for (runtime, adapter) in [("sycl-8", Adapter::LevelZero), ("sycl-9", Adapter::LevelZeroV2)] {
        let mut python =
            command(cache_dir().join(runtime).join("bin/python"), runtime, adapter, &prefix().join("lib"));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sycl/with_dpctl.py");
        assert_eq!(run(python.arg(script)).success().stdout, "[11.0, 22.0]\n[11.0, 22.0]\n");
    }
}
