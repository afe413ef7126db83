//! Builds the C libraries and lays out a tree that can be moved.
//!
//! Cargo makes one static library. It is reduced to a single object, from which come libccl_rs.so and
//! libccl_rs.a, whose only global symbols start with `ccl_rs_`. libccl.so.2 only forwards to the first.

use crate::{Shell, cargo, mpi_plugins, nccl, root, sycl_plugin, target_dir};
use anyhow::{Context, Result};
use std::{
    collections::BTreeSet,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

/// Gives the library's dependencies the features that they have in the tests, so that nothing is built twice.
pub(crate) const AS_FOR_TESTS: &str = "--package=test-support";

const OUR_PREFIX: &str = "ccl_rs_";
const ONECCL_PREFIX: &str = "oneccl";

/// A section for each function would add half to the static library.
const FEW_SECTIONS: &str = "SECTIONS {
    .text 0 : { *(.text.unlikely.*) *(.text .text.*) }
    .rodata 0 : { *(.rodata .rodata.*) }
    .eh_frame 0 : { KEEP(*(.eh_frame)) }
    .gcc_except_table 0 : { *(.gcc_except_table .gcc_except_table.*) }
    .data.rel.ro 0 : { *(.data.rel.ro .data.rel.ro.*) }
    .data 0 : { *(.data .data.*) }
    .bss 0 : { *(.bss .bss.*) }
    /DISCARD/ : { *(.llvmbc .llvmcmd .comment) }
}";

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Release,
    Debug,
}

impl Profile {
    /// As Cargo's `--profile` takes it.
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Release { "release" } else { "dev" }
    }

    /// Gives the folder of the products.
    fn build(self, shell: &Shell, targets: &str) -> Result<PathBuf> {
        let (name, folder) = (self.name(), if self == Self::Release { "release" } else { "debug" });
        // Both packages are always selected, so that their dependencies are built once.
        let mut build = cargo(&format!("build --quiet --profile {name} -p ccl-c-api -p ccl-rs {targets}"));
        if self == Self::Debug {
            build.arg(AS_FOR_TESTS);
        }
        shell.run(&mut build)?;
        Ok(target_dir().join(folder))
    }
}

/// Builds what `cargo xtask install --debug` does, and gives the folder of the products.
pub(crate) fn build_debug(shell: &Shell) -> Result<PathBuf> {
    Profile::Debug.build(shell, "--lib --bins")
}

/// The whole tree: libraries, headers, the command, MPI and SYCL plug-ins, and what build systems look for.
pub fn everything(shell: &Shell, prefix: &Path, profile: Profile) -> Result<()> {
    let prefix = &std::path::absolute(prefix)?;
    libraries(shell, prefix, profile)?;
    nccl::build(shell, &prefix.join("lib"), profile, None)?;
    let command = profile.build(shell, "--lib --bins")?.join("ccl");
    replace(&prefix.join("bin/ccl"), |new| shell.run(Command::new("strip").arg(command).arg("-o").arg(new)))?;
    if profile == Profile::Release {
        let engine = prefix.join("lib/libccl_rs.so.0");
        replace(&engine, |new| shell.run(Command::new("strip").arg(&engine).arg("-o").arg(new)))?;
    }
    let package = shell.read(&mut cargo("pkgid --quiet -p ccl-rs"))?;
    let version = package.trim().rsplit(['@', '#']).next().unwrap_or_default();
    copy_texts(&root().join("ccl-c-api/install"), prefix, &|text| text.replace("@VERSION@", version))?;
    install_file(&root().join("LICENSE"), &prefix.join("share/doc/ccl-rs/LICENSE"))?;
    sycl_plugin::build_for_environment(shell, &prefix.join("lib"))?;
    // Jobs under mpirun need no plug-in, and what does need one says that it is missing.
    if let Err(failure) = mpi_plugins::build(shell, &prefix.join("lib")) {
        eprintln!("warning: installed without an MPI plug-in: {failure:#}");
    }
    Ok(())
}

/// Builds the one static library that Cargo makes.
pub(crate) fn archive(shell: &Shell, profile: Profile) -> Result<PathBuf> {
    Ok(profile.build(shell, "--lib")?.join("libccl_c_api.a"))
}

/// The global functions of a static library.
pub(crate) fn functions(shell: &Shell, archive: &Path) -> Result<BTreeSet<String>> {
    // readelf, as nm would hand the bitcode in Rust's objects to a plug-in of another LLVM.
    let symbols = shell.read(Command::new("readelf").args(["--syms", "--wide"]).arg(archive))?;
    let defined =
        symbols.lines().filter(|line| line.contains(" FUNC    GLOBAL DEFAULT ") && !line.contains(" UND "));
    Ok(defined.filter_map(|line| line.rsplit(' ').next()).map(str::to_owned).collect())
}

