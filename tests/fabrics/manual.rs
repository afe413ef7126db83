//! The first commands of docs/fabrics.md, read from the page.

use std::{path::Path, process::Command};
use test_support::{loopback_only, run};

/// Runs the command for this transport, and gives what it printed.
pub fn run_example(transport: &str) -> String {
    let start = format!("CCL_ATL_TRANSPORT={transport} ");
    let line = include_str!("../../docs/fabrics.md").lines().find(|line| line.starts_with(&start)).unwrap();
    let folder = Path::new(env!("CARGO_BIN_EXE_ccl")).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
    for name in ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"] {
        shell.env(format!("OMPI_{name}"), "1");
    }
    run(loopback_only(&mut shell)).success().stdout
}
