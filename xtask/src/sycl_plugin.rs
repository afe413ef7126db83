//! Builds the plug-in through which libccl.so.2 takes SYCL queues.

use crate::{Shell, install::replace, root};
use anyhow::{Context, Result};
use std::{fs, path::Path, process::Command};

/// g++, set up for host code that uses the SYCL runtime at `runtime`. `-lsycl` goes after the sources.
pub fn compiler(runtime: &Path) -> Command {
    let mut compiler = Command::new("g++");
    compiler
        .args("-std=c++17 -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -DCL_TARGET_OPENCL_VERSION=300".split(' '));
    // oneAPI's installer keeps the OpenCL headers one level further down than its wheels do.
    for include in ["include", "include/sycl"] {
        compiler.arg("-isystem").arg(runtime.join(include));
    }
    compiler
        .arg("-L")
        .arg(runtime.join("lib"))
        .args(["-Xlinker", "-rpath-link", "-Xlinker"])
        .arg(runtime.join("lib"));
    compiler
}

/// Adds the plug-in for that runtime to the folder `lib`, beside those for other versions.
fn build(shell: &Shell, runtime: &Path, lib: &Path) -> Result<()> {
    let version =
        |file: fs::DirEntry| file.file_name().to_str()?.strip_prefix("libsycl.so.")?.parse::<u32>().ok();
    let files = fs::read_dir(runtime.join("lib")).into_iter().flatten().flatten();
    let version = files.filter_map(version).max().filter(|_| runtime.join("include/sycl/sycl.hpp").exists());
    let version = version.with_context(|| {
        format!("CMPLR_ROOT is {}, which lacks lib/libsycl.so.N or include/sycl/sycl.hpp", runtime.display())
    })?;
    let mut compiler = compiler(runtime);
    compiler.args("-O1 -Wall -Wextra -fPIC -shared -fvisibility=hidden -Wl,-z,defs".split(' '));
    compiler.arg(root().join("ccl-c-api/sycl/plugin.cpp")).args(["-lsycl", "-ldl", "-o"]);
    replace(&lib.join(format!("libccl_sycl{version}.so")), |new| shell.run(compiler.arg(new)))
}

/// For the runtime at `CMPLR_ROOT`, if that is set.
pub fn build_for_environment(shell: &Shell, lib: &Path) -> Result<()> {
    match std::env::var_os("CMPLR_ROOT").filter(|root| !root.is_empty()) {
        Some(runtime) => build(shell, &std::path::absolute(runtime)?, lib),
        None => {
            println!("no SYCL plug-in: CMPLR_ROOT is not set");
            Ok(())
        }
    }
}