/// Only `include/` and the libraries in `lib/`.
pub fn libraries(shell: &Shell, prefix: &Path, profile: Profile) -> Result<()> {
    let (prefix, lib) = (std::path::absolute(prefix)?, std::path::absolute(prefix.join("lib"))?);
    copy_texts(&root().join("ccl-c-api/include"), &prefix.join("include"), &|text| text)?;
    let archive = archive(shell, profile)?;
    let scratch = tempfile::tempdir_in(target_dir())?;
    let tool = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(&scratch);
        command
    };

    let functions = functions(shell, &archive)?;
    let names = functions.iter().map(String::as_str);
    let exports: BTreeSet<_> =
        names.filter(|name| name.starts_with(OUR_PREFIX) || name.starts_with(ONECCL_PREFIX)).collect();
    let [table, forwarders] = forwarders(&exports);
    let version_script = format!("{{ global: {OUR_PREFIX}*; local: *; }};");
    for (file, text) in [
        ("table.s", table.as_str()),
        ("forwarders.s", &forwarders),
        ("exports.map", &version_script),
        ("sections.ld", FEW_SECTIONS),
    ] {
        fs::write(scratch.path().join(file), text)?;
    }

    let roots = exports.iter().map(|name| format!("--undefined={name}"));
    let mut reduce =
        tool("ld -r --gc-sections --force-group-allocation --strip-debug -T sections.ld -o whole.o");
    shell.run(reduce.args(roots).arg(&archive))?;

    // Our threads outlive any dlclose. The table must point at the engine, not back at the forwarders.
    let engine =
        "whole.o table.s -Wl,--version-script=exports.map,-Bsymbolic-functions -pthread -ldl -lm -lrt -lutil";
    for (soname, inputs, link) in [
        ("libccl_rs.so.0", engine, "libccl_rs.so"),
        ("libccl.so.2", "forwarders.s libccl_rs.so.0 -Wl,-rpath,$ORIGIN", "libccl.so"),
    ] {
        let flags = "-Wl,-z,nodelete,-z,defs,-z,now,-z,noexecstack,--as-needed";
        shell.run(&mut tool(&format!("cc -shared -Wl,-soname,{soname} {flags} {inputs} -o {soname}")))?;
        install_file(&scratch.path().join(soname), &lib.join(soname))?;
        replace(&lib.join(link), |new| Ok(symlink(soname, new)?))?;
    }
    // PyTorch's build looks for this name.
    replace(&lib.join("libccl.so.2.0"), |new| Ok(symlink("libccl.so.2", new)?))?;
    shell
        .run(&mut tool(&format!("objcopy --wildcard --keep-global-symbol={OUR_PREFIX}* whole.o ccl_rs.o")))?;
    shell.run(&mut tool("strip --strip-unneeded ccl_rs.o"))?;
    replace(&lib.join("libccl_rs.a"), |new| shell.run(tool("ar crsD").arg(new).arg("ccl_rs.o")))
}

/// The assembly of a table of all functions, for libccl_rs.so, and of jumps through it, for libccl.so.2.
///
/// That keeps oneCCL's names out of the first, and a second engine out of the process. The table's name depends
/// on its entries, so that the loader refuses two libraries that do not fit.
fn forwarders(functions: &BTreeSet<&str>) -> [String; 2] {
    let name = format!(
        "{OUR_PREFIX}private_{:016x}",
        BuildHasherDefault::<DefaultHasher>::new().hash_one(functions)
    );
    let entries: String = functions.iter().map(|function| format!(".quad {function}\n")).collect();
    let forward = |(index, function)| {
        let offset = 8 * index;
        let jump = match std::env::consts::ARCH {
            "x86_64" => format!("mov {name}@GOTPCREL(%rip), %r11; jmp *{offset}(%r11)"),
            _ => format!(
                "adrp x16, :got:{name}; ldr x16, [x16, :got_lo12:{name}]; ldr x16, [x16, {offset}]; br x16"
            ),
        };
        format!(
            ".globl {function}\n.type {function}, %function\n.p2align 4\n{function}: {jump}\n\
             .size {function}, . - {function}\n"
        )
    };
    let table = format!(
        ".section .data.rel.ro, \"aw\"\n.globl {name}\n.type {name}, %object\n.p2align 3\n\
         {name}:\n{entries}.size {name}, . - {name}\n"
    );
    [table, functions.iter().enumerate().map(forward).collect()]
}

/// A running job may have the old file mapped, so it is never written over.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let new = path.with_extension(std::process::id().to_string());
    let replace = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        write(&new)?;
        anyhow::Ok(fs::rename(&new, path)?)
    };
    replace().with_context(|| format!("cannot install {}", path.display()))
}

pub(crate) fn install_file(from: &Path, to: &Path) -> Result<()> {
    replace(to, |new| Ok(fs::copy(from, new).map(drop)?))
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
