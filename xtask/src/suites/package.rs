use crate::{Shell, Suite, cargo, install, root};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeSet, env, fs, process::Command};

/// Each crate that is published, with its folder.
const PUBLISHED: [(&str, &str); 4] =
    [("ccl-core", "ccl-core"), ("ccl-gpu", "ccl-gpu"), ("ccl-transport", "ccl-transport"), ("ccl-rs", "")];

pub const SUITE: Suite = Suite {
    name: "package",
    about: "the published crates hold all their sources; with TEST_IN_FULL=1, they build from their archives",
    needs: &[],
    minutes: 60,
    run: |shell| {
        sources_are_packaged(shell)?;
        if env::var_os("TEST_IN_FULL").is_some() {
            let scratch = tempfile::tempdir()?;
            shell.run(package("").env("CARGO_TARGET_DIR", scratch.path()))?;
        }
        Ok(())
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
    let rule = fs::read_to_string(install::build_debug(shell)?.join("ccl.d"))?;
    let words = shlex::split(&rule).filter(|words| words.len() > 1).context("ccl.d names no source")?;
    for source in &words[1..] {
        ensure!(packaged.contains(&root().join(source).canonicalize()?), "{source} is in no package");
    }
    Ok(())
}
