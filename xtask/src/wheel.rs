//! Builds the Python wheel. Zig links it, so that it runs on an older glibc than this machine's.

use crate::components::python::{NEWEST_PYTORCH, OLDEST_PYTORCH, TOOLS};
use crate::{
    Component, Shell, install::Profile, mpi_plugins, nccl, root, shell::without_package, target_dir,
};
use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};
use test_support::loopback_only;

const GLIBC: &str = "2.28";

/// The versions for which a release's wheel carries the PyTorch backend. Others compile it at first use.
pub const PYTORCHES: &[&Component] = &[&OLDEST_PYTORCH, &NEWEST_PYTORCH];

/// Leaves one wheel in `target/wheels/PROFILE`, and gives its path. It has a plug-in for each MPI that is found,
/// and the backend for each of `pytorches`.
pub fn build(shell: &Shell, profile: Profile, pytorches: &[&Component]) -> Result<PathBuf> {
    let tools = TOOLS.ensure()?.join("bin");
    let backends = torch_backends(shell, profile, pytorches)?;
    fs::create_dir_all(target_dir())?;
    // The plug-ins pass through the package's sources, where another build would remove them.
    let turn = fs::File::create(target_dir().join("wheels.lock"))?;
    turn.lock()?;
    let folder = target_dir().join("wheels").join(profile.name());
    empty(&folder)?;
    // maturin finds Zig through the first Python in PATH.
    let maturin = target_dir().join("wheels/maturin");
    script(
        &maturin,
        &format!(
            "PATH='{}':$PATH MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 exec maturin \"$@\"",
            tools.display()
        ),
    )?;
    let linker = target_dir().join("wheels/linker");
    let target = format!("{}-linux-gnu.{GLIBC}", env::consts::ARCH);
    script(&linker, &format!("exec '{}' zig cc -- -target {target} \"$@\"", maturin.display()))?;

    let package = root().join("python/ccl_rs");
    let mut plugins = mpi_plugins::build_with(shell, &package, Some(&linker))?;
    plugins.push(nccl::build(shell, &package, profile, Some(&linker))?);
    for backend in backends {
        let copy = package.join("torch").join(backend.file_name().context("the backend has no name")?);
        fs::copy(&backend, &copy)?;
        plugins.push(copy);
    }
    let platform = format!("manylinux_{}", GLIBC.replace('.', "_"));
    let mut command = Command::new(maturin);
    command
        .args(["build", "--quiet", "--compatibility", &platform, "--profile", profile.name(), "--out"])
        .arg(&folder);
    // Only the last link decides on glibc's versions. With `--zig`, every dependency would be built again.
    let built =
        shell.run(without_package(&mut command).args(["--", "-C", &format!("linker={}", linker.display())]));
    plugins.iter().try_for_each(fs::remove_file)?;
    built?;
    Ok(fs::read_dir(folder)?.next().context("maturin made no wheel")??.path())
}

/// Has the package's own script compile the backend, which it does only if the sources have changed.
fn torch_backends(shell: &Shell, profile: Profile, pytorches: &[&Component]) -> Result<Vec<PathBuf>> {
    let cache = target_dir().join("python/backends").join(profile.name());
    let flags = match profile {
        Profile::Debug => "-O0",
        Profile::Release => "",
    };
    let compile = |pytorch: &&Component| {
        let mut command = Command::new(pytorch.ensure()?.join("bin/python"));
        command.arg(root().join("python/ccl_rs/torch/_build.py"));
        command
            .env("XDG_CACHE_HOME", &cache)
            .env("CXXFLAGS", flags)
            .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0");
        Ok(PathBuf::from(shell.read(&mut command)?.trim()))
    };
    pytorches.iter().map(compile).collect()
}

/// Installs `package` into a new `folder`, which any Python can then have in `PYTHONPATH`.
pub fn install(shell: &Shell, package: &Path, folder: &Path) -> Result<()> {
    empty(folder)?;
    let pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"];
    let mut command = Command::new(TOOLS.dir().join("bin/python"));
    shell.run(command.args(pip).args(["--no-build-isolation", "--target"]).arg(folder).arg(package))
}

/// Runs `benches/pytorch/SCRIPT.py` on a wheel, in a network namespace that has only `lo`.
pub fn benchmark(shell: &Shell, profile: Profile, script: &str, arguments: &[String]) -> Result<()> {
    let script = root().join("benches/pytorch").join(script).with_extension("py");
    ensure!(script.exists(), "there is no {}", script.display());
    let site = target_dir().join("python").join(profile.name());
    install(shell, &build(shell, profile, &[&NEWEST_PYTORCH])?, &site)?;
    shell.run(loopback_only(activated("python", &NEWEST_PYTORCH, &site)?.arg(script).args(arguments)))
}

/// A command that finds the programs of a Python `environment` first, and the packages in `site`.
pub fn activated(program: &str, environment: &Component, site: &Path) -> Result<Command> {
    let mut command = Command::new(program);
    activate(&mut command, &environment.ensure()?.join("bin"), site)?;
    Ok(command)
}

pub(crate) fn activate(command: &mut Command, programs: &Path, site: &Path) -> Result<()> {
    command.env("PATH", format!("{}:{}", programs.display(), env::var("PATH")?)).env("PYTHONPATH", site);
    Ok(())
}

pub(crate) fn empty(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

fn script(path: &Path, line: &str) -> Result<()> {
    fs::write(path, format!("#!/bin/sh\n{line}\n"))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
