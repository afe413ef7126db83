//! libnccl.so.2, on the CUDA test driver. The programs are built with NVIDIA's own header, and linked to its library.

use crate::{STRICT, Workbench, source, tree};
use std::{collections::BTreeSet, fs, path::PathBuf};
use test_support::{Finished, component, run};

const OURS: &str = r#""$CCL_ROOT/lib/ccl-rs/libnccl.so.2""#;

/// The folder of PyTorch and of the NCCL that it brings.
fn packages(pytorch: &str) -> PathBuf {
    let python = fs::read_dir(component(pytorch).join("lib")).unwrap().next().unwrap().unwrap();
    python.path().join("site-packages")
}

/// Builds `a.out`, which finds NVIDIA's library by its RPATH, as PyTorch does.
fn build(program: &str, libraries: &str) -> Workbench {
    let (bench, nccl) = (Workbench::new(), packages("pytorch-newest").join("nvidia/nccl"));
    let driver = tree().join("../../debug/libcuda_test_driver.so");
    std::os::unix::fs::symlink(driver, bench.path().join("libcuda.so.1")).unwrap();
    let (nccl, folder) = (nccl.display(), source("tests/nccl"));
    bench.sh(&format!(
        "sed -n '/^typedef struct ncclCommProperties/,/^  }}$/p' {nccl}/include/nccl_device/host.h >properties.h
         cc {STRICT} -I. -I{nccl}/include -I{0}/without_toolkit -DPROPERTIES='<properties.h>' \
         {0}/{program} {libraries} -L. -l:libcuda.so.1 \
         {nccl}/lib/libnccl.so.2 -Wl,--disable-new-dtags,-rpath,{nccl}/lib:$PWD",
        folder.display()
    ));
    bench
}

fn start(bench: &Workbench, variables: &str, scenario: &str) -> Finished {
    let script = format!("LD_LIBRARY_PATH+=:$PWD {variables} ccl run --nccl -n 1 ./a.out {scenario}");
    run(&mut bench.command(&script))
}

fn symbols(bench: &Workbench, arguments: &str) -> BTreeSet<String> {
    bench.sh(&format!("nm -D --format=just-symbols {arguments}")).lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs the installed tree and both PyTorches"]
fn it_exports_what_its_callers_import_and_only_nccls_names() {
    let bench = Workbench::new();
    let ours = symbols(&bench, &format!("--defined-only {OURS}"));
    let listed = fs::read_to_string(source("tests/nccl/imports.txt")).unwrap();
    let listed = listed.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    let mut wanted: BTreeSet<_> = listed.map(str::to_owned).collect();
    for pytorch in ["pytorch-oldest", "pytorch-newest"] {
        let library = packages(pytorch).join("torch/lib/libtorch_cuda.so");
        let imports = symbols(&bench, &format!("--undefined-only {}", library.display()));
        assert!(imports.contains("ncclAllReduce"));
        wanted.extend(imports.into_iter().filter(|name| name.starts_with("nccl")));
    }
    assert_eq!(Vec::from_iter(wanted.difference(&ours)), Vec::<&String>::new(), "these are missing");

    let theirs = packages("pytorch-newest").join("nvidia/nccl/lib/libnccl.so.2");
    let theirs = symbols(&bench, &format!("--defined-only {}", theirs.display()));
    let is_nccls =
        |name: &String| theirs.contains(name.trim_start_matches('p')) || name.ends_with("ncclCommSetWire");
    assert!(ours.iter().all(is_nccls), "{:?}", ours.difference(&theirs));
    let dynamic = bench.sh(&format!("readelf --dynamic {OURS}"));
    assert!(dynamic.contains("soname: [libnccl.so.2]") && !dynamic.contains("libccl"), "{dynamic}");
    assert!(!tree().join("lib/libnccl.so.2").exists());
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn programs_run_on_separate_gpus_on_a_shared_one_and_over_tcp() {
    let bench = build("scenarios.c", "");
    for variables in ["RANKS=2", "RANKS=4", "RANKS=4 DEVICES=1", "RANKS=4 CCL_ATL_SHM=0"] {
        for scenario in
            "collectives types pinned_memory refusals without_blocking one_thread shrink_and_grow killed mismatch"
                .split(' ')
        {
            println!("{variables} {scenario}");
            start(&bench, variables, scenario).success();
        }
    }
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn a_communicator_narrows_its_sums_unless_they_are_to_be_reproducible() {
    let bench = build("scenarios.c", "");
    start(&bench, "CCL_ATL_SHM=0 CCL_WIRE=exact", "narrow_wire").success();
    start(&bench, "CCL_ATL_SHM=0", "narrow_wire").failure(&["CCL_REPRODUCIBLE=1"]);
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn a_mapping_of_freed_memory_neither_fails_a_start_nor_forces_staging() {
    let bench = build("scenarios.c", "");
    for devices in [1, 3] {
        let variables = format!("CUDA_TEST_DRIVER_LINK=stale RANKS=3 DEVICES={devices}");
        assert_eq!(start(&bench, &variables, "one_sum").success().stderr, "");
    }
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn a_late_rank_is_a_timeout() {
    start(&build("scenarios.c", ""), "CCL_TIMEOUT=8", "late").success();
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn only_a_program_that_never_asks_for_the_error_is_ended() {
    let errors = start(&build("scenarios.c", ""), "", "never_asked").success().stderr;
    assert_eq!(errors.matches("the process ends").count(), 1, "{errors}");
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn a_process_may_use_our_own_api_beside_it() {
    start(&build("cost.c", "-lccl_rs"), "TURNS=1", "").success();
}

#[test]
#[ignore = "needs the installed tree, the test driver and NCCL's header"]
fn nccls_variables_choose_the_log_and_the_interface() {
    let bench = build("scenarios.c", "");
    let printed = |variables| start(&bench, variables, "one_sum").success();
    let quiet = printed("");
    assert_eq!((quiet.stdout.as_str(), quiet.stderr.as_str()), ("", ""));
    let version = printed("NCCL_DEBUG=warn").stdout;
    assert!(version.contains("NCCL version 2.32.3") && !version.contains("INFO"), "{version}");
    assert!(printed("NCCL_DEBUG=INFO").stdout.contains("NCCL INFO rank 1 of 2 is ready on CUDA device 1"));
    assert_eq!(printed("NCCL_DEBUG=INFO NCCL_DEBUG_FILE=log.%h.%p").stdout, "");
    assert_eq!(bench.sh("grep -l 'is ready' log.$HOSTNAME.[0-9]* | wc -l").trim(), "2");

    for allowed in ["l", "=lo", "^eth,docker", "^=l", "eth CCL_TCP_IFACE=lo"] {
        start(&bench, &format!("CCL_ATL_SHM=0 NCCL_SOCKET_IFNAME={allowed}"), "one_sum").success();
    }
    for refused in ["eth", "=l", "^eth,l"] {
        let errors = start(&bench, &format!("NCCL_SOCKET_IFNAME={refused}"), "one_sum").stderr;
        assert!(errors.contains(&format!("NCCL_SOCKET_IFNAME={refused}: ")), "{errors}");
    }
}
