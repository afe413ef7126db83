//! Which connections and interfaces carry the data over `tcp`, and how a rank waits for it.

use crate::{as_rank, every_collective, hosts::start, over_loopback, sends_and_receives, succeed};
use ccl::Op;
use std::{process::Command, time::Duration};
use test_support::{Hosts, in_loopback_namespace, run, start_ranks};

/// The bytes that each connection of this host has sent, of those that have sent over 100,000.
fn busy_flows() -> Vec<u64> {
    let listing =
        run(Command::new("sh").args(["-c", "PATH=$PATH:/usr/sbin:/sbin; ss --tcp --info"])).success().stdout;
    let sent = listing.split_whitespace().filter_map(|word| word.strip_prefix("bytes_sent:")?.parse().ok());
    sent.filter(|&bytes| bytes > 100_000).collect()
}

#[test]
#[ignore = "needs network-tools"]
fn a_large_call_is_spread_evenly_over_several_connections() {
    as_rank(|comm| {
        let mut values = vec![comm.rank() as u32 + 1; 4 << 20];
        comm.allreduce(&mut values, Op::Sum).and_then(|()| comm.barrier()).unwrap();
        assert!(values == vec![3; values.len()]);
        let (flows, expected) =
            (busy_flows(), std::env::var("TEST_FLOWS").unwrap().parse::<usize>().unwrap());
        assert!(
            flows.len() == expected && flows.iter().all(|&bytes| bytes >= (15 << 20) / expected as u64),
            "{flows:?}"
        );
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let names = threads.flat_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("comm")));
        let workers = 1 + names.filter(|name| name.trim() == "ccl-worker").count();
        assert_eq!(workers.to_string(), std::env::var("CCL_WORKER_COUNT").unwrap());
        every_collective(&comm, &[300_001]);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        for (streams, workers, flows) in [("", "1", "5"), ("1", "1", "1"), ("2", "2", "4")] {
            succeed(start(
                &hosts,
                &[0, 1],
                &[("CCL_TCP_STREAMS", streams), ("CCL_WORKER_COUNT", workers), ("TEST_FLOWS", flows)],
            ));
        }
    });
}

/// A single channel would wait for each round trip. Each has a connection of its own.
#[test]
#[ignore = "needs network-tools"]
fn a_long_link_gets_more_in_flight() {
    as_rank(|comm| {
        let mut values = vec![comm.rank() as u32 + 1; 2 << 20];
        comm.allreduce(&mut values, Op::Sum).and_then(|()| comm.barrier()).unwrap();
        assert!(values == vec![3; values.len()]);
        assert_eq!(busy_flows().len(), 8);

        sends_and_receives(&comm, &[2 << 20]);
    });
    in_loopback_namespace(|| {
        let mut hosts = Hosts::new(2);
        hosts.delay(1, Duration::from_millis(10));
        succeed(start(&hosts, &[0, 1], &[("CCL_TCP_STREAMS", "1"), ("CCL_WORKER_COUNT", "1")]));
    });
}

#[test]
#[ignore = "needs network-tools"]
fn data_takes_the_fastest_network_that_works() {
    if test_support::rank().is_some() {
        // Every veth claims the same speed.
        let script = "mount --make-rprivate /; mount -t tmpfs none /sys/class; mkdir -p /sys/class/net/eth0 /sys/class/net/eth1
            echo 1000 > /sys/class/net/eth0/speed; echo 25000 > /sys/class/net/eth1/speed";
        // SAFETY: this thread gets mounts of its own; no memory is touched.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        run(Command::new("sh").args(["-ec", script])).success();
    }
    as_rank(|comm| comm.allreduce(&mut vec![0u8; 4 << 20], Op::Sum).unwrap());
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        hosts.add_network(|host| [198, 51, 100, host as u8 + 1].into());
        let uses_the_slow_network = |interface| {
            let before = hosts.bytes_sent(1);
            succeed(start_ranks(2, |rank, command| {
                _ = hosts.enter(rank, command).env("CCL_TCP_IFACE", interface)
            }));
            hosts.bytes_sent(1) - before > 1 << 20
        };
        assert!(!uses_the_slow_network("") && uses_the_slow_network("eth0"));
        hosts.run(0, "ip route add blackhole 198.51.100.2");
        assert!(uses_the_slow_network(""));
    });
}

/// A rank that napped would be switched out hundreds of times a second at first.
#[test]
fn a_waiter_sleeps_until_its_data_comes() {
    as_rank(|comm| {
        let sleeps = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            count.unwrap().trim().parse::<u32>().unwrap()
        };
        comm.barrier().unwrap();
        let (began, before) = (std::time::Instant::now(), sleeps());
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(1));
        }
        comm.barrier().unwrap();
        let each_second = f64::from(sleeps() - before) / began.elapsed().as_secs_f64().max(1.0);
        assert!(each_second < 100.0, "{each_second}");
    });
    succeed(over_loopback(2, &[("CCL_ATL_TRANSPORT", "tcp")]));
}
