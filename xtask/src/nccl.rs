//! Links libnccl.so.2.
//!
//! It has an engine of its own, and exports only NCCL's names. A preloaded library comes first for every symbol, so
//! one that brought libccl_rs.so along would take the place of the engine in the Python module.

use crate::{Shell, install, install::Profile, target_dir};
use anyhow::Result;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const SONAME: &str = "libnccl.so.2";

/// Puts it into a folder of its own in `parent`, where the loader never looks, and gives its path.
pub fn build(shell: &Shell, parent: &Path, profile: Profile, linker: Option<&Path>) -> Result<PathBuf> {
    let archive = install::archive(shell, profile)?;
    let functions = install::functions(shell, &archive)?;
    // NCCL also has each function with a `p` in front, for profilers. Those keep the functions in the link.
    let jump = if std::env::consts::ARCH == "x86_64" { "jmp" } else { "b" };
    let alias = |name: &String| format!(".globl p{name}\n.type p{name}, %function\np{name}: {jump} {name}\n");
    let aliases: String = functions.iter().filter(|name| name.starts_with("nccl")).map(alias).collect();

    let scratch = tempfile::tempdir_in(target_dir())?;
    fs::write(scratch.path().join("aliases.s"), format!(".text\n{aliases}"))?;
    fs::write(scratch.path().join("exports.map"), "{ global: nccl*; pnccl*; local: *; };")?;
    let mut link = Command::new(linker.unwrap_or(Path::new("cc")));
    link.current_dir(&scratch).args(["-shared", "-o", SONAME, "aliases.s"]).arg(archive);
    link.args(["-Wl,--version-script=exports.map", "-Wl,-Bsymbolic", "-Wl,--gc-sections"]);
    link.args(["nodelete", "defs", "now", "noexecstack"].map(|keyword| format!("-Wl,-z,{keyword}")));
    link.arg(format!("-Wl,-soname,{SONAME}")).arg(if profile == Profile::Release { "-s" } else { "-Wl,-S" });
    shell.run(link.args(["-lgcc_s", "-lpthread", "-ldl", "-lm", "-lrt", "-lutil"]))?;

    let library = parent.join("ccl-rs").join(SONAME);
    install::install_file(&scratch.path().join(SONAME), &library)?;
    Ok(library)
}
