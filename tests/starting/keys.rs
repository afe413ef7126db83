//! Plain variables across hosts, where the key file or `CCL_JOB_KEY` is the proof.

use crate::{assert_all_joined, serve_as_rank};
use std::{fs, os::unix::fs::PermissionsExt, path::Path};
use test_support::{Hosts, Process, in_loopback_namespace, start_ranks};

/// Ranks 0 and 1 are on the first host, and 2 and 3 on the second. Each host has a home and a `CCL_JOB_KEY`.
fn start(hosts: &Hosts, homes: [&Path; 2], keys: [&str; 2]) -> Vec<Process> {
    start_ranks(4, |rank, command| {
        hosts.enter(rank / 2, command).env("TEST_IS_RANK", "1");
        command.env("HOME", homes[rank / 2]).env("CCL_JOB_KEY", keys[rank / 2]);
    })
}

#[test]
#[ignore = "needs network-tools"]
fn a_shared_home_needs_no_setting_and_other_hosts_are_told_what_to_set() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let (home, other, nowhere) =
            (hosts.folder(), tempfile::tempdir().unwrap(), Path::new("/nonexistent"));
        assert_all_joined(start(&hosts, [home; 2], [""; 2]), 2);
        let file = home.join(".ccl-rs.key");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

        let mut ranks = start(&hosts, [home, other.path()], [""; 2]);
        for rank in ranks.split_off(2) {
            rank.finish().failure(&["Startup", "different job keys", "CCL_JOB_KEY"]);
        }
        ranks[0].wait_for_output(&format!("refused a caller from {}", Hosts::ipv4(1)));
        drop(ranks);
        start(&hosts, [home, nowhere], [""; 2])
            .remove(2)
            .finish()
            .failure(&["/nonexistent/.ccl-rs.key", "CCL_JOB_KEY"]);

        assert_all_joined(start(&hosts, [home, nowhere], ["", &fs::read_to_string(file).unwrap()]), 2);
        assert_all_joined(start(&hosts, [nowhere; 2], ["none"; 2]), 2);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_large_job_meets_through_leaders_with_one_open_port_a_rank() {
    serve_as_rank();
    in_loopback_namespace(|| {
        let hosts = Hosts::new(9);
        (0..9)
            .for_each(|host| hosts.filter(host, "tcp flags == syn tcp dport != { 29500, 20000-20003 } drop"));
        let ranks = start_ranks(36, |rank, command| {
            hosts.enter(rank % 9, command).env("TEST_IS_RANK", "1").env("MASTER_PORT", "29500");
            command
                .env("HOME", hosts.folder())
                .env_remove("CCL_JOB_KEY")
                .env("CCL_TCP_PORT_RANGE", "20000-20003");
        });
        assert_all_joined(ranks, 2);
    });
}
