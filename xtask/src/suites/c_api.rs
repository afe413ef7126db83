use super::level_zero;
use crate::{
    Suite, cargo,
    components::{c_tools, intel_gpu, kernel_compilers, launchers, peers, pocl, python},
    install,
    suite::Skipped,
    target_dir,
};
use anyhow::ensure;
use std::{fs, path::Path, process::Command};

pub const SUITE: Suite = Suite {
    name: "c-api",
    about: "C and C++ programs on the installed tree, beside Intel's oneCCL, and in NCCL's place",
    needs: &[
        &c_tools::COMPONENT,
        &kernel_compilers::COMPONENT,
        &launchers::COMPONENT,
        &peers::ONECCL,
        &peers::ONECCL_HEADERS,
        &pocl::COMPONENT,
        &intel_gpu::LEVEL_ZERO,
        &python::OLDEST_PYTORCH,
        &python::NEWEST_PYTORCH,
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

pub const NCCL_ON_A_GPU: Suite = Suite {
    name: "nccl-gpu",
    about: "libnccl.so.2 under the PyTorch, JAX and CuPy of `python3`, where there is an NVIDIA GPU",
    needs: &[],
    minutes: 40,
    run: |shell| {
        ensure!(Path::new("/dev/nvidiactl").exists(), Skipped("this machine has no NVIDIA GPU"));
        let tree = target_dir().join("tmp/nccl-gpu");
        install::everything(shell, &tree, install::Profile::Release)?;
        let pytest = ["-m", "pytest", "-rsP", "ccl-c-api/tests/nccl"];
        shell.run(Command::new("python3").args(pytest).env("CCL_ROOT", tree))
    },
};
