use super::manual::CANDLE_MANIFEST;
use crate::{Shell, Suite, cargo, components, cycles, install, mpi_plugins, root, target_dir};
use anyhow::{Result, ensure};
use std::process::Command;

pub const RUST: Suite = Suite {
    name: "lint-rust",
    about: "rustfmt and clippy, on every crate in and outside the workspace",
    needs: &[&components::fabrics::DEBIAN_MPI],
    minutes: 30,
    run: rust,
};

const ACYCLIC_CRATES: &[&str] = &[".", "ccl-c-api", "ccl-core", "ccl-gpu", "ccl-transport"];

pub const CYCLES: Suite = Suite {
    name: "lint-cycles",
    about: "that no modules import each other in a cycle",
    needs: &[],
    minutes: 5,
    run: |_| {
        let mut report = String::new();
        for name in ACYCLIC_CRATES {
            report.extend(
                cycles::find(&root().join(name).join("src"))?.iter().map(|it| format!("\n{name}: {it}")),
            );
        }
        ensure!(report.is_empty(), "these imports are part of a cycle:{report}");
        Ok(())
    },
};

pub const PYTHON: Suite = Suite {
    name: "lint-python",
    about: "ruff on all Python, and mypy on what is not a test",
    needs: &[&components::linters::LINTERS],
    minutes: 10,
    run: python,
};

fn rust(shell: &Shell) -> Result<()> {
    for manifest in files(shell, &["*Cargo.toml"])? {
        if std::fs::read_to_string(root().join(&manifest))?.lines().any(|line| line == "[workspace]") {
            shell.run(cargo("fmt --all --check --manifest-path").arg(&manifest))?;
            clippy(shell, &manifest)?;
        }
    }
    let mut reference = cargo("doc --quiet --no-deps --package ccl-rs");
    shell.run(reference.arg(install::AS_FOR_TESTS).env("RUSTDOCFLAGS", "-Dwarnings"))?;
    // Hiding an item from the reference does not keep users from it.
    let hidden = shell.read(Command::new("git").args(["grep", "--count", r"^ *#\[doc(hidden)", "*.rs"]))?;
    ensure!(hidden == "src/lib.rs:1\n", "only `ccl::internal` may be hidden, but so are items of:\n{hidden}");
    Ok(())
}

fn clippy(shell: &Shell, manifest: &str) -> Result<()> {
    match manifest {
        // Its own suite runs clippy as part of the build, which saves a pass over its many dependencies.
        CANDLE_MANIFEST => Ok(()),
        "ccl-mpi-plugin/Cargo.toml" => mpi_plugins::lint(shell),
        _ => {
            let mut clippy = cargo("clippy --quiet --workspace --all-targets --manifest-path");
            shell.run(
                clippy.arg(manifest).arg("--target-dir").arg(target_dir()).args(["--", "-D", "warnings"]),
            )
        }
    }
}

fn python(shell: &Shell) -> Result<()> {
    let tool = |name: &str| Command::new(components::linters::LINTERS.dir().join("bin").join(name));
    shell.run(tool("ruff").arg("check"))?;
    shell.run(tool("ruff").args(["format", "--check"]))?;
    let sources = files(shell, &["*.py", "*.pyi", ":!tests/*", ":!*/tests/*"])?;
    if !sources.is_empty() {
        let strictness = ["--disallow-untyped-defs", "--ignore-missing-imports", "--scripts-are-modules"];
        shell.run(tool("mypy").args(strictness).args(sources))?;
    }
    Ok(())
}

/// The files that match Git's `patterns`, committed or not.
fn files(shell: &Shell, patterns: &[&str]) -> Result<Vec<String>> {
    let list = ["ls-files", "--cached", "--others", "--exclude-standard", "--"];
    let paths = shell.read(Command::new("git").args(list).args(patterns))?;
    Ok(paths.lines().filter(|path| root().join(path).exists()).map(str::to_owned).collect())
}
