//! Addresses, ports and firewalls, and what `ccl doctor` says of them.

use crate::{as_rank, every_collective, hosts::start, over_loopback, succeed};
use std::{os::unix::process::CommandExt, process::Command};
use test_support::{Finished, Hosts, Process, in_loopback_namespace, run, start_ranks};

fn work() {
    as_rank(|comm| {
        every_collective(&comm, &[70_000]);
        comm.close().unwrap();
    });
}

#[track_caller]
fn all_fail(ranks: Vec<Process>, words: &[&str]) {
    ranks.into_iter().for_each(|rank| _ = rank.finish().failure(words));
}

#[test]
fn an_interface_that_is_not_there_fails_all_ranks_with_the_cause() {
    work();
    let ranks = start_ranks(2, |rank, command| {
        command.env("CCL_ATL_SHM", "0").env("CCL_TCP_IFACE", ["lo", "nothing7"][rank]);
    });
    all_fail(ranks, &["rank 1", "CCL_TCP_IFACE=nothing7", "lo (127.0.0.1)"]);
    succeed(over_loopback(2, &[("CCL_TCP_IFACE", "127.0.0.0/8")]));
}

#[test]
#[ignore = "needs network-tools"]
fn one_rank_may_use_ipv4_and_another_ipv6() {
    work();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        let ranks = start_ranks(3, |rank, command| {
            let interface = ["192.0.2.0/24", "2001:db8::/32", "eth"][rank];
            hosts.enter(rank, command).env("CCL_TCP_IFACE", interface).env("CCL_LOG_LEVEL", "info");
        });
        let logs: Vec<_> = succeed(ranks).into_iter().map(|end| end.stderr).collect();
        assert!(
            logs[0].contains("listens on [192.0.2.1:") && logs[1].contains("listens on [[2001:db8::2]:"),
            "{logs:?}"
        );
        succeed(start(&hosts, &[0, 1, 1], &[("MASTER_ADDR", &Hosts::ipv6(0).to_string())]));
    });
}

#[test]
#[ignore = "needs network-tools"]
fn containers_with_one_host_name_find_that_they_share_no_memory() {
    work();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let ranks = start_ranks(2, |rank, command| {
            // SAFETY: the closure makes one system call, which touches no memory.
            unsafe {
                command.pre_exec(|| match libc::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWIPC) {
                    0 => Ok(()),
                    _ => Err(std::io::Error::last_os_error()),
                })
            };
            hosts.enter(rank, command).env("CCL_LOG_LEVEL", "info");
        });
        for end in succeed(ranks) {
            assert!(end.stderr.contains("hosts: 2; transports: tcp"), "{end}");
        }
    });
}

fn firewall(hosts: &Hosts, host: usize, verdict: &str) {
    hosts.filter(host, &format!("tcp flags syn / syn,ack tcp dport != {{ 29500, 40000-40001 }} {verdict}"));
}

#[test]
#[ignore = "needs network-tools"]
fn a_firewall_needs_one_port_a_rank_and_is_named_at_the_start() {
    work();
    in_loopback_namespace(|| {
        let (hosts, port) = (Hosts::new(3), ("MASTER_PORT", "29500"));
        [(0, "drop"), (1, "drop"), (2, "reject with tcp reset")]
            .into_iter()
            .for_each(|(host, verdict)| firewall(&hosts, host, verdict));
        let range = ("CCL_TCP_PORT_RANGE", "40000-40001");
        succeed(start(&hosts, &[0, 1, 0, 1, 2], &[port, range]));
        all_fail(
            start(&hosts, &[0, 1, 1, 1], &[port, range]),
            &["every port of CCL_TCP_PORT_RANGE=40000-40001 is taken"],
        );
        let closed = [port, ("CCL_TCP_PORT_RANGE", "41000-41000"), ("CCL_HEARTBEAT_TIMEOUT", "3")];
        all_fail(
            start(&hosts, &[0, 1], &closed),
            &["rank 0 cannot reach rank 1", "192.0.2.2:41000", "has not answered"],
        );
        all_fail(
            start(&hosts, &[0, 2], &closed),
            &["rank 0 cannot reach rank 1", "192.0.2.3:41000", "refuses"],
        );
    });
}

