//! Programs built against the installed tree, as its users build them. `cargo xtask test c-api` installs it.

mod abi;
mod devices;
mod examples;
mod intel;
mod manual;
mod names;
mod nccl;
mod scenarios;

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;
use test_support::{loopback_only, run};

const STRICT: &str = "-Wall -Wextra -Werror";
const ON_POCL: &str = "OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd";
const SANITIZED: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";

/// The suffix of each MPI's commands, and its launcher for this host.
const MPIS: [(&str, &str); 2] = [
    ("openmpi", "mpirun.openmpi --allow-run-as-root --oversubscribe --host localhost:3"),
    ("mpich", "mpirun.mpich -launcher fork -hosts localhost"),
];

/// The suite installed it elsewhere, and moved it here.
fn tree() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("ccl-rs-tree")
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A folder outside the checkout, whose shell has sourced `env/vars.sh`.
struct Workbench(TempDir);

impl Workbench {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// Runs in a network namespace that has only loopback. `$PROGRAMS` is tests/programs.
    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-ec", &format!("source \"$0\"; {script}")]).arg(tree().join("env/vars.sh"));
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == OsStr::new("PATH")));
        command.env("HOME", self.path()).env("PROGRAMS", source("tests/programs")).current_dir(self.path());
        loopback_only(&mut command);
        command
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        run(&mut self.command(script)).success().stdout
    }
}
