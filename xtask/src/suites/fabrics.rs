use crate::{
    Shell, Suite,
    components::{fabrics, peers},
    mpi_plugins, target_dir,
};
use anyhow::{Result, ensure};
use std::process::Command;

pub const OFI: Suite = Suite {
    name: "ofi",
    about: "the ofi transport on Debian's, conda-forge's and Intel's libfabric, and on a strict one",
    needs: &[&fabrics::DEBIAN_LIBFABRIC, &fabrics::LIBFABRIC_2, &peers::ONECCL],
    minutes: 30,
    run: ofi,
};

pub const MPI: Suite = Suite {
    name: "mpi",
    about: "the mpi transport on Debian's Open MPI and MPICH, and on Intel MPI",
    needs: &[&fabrics::DEBIAN_MPI, &peers::ONECCL],
    minutes: 30,
    run: mpi,
};

fn ofi(shell: &Shell) -> Result<()> {
    let folder = target_dir().join("debug");
    std::fs::create_dir_all(&folder)?;
    let mut compile = Command::new("cc");
    compile.args([
        "-shared",
        "-fPIC",
        "-O2",
        "-Wall",
        "-Werror",
        "tests/fabrics/strict_libfabric.c",
        "-ldl",
        "-o",
    ]);
    shell.run(compile.arg(folder.join("libstrict_fabric.so")))?;
    shell.ignored_tests("libfabric", "")?;
    // The cases mostly sleep.
    shell.ignored_tests("conformance", "over_libfabric --test-threads 6")
}

fn mpi(shell: &Shell) -> Result<()> {
    ensure!(mpi_plugins::build(shell, &target_dir().join("debug"))?.len() == 2, "an ABI has no plug-in");
    shell.ignored_tests("conformance", "over_mpi")
}
