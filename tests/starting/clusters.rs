//! The real launchers, starting three ranks on two hosts, over each network. The hosts are network namespaces.

use crate::launchers::{mpis, torchrun};
use std::{fs, os::unix::fs::PermissionsExt, process::Command};
use test_support::{Finished, Hosts, Libfabric, Process, in_loopback_namespace, run};

pub const NETWORKS: [&str; 2] = ["tcp", "ofi"];

/// Makes a short `ccl bench` the program of `launcher`. `tcp` is the default, so it takes no setting.
pub fn bench_over<'a>(network: &str, launcher: &'a mut Command) -> &'a mut Command {
    if network == "ofi" {
        launcher.env("CCL_ATL_TRANSPORT", "ofi").env("FI_PROVIDER", "tcp");
    }
    launcher.arg(env!("CARGO_BIN_EXE_ccl")).args("bench -b 64K -e 64K --iters 2 --json".split(' '))
}

#[track_caller]
pub fn assert_carried(job: Finished, network: &str) {
    let job = job.success();
    let report = job.stdout.lines().find_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let is_right = report.is_some_and(|report| {
        let transport = report["transport"].as_str().unwrap();
        report["ranks"] == 3 && report["wrong"] == 0 && transport.starts_with(&format!("shm+{network}"))
    });
    assert!(is_right, "{job}");
}

#[test]
#[ignore = "needs the MPIs"]
fn every_mpi_launcher_goes_with_each_network() {
    in_loopback_namespace(|| {
        let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
        let (first, second, rsh) = (Hosts::ipv4(0), Hosts::ipv4(1), folder.path().join("rsh"));
        // It stands in for ssh. Intel's launcher reaches even its own host that way.
        let script = format!(
            r#"#!/bin/sh
            while [ "$1" != {first} ] && [ "$1" != {second} ]; do shift; done
            host=$1; shift
            while [ "${{1#-}}" != "$1" ]; do shift; done
            [ $host = {first} ] && exec sh -c "$*"
            exec nsenter --net={} unshare --uts sh -c "hostname second; $*""#,
            hosts.namespace(1)
        );
        fs::write(&rsh, script).unwrap();
        fs::set_permissions(&rsh, PermissionsExt::from_mode(0o755)).unwrap();
        for (network, (mut launcher, _)) in NETWORKS.into_iter().flat_map(|it| mpis().map(|mpi| (it, mpi))) {
            let places = match launcher.get_program().to_string_lossy().contains("mpirun") {
                true => format!("--host {first}:2,{second}:1 --bind-to none"),
                false => format!("-hosts {first},{second} -ppn 2 -localhost {first}"),
            };
            launcher.envs(["HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"].map(|name| (name, "rsh")));
            let agents = "OMPI_MCA_plm_rsh_agent PRTE_MCA_plm_ssh_agent HYDRA_LAUNCHER_EXEC I_MPI_HYDRA_BOOTSTRAP_EXEC";
            launcher.envs(agents.split(' ').map(|name| (name, &rsh))).args(places.split(' '));
            // Open MPI puts its own libfabric on the path of the other host alone. Intel's is on that of both.
            if launcher.get_envs().all(|(name, _)| name != "I_MPI_ROOT") {
                launcher.env("CCL_OFI_LIBRARY_PATH", Libfabric::CondaTcp.path());
            }
            hosts.enter(0, &mut launcher).env_remove("MASTER_ADDR");
            assert_carried(run(bench_over(network, &mut launcher)), network);
        }
    });
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_goes_with_each_network() {
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        for (network, port) in NETWORKS.into_iter().zip(29500..) {
            let [first, second] = [0, 1].map(|host| {
                let (mut agent, master, ranks) = (torchrun(), Hosts::ipv4(0), 2 - host);
                let options = format!(
                    "--nnodes=2 --node-rank={host} --nproc-per-node={ranks} --master-addr={master} \
                     --master-port={port} --no-python"
                );
                Process::spawn(bench_over(network, hosts.enter(host, agent.args(options.split(' ')))))
            });
            assert_carried(first.finish(), network);
            second.finish().success();
        }
    });
}
