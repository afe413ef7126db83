//! Our C API on each kind of queue: PoCL's, and those of the test drivers for CUDA and Level Zero.

use crate::{ON_POCL, STRICT, Workbench, tree};
use test_support::{component, run};

fn build(backend: &str, library: &str) -> String {
    format!("cc {STRICT} -D{backend} \"$PROGRAMS/devices.c\" -lccl_rs {library} -Wl,--allow-shlib-undefined")
}

#[test]
#[ignore = "needs the installed tree and pocl"]
fn on_an_opencl_queue() {
    let build = build("OPENCL", "-l:libOpenCL.so.1");
    Workbench::new().sh(&format!("{build}; {ON_POCL} ccl run -n 2 ./a.out"));
}

#[test]
#[ignore = "needs the installed tree and the test driver"]
fn on_a_cuda_stream() {
    let (bench, build) = (Workbench::new(), build("CUDA", "-L. -l:libcuda.so.1"));
    let driver = tree().join("../../debug/libcuda_test_driver.so");
    std::os::unix::fs::symlink(driver, bench.path().join("libcuda.so.1")).unwrap();
    bench.sh(&format!("{build}; LD_LIBRARY_PATH+=:$PWD ccl run -n 2 ./a.out"));
}

#[test]
#[ignore = "needs the installed tree and the test driver"]
fn on_a_level_zero_list() {
    let (bench, build) = (Workbench::new(), build("LEVEL_ZERO", r#""$LOADER" -Wl,-rpath,"$CCL_ROOT/lib""#));
    let mut command = bench.command(&format!(r#"{build}; env "$@" ccl run -n 2 ./a.out"#));
    command.env("LOADER", component("level-zero").join("lib/libze_loader.so.1"));
    run(command.args(std::env::var("TEST_LEVEL_ZERO_VARIABLES").unwrap().lines())).success();
}