/// Runs `ccl` as a job with one rank on each of `size` hosts, and gives rank 0's end.
fn command(hosts: &Hosts, size: usize, arguments: &str, variables: &[(&str, &str)]) -> Finished {
    let start = |rank: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
        hosts.enter(rank, &mut command).args(arguments.split(' ')).envs(variables.iter().copied());
        Process::spawn(
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", size.to_string())
                .env("MASTER_PORT", "29500"),
        )
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    let first = ranks.remove(0).finish();
    succeed(ranks);
    first
}

#[test]
#[ignore = "needs network-tools"]
fn the_doctor_finds_the_rank_that_cannot_be_reached() {
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        let healthy = command(&hosts, 3, "doctor", &[("CCL_JOB_KEY", "none")]).success().stdout;
        assert!(healthy.contains("ok       reach (all ranks): connected to all 3"), "{healthy}");
        assert!(healthy.contains("warning  job key (all ranks)"), "{healthy}");
        firewall(&hosts, 2, "drop");
        let blocked = command(&hosts, 3, "doctor", &[("CCL_JOB_KEY", "test")]).failure(&[]).stdout;
        for words in [
            "PROBLEM  reach (ranks 0, 1): cannot connect to rank 2",
            "192.0.2.3:",
            "remedy: set CCL_TCP_IFACE",
        ] {
            assert!(blocked.contains(words), "{blocked}");
        }
    });
}

#[test]
fn the_doctor_gives_each_finding_its_remedy() {
    let doctor = |script: &str| {
        run(Command::new("sh").args(["-c", &format!("{script} $0 doctor"), env!("CARGO_BIN_EXE_ccl")]))
    };
    let healthy = doctor("CCL_TCP_IFACE=lo").success().stdout;
    for topic in
        ["interfaces", "ports", "libfabric", "MPI", "network", "shared memory", "threads", "open files"]
    {
        assert!(healthy.contains(&format!("  {topic}: ")), "{healthy}");
    }
    for (script, is_fit, finding, remedy) in [
        (
            "ulimit -n 100; CCL_TCP_IFACE=lo",
            true,
            "warning  open files: the limit is 100",
            "raise `ulimit -n`",
        ),
        ("CCL_TCP_IFACE=lo CCL_TIMEOTU=1", true, "the nearest is CCL_TIMEOUT", "correct the name"),
        ("CCL_TIMEOUT=soon", false, "PROBLEM  settings: CCL_TIMEOUT=soon", "correct the variable"),
        ("CCL_TCP_IFACE=nothing7", false, "PROBLEM  interfaces", "set CCL_TCP_IFACE"),
    ] {
        let end = doctor(script);
        let next_line = end.stdout.split_once(finding).and_then(|(_, rest)| rest.lines().nth(1));
        assert!(
            end.status.success() == is_fit && next_line.is_some_and(|line| line.contains(remedy)),
            "{end}"
        );
    }
}

#[test]
#[ignore = "needs network-tools"]
fn the_benchmark_times_each_pair_over_its_own_link() {
    in_loopback_namespace(|| {
        let mut hosts = Hosts::new(4);
        hosts.delay(3, std::time::Duration::from_millis(50));
        let report = command(&hosts, 4, "bench --pairs -e 1K --iters 3 --json", &[]).success().stdout;
        println!("{report}");
        let pairs: Vec<serde_json::Value> =
            report.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(pairs.len() == 6 && pairs.iter().all(|pair| pair["transport"] == "tcp"), "{report}");
        let delayed =
            |pair: &&serde_json::Value| pair["pair"][1] == 3 && pair["time_us"].as_f64() > Some(25e3);
        assert_eq!(pairs.iter().filter(delayed).count(), 3, "{report}");
    });
}
