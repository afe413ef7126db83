use crate::components::{fabrics, kernel_compilers, network_tools, peers, pocl};
use crate::{Shell, Suite, cargo, kernels, mpi_plugins, suite::Skipped, target_dir};
use anyhow::{Result, ensure};
use std::{fs, path::Path};

pub const KERNELS: Suite = Suite {
    name: "device-kernels",
    about: "the committed SPIR-V and PTX match their source",
    needs: &[&kernel_compilers::COMPONENT],
    minutes: 10,
    run: |shell| {
        let fresh = target_dir().join("device-kernels");
        for name in kernels::compile(shell, &fresh)? {
            let same = fs::read(fresh.join(&name))? == fs::read(kernels::committed().join(&name))?;
            ensure!(same, "{name} does not match its source: run `cargo xtask kernels`");
        }
        Ok(())
    },
};

/// The test files that run on whichever back end `TEST_DEVICE` names.
pub const DEVICE_TESTS: [&str; 2] = ["device_kernel", "device_calls"];

/// Runs the tests that every back end has to pass, with these further variables.
pub fn device_tests(shell: &Shell, backend: &str, variables: &[(&str, &str)]) -> Result<()> {
    let mut test = cargo("test --workspace");
    test.args(DEVICE_TESTS.iter().flat_map(|name| ["--test", name])).args(["--", "--ignored"]);
    shell.run(test.env("TEST_DEVICE", backend).envs(variables.iter().copied()))
}

pub const OPENCL: Suite = Suite {
    name: "opencl",
    about: "collectives on OpenCL buffers",
    needs: &[&pocl::COMPONENT],
    minutes: 20,
    run: |shell| device_tests(shell, "opencl", &[]),
};

pub const NETWORKS: Suite = Suite {
    name: "device-networks",
    about: "collectives on OpenCL and on the CUDA test driver between hosts, and over libfabric and MPI",
    needs: &[
        &pocl::COMPONENT,
        &kernel_compilers::COMPONENT,
        &network_tools::COMPONENT,
        &fabrics::DEBIAN_LIBFABRIC,
        &fabrics::DEBIAN_MPI,
        &peers::ONECCL,
    ],
    minutes: 20,
    run: |shell| {
        mpi_plugins::build(shell, &target_dir().join("debug"))?;
        let test = "test --workspace --test device_networks -- --ignored";
        shell.run(cargo(test).args(["--skip", "straight_to_the_nic"]).env("TEST_DEVICE", "opencl"))?;
        super::fabrics::build_strict(shell)?;
        let on_cuda = [("TEST_DEVICE", "cuda"), ("LD_LIBRARY_PATH", &*cuda_test_driver(shell)?)];
        shell.run(cargo(test).args(["between_hosts", "only_a_stripe", "straight_to_the_nic"]).envs(on_cuda))
    },
};

/// All streams of a process wait for each other, as Megatron sets it.
const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");

/// Builds it, and gives the folder in which it is `libcuda.so.1`.
pub fn cuda_test_driver(shell: &Shell) -> Result<String> {
    shell.run(cargo("build --quiet -p cuda-test-driver").arg(crate::install::AS_FOR_TESTS))?;
    let folder = target_dir().join("cuda-test-driver");
    fs::create_dir_all(&folder)?;
    fs::copy(target_dir().join("debug/libcuda_test_driver.so"), folder.join("libcuda.so.1"))?;
    Ok(folder.display().to_string())
}

pub const CUDA_TEST_DRIVER: Suite = Suite {
    name: "cuda-test-driver",
    about: "the CUDA back end, through a stand-in for its driver that runs the kernel's source",
    needs: &[&kernel_compilers::COMPONENT],
    minutes: 20,
    run: |shell| {
        let folder = cuda_test_driver(shell)?;
        let driver = ("LD_LIBRARY_PATH", &*folder);
        device_tests(shell, "cuda", &[driver])?;
        let mut test =
            cargo("test --workspace --test device_calls -- --ignored cuda:: failures:: ordering::");
        shell.run(test.envs([driver, ONE_QUEUE, ("TEST_DEVICE", "cuda")]))
    },
};

pub const CUDA: Suite = Suite {
    name: "cuda",
    about: "collectives on CUDA memory, where there is an NVIDIA GPU",
    needs: &[],
    minutes: 20,
    run: |shell| {
        ensure!(Path::new("/dev/nvidiactl").exists(), Skipped("this machine has no NVIDIA GPU"));
        device_tests(shell, "cuda", &[])?;
        device_tests(shell, "cuda", &[ONE_QUEUE])?;
        shell.run(&mut cargo("bench --workspace --profile test --bench gpu -- threads processes"))
    },
};
