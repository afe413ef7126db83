//! Start-up on hosts with awkward names, firewalls and interfaces. The hosts are network namespaces.

use crate::{assert_all_joined, report};
use ccl::{Communicator, Store, UniqueId};
use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};
use test_support::{Hosts, Process, in_loopback_namespace, in_ranks, rank, start_ranks};

const SOURCES: [&str; 3] = ["variables", "store", "id"];

/// A file for each key.
struct Folder(PathBuf);

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> ccl::Result<()> {
        fs::write(self.0.join("new"), value).unwrap();
        fs::rename(self.0.join("new"), self.0.join(key.replace('/', "-"))).unwrap();
        Ok(())
    }

    fn get(&self, key: &str) -> ccl::Result<Option<Vec<u8>>> {
        Ok(fs::read(self.0.join(key.replace('/', "-"))).ok())
    }
}

/// In a rank, joins from the source that [`start`] named. Elsewhere, runs `test` in a namespace.
fn as_rank_or(test: impl FnOnce()) {
    let Some(rank) = rank() else { return in_loopback_namespace(test) };
    let variable = |name| std::env::var(name).unwrap();
    let (size, folder) = (variable("WORLD_SIZE").parse().unwrap(), Folder(variable("TEST_FOLDER").into()));
    report(match &*variable("TEST_SOURCE") {
        "variables" => ccl::init(),
        "store" => Communicator::from_store(Arc::new(folder), rank, size),
        _ => {
            if rank == 0 {
                folder.set("id", &UniqueId::new().unwrap().to_bytes()).unwrap();
            }
            while folder.get("id").unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(10));
            }
            let id = UniqueId::from_bytes(&folder.get("id").unwrap().unwrap()).unwrap();
            Communicator::from_unique_id(&id, rank, size)
        }
    });
}

/// Runs a job whose rank `r` is on host `places[r]`.
fn start(
    hosts: &Hosts,
    places: &[usize],
    source: &str,
    configure: impl Fn(usize, &mut Command),
) -> Vec<Process> {
    let folder = tempfile::tempdir_in(hosts.folder()).unwrap().keep();
    start_ranks(places.len(), |rank, command| {
        hosts.enter(places[rank], command).env("MASTER_PORT", "29500");
        command.env("TEST_SOURCE", source).env("TEST_FOLDER", &folder);
        if source == "variables" {
            command.env("CCL_JOB_KEY", "secret");
        }
        configure(rank, command);
    })
}

#[test]
fn only_loopback_and_a_host_name_that_does_not_resolve() {
    as_rank_or(|| {
        // SAFETY: this gives the calling thread, and so its children, a host name of their own.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUTS) }, 0);
        rustix::system::sethostname(b"nowhere.invalid").unwrap();
        for source in SOURCES {
            let folder = tempfile::tempdir().unwrap();
            let ranks = start_ranks(3, |_, command| {
                command
                    .env("MASTER_ADDR", "nowhere.invalid")
                    .env("TEST_SOURCE", source)
                    .env("TEST_FOLDER", folder.path());
            });
            assert_all_joined(ranks, 1);
        }
    });
}

/// The kernel refuses the usual mask on a host that may have more than 1,024 CPUs.
#[test]
fn a_host_that_does_not_tell_its_cpus() {
    in_ranks(2, &[], |_| {
        test_support::forbid(&[libc::SYS_sched_getaffinity]);
        let (comm, mut values) = (ccl::init().unwrap(), vec![1u32; 1 << 20]);
        comm.allreduce(&mut values, ccl::Op::Sum).unwrap();
        assert!(values == vec![2; 1 << 20]);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_name_that_means_loopback_on_its_own_host_is_not_advertised() {
    as_rank_or(|| {
        let hosts = Hosts::new(2);
        let name = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        // A name that /etc/hosts gives a real address leads nowhere in these namespaces.
        let resolved = std::net::ToSocketAddrs::to_socket_addrs(&(&*name, 0));
        let name = if resolved.into_iter().flatten().all(|found| found.ip().is_loopback()) {
            &name
        } else {
            "0.0.0.0"
        };
        for address in [Hosts::ipv4(0).to_string(), Hosts::ipv6(0).to_string()] {
            assert_all_joined(
                start(&hosts, &[0, 1, 0, 1], "variables", |rank, command| {
                    command.env("MASTER_ADDR", if rank % 2 == 0 { name } else { &address });
                }),
                1,
            );
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn one_open_port_a_rank_is_enough() {
    as_rank_or(|| {
        let hosts = Hosts::new(2);
        (0..2)
            .for_each(|host| hosts.filter(host, "tcp flags == syn tcp dport != { 29500, 20000-20002 } drop"));
        for source in SOURCES {
            let ports = if source == "id" { "20000-20002" } else { "20000-20001" };
            assert_all_joined(
                start(&hosts, &[0, 0, 1, 1], source, |_, command| {
                    command.env("CCL_TCP_PORT_RANGE", ports);
                }),
                1,
            );
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn dead_interfaces_carry_nothing_on_one_host_and_delay_nobody_on_two() {
    as_rank_or(|| {
        let hosts = Hosts::new(2);
        hosts.run(
            0,
            "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6
             for n in $(seq 20); do
                 ip link add dead$n up type veth peer name far$n; ip addr add 198.51.100.$n/32 dev dead$n
                 [ $n -gt 4 ] || ip link set far$n up
             done",
        );
        let counters = || hosts.run(0, "awk 'NR > 2 { print $1, $11 }' /proc/net/dev");
        for source in ["store", "id"] {
            let before = counters();
            assert_all_joined(start(&hosts, &[0, 0, 0], source, |_, _| {}), 1);
            assert_eq!(counters(), before);
        }
        // The root's first address now swallows what is sent to it.
        hosts.run(1, &format!("ip route add default via {}", Hosts::ipv4(0)));
        hosts.filter(0, &format!("ip daddr {} tcp flags == syn drop", Hosts::ipv4(0)));
        assert_all_joined(start(&hosts, &[0, 1], "id", |_, _| {}), 1);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_failed_start_names_the_absent_rank_and_the_addresses_tried() {
    as_rank_or(|| {
        let hosts = Hosts::new(2);
        hosts.filter(0, "tcp flags == syn drop");
        let mut ranks = start(&hosts, &[0, 1], "id", |_, command| _ = command.env("CCL_TIMEOUT", "2"));
        ranks
            .remove(1)
            .finish()
            .failure(&[&format!("{}:", Hosts::ipv4(0)), &format!("[{}]:", Hosts::ipv6(0))]);
        ranks.remove(0).finish().failure(&["rank 1 never came"]);
    });
}
