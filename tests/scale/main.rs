//! Algorithms across hosts, `ccl sim` and `ccl tune`. Also large jobs' start-up.
//! Those in `hosts` and `start` need the component `network-tools`.

#[path = "../collective_check/mod.rs"]
mod collective_check;
mod commands;
mod hosts;
mod manual;
mod model;
mod start;
mod wire;

use serde_json::Value;
use std::process::Command;
use test_support::{Finished, Hosts, Process};

fn ccl(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(arguments.split_whitespace());
    command
}

fn json_lines(end: Finished) -> Vec<Value> {
    end.success().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a command as a job whose rank `r` is on host `places[r]`, and gives how each rank ended.
fn on_hosts(hosts: &Hosts, places: &[usize], command: impl Fn(usize) -> Command) -> Vec<Finished> {
    let port = test_support::free_port().to_string();
    let start = |(rank, &host): (usize, &usize)| {
        let mut command = command(rank);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", places.len().to_string());
        command.env("MASTER_PORT", &port).env("CCL_JOB_KEY", "scale").env("CCL_ATL_TRANSPORT", "tcp");
        Process::spawn(hosts.enter(host, command.env("CCL_HEARTBEAT_TIMEOUT", "200")))
    };
    let ranks: Vec<_> = places.iter().enumerate().map(start).collect();
    ranks.into_iter().map(Process::finish).collect()
}
