//! The real `srun`, on a two-node cluster of this test's own.

use crate::clusters::{NETWORKS, assert_carried, bench_over};
use crate::{as_ranks, assert_joined, launchers::serve_as_mpi_program, serve_as_rank};
use std::{fs, process::Command};
use test_support::{Hosts, Process, in_loopback_namespace, run};

#[test]
#[ignore = "needs Slurm"]
fn srun_starts_a_job_with_each_mpi_plug_in() {
    if std::env::var_os("TEST_LIBMPI").is_some() {
        serve_as_mpi_program();
    }
    serve_as_rank();
    in_loopback_namespace(|| {
        let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
        let (path, host) = (folder.path().display(), rustix::system::uname());
        let host = host.nodename().to_str().unwrap().split('.').next().unwrap();
        // Nodes are named by their addresses, which resolve everywhere.
        let nodes = [0, 1].map(Hosts::ipv4);
        let configuration = format!(
            "ClusterName=test SlurmctldHost={host}({}) AuthType=auth/none CredType=cred/none SlurmUser=root \
             ProctrackType=proctrack/pgid TaskPlugin=task/none SlurmdParameters=config_overrides MessageTimeout=100 \
             StateSaveLocation={path} SlurmdSpoolDir={path}/%n SlurmctldPidFile={path}/c.pid SlurmdPidFile={path}/%n.pid \
             TmpFS={path}/%n",
            nodes[0]
        );
        let listed = nodes.map(|node| format!("NodeName={node} NodeAddr={node} CPUs=4\n")).concat();
        fs::write(
            folder.path().join("slurm.conf"),
            format!(
                "{}\n{listed}PartitionName=all Nodes=ALL Default=YES\n",
                configuration.replace(' ', "\n")
            ),
        )
        .unwrap();
        // Nothing here uses cgroups, but the plug-in for version 2 asks systemd for one when it loads.
        fs::write(folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        let slurm = |host: usize, words: &str| {
            let mut words = words.split(' ');
            let mut command = Command::new(words.next().unwrap());
            hosts.enter(host, &mut command).args(words).env_remove("MASTER_ADDR");
            command.env("SLURM_CONF", folder.path().join("slurm.conf"));
            command.env("HOME", folder.path()).env_remove("CCL_JOB_KEY");
            command
        };
        let mut controller = Process::spawn(&mut slurm(0, "/usr/sbin/slurmctld -D"));
        controller.wait_for_output("Running as primary");
        let mut daemons = [0, 1].map(|host| {
            fs::create_dir(folder.path().join(nodes[host].to_string())).unwrap();
            Process::spawn(&mut slurm(host, &format!("/usr/sbin/slurmd -D -N {}", nodes[host])))
        });
        daemons.iter_mut().for_each(|daemon| daemon.wait_for_output("slurmd started"));

        assert_joined(run(as_ranks(&mut slurm(0, "srun -n 4"))), 4, 2);
        for plug_in in ["none", "pmi2", "pmix"] {
            for network in NETWORKS {
                let mut srun = slurm(0, &format!("srun -N 2 -n 3 --mpi {plug_in}"));
                assert_carried(run(bench_over(network, &mut srun)), network);
            }
        }
        // Slurm's plug-in for Cray writes the file that PALS does, which has to do without Slurm's variables.
        let only_pals =
            "srun -N 2 -n 3 --mpi cray_shasta env -u SLURM_STEP_ID -u SLURM_NTASKS -u PMI_RANK -u PMI_SIZE";
        assert_joined(run(as_ranks(&mut slurm(0, only_pals))), 3, 2);
        let mut without_pmix = slurm(0, "srun -N 2 -n 3 --mpi pmix env");
        without_pmix.arg(format!("LD_LIBRARY_PATH={}", crate::imitated::broken_libpmix(&hosts).display()));
        assert_joined(run(as_ranks(without_pmix.args(["unshare", "--pid", "--fork"]))), 3, 2);
        for (plug_in, library) in [("pmi2", "libmpich.so.12"), ("pmix", "libmpi.so.40")] {
            let mut srun = slurm(0, &format!("srun -N 1 -n 3 --mpi {plug_in}"));
            assert_joined(run(as_ranks(srun.env("TEST_LIBMPI", library))), 3, 2);
        }
    });
}
