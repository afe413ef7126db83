//! Runs program.cpp and cpp_api.cpp on Intel's SYCL runtimes. The suite `sycl` builds them, and sets the test driver up.

use std::{env, fs, path::Path, path::PathBuf, process::Command};
use test_support::{Finished, Process, cache_dir, run};

const HEALTHY: &str = "every_call wrong_queue many_calls out_of_order_queue xccl xccl_on_cpp early_exit";
const FAILING: &str = "wrong_arguments mismatch death";

const ON_CPP_API: &str =
    "usm buffers copied_pointers dependencies unnamed_work dependency_on_the_host reductions windows";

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
    program: &str,
    adapter: Adapter,
    size: usize,
    scenarios: &str,
    variables: &[(&str, &str)],
    ccl_folder: &Path,
) -> Vec<Finished> {
    let folder = tempfile::tempdir().unwrap();
    // program.cpp goes by the name of the runtime that it was built for.
    let runtime = if program == "cpp_api" { "sycl-8" } else { program };
    let rank = |rank: usize| {
        let mut command = command(prefix().join(program), runtime, adapter, ccl_folder);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string()).env("CCL_KVS_IFACE", "lo");
        Process::spawn(
            command.envs(variables.iter().copied()).arg(folder.path()).args(scenarios.split_whitespace()),
        )
    };
    (0..size).map(rank).collect::<Vec<_>>().into_iter().map(Process::finish).collect()
}

/// Gives what rank 0 wrote to stderr, but for the warnings of a stalled machine.
fn passes(
    program: &str,
    adapter: Adapter,
    size: usize,
    scenarios: &str,
    variables: &[(&str, &str)],
) -> String {
    let ranks = start(program, adapter, size, scenarios, variables, &prefix().join("lib"));
    let report = ranks.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    assert!(ranks.iter().all(|rank| rank.status.success()), "{report}");
    let is_on_test_driver = matches!(adapter, Adapter::LevelZero | Adapter::LevelZeroV2);
    let passed = format!("passed on {}", if is_on_test_driver { "Test driver" } else { "" });
    assert_eq!(ranks[0].stdout.matches(&passed).count(), scenarios.split_whitespace().count(), "{report}");
    ranks[0].stderr.split_inclusive('\n').filter(|line| !line.contains("still waiting after")).collect()
}

fn passes_all(runtime: &str, adapter: Adapter, size: usize, variables: &[(&str, &str)]) {
    // The broadcast that `early_exit` leaves behind is reported as failed if the driver shuts down before the process.
    let printed = passes(runtime, adapter, size, HEALTHY, variables);
    assert!(
        printed.lines().all(|line| line.contains("broadcast #1") || line.contains("#1: broadcast")),
        "{printed}"
    );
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
fn an_exit_lets_queued_calls_end_before_opencl_shuts_down() {
    // It is a race, which one run may win by luck.
    for runtime in ["sycl-8", "sycl-9"].repeat(3) {
        assert_eq!(passes(runtime, Adapter::OpenCl, 2, "early_exit", &[]), "");
    }
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn an_exit_aborts_a_queued_call_whose_peer_never_comes() {
    let release = [("CCL_ON_DEVICE_ERROR", "release")];
    let ranks = start("sycl-8", Adapter::OpenCl, 2, "exit_alone", &release, &prefix().join("lib"));
    ranks.iter().for_each(|rank| assert!(rank.status.success(), "{rank}"));
    assert!(ranks[1].stderr.contains("exited while its device calls were queued"), "{}", ranks[1]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_recorded_graph_replays_its_call() {
    assert_eq!(passes("sycl-9", Adapter::LevelZeroV2, 2, "graph", &[]), "");
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_window_maps_the_buffers_of_peers() {
    for adapter in [Adapter::OpenCl, Adapter::LevelZeroV2] {
        passes("sycl-9", adapter, 2, "windows", &[]);
    }
}

#[test]
#[ignore = "needs a SYCL compiler"]
fn the_example_of_the_manual_runs() {
    let (ccl, runtime) = (prefix().join("bin/ccl"), "sycl-8");
    let mut launcher = command(ccl, runtime, Adapter::OpenCl, &prefix().join("lib"));
    run(launcher.args(["run", "-n", "2"]).arg(prefix().join("manual"))).success();
}

fn cpp_api_passes(adapter: Adapter, healthy: &str) {
    assert_eq!(passes("cpp_api", adapter, 2, &format!("{ON_CPP_API} {healthy}"), &[]), "");
    assert!(passes("cpp_api", adapter, 2, "graph failures", &[]).contains("rank 1"));
}

#[test]
#[ignore = "needs a SYCL compiler"]
fn cpp_api_on_opencl() {
    cpp_api_passes(Adapter::OpenCl, "");
}

#[test]
#[ignore = "needs a SYCL compiler"]
fn cpp_api_on_level_zero() {
    cpp_api_passes(Adapter::LevelZeroV2, "short_lives");
}

fn is_ended_unless_the_setting_says_otherwise(adapter: Adapter, scenario: &str, size: usize, why: &str) {
    let end = start("sycl-9", adapter, size, scenario, &[], &prefix().join("lib")).remove(0).failure(&[why]);
    assert!(!end.stdout.contains("passed"), "{end}");
    passes("sycl-9", adapter, size, scenario, &[("CCL_ON_DEVICE_ERROR", "release")]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_program_that_never_asks_for_an_error_is_ended() {
    is_ended_unless_the_setting_says_otherwise(
        Adapter::LevelZeroV2,
        "never_asks",
        2,
        "has not taken the error",
    );
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_program_that_goes_on_past_a_refused_call_is_ended() {
    is_ended_unless_the_setting_says_otherwise(
        Adapter::LevelZeroV2,
        "ignores_a_refusal",
        1,
        "goes on past a refused call",
    );
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_program_whose_last_call_was_refused_does_not_succeed() {
    let (adapter, scenario) = (Adapter::LevelZeroV2, "ends_on_a_refusal");
    let end = start("sycl-9", adapter, 1, scenario, &[], &prefix().join("lib")).remove(0);
    end.failure(&["never asked for the error", "reach past its allocation"]);
    passes("sycl-9", adapter, 1, scenario, &[("CCL_ON_DEVICE_ERROR", "release")]);
}

#[test]
#[ignore = "needs a SYCL runtime"]
fn a_call_that_cannot_be_recorded_ends_the_program() {
    let why = "every replay of its SYCL graph would skip it";
    is_ended_unless_the_setting_says_otherwise(Adapter::OpenCl, "records_a_call", 1, why);
    is_ended_unless_the_setting_says_otherwise(Adapter::LevelZeroV2, "records_a_refused_group", 1, why);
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
