use crate::{
    Shell, Suite, cargo,
    components::{fabrics, intel_gpu},
    suite::Skipped,
    target_dir,
};
use anyhow::{Result, ensure};
use std::{fs, process::Command};

pub const SUITE: Suite = Suite {
    name: "level-zero",
    about: "the Level Zero back end, through Intel's loader and validation layer, on the test driver",
    needs: &[&intel_gpu::LEVEL_ZERO, &fabrics::DEBIAN_LIBFABRIC],
    minutes: 30,
    run: |shell| {
        let driver = test_driver(shell)?;
        let on = |machine: &str, tests: &str| {
            let variables: Vec<_> =
                driver.iter().cloned().chain(machine.split_whitespace().map(Into::into)).collect();
            shell.run(&mut ignored_tests(&variables, tests))
        };
        // The loader keeps its record of live handles without a lock, so only one thread at a time can use it.
        let alone = |machine: &str, tests: &str| {
            on(&format!("ZE_ENABLE_HANDLE_LIFETIME=1 RUST_TEST_THREADS=1 {machine}"), tests)
        };
        alone("", "--test level_zero -- any_driver test_driver")?;
        alone("ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE", "--test level_zero -- any_driver")?;
        super::fabrics::build_strict(shell)?;
        on("", "--test device_networks -- straight_to_the_nic")?;
        on("", &device_tests())
    },
};

pub const OCLOC: Suite = Suite {
    name: "ocloc",
    about: "Intel's compiler builds the kernels for pvc and dg2, and its driver accepts the back end's calls",
    needs: &[&intel_gpu::OCLOC, &intel_gpu::LEVEL_ZERO],
    minutes: 20,
    run: |shell| shell.ignored_tests("level_zero", "intel_software"),
};

pub const HARDWARE: Suite = Suite {
    name: "intel-gpu",
    about: "the Level Zero back end on the system's own driver, where there is an Intel GPU",
    needs: &[],
    minutes: 30,
    run: |shell| {
        let mut nodes = fs::read_dir("/sys/class/drm").into_iter().flatten().flatten();
        let is_intels = |node: fs::DirEntry| {
            fs::read(node.path().join("device/vendor")).is_ok_and(|id| id == b"0x8086\n")
        };
        ensure!(nodes.any(is_intels), Skipped("this machine has no Intel GPU"));
        shell.run(&mut ignored_tests(&[], "--test level_zero -- any_driver"))?;
        shell.run(&mut ignored_tests(&[], &device_tests()))?;
        let prefix = super::sycl::build(shell, &[&intel_gpu::SYCL_9])?;
        shell.run(&mut ignored_tests(&[prefix], "--test sycl -- on_hardware"))
    },
};

/// Selects the tests that every back end has to pass.
fn device_tests() -> String {
    format!("--test {} --", super::gpu::DEVICE_TESTS.join(" --test "))
}

/// Builds the test driver, and gives the `NAME=value` pairs that put it behind the loader.
pub fn test_driver(shell: &Shell) -> Result<Vec<String>> {
    shell.run(&mut cargo("build --quiet -p ze-test-driver"))?;
    let (prefix, driver) = (intel_gpu::LEVEL_ZERO.dir(), target_dir().join("debug/libze_test_driver.so"));
    let paths = [
        ("ZE_ENABLE_ALT_DRIVERS", driver),
        ("LD_LIBRARY_PATH", prefix.join("lib")),
        ("POCL_CACHE_DIR", prefix.join("cache")),
    ];
    // PoCL's default way with barriers miscompiles the kernel's loops.
    let switches = "ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1 \
        POCL_DEVICES=cpu-minimal POCL_WORK_GROUP_METHOD=cbs POCL_WORK_GROUP_SPECIALIZATION=0";
    let paths = paths.into_iter().map(|(name, path)| format!("{name}={}", path.display()));
    Ok(paths.chain(switches.split_whitespace().map(str::to_owned)).collect())
}

/// The variables reach the tests alone, as conda's libraries would break the compiler.
pub fn ignored_tests(variables: &[String], selection: &str) -> Command {
    let runner = [&["env".into(), "TEST_DEVICE=level-zero".into()], variables].concat();
    let mut test = cargo("test --workspace --config");
    test.arg(format!("target.'cfg(all())'.runner={runner:?}"))
        .args(selection.split_whitespace())
        .arg("--ignored");
    test
}
