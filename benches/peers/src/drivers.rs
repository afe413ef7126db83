//! Builds a program for each library: drivers/step.c, and that library's side of drivers/library.h.

use crate::{
    contestants::Library,
    events::{Network, name},
};
use anyhow::Result;
use std::{
    path::{Path, PathBuf},
    process::Command,
};
use xtask::{Shell, cargo, components::fabrics, install, mpi_plugins, root, target_dir};

pub fn dir() -> PathBuf {
    target_dir().join("peers")
}

/// Where ccl-rs is installed.
pub fn our_tree() -> PathBuf {
    dir().join("ccl-rs")
}

pub fn program(library: Library) -> PathBuf {
    dir().join(name(library))
}

pub fn build(libraries: &[Library], networks: &[Network]) -> Result<()> {
    let carriers = networks.iter().filter_map(|network| network.carrier());
    let over_mpi = carriers.clone().any(|carrier| carrier != Library::Oneccl);
    for component in libraries.iter().copied().chain(carriers).filter_map(Library::component) {
        component.ensure()?;
    }
    std::fs::create_dir_all(dir())?;
    let (shell, step) = (Shell::new(60), dir().join("step.o"));
    let mut compile_step = compiler("cc");
    compile_step.args(["-O3", "-march=native", "-c"]).arg(source("step.c"));
    if is_stale(&step, &[source("step.c")]) {
        shell.run(compile_step.arg("-o").arg(&step))?;
    }
    for &library in libraries {
        let prefix = library.component().map(|component| component.dir()).unwrap_or_default();
        let (mut include, mut lib) = (prefix.join("include"), prefix.join("lib"));
        let (glue, flags): (PathBuf, &[&str]) = match library {
            Library::Ccl => {
                let tree = our_tree();
                install::libraries(&shell, &tree, install::Profile::Release)?;
                (include, lib) = (tree.join("include"), tree.join("lib"));
                (source("c_api.c"), &["-lccl"])
            }
            Library::CclRust => {
                // With the installed tree's packages selected too, it shares that build of the library.
                let packages = "-p peers-rust-driver -p ccl-c-api -p ccl-rs";
                shell.run(&mut cargo(&format!("build --quiet --release {packages} --lib")))?;
                (target_dir().join("release/libpeers_rust_driver.so"), &[])
            }
            Library::Oneccl => (source("oneccl.cpp"), &["-std=c++17", "-lccl", "-lmpi"]),
            Library::IntelMpi | Library::OpenMpi | Library::Mpich => (source("mpi.c"), &["-lmpi"]),
            Library::Limit => (source("limit.c"), &[]),
        };
        if over_mpi && library.is_ours() {
            fabrics::DEBIAN_MPI.ensure()?;
            mpi_plugins::build(
                &shell,
                &if library == Library::Ccl { lib.clone() } else { target_dir().join("release") },
            )?;
        }
        if is_stale(&program(library), &[step.clone(), glue.clone()]) {
            let mut link = compiler(if library == Library::Oneccl { "c++" } else { "cc" });
            link.arg(&step).arg(glue).arg("-isystem").arg(include).arg("-L").arg(&lib).args(flags);
            if lib.is_absolute() {
                link.args(["-Wl,--allow-shlib-undefined", "-Xlinker", "-rpath", "-Xlinker"]).arg(lib);
            }
            shell.run(link.arg("-o").arg(program(library)))?;
        }
    }
    Ok(())
}

fn source(file: &str) -> PathBuf {
    root().join("benches/peers/drivers").join(file)
}

fn compiler(name: &str) -> Command {
    let mut command = Command::new(name);
    command.args(["-O2", "-g", "-Wall", "-Wextra"]);
    command
}

fn is_stale(product: &Path, sources: &[PathBuf]) -> bool {
    let changed = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    sources.iter().chain(&[source("library.h")]).any(|source| changed(source) >= changed(product))
}
