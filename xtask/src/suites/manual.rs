//! What the docs and the examples tell a reader to run.

use crate::components::{c_tools, fabrics, kernel_compilers, pocl, python};
use crate::manual::{self, Page, typed};
use crate::{Suite, cargo, install, target_dir};

pub const CANDLE_MANIFEST: &str = "examples/candle/Cargo.toml";

pub const SUITE: Suite = Suite {
    name: "manual",
    about: "every example of the README and the docs",
    needs: &[
        &c_tools::COMPONENT,
        &fabrics::DEBIAN_LIBFABRIC,
        &fabrics::DEBIAN_MPI,
        &kernel_compilers::COMPONENT,
        &pocl::COMPONENT,
        &python::TOOLS,
        &python::OLDEST_PYTORCH,
        &python::NEWEST_PYTORCH,
    ],
    minutes: 40,
    run: |shell| manual::run(shell, &manual::all_paths()?),
};

pub const FIRST_COMMAND: Suite = Suite {
    name: "first-command",
    about: "the README's first command, on a release build",
    needs: &[],
    minutes: 30,
    run: |shell| shell.run(&mut typed(Page::read("README.md")?.line("cargo run")?)),
};

pub const CANDLE: Suite = Suite {
    name: "candle",
    about: "that examples/candle passes clippy, and that its model learns on two ranks",
    needs: &[],
    minutes: 30,
    run: |shell| {
        let mut build = cargo(&format!("rustc --quiet --manifest-path {CANDLE_MANIFEST} --target-dir"));
        build.arg(target_dir()).args(["--", "-D", "warnings"]);
        shell.run(build.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"))?;
        let folder = install::build_debug(shell)?;
        let line = "./ccl run -n 2 ./candle-data-parallel | grep 'step 300  loss 0.00'";
        shell.run(typed(line).current_dir(folder))
    },
};
