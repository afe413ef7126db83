//! One program on Intel's oneCCL and on ours.

use crate::Workbench;
use test_support::{component, run};

const COMPILE: &str =
    "c++ -std=c++14 \"$PROGRAMS/same_results.cpp\" -Wl,--allow-shlib-undefined,--no-as-needed";
const WITH_INTELS: &str = "-I\"$INTEL/include\" -L\"$INTEL/lib\" -lmpi";

/// Gives the results of both ranks.
fn results(bench: &Workbench, build: &str, library_path: &str) -> String {
    let script = format!(
        "{build}
         export LD_LIBRARY_PATH={library_path} CCL_ROOT=$INTEL I_MPI_ROOT=$INTEL FI_PROVIDER_PATH=$INTEL/lib
         export CCL_KVS_IFACE=lo CCL_ZE_ENABLE=0 CCL_PLUGIN=ONECCL_LEGACY_CPU CCL_WORKER_OFFLOAD=0
         export I_MPI_FABRICS=shm I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1
         rm -f results.*
         \"$INTEL/bin/mpiexec.hydra\" -bootstrap fork -n 2 ./a.out results. >&2
         cat results.0 results.1"
    );
    let results = run(bench.command(&script).env("INTEL", component("oneccl"))).success().stdout;
    assert_eq!(results.matches("done\n").count(), 2, "{results}");
    results
}

fn assert_same(intels: &str, ours: &str) {
    intels.lines().zip(ours.lines()).for_each(|(intels, ours)| assert_eq!(intels, ours));
    assert_eq!(intels.len(), ours.len());
}

#[test]
#[ignore = "needs the installed tree and oneccl"]
fn a_binary_built_for_intels_c_api_gives_the_same_results_on_ours() {
    let bench = Workbench::new();
    // As in PyTorch's wheels, an RPATH names Intel's folder, so only LD_PRELOAD can put ours first.
    let link = "\"$INTEL/lib/libccl.so.2\" -Wl,--disable-new-dtags,-rpath,\"$INTEL/lib\"";
    let intels = results(&bench, &format!("{COMPILE} -DC_API {WITH_INTELS} {link}"), "$INTEL/lib");
    let is_ours = r#"ldd a.out | grep -F "$INTEL/lib/libccl.so.2" >&2
        export LD_PRELOAD=$CCL_ROOT/lib/libccl.so.2.0
        test "$(ldd a.out | grep -cF "$INTEL/lib/libccl.so.2")" = 0"#;
    assert_same(&intels, &results(&bench, is_ours, "$CCL_ROOT/lib:$INTEL/lib"));
}

#[test]
#[ignore = "needs the installed tree and oneccl"]
fn a_source_written_for_intels_cpp_api_gives_the_same_results_on_ours() {
    let bench = Workbench::new();
    // Intel's library has custom reductions only there.
    let over_ofi = "export CCL_ATL_TRANSPORT=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo";
    let intels = results(&bench, &format!("{over_ofi}; {COMPILE} {WITH_INTELS} -lccl"), "$INTEL/lib");
    let with_ours =
        format!("{over_ofi}; {COMPILE} -I\"$CCL_ROOT/include\" -L\"$CCL_ROOT/lib\" {WITH_INTELS} -lccl");
    assert_same(&intels, &results(&bench, &with_ours, "$CCL_ROOT/lib:$INTEL/lib"));
}
