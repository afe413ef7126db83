//! The real `srun`, on a one-node cluster of this test's own.

use crate::{as_ranks, assert_joined, launchers::serve_as_mpi_program, serve_as_rank};
use std::{fs, process::Command};
use test_support::{Process, in_loopback_namespace, run};

#[test]
#[ignore = "needs Slurm"]
fn srun_starts_a_job_with_each_mpi_plug_in() {
    if std::env::var_os("TEST_LIBMPI").is_some() {
        serve_as_mpi_program();
    }
    serve_as_rank();
    in_loopback_namespace(|| {
        // Slurm resolves no address on a host whose only one is 127.0.0.1.
        run(Command::new("ip").args(["address", "add", "127.0.0.2/8", "dev", "lo"])).success();
        let folder = tempfile::tempdir().unwrap();
        let (path, host) = (folder.path().display(), rustix::system::uname());
        let host = host.nodename().to_str().unwrap().split('.').next().unwrap();
        let configuration = format!(
            "ClusterName=test SlurmctldHost={host}(127.0.0.1) AuthType=auth/none CredType=cred/none SlurmUser=root \
             ProctrackType=proctrack/pgid TaskPlugin=task/none SlurmdParameters=config_overrides MessageTimeout=100 \
             StateSaveLocation={path} SlurmdSpoolDir={path} SlurmctldPidFile={path}/c.pid SlurmdPidFile={path}/d.pid"
        );
        let nodes =
            format!("NodeName={host} NodeAddr=127.0.0.1 CPUs=4\nPartitionName=all Nodes=ALL Default=YES");
        fs::write(
            folder.path().join("slurm.conf"),
            format!("{}\n{nodes}\n", configuration.replace(' ', "\n")),
        )
        .unwrap();
        // Nothing here uses cgroups, but the plug-in for version 2 asks systemd for one when it loads.
        fs::write(folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        let slurm = |program: &str| {
            let mut command = Command::new(program);
            command.env("SLURM_CONF", folder.path().join("slurm.conf"));
            command
        };
        let mut controller = Process::spawn(slurm("/usr/sbin/slurmctld").arg("-D"));
        controller.wait_for_output("Running as primary");
        let mut node = Process::spawn(slurm("/usr/sbin/slurmd").arg("-D"));
        node.wait_for_output("slurmd started");
        for plug_in in ["none", "pmi2", "pmix"] {
            assert_joined(run(as_ranks(slurm("srun").args(["-n", "3", "--mpi", plug_in]))), 3, 2);
        }
        for (plug_in, library) in [("pmi2", "libmpich.so.12"), ("pmix", "libmpi.so.40")] {
            let mut srun = slurm("srun");
            assert_joined(
                run(as_ranks(srun.args(["-n", "3", "--mpi", plug_in]).env("TEST_LIBMPI", library))),
                3,
                2,
            );
        }
    });
}
