//! Builds the MPI plug-in once for each ABI, against headers alone.

use crate::{Shell, cargo, install::install_file, root, target_dir};
use anyhow::{Context, Result};
use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Each ABI, with a macro of its `mpi.h`.
const ABIS: [(&str, &str); 2] = [("openmpi", "OPEN_MPI"), ("mpich", "MPICH_NUMVERSION")];

/// Puts `libccl_mpi_ABI.so` into `folder` for each ABI whose header is found, and returns the paths.
pub fn build(shell: &Shell, folder: &Path) -> Result<Vec<PathBuf>> {
    build_with(shell, folder, None)
}

/// [`build`], with another linker than the system's.
pub fn build_with(shell: &Shell, folder: &Path, linker: Option<&Path>) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(target_dir())?;
    let lock = fs::File::create(target_dir().join("mpi.lock"))?;
    lock.lock()?;
    let build_one = |(abi, includes): (&str, Vec<PathBuf>)| {
        let built = compile(shell, abi, &includes, linker).with_context(|| {
            format!("cannot build the {abi} plug-in, which needs libclang and pkg-config")
        })?;
        let plugin = folder.join(format!("libccl_mpi_{abi}.so"));
        install_file(&built, &plugin)?;
        Ok(plugin)
    };
    headers(shell).into_iter().map(build_one).collect()
}

/// The include folders of the first MPI of each ABI.
fn headers(shell: &Shell) -> BTreeMap<&'static str, Vec<PathBuf>> {
    let compilers =
        env::var("MPICC").into_iter().chain(["mpicc", "mpicc.openmpi", "mpicc.mpich"].map(Into::into));
    let shown = compilers.flat_map(|compiler| shell.read(Command::new(compiler).arg("-show"))).map(|line| {
        let words = shlex::split(&line).unwrap_or_default();
        words.iter().filter_map(|word| word.strip_prefix("-I")).map(PathBuf::from).collect::<Vec<_>>()
    });
    let named = ["I_MPI_ROOT", "CRAY_MPICH_DIR"].into_iter().filter_map(env::var_os);
    let mut found = BTreeMap::new();
    for includes in shown.chain(named.map(|prefix| vec![Path::new(&prefix).join("include")])) {
        let header =
            includes.iter().find_map(|folder| fs::read(folder.join("mpi.h")).ok()).unwrap_or_default();
        let header = String::from_utf8_lossy(&header);
        if let Some((abi, _)) = ABIS.iter().find(|(_, name)| header.contains(&format!("#define {name}"))) {
            found.entry(*abi).or_insert(includes);
        }
    }
    found
}

/// Runs clippy in the folder of a plug-in's build, so that bindgen is built once for both.
pub(crate) fn lint(shell: &Shell) -> Result<()> {
    let (abi, includes) = headers(shell).pop_first().context("no mpi.h was found")?;
    shell.run(cargo_for(shell, "clippy --all-targets", abi, &includes)?.args(["--", "-D", "warnings"]))
}

fn compile(shell: &Shell, abi: &str, includes: &[PathBuf], linker: Option<&Path>) -> Result<PathBuf> {
    let mut command = cargo_for(shell, "rustc", abi, includes)?;
    if let Some(linker) = linker {
        command.args(["--", "-C", &format!("linker={}", linker.display())]);
    }
    shell.run(&mut command)?;
    Ok(target_of(abi).join("release/libccl_mpi_plugin.so"))
}

/// Cargo does not notice a change of MPI, so each ABI has a folder. Any header of that ABI gives the same.
fn target_of(abi: &str) -> PathBuf {
    target_dir().join("mpi").join(abi)
}

/// A Cargo command on the plug-in for these headers.
fn cargo_for(shell: &Shell, subcommand: &str, abi: &str, includes: &[PathBuf]) -> Result<Command> {
    let target = target_of(abi);
    let mut others = ABIS.iter().map(|(other, _)| target.with_file_name(other));
    if let Some(other) = others.find(|other| other.exists()).filter(|_| !target.exists()) {
        // Most of the time goes to building bindgen, which is the same for all.
        let copy = tempfile::tempdir_in(target_dir())?;
        shell.run(Command::new("cp").arg("-a").arg(other.join(".")).arg(copy.path()))?;
        shell.run(&mut on_plugin("clean --package mpi-sys --package ccl-mpi-plugin", copy.path()))?;
        fs::rename(copy.path(), &target)?;
    }
    fs::create_dir_all(&target)?;
    // A package with no libraries keeps libmpi out of the link.
    let flags: Vec<_> = includes.iter().map(|folder| format!("-I\"{}\"", folder.display())).collect();
    let package = target.join("headers.pc");
    fs::write(
        &package,
        format!("Name: {abi}\nDescription: headers\nVersion: 0\nCflags: {}\n", flags.join(" ")),
    )?;
    let mut command = on_plugin(subcommand, &target);
    command.env("MPI_PKG_CONFIG", package);
    Ok(command)
}

fn on_plugin(subcommand: &str, target: &Path) -> Command {
    let mut command = cargo(&format!("{subcommand} --quiet --release --locked --manifest-path"));
    command.arg(root().join("ccl-mpi-plugin/Cargo.toml")).arg("--target-dir").arg(target);
    command
}
