//! Builds the C libraries and lays out a tree that can be moved.
//!
//! Cargo makes one static library. It is reduced to a single object whose only global symbols start with
//! `ccl_rs_`, and that is linked three ways, so the engine is optimised once.

use crate::{Shell, cargo, mpi_plugins, root, target_dir};
use anyhow::{Context, Result};
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

const OUR_PREFIX: &str = "ccl_rs_";
const ONECCL_PREFIX: &str = "oneccl";

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Release,
    Debug,
}

impl Profile {
    /// Gives the folder of the products.
    fn build(self, shell: &Shell, targets: &str) -> Result<PathBuf> {
        let (name, folder) = if self == Self::Release { ("release", "release") } else { ("dev", "debug") };
        // Both packages are always selected, so that their dependencies are built once.
        shell.run(&mut cargo(&format!("build --quiet --profile {name} -p ccl-c-api -p ccl-rs {targets}")))?;
        Ok(target_dir().join(folder))
    }
}

/// The whole tree: libraries, headers, the command, MPI plug-ins, and what build systems look for.
pub fn everything(shell: &Shell, prefix: &Path, profile: Profile) -> Result<()> {
    let prefix = &std::path::absolute(prefix)?;
    libraries(shell, prefix, profile)?;
    let command = profile.build(shell, "--lib --bins")?.join("ccl");
    replace(&prefix.join("bin/ccl"), |new| shell.run(Command::new("strip").arg(command).arg("-o").arg(new)))?;
    let package = shell.read(&mut cargo("pkgid --quiet -p ccl-rs"))?;
    let version = package.trim().rsplit(['@', '#']).next().unwrap_or_default();
    copy_texts(&root().join("ccl-c-api/install"), prefix, &|text| text.replace("@VERSION@", version))?;
    replace(&prefix.join("share/doc/ccl-rs/LICENSE"), |new| {
        Ok(fs::copy(root().join("LICENSE"), new).map(drop)?)
    })?;
    // Jobs under mpirun need no plug-in, and what does need one says that it is missing.
    if let Err(failure) = mpi_plugins::build(shell, &prefix.join("lib")) {
        eprintln!("warning: installed without an MPI plug-in: {failure:#}");
    }
    Ok(())
}

/// Only `include/` and the libraries in `lib/`.
pub fn libraries(shell: &Shell, prefix: &Path, profile: Profile) -> Result<()> {
    let (prefix, lib) = (std::path::absolute(prefix)?, std::path::absolute(prefix.join("lib"))?);
    copy_texts(&root().join("ccl-c-api/include"), &prefix.join("include"), &|text| text)?;
    let archive = profile.build(shell, "--lib")?.join("libccl_c_api.a");
    let scratch = tempfile::tempdir_in(target_dir())?;
    let tool = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(&scratch);
        command
    };

    // readelf, as nm would hand the bitcode in Rust's objects to a plug-in of another LLVM.
    let symbols = shell.read(tool("readelf --syms --wide").arg(&archive))?;
    let defined =
        symbols.lines().filter(|line| line.contains(" FUNC    GLOBAL DEFAULT ") && !line.contains(" UND "));
    let names = defined.filter_map(|line| line.rsplit(' ').next());
    let exports: Vec<_> =
        names.filter(|name| name.starts_with(OUR_PREFIX) || name.starts_with(ONECCL_PREFIX)).collect();
    let oneccl: Vec<_> = exports.iter().copied().filter(|name| name.starts_with(ONECCL_PREFIX)).collect();

    let roots = exports.iter().map(|name| format!("--undefined={name}"));
    shell.run(
        tool("ld -r --gc-sections --force-group-allocation --strip-debug -o whole.o")
            .args(roots)
            .arg(&archive),
    )?;
    let renames = oneccl.iter().map(|name| format!("--redefine-sym={name}={OUR_PREFIX}{name}"));
    let mut reduce =
        tool("objcopy -R .llvmbc -R .llvmcmd --wildcard --keep-global-symbol=ccl_rs_* whole.o ccl_rs.o");
    shell.run(reduce.args(renames))?;
    fs::write(scratch.path().join("oneccl.s"), forwarders(&oneccl))?;

    for (soname, more, link) in
        [("libccl_rs.so.0", "", "libccl_rs.so"), ("libccl.so.2", "oneccl.s", "libccl.so")]
    {
        // Our threads outlive any dlclose.
        let flags = format!(
            "-Wl,-soname,{soname},-z,nodelete,-z,defs,-z,now,-z,noexecstack,--gc-sections,--as-needed"
        );
        let mut linker =
            tool(&format!("cc -shared {flags} ccl_rs.o {more} -pthread -ldl -lm -lrt -lutil -o"));
        replace(&lib.join(soname), |new| shell.run(linker.arg(new)))?;
        replace(&lib.join(link), |new| Ok(symlink(soname, new)?))?;
    }
    shell.run(&mut tool("strip --strip-unneeded ccl_rs.o"))?;
    replace(&lib.join("libccl_rs.a"), |new| shell.run(tool("ar crsD").arg(new).arg("ccl_rs.o")))
}

/// oneCCL's names, as jumps to ours. The dynamic linker binds those to whichever of the two libraries was loaded
/// first, so a process that links both runs one engine, and each library still works alone.
fn forwarders(names: &[&str]) -> String {
    let forward = |name: &&str| {
        let jump = match std::env::consts::ARCH {
            "x86_64" => format!("jmp *{OUR_PREFIX}{name}@GOTPCREL(%rip)"),
            _ => format!("b {OUR_PREFIX}{name}"),
        };
        format!(
            ".text\n.globl {name}\n.type {name}, %function\n.p2align 4\n{name}: {jump}\n.size {name}, . - {name}\n"
        )
    };
    names.iter().map(forward).collect()
}

/// A running job may have the old file mapped, so it is never written over.
fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let new = path.with_extension(std::process::id().to_string());
    let replace = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        write(&new)?;
        anyhow::Ok(fs::rename(&new, path)?)
    };
    replace().with_context(|| format!("cannot install {}", path.display()))
}

/// Leaves unchanged files alone, so that what depends on them is not built again.
fn copy_texts(from: &Path, to: &Path, edit: &dyn Fn(String) -> String) -> Result<()> {
    if from.is_dir() {
        return fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy_texts(&from.join(&name), &to.join(&name), edit)
        });
    }
    let text = edit(fs::read_to_string(from)?);
    if fs::read_to_string(to).is_ok_and(|old| old == text) {
        return Ok(());
    }
    replace(to, |new| Ok(fs::write(new, text)?))
}
