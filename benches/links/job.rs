//! Shapes the links, and starts ranks on the hosts.

use crate::rank::TASK_VARIABLE;
use std::{cell::Cell, ops::Range, path::PathBuf, process::Command};
use test_support::{Hosts, Process, succeed};

/// The hosts' ephemeral ports. Each gets a class of its own, which is how a flow is capped.
const PORTS: Range<u16> = 40_000..40_512;

#[derive(Clone, Copy)]
pub struct Job {
    hosts: usize,
    ranks_per_host: usize,
    bytes: usize,
    calls: usize,
}

impl Job {
    /// The Mbit/s that the least which an allreduce must send from each host comes to.
    pub fn megabits(self, seconds: f64) -> f64 {
        let least = 2.0 * (self.hosts - 1) as f64 / self.hosts as f64 * self.bytes as f64;
        8.0 * least / seconds / 1e6
    }
}

pub struct Cluster {
    hosts: Hosts,
    count: usize,
    /// Every path is taken, and the figures mean nothing.
    is_short: bool,
    python: Option<PathBuf>,
    last_port: Cell<u16>,
}

impl Cluster {
    pub fn new(count: usize, is_short: bool) -> Self {
        let has_pytorch = |python: &PathBuf| {
            let script = "import importlib.util as it, sys; sys.exit(not it.find_spec('torch'))";
            Command::new(python).args(["-c", script]).status().is_ok_and(|status| status.success())
        };
        let pythons = ["python".into(), test_support::cache_dir().join("pytorch-newest/bin/python")];
        let python = pythons.into_iter().find(has_pytorch);
        if python.is_none() {
            println!("Gloo is skipped, since there is no PyTorch.\n");
        }
        Self { hosts: Hosts::new(count), count, is_short, python, last_port: Cell::new(29_500) }
    }

    pub fn job(&self, hosts: usize, ranks_per_host: usize, bytes: usize, calls: usize) -> Job {
        let (bytes, calls) = if self.is_short { (bytes.min(128 << 10), 1) } else { (bytes, calls) };
        Job { hosts, ranks_per_host, bytes, calls }
    }

    /// In both directions, as a NIC and its port on the switch are.
    pub fn limit_links(&self, megabits: u32) {
        let limit = format!("root tbf rate {megabits}mbit burst {} latency 20ms", burst(megabits));
        for host in 0..self.count {
            self.hosts.run(host, &format!("tc qdisc add dev eth0 {limit}"));
            self.hosts.run_on_switch(&format!("tc qdisc add dev port{host} {limit}"));
        }
    }

    pub fn limit_each_flow(&self, megabits: u32) {
        let limit = format!("rate {megabits}mbit burst {0} cburst {0} quantum 65536", burst(megabits));
        let class = |port: u16| format!("1:{:x}", port - PORTS.start + 1);
        let add = |port| format!("class add dev eth0 classid {} htb {limit}\n", class(port));
        let classes: String = PORTS.map(add).collect();
        let map: Vec<_> = PORTS.map(|port| format!("{port} : {}", class(port))).collect();
        let script = format!(
            "echo {} {} > /proc/sys/net/ipv4/ip_local_port_range
             tc qdisc add dev eth0 root handle 1: htb; echo '{classes}' | tc -batch -
             nft 'add table inet flows; add chain inet flows out {{ type filter hook postrouting priority 0; }}
                  add rule inet flows out meta priority set tcp sport map {{ {} }}'",
            PORTS.start,
            PORTS.end - 1,
            map.join(", ")
        );
        (0..self.count).for_each(|host| _ = self.hosts.run(host, &script));
    }

    pub fn remove_limits(&self) {
        let script = "tc qdisc del dev eth0 root || true; nft flush ruleset
                      echo 32768 60999 > /proc/sys/net/ipv4/ip_local_port_range";
        for host in 0..self.count {
            self.hosts.run(host, script);
            self.hosts.run_on_switch(&format!("tc qdisc del dev port{host} root || true"));
        }
    }

    /// The median seconds of a call, on its slowest rank.
    pub fn allreduce(&self, job: Job, variables: &[(&str, &str)]) -> f64 {
        self.run(job, &format!("allreduce {} {}", job.bytes, job.calls), variables)
    }

    /// The largest share of a core that a waiter uses while one rank is so many `seconds` late, or that rank's own.
    pub fn wait(&self, seconds: f64, of_late_rank: bool) -> f64 {
        let seconds = if self.is_short { 0.1 } else { seconds };
        self.run(self.job(self.count, 2, 0, 1), &format!("wait {seconds} {of_late_rank}"), &[])
    }

    /// As [`allreduce`](Self::allreduce).
    pub fn gloo_allreduce(&self, job: Job) -> Option<f64> {
        // Importing PyTorch takes longer than all the rest of a short run.
        let python = self.python.as_ref().filter(|_| !self.is_short || job.ranks_per_host > 1)?;
        let mut command = Command::new(python);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/links/gloo.py"));
        command.args([job.bytes, job.calls].map(|number| number.to_string()));
        command.args(
            (0..job.hosts * job.ranks_per_host).map(|it| self.hosts.namespace(it / job.ranks_per_host)),
        );
        command.env("MASTER_ADDR", Hosts::ipv4(0).to_string()).env("MASTER_PORT", self.next_port());
        Some(largest_figure(vec![Process::spawn(&mut command)]))
    }

    fn next_port(&self) -> String {
        self.last_port.update(|port| port + 1);
        self.last_port.get().to_string()
    }

    fn run(&self, job: Job, task: &str, variables: &[(&str, &str)]) -> f64 {
        let (size, port) = (job.hosts * job.ranks_per_host, self.next_port());
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.env(TASK_VARIABLE, task).env("CCL_ATL_TRANSPORT", "tcp").envs(variables.iter().copied());
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", size.to_string())
                .env("MASTER_PORT", &port);
            Process::spawn(self.hosts.enter(rank / job.ranks_per_host, &mut command))
        };
        largest_figure((0..size).map(start).collect())
    }
}

/// The bytes of 2 ms. With less, a late timer costs the link its rate; with more, a call gets a head start.
fn burst(megabits: u32) -> u32 {
    250 * megabits
}

fn largest_figure(processes: Vec<Process>) -> f64 {
    succeed(processes).iter().map(|end| end.stdout.trim().parse().unwrap()).fold(0.0, f64::max)
}
