use super::level_zero;
use crate::{
    Suite, cargo,
    components::{c_tools, intel_gpu, kernel_compilers, launchers, peers, pocl},
    install, target_dir,
};
use std::fs;

pub const SUITE: Suite = Suite {
    name: "c-api",
    about: "C and C++ programs on the installed tree, and beside Intel's oneCCL",
    needs: &[
        &c_tools::COMPONENT,
        &kernel_compilers::COMPONENT,
        &launchers::COMPONENT,
        &peers::ONECCL,
        &pocl::COMPONENT,
        &intel_gpu::LEVEL_ZERO,
    ],
    minutes: 40,
    run: |shell| {
        let [installed, moved] =
            ["tmp/ccl-rs-installed", "tmp/ccl-rs-tree"].map(|path| target_dir().join(path));
        install::everything(shell, &installed, install::Profile::Debug)?;
        if moved.exists() {
            fs::remove_dir_all(&moved)?;
        }
        fs::rename(installed, moved)?;
        super::gpu::cuda_test_driver(shell)?;
        let on_level_zero = level_zero::test_driver(shell)?.join("\n");
        shell.run(
            cargo("test --workspace --test installed -- --ignored")
                .env("TEST_LEVEL_ZERO_VARIABLES", on_level_zero),
        )
    },
};
