//! Large jobs, which meet through a leader on each host. Ranks are threads, and hosts network namespaces.

use crate::{assert_error, plain, settings, until_deadline};
use ccl_core::{ErrorKind, Result, error};
use ccl_transport::bootstrap::{Rendezvous, UniqueId, from_unique_id};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    net::IpAddr,
    sync::{Barrier, Mutex},
    thread,
};
use test_support::{Hosts, in_loopback_namespace};

/// What the root and each leader may send a table to, over the network.
const FAN_OUT: usize = 4;

fn on_hosts<T: Send>(hosts: &Hosts, count: usize, each: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let mut threads = Vec::new();
        for host in 0..count {
            hosts.enter_thread(host);
            let builder = || thread::Builder::new().stack_size(512 << 10);
            threads.extend(
                (host * each..).take(each).map(|rank| builder().spawn_scoped(scope, move || body(rank))),
            );
        }
        threads.into_iter().map(|thread| thread.unwrap().join().unwrap()).collect()
    })
}

fn at_master(rank: usize, size: usize) -> Box<dyn Rendezvous> {
    plain(
        rank,
        size,
        &[("MASTER_ADDR", "192.0.2.1"), ("CCL_JOB_KEY", "secret"), ("CCL_HEARTBEAT_TIMEOUT", "0")],
    )
    .unwrap()
}

/// How many TCP connections a host has to others.
fn connections(hosts: &Hosts, host: usize) -> usize {
    let tables = ["tcp", "tcp6"].map(|name| hosts.namespace(host).replace("ns/net", &format!("net/{name}")));
    let tables = tables.map(|path| std::fs::read_to_string(path).unwrap_or_default()).concat();
    let is_remote =
        |line: &&str| match line.split([' ', ':']).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
            [_, near, _, far, _, "01", ..] => near != far,
            _ => false,
        };
    tables.lines().filter(is_remote).count()
}

fn is_in_shared_memory(bytes: &[u8]) -> bool {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        (start..end).contains(&bytes.as_ptr().addr())
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| line.contains("memfd:ccl-rs") && holds(line))
}

#[test]
#[ignore = "needs network-tools"]
fn the_busiest_host_sends_a_few_tables_over_a_few_sockets_and_its_ranks_map_one_copy() {
    const VALUE_BYTES: usize = 16;
    in_loopback_namespace(|| {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        let hosts = Hosts::new(32);
        for (count, each) in [(16, 16), (32, 32)] {
            let size = count * each;
            let sent = || (0..count).map(|host| hosts.bytes_sent(host) as usize).collect::<Vec<_>>();
            let before = sent();
            let all_joined = Barrier::new(size);
            let sockets = Mutex::new(0);
            let keys = on_hosts(&hosts, count, each, |rank| {
                let value = |rank: usize| (rank as u128).to_le_bytes();
                let mut client = at_master(rank, size);
                let table = client.exchange(&value(rank), &mut until_deadline()).unwrap();
                assert_eq!(table.ranks(), size);
                assert!(
                    [0, rank, (rank * 31 + 7) % size, size - 1].iter().all(|&it| table.get(it) == value(it))
                );
                assert_eq!(client.local_address(), Some(IpAddr::from(Hosts::ipv4(rank / each))));
                assert!(rank % each > 1 || is_in_shared_memory(table.get(0)), "rank {rank}");
                drop(table);
                if all_joined.wait().is_leader() {
                    *sockets.lock().unwrap() =
                        (0..count).map(|host| connections(&hosts, host)).max().unwrap();
                }
                all_joined.wait();
                client.job_key().unwrap().0
            });
            assert!(keys.iter().all(|key| *key == keys[0]));
            let bytes = sent().iter().zip(before).map(|(now, before)| now - before).max().unwrap();
            let sockets = sockets.into_inner().unwrap();
            println!(
                "{size} ranks on {count} hosts: {} bytes for each rank, {sockets} connections",
                bytes / size
            );
            // Besides the tables, each rank's greeting and its answer pass once, often in packets of their own.
            assert!(bytes < size * (FAN_OUT * (VALUE_BYTES + 12) + 600), "{bytes}");
            assert!(sockets <= count / 2, "{sockets}");
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn every_rank_hears_who_is_late_has_left_or_came_twice() {
    const SIZE: usize = 36;
    in_loopback_namespace(|| {
        let hosts = Hosts::new(12);
        hosts.enter_thread(0);
        let run = |body: &(dyn Fn(usize) -> Result<()> + Sync)| on_hosts(&hosts, 12, 3, body);
        let with_id = |id: &UniqueId, rank, size| from_unique_id(id, rank, size, &settings(&[])).unwrap();
        let ids = [(); 5].map(|()| UniqueId::new().unwrap());

        // One of a host's ranks is its leader, and the others are not.
        for (id, leaver) in ids.iter().zip([3, 4, 5]) {
            let outcomes = run(&|rank| {
                let mut client = with_id(id, rank, SIZE);
                client.exchange(&[], &mut until_deadline()).unwrap();
                if rank == leaver { Ok(()) } else { client.exchange(&[], &mut until_deadline()).map(drop) }
            });
            for (_, outcome) in outcomes.into_iter().enumerate().filter(|(rank, _)| *rank != leaver) {
                assert_eq!(
                    assert_error(outcome, ErrorKind::RankLost, &["died or left"]).rank(),
                    Some(leaver)
                );
            }
        }
        for outcome in run(&|rank| {
            let mut until_deadline = until_deadline();
            let mut on_wait = |missing: &[usize]| match missing {
                [SIZE] if rank % 7 == 3 => Err(error!(Timeout, "rank {SIZE} never came")),
                _ => until_deadline(missing),
            };
            with_id(&ids[3], rank, SIZE + 1).exchange(&[], &mut on_wait).map(drop)
        }) {
            assert_error(outcome, ErrorKind::Timeout, &["rank 36 never came"]);
        }
        for outcome in
            run(&|rank| with_id(&ids[4], rank.min(34), SIZE).exchange(&[], &mut until_deadline()).map(drop))
        {
            assert_error(outcome, ErrorKind::Mismatch, &["rank 34 joined twice"]);
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn leaders_that_cannot_reach_each_other_go_to_the_root() {
    in_loopback_namespace(|| {
        let hosts = Hosts::new(9);
        (1..9).for_each(|host| hosts.filter(host, "tcp flags == syn drop"));
        on_hosts(&hosts, 9, 4, |rank| {
            // Rank 0 leaves as soon as it has these, which no socket takes at once.
            let table = at_master(rank, 36).exchange(&[rank as u8; 1 << 16], &mut until_deadline()).unwrap();
            assert!(table.iter().zip(0..).all(|(value, rank)| value == [rank; 1 << 16]));
        });
    });
}
