//! The commands of docs/starting.md and docs/networks.md, as they stand there.

use crate::{assert_joined, serve_as_rank};
use std::{fs, os::unix::fs::PermissionsExt, os::unix::fs::symlink, process::Command};
use test_support::{Finished, component, in_loopback_namespace, run, this_test};

pub const STARTING: &str = include_str!("../../docs/starting.md");
const NETWORKS: &str = include_str!("../../docs/networks.md");

/// The page's one line that starts so.
pub fn line(page: &'static str, start: &str) -> &'static str {
    let lines: Vec<_> = page.lines().filter(|line| line.starts_with(start)).collect();
    assert_eq!(lines.len(), 1, "{start}");
    lines[0]
}

/// Runs a script where `./train` is the calling test, as a rank.
pub fn type_in(script: &str, shell: &mut Command) -> Finished {
    let (folder, test) = (tempfile::tempdir().unwrap(), this_test());
    let words = [test.get_program()].into_iter().chain(test.get_args()).map(|word| format!(" {word:?}"));
    let train = folder.path().join("train");
    fs::write(&train, format!("#!/bin/sh\nTEST_IS_RANK=1 exec{}", words.collect::<String>())).unwrap();
    fs::set_permissions(train, PermissionsExt::from_mode(0o755)).unwrap();
    symlink(env!("CARGO_BIN_EXE_ccl"), folder.path().join("ccl")).unwrap();
    symlink("/usr/bin/mpirun.openmpi", folder.path().join("mpirun")).unwrap();
    symlink(component("pytorch-newest").join("bin/torchrun"), folder.path().join("torchrun")).unwrap();
    let allowed =
        ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
    shell.envs(allowed.map(|name| (name, "1"))).current_dir(&folder);
    run(shell.args(["-c", &format!("PATH=$PWD:$PATH\n{script}")]))
}

#[test]
#[ignore = "needs the MPIs and PyTorch"]
fn the_commands_work() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let typed = |script: &str| type_in(script, &mut Command::new("sh"));
        for start in ["ccl run", "mpirun", "torchrun"] {
            assert_joined(typed(line(STARTING, start)), 4, 2);
        }
        let plain = line(STARTING, "RANK=0").replace("node0", "localhost");
        let ranks =
            (0..4).map(|rank| format!("({}\n) &\n", plain.replace("RANK=0", &format!("RANK={rank}"))));
        assert_joined(typed(&(ranks.collect::<String>() + "wait")), 4, 2);

        for (start, words) in [
            ("mpirun", "reach (all ranks): connected to all 4"),
            ("CCL_LOG_LEVEL=info", "rank 3 of 4 has joined; hosts: 1; transports: shm"),
            ("CCL_ATL_SHM=0", "tcp"),
        ] {
            let end = typed(line(NETWORKS, start)).success();
            assert!(end.stdout.contains(words) || end.stderr.contains(words), "{end}");
        }
    });
}
