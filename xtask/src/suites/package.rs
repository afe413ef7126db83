use crate::{Shell, Suite, cargo, root, target_dir};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeSet, env, fs, process::Command};

/// Each crate that is published, with its folder.
const PUBLISHED: [(&str, &str); 4] =
    [("ccl-core", "ccl-core"), ("ccl-gpu", "ccl-gpu"), ("ccl-transport", "ccl-transport"), ("ccl-rs", "")];

const PROGRAM: &str = "fn main() -> ccl::Result<()> {
    let (comm, mut ranks) = (ccl::init()?, [1u32]);
    comm.allreduce(&mut ranks, ccl::Op::Sum)?;
    assert_eq!(ranks, [2]);
    comm.close()
}";

pub const SUITE: Suite = Suite {
    name: "package",
    about: "the published crates hold all their sources; with TEST_PACKAGE_BUILDS=1, builds as a user makes them",
    needs: &[],
    minutes: 60,
    run: |shell| match env::var_os("TEST_PACKAGE_BUILDS") {
        Some(_) => build_outside(shell),
        None => sources_are_packaged(shell),
    },
};

fn package(arguments: &str) -> Command {
    let mut command = cargo(&format!("package --allow-dirty {arguments}"));
    PUBLISHED.iter().for_each(|(name, _)| _ = command.args(["--package", name]));
    command
}

/// Compares the archives with the files that the compiler read.
fn sources_are_packaged(shell: &Shell) -> Result<()> {
    shell.read(&mut package("--no-verify --exclude-lockfile"))?;
    let mut packaged = BTreeSet::new();
    for (name, folder) in PUBLISHED {
        let list = shell.read(&mut cargo(&format!("package --allow-dirty --list --package {name}")))?;
        ensure!(list.lines().any(|file| file == "LICENSE"), "{name} has no licence");
        packaged.extend(list.lines().flat_map(|file| root().join(folder).join(file).canonicalize()));
    }
    // The build of `cargo xtask install --debug`, which other suites share.
    shell.run(&mut cargo("build --quiet -p ccl-c-api -p ccl-rs --lib --bins"))?;
    let rule = fs::read_to_string(target_dir().join("debug/ccl.d"))?;
    let words = shlex::split(&rule).filter(|words| words.len() > 1).context("ccl.d names no source")?;
    for source in &words[1..] {
        ensure!(packaged.contains(&root().join(source).canonicalize()?), "{source} is in no package");
    }
    Ok(())
}

/// Builds from the archives, and then from the last commit by a Git URL.
fn build_outside(shell: &Shell) -> Result<()> {
    let (scratch, url) = (tempfile::tempdir()?, format!("file://{}", root().display()));
    let folder = scratch.path();
    let outside = |arguments: &str, place: &str| {
        let mut command = cargo(arguments);
        command.current_dir(folder.join(place)).env("CARGO_TARGET_DIR", folder.join("target"));
        command
    };
    shell.run(package("").env("CARGO_TARGET_DIR", folder.join("target")))?;

    shell.run(outside("install --debug --root . ccl-rs --git", "").arg(&url))?;
    let ccl = || Command::new(folder.join("bin/ccl"));
    shell.run(ccl().args(["bench", "-e", "1K", "--iters", "10"]))?;

    shell.run(&mut outside("new --vcs none user", ""))?;
    shell.run(outside("add ccl-rs --git", "user").arg(&url))?;
    fs::write(folder.join("user/src/main.rs"), PROGRAM)?;
    shell.run(&mut outside("build", "user"))?;
    shell.run(ccl().args(["run", "-n", "2"]).arg(folder.join("target/debug/user")))
}
