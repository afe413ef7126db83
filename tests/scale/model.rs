//! Benchmarks on hosts that are network namespaces. Each prints a table of the manual.

use crate::{ccl, json_lines, on_hosts};
use std::time::Duration;
use test_support::{Hosts, in_loopback_namespace_aloud};

const DELAY: Duration = Duration::from_millis(5);
const TIMEOUT: Duration = Duration::from_secs(600);

/// The ranks on each host, the collective, the algorithm, the one between hosts, and the size.
type Case = (&'static [usize], &'static str, &'static str, &'static str, &'static str);

pub const CASES: [Case; 11] = [
    (&[1; 4], "allreduce", "recursive_doubling", "auto", "1K"),
    (&[1; 4], "allreduce", "ring", "auto", "1K"),
    (&[2, 2, 1], "allreduce", "hierarchical", "circulant", "1K"),
    (&[1; 4], "allreduce", "one_shot", "auto", "1K"),
    (&[1; 4], "reduce_scatter", "pairwise", "auto", "1K"),
    (&[2; 4], "barrier", "leaders", "recursive_doubling", "0"),
    (&[1; 4], "allreduce", "recursive_doubling", "auto", "128K"),
    (&[1; 4], "allreduce", "circulant", "auto", "128K"),
    (&[1; 4], "allgather", "circulant", "auto", "256K"),
    (&[2, 2], "allreduce", "hierarchical", "circulant", "256K"),
    (&[2, 2], "allreduce", "rabenseifner", "auto", "256K"),
];

/// Microseconds a call.
#[derive(Debug)]
pub struct Row {
    case: Case,
    pub predicted: f64,
    pub measured: f64,
}

fn places(ranks_per_host: &[usize]) -> Vec<usize> {
    ranks_per_host.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]).collect()
}

/// What rank 0 of `ccl bench --json` prints.
fn bench(
    hosts: &Hosts,
    places: &[usize],
    arguments: &str,
    variables: &[(&str, &str)],
) -> Vec<serde_json::Value> {
    let mut ends = on_hosts(hosts, places, |_| {
        let mut command = ccl(&format!("bench --json {arguments}"));
        command.envs(variables.iter().copied());
        command
    });
    json_lines(ends.remove(0))
}

/// Four hosts whose links are delayed. A message passes two of them.
pub fn delayed_hosts() -> (Hosts, Duration) {
    let mut hosts = Hosts::new(4);
    (0..4).for_each(|host| hosts.delay(host, DELAY));
    (hosts, 2 * DELAY)
}

/// `network` describes the hosts' links to `ccl sim`.
pub fn compare(hosts: &Hosts, network: &str, cases: &[Case], calls: usize) -> Vec<Row> {
    let row = |&case: &Case| {
        let (ranks_per_host, collective, algorithm, between, size) = case;
        let name = format!("CCL_{}", collective.to_uppercase());
        let variables = [(&*name, algorithm), (&format!("{name}_SCALEOUT"), between)];
        let call = format!("--collective {collective} -b {size} -e {size}");
        let placement = format!("{ranks_per_host:?}").replace(['[', ']', ' '], "");

        let mut sim = ccl(&format!("sim --json {call} --placement {placement} {network}"));
        let lines = json_lines(test_support::run(sim.envs(variables)));
        let predicted =
            lines.iter().find(|line| line["chosen"] == true).unwrap()["time_us"].as_f64().unwrap();
        let run =
            bench(hosts, &places(ranks_per_host), &format!("{call} --iters {calls} --warmup 2"), &variables);
        Row { case, predicted, measured: run[0]["slowest_us"].as_f64().unwrap() }
    };
    cases.iter().map(row).collect()
}

#[test]
#[ignore = "a benchmark"]
fn against_a_delayed_link() {
    in_loopback_namespace_aloud(TIMEOUT, || {
        let (hosts, _) = delayed_hosts();
        // The relays add to the delay that they are given, so the model gets the time of one bare exchange.
        let exchange = bench(&hosts, &[0, 1], "--collective barrier --iters 50", &[]).remove(0);
        for host in 0..4 {
            hosts.run(host, "tc qdisc add dev eth0 root tbf rate 20mbit burst 3k latency 1s");
        }
        // Of a frame's 1,514 bytes, 1,448 are data.
        let network =
            format!("--latency {:.0}us --bandwidth 19.1Mbit/s", exchange["time_us"].as_f64().unwrap());
        println!("{network}");
        for Row { case: (ranks, collective, algorithm, between, size), predicted, measured } in
            compare(&hosts, &network, &CASES, 5)
        {
            let (method, ratio) =
                (format!("{algorithm}/{between}").replace("/auto", ""), measured / predicted);
            let (predicted, measured) = (predicted / 1e3, measured / 1e3);
            println!(
                "| {ranks:?} | {collective} | {size} | `{method}` | {predicted:.1} | {measured:.1} | {ratio:.2} |"
            );
        }
    });
}

#[test]
#[ignore = "a benchmark"]
fn cost_of_reproducible() {
    in_loopback_namespace_aloud(TIMEOUT, || {
        let hosts = Hosts::new(4);
        for ranks_per_host in [&[1, 1][..], &[2, 2], &[1, 1, 1], &[1, 1, 1, 1]] {
            let mut least = [[f64::INFINITY; 4]; 2];
            for mode in [0, 1, 0, 1] {
                let variables = [("CCL_REPRODUCIBLE", &*mode.to_string())];
                let rows =
                    bench(&hosts, &places(ranks_per_host), "-b 512 -e 16M -f 32 --duration 1", &variables);
                for (least, row) in least[mode].iter_mut().zip(rows) {
                    *least = least.min(row["time_us"].as_f64().unwrap());
                }
            }
            let ratios = (0..4).map(|size| format!(" {:.2} |", least[1][size] / least[0][size]));
            let (count, each) = (ranks_per_host.len(), ranks_per_host[0]);
            println!("| measured | {count} of {each} |{}", ratios.collect::<String>());
        }
    });
}
