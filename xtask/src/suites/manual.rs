//! Runs the commands of the pages that have no suite of their own, as they stand there.

use crate::{Shell, Suite, components, root, target_dir};
use anyhow::{Result, ensure};
use std::{env, fs, process::Command};

/// The README comes first, since its command builds the `ccl` that the others run.
const PAGES: [&str; 2] = ["README.md", "docs/command.md"];

/// The one command that is running already.
const THIS_RUN: &str = "cargo xtask test";

pub const SUITE: Suite = Suite {
    name: "manual",
    about: "the commands of the README and docs/command.md, on a release build",
    needs: &[&components::fabrics::DEBIAN_MPI],
    minutes: 30,
    run,
};

fn run(shell: &Shell) -> Result<()> {
    let path = format!("{}:{}", target_dir().join("release").display(), env::var("PATH")?);
    for page in PAGES {
        let blocks = test_support::blocks(&fs::read_to_string(root().join(page))?, "sh");
        ensure!(!blocks.is_empty(), "{page} has no commands");
        for line in blocks.iter().flat_map(|block| block.lines()).filter(|line| !line.starts_with(THIS_RUN)) {
            println!("$ {line}");
            let mut command = Command::new("bash");
            command.args(["-c", line]).env("PATH", &path);
            for permission in
                ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"]
            {
                command.env(format!("OMPI_{permission}"), "1");
            }
            // Cargo may have to fetch; a launcher must see no real interface.
            if !line.starts_with("cargo") {
                test_support::loopback_only(&mut command);
            }
            shell.run(&mut command)?;
        }
    }
    Ok(())
}
