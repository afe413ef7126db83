use super::level_zero::{ignored_tests, test_driver};
use crate::components::intel_gpu::{LEVEL_ZERO, SYCL_8, SYCL_9};
use crate::{Component, Shell, Suite, root, sycl_plugin, target_dir};
use anyhow::Result;
use std::{env, fs, process::Command};

pub const SUITE: Suite = Suite {
    name: "sycl",
    about: "SYCL queues through libccl.so.2, with both runtimes, on OpenCL and on the Level Zero test driver",
    needs: &[&LEVEL_ZERO, &SYCL_8, &SYCL_9],
    minutes: 30,
    run: |shell| {
        let mut variables = test_driver(shell)?;
        variables.push(build(shell, &[&SYCL_8, &SYCL_9])?);
        shell.run(&mut ignored_tests(&variables, "--test sycl -- --skip on_hardware"))
    },
};

/// Installs as the manual says and builds the test program, for each runtime. Gives the variable that says where.
pub fn build(shell: &Shell, runtimes: &[&Component]) -> Result<String> {
    let (prefix, manual) = (target_dir().join("sycl"), fs::read_to_string(root().join("docs/sycl.md"))?);
    fs::create_dir_all(&prefix)?;
    fs::write(prefix.join("manual.inc"), test_support::blocks(&manual, "cpp").concat())?;
    for component in runtimes {
        let (runtime, mut install) = (component.ensure()?, Command::new(env::current_exe()?));
        shell
            .run(install.env("CMPLR_ROOT", &runtime).args(["install", "--debug", "--prefix"]).arg(&prefix))?;
        let mut compiler = sycl_plugin::compiler(&runtime);
        compiler.current_dir(&prefix).args(["-I.", "-Iinclude", "-Llib", "-pthread", "-o", component.name]);
        shell.run(
            compiler.arg(root().join("ccl-c-api/tests/sycl/program.cpp")).args(["-lccl", "-lsycl", "-ldl"]),
        )?;
    }
    Ok(format!("TEST_SYCL_PREFIX={}", prefix.display()))
}
