//! The real launchers, starting three ranks on two hosts, over each network. The hosts are network namespaces.

use crate::launchers::{mpis, torchrun};
use crate::{as_ranks, assert_all_joined, assert_joined, serve_as_rank};
use std::{fs, os::unix::fs::PermissionsExt, process::Command};
use test_support::{Finished, Hosts, Libfabric, Process, component, in_loopback_namespace, run, start_ranks};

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
            hosts.enter(0, &mut launcher).env_remove("MASTER_ADDR").env_remove("CCL_JOB_KEY");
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

#[test]
#[ignore = "needs PyTorch"]
fn two_torchrun_agents_restart_a_job() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        // The first host's worker fails while the second's waits in its second start. Only the first agent then
        // counts a restart.
        let script = r#"if mkdir "$FOLDER/tried$HOST" 2> /dev/null; then
                "$@" > /dev/null; [ $HOST = 0 ] && { sleep 1; exit 1; }; "$@" > /dev/null 2>&1; exec sleep 300
            fi; echo "restarts $TORCHELASTIC_RESTART_COUNT"; exec "$@""#;
        let agents = [0, 1].map(|host| {
            let options = format!(
                "--nnodes=2 --nproc-per-node=1 --max-restarts=3 --rdzv-backend=c10d --rdzv-id=job --rdzv-endpoint={}:29500 \
                 --rdzv-conf=is_host={},last_call_timeout=1 --local-addr={} --no-python",
                Hosts::ipv4(0),
                host == 0,
                Hosts::ipv4(host)
            );
            let mut agent = torchrun();
            agent.args(options.split(' ')).args(["sh", "-c", script, "sh"]);
            agent.env("HOST", host.to_string()).env("FOLDER", hosts.folder());
            Process::spawn(as_ranks(hosts.enter(host, &mut agent)))
        });
        let [mut first, second] = agents.map(|agent| agent.finish().success());
        assert!(
            first.stdout.contains("restarts 1") && second.stdout.contains("restarts 0"),
            "{first}{second}"
        );
        first.stdout += &second.stdout;
        assert_joined(first, 2, 2);
    });
}

#[test]
#[ignore = "needs PyTorch"]
fn ranks_meet_through_the_store_that_holds_their_port() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let script = "import sys, time, torch.distributed as dist\n\
            store = dist.TCPStore('localhost', int(sys.argv[1]), is_master=True)\n\
            print('listening', flush=True)\n\
            time.sleep(300)";
        let mut stores = [("pytorch-newest", "29500"), ("pytorch-oldest", "29501")].map(|(version, port)| {
            let mut python = Command::new(component(version).join("bin/python"));
            Process::spawn(hosts.enter(0, python.args(["-c", script, port])))
        });
        stores.iter_mut().for_each(|store| store.wait_for_output("listening"));
        let start = |port: &str, far_home: &std::path::Path| {
            start_ranks(3, |rank, command| {
                hosts.enter(rank / 2, command).env("TEST_IS_RANK", "1").env("MASTER_PORT", port);
                command
                    .env("HOME", if rank < 2 { hosts.folder() } else { far_home })
                    .env_remove("CCL_JOB_KEY");
            })
        };
        for port in ["29500", "29501"] {
            assert_all_joined(start(port, hosts.folder()), 2);
        }
        // The store answers anyone, so what it holds is no proof.
        let other_home = tempfile::tempdir().unwrap();
        let mut ranks = start("29500", other_home.path());
        ranks.remove(2).finish().failure(&["CCL_JOB_KEY"]);
    });
}
