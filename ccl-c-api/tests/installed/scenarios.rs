//! Each face's behaviour, under AddressSanitizer. The programs check their own results.

use crate::{MPIS, SANITIZED, STRICT, Workbench};
use test_support::{Process, run};

const HALF_OF_A_FLOAT: &str = "4-byte float, as PyTorch's XCCL backend does, the results are WRONG";

fn build(compiler: &str, file: &str, libraries: &str) -> Workbench {
    let bench = Workbench::new();
    bench
        .sh(&format!("{compiler} {STRICT} {SANITIZED} \"$PROGRAMS/{file}\" {libraries} -pthread -o program"));
    bench
}

/// With no variable set but the library's path. Gives what was printed.
#[track_caller]
fn play(bench: &Workbench, scenario: &str) -> String {
    let script = format!("exec env -i LD_LIBRARY_PATH=\"$LD_LIBRARY_PATH\" ./program {scenario}");
    run(&mut bench.command(&script)).success().stderr
}

fn a_late_rank_warns_and_times_out_only_on_request(bench: &Workbench) {
    // Minutes pass in a second, so a default timeout would come before this warning.
    let mut waiting = Process::spawn(bench.command("exec ./program late_rank").env("CCL_WARN_AFTER", "1810"));
    run(bench.command("exec ./program late_rank").env("CCL_TIMEOUT", "100")).success();
    waiting.wait_for_output("still waiting after");
}

#[test]
#[ignore = "needs the installed tree"]
fn our_c_api() {
    let bench = build("cc -std=gnu11", "native.c", "-lccl_rs");
    for quiet in
        ["collectives", "requests_and_groups", "store_and_split", "windows", "bad_input", "log_callback"]
    {
        assert_eq!(play(&bench, quiet), "", "{quiet}");
    }
    for failing in
        ["exit_in_mid_call", "operators", "death_and_shrink", "grow_and_repair", "abort_and_timeouts"]
    {
        play(&bench, failing);
    }
}

#[test]
#[ignore = "needs the installed tree"]
fn oneccls_c_api() {
    let bench = build("cc -std=gnu11", "oneccl.c", "-lccl");
    for quiet in ["newer_calls", "one_thread_drives_all"] {
        assert_eq!(play(&bench, quiet), "", "{quiet}");
    }
    play(&bench, "windows");
    assert!(play(&bench, "float_for_a_bfloat16").contains(HALF_OF_A_FLOAT));
    play(&bench, "watchdog_aborts");
    play(&bench, "refusal_keeps_calls_apart");
    let printed = play(&bench, "bad_input");
    for line in ["ccl error: onecclAllReduce: allreduce: datatype is 10", "ended inside a group"] {
        assert!(printed.contains(line), "{printed}");
    }
    a_late_rank_warns_and_times_out_only_on_request(&bench);
}

#[test]
#[ignore = "needs the installed tree"]
fn oneccls_cpp_api() {
    let bench = build("c++ -std=c++11", "oneccl.cpp", "-lccl");
    for quiet in ["buffers_apart_and_in_place", "dependencies", "dependencies_in_a_group"] {
        assert_eq!(play(&bench, quiet), "", "{quiet}");
    }
    for failing in ["stores", "reductions", "match_ids", "bad_input"] {
        play(&bench, failing);
    }
    assert!(play(&bench, "names_of_2022").contains(HALF_OF_A_FLOAT));
    bench.sh("CCL_UNORDERED_COLL=1 ./program unordered_coll; CCL_OP_SYNC=1 ./program op_sync");
    a_late_rank_warns_and_times_out_only_on_request(&bench);
}

#[test]
#[ignore = "needs the installed tree"]
fn a_communicator_from_each_mpi() {
    let bench = Workbench::new();
    for (mpi, launcher) in MPIS {
        bench.sh(&format!("mpicc.{mpi} {STRICT} \"$PROGRAMS/from_mpi.c\" -lccl_rs; {launcher} -n 3 ./a.out"));
    }
}

#[test]
#[ignore = "needs the installed tree"]
fn both_libraries_share_an_engine() {
    let bench = Workbench::new();
    for libraries in ["-lccl_rs -lccl", "-lccl -lccl_rs", "-lccl"] {
        bench.sh(&format!("cc \"$PROGRAMS/both_libraries.c\" -Wl,--no-as-needed {libraries}; ./a.out"));
    }
    bench.sh("LD_LIBRARY_PATH= LD_PRELOAD=$CCL_ROOT/lib/libccl.so.2 ./a.out");
}
