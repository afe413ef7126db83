use crate::{
    Shell, Suite,
    components::{fabrics, network_tools, peers},
    mpi_plugins, target_dir,
};
use anyhow::{Result, ensure};
use std::process::Command;
use test_support::Mpi;

pub const OFI: Suite = Suite {
    name: "ofi",
    about: "the ofi transport on Debian's, conda-forge's and Intel's libfabric, on psm3, and on a strict one",
    needs: &[&fabrics::DEBIAN_LIBFABRIC, &fabrics::LIBFABRIC_2, &network_tools::COMPONENT, &peers::ONECCL],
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
    build_strict(shell)?;
    shell.ignored_tests("libfabric", "")?;
    // The cases mostly sleep.
    shell.ignored_tests("conformance", "over_libfabric --test-threads 6")?;
    shell.ignored_tests("fabrics", "--skip mpi::")
}

fn mpi(shell: &Shell) -> Result<()> {
    ensure!(mpi_plugins::build(shell, &target_dir().join("debug"))?.len() == 2, "an ABI has no plug-in");
    let (mut intel, prefix) = (Command::new("cc"), peers::ONECCL.dir());
    intel
        .arg("-I")
        .arg(prefix.join("include"))
        .args(["-Xlinker", "-rpath", "-Xlinker"])
        .arg(prefix.join("lib"));
    intel.arg("-Wl,--no-as-needed").arg(prefix.join("lib/libmpi.so"));
    for (mpi, compiler) in
        Mpi::ALL.into_iter().zip([Command::new("mpicc.openmpi"), Command::new("mpicc.mpich"), intel])
    {
        build(shell, compiler, "mpi_program.c", &format!("libprogram_{mpi:?}.so"))?;
    }
    shell.ignored_tests("conformance", "over_mpi")?;
    shell.ignored_tests("fabrics", "mpi::")
}

pub fn build_strict(shell: &Shell) -> Result<()> {
    build(shell, Command::new("cc"), "strict_libfabric.c", "libstrict_fabric.so")
}

/// Compiles a library of tests/fabrics to where `test_support` looks for it.
fn build(shell: &Shell, mut compiler: Command, source: &str, library: &str) -> Result<()> {
    let folder = target_dir().join("debug");
    std::fs::create_dir_all(&folder)?;
    compiler.args([
        "-shared",
        "-fPIC",
        "-O2",
        "-Wall",
        "-Werror",
        &format!("tests/fabrics/{source}"),
        "-ldl",
        "-o",
    ]);
    shell.run(compiler.arg(folder.join(library)))
}
