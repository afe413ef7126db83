//! Launchers that cannot be installed, imitated by their variables. The hosts are network namespaces.

use crate::{assert_all_joined, serve_as_rank};
use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    os::{
        fd::AsRawFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::Command,
    sync::{Barrier, Mutex},
    thread,
};
use test_support::{Hosts, Process, in_loopback_namespace, run, this_test};

const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=RANK \
    SLURM_STEP_NODELIST=192.0.2.[1-2]";

/// One of four ranks, two on each host. In a value, `RANK` stands for its number.
fn rank(hosts: &Hosts, rank: usize, variables: &str) -> Command {
    let mut command = this_test();
    hosts
        .enter(rank / 2, &mut command)
        .env_remove("MASTER_ADDR")
        .env("HOME", hosts.folder())
        .env_remove("CCL_JOB_KEY");
    for (name, value) in variables.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        command.env(name, value.replace("RANK", &rank.to_string()));
    }
    command.env("TEST_IS_RANK", "1");
    command
}

fn start(hosts: &Hosts, variables: &str) -> Vec<Process> {
    (0..4).map(|number| Process::spawn(&mut rank(hosts, number, variables))).collect()
}

/// A folder for `LD_LIBRARY_PATH` that keeps libpmix from loading.
pub fn broken_libpmix(hosts: &Hosts) -> PathBuf {
    fs::write(hosts.folder().join("libpmix.so.2"), "").unwrap();
    hosts.folder().into()
}

#[test]
#[ignore = "needs network-tools"]
fn ranks_meet_with_each_launchers_variables() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let node_file = hosts.folder().join("nodes");
        fs::write(&node_file, "192.0.2.1\n192.0.2.1\n192.0.2.2\n192.0.2.2\n").unwrap();
        let pals =
            format!("PALS_RANKID=RANK PALS_LOCAL_SIZE=2 PALS_APID=a-1 PBS_NODEFILE={}", node_file.display());
        let pmix = format!("PMIX_RANK=RANK LD_LIBRARY_PATH={}", broken_libpmix(&hosts).display());
        let master = "MASTER_ADDR=192.0.2.1 MASTER_PORT=29500";
        for variables in [
            pals.clone(),
            format!("{pals} {pmix}"),
            // Cray's srun.
            format!("{STEP} PMI_RANK=RANK PMI_SIZE=4 PALS_RANKID=RANK"),
            format!("{STEP} PMI_RANK=RANK PMI_SIZE=4 {pmix}"),
            // The library loads, but finds no server.
            format!("{STEP} PMIX_RANK=RANK"),
            format!("{pmix} RANK=RANK WORLD_SIZE=4 {master}"),
            format!("FLUX_TASK_RANK=RANK FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=2 {master}"),
            format!("MV2_COMM_WORLD_RANK=RANK MV2_COMM_WORLD_SIZE=4 {master}"),
        ] {
            assert_all_joined(start(&hosts, &variables), 2);
        }
        let one_host = "FLUX_TASK_RANK=RANK FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f1";
        assert_all_joined(
            (0..2).map(|number| Process::spawn(&mut rank(&hosts, number, one_host))).collect(),
            2,
        );
    });
}

/// Answers one rank as Flux's shell does: values show only after a barrier, and names cannot be published.
fn serve_pmi(mut socket: &UnixStream, values: &Mutex<[HashMap<String, String>; 2]>, barrier: &Barrier) {
    for line in BufReader::new(socket).lines().map(Result::unwrap) {
        let fields: HashMap<_, _> = line.split(' ').filter_map(|word| word.split_once('=')).collect();
        let answer = match fields["cmd"] {
            "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into(),
            "get_my_kvsname" => "my_kvsname rc=0 kvsname=ƒ2aVd".into(),
            "put" if fields["key"].len() < 64 && fields["value"].len() < 1024 => {
                values.lock().unwrap()[0].insert(fields["key"].into(), fields["value"].into());
                "put_result rc=0".into()
            }
            "barrier_in" => {
                barrier.wait();
                let [put, visible] = &mut *values.lock().unwrap();
                visible.extend(put.drain());
                "barrier_out rc=0".into()
            }
            "get" => match values.lock().unwrap()[1].get(fields["key"]) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=4".into(),
            },
            "finalize" => "finalize_ack rc=0".into(),
            other => format!("{other}_result rc=-1"),
        };
        socket.write_all(format!("cmd={answer}\n").as_bytes()).unwrap();
    }
}

#[test]
#[ignore = "needs network-tools and the MPIs"]
fn flux_inside_a_slurm_step_keeps_its_own_ranks() {
    if crate::is_rank() {
        // SAFETY: an MPI is made to be loaded. It is not started.
        assert!(!unsafe { libc::dlopen(c"libmpich.so.12".as_ptr(), libc::RTLD_NOW) }.is_null());
    }
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let shared = std::sync::Arc::new((Mutex::default(), Barrier::new(4)));
        let start = |number: usize| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let variables = format!(
                "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={} FLUX_TASK_RANK=RANK FLUX_JOB_SIZE=4 \
                 PMI_RANK=RANK PMI_SIZE=4 PMI_FD={}",
                number / 2,
                theirs.as_raw_fd()
            );
            let inherit = move || Ok(rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?);
            let shared = shared.clone();
            thread::spawn(move || serve_pmi(&ours, &shared.0, &shared.1));
            let mut command = rank(&hosts, number, &variables);
            // SAFETY: the closure makes one system call.
            Process::spawn(unsafe { command.pre_exec(inherit) })
        };
        assert_all_joined((0..4).map(start).collect(), 2);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn kubernetes_gives_rank_0_localhost_and_registers_its_name_late() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let [names, sources] = ["hosts", "nsswitch.conf"].map(|file| hosts.folder().join(file));
        fs::write(&names, "").unwrap();
        fs::write(&sources, "hosts: files\n").unwrap();
        // SAFETY: this gives the calling thread, and so its children, mounts of their own.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        let mount = "mount --make-rprivate / && mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf";
        run(Command::new("sh").args(["-c", mount]).current_dir(hosts.folder())).success();

        let pod = |number: usize, more: &str| {
            let master = if number == 0 { "localhost" } else { "master-0" };
            let variables = format!("RANK=RANK WORLD_SIZE=3 MASTER_ADDR={master} MASTER_PORT=23456 {more}");
            Process::spawn(&mut rank(&hosts, number, &variables))
        };
        pod(2, "CCL_TIMEOUT=1").finish().failure(&["Timeout", "resolve master-0", "rank 0 never came"]);
        let mut early = pod(2, "CCL_HEARTBEAT_TIMEOUT=1 CCL_WARN_AFTER=2");
        early.wait_for_output("still trying to resolve master-0");
        fs::write(&names, "192.0.2.1 master-0\n").unwrap();
        for pod in test_support::succeed([pod(0, ""), pod(1, ""), early]) {
            assert_eq!(pod.stdout.matches("of 3 has 6").count(), 2, "{pod}");
        }
    });
}
