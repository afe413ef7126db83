use super::level_zero::{ignored_tests, test_driver};
use crate::components::intel_gpu::{LEVEL_ZERO, SYCL_8, SYCL_9, SYCL_COMPILER};
use crate::{Component, Shell, Suite, root, sycl_plugin, target_dir};
use anyhow::Result;
use std::{env, fs, process::Command};

pub const SUITE: Suite = Suite {
    name: "sycl",
    about: "oneCCL's C and C++ APIs on SYCL queues, with both runtimes, on OpenCL and on the Level Zero test driver",
    needs: &[&LEVEL_ZERO, &SYCL_8, &SYCL_9, &SYCL_COMPILER],
    minutes: 30,
    run: |shell| {
        let mut variables = test_driver(shell)?;
        variables.push(build(shell, &[&SYCL_8, &SYCL_9])?);
        build_with_kernels(shell)?;
        shell.run(&mut ignored_tests(&variables, "--test sycl -- --skip on_hardware"))
    },
};

/// Installs as the manual says and builds the test program, for each runtime. Gives the variable that says where.
pub fn build(shell: &Shell, runtimes: &[&Component]) -> Result<String> {
    let prefix = target_dir().join("sycl");
    for component in runtimes {
        let (runtime, mut install) = (component.ensure()?, Command::new(env::current_exe()?));
        shell
            .run(install.env("CMPLR_ROOT", &runtime).args(["install", "--debug", "--prefix"]).arg(&prefix))?;
        let mut compiler = sycl_plugin::compiler(&runtime);
        compiler.current_dir(&prefix).args(["-Iinclude", "-Llib", "-pthread", "-o", component.name]);
        shell.run(
            compiler.arg(root().join("ccl-c-api/tests/sycl/program.cpp")).args(["-lccl", "-lsycl", "-ldl"]),
        )?;
    }
    Ok(format!("TEST_SYCL_PREFIX={}", prefix.display()))
}

/// Builds the programs that need a SYCL compiler, in the tree that [`build`] has installed.
fn build_with_kernels(shell: &Shell) -> Result<()> {
    let (prefix, manual) = (target_dir().join("sycl"), fs::read_to_string(root().join("docs/sycl.md"))?);
    fs::write(prefix.join("manual.cpp"), test_support::blocks(&manual, "cpp").concat())?;
    fs::write(prefix.join("empty.cfg"), "")?;
    let programs =
        [("manual", prefix.join("manual.cpp")), ("cpp_api", root().join("ccl-c-api/tests/sycl/cpp_api.cpp"))];
    for (name, source) in programs {
        let mut compiler = Command::new(SYCL_COMPILER.dir().join("bin/icpx"));
        // Without conda's configuration it takes the system's C++ library, as the plug-in does.
        compiler.env("ICPXCFG", prefix.join("empty.cfg")).current_dir(&prefix);
        // Only the host's code is left unoptimised, since PoCL is slow to build a kernel that is.
        compiler
            .args("-fsycl -O1 -Xarch_host -O0 -fp-model=precise -Wall -Werror -Iinclude -Llib".split(' '));
        shell.run(compiler.arg(source).args(["-lccl", "-o", name]))?;
    }
    Ok(())
}
