//! What `tcp` makes of a link: `cargo bench --bench links -- [--short] [PART...]`.
//!
//! Hosts are network namespaces on one switch, and `tc` shapes their links. Gloo runs beside us if the `python` on the
//! path, or the tests' own, has PyTorch.

mod job;
mod rank;

use job::{Cluster, Job};
use std::time::Duration;

const MIB: usize = 1 << 20;

type Part = (&'static str, fn(&Cluster));
const PARTS: [Part; 5] = [
    ("flows", capped_flows),
    ("link", whole_link),
    ("wire", wire),
    ("encryption", encryption),
    ("wait", wait),
];

fn main() {
    if let Ok(task) = std::env::var(rank::TASK_VARIABLE) {
        return rank::run(&task);
    }
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let wanted: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = wanted.iter().find(|&&name| PARTS.iter().all(|part| part.0 != name)) {
        panic!("there is no part {unknown}, only {:?}", PARTS.map(|part| part.0));
    }
    test_support::main_in_loopback_namespace(Duration::from_secs(600), || {
        let cluster = Cluster::new(4, arguments.iter().any(|argument| argument == "--short"));
        for (name, part) in PARTS {
            if wanted.is_empty() || wanted.iter().any(|&wanted| wanted == name) {
                part(&cluster);
                cluster.remove_limits();
                println!();
            }
        }
    });
}

fn heading(cells: &[&str]) {
    println!("| {} |\n|---|{}", cells.join(" | "), "--:|".repeat(cells.len() - 1));
}

/// Ours, and Gloo's if there is PyTorch.
fn contestants(cluster: &Cluster, job: Job) -> impl Iterator<Item = (&'static str, f64)> {
    let ours = ("ccl-rs", cluster.allreduce(job, &[]));
    [ours].into_iter().chain(cluster.gloo_allreduce(job).map(|seconds| ("Gloo", seconds)))
}

fn capped_flows(cluster: &Cluster) {
    const MEGABITS: u32 = 50;
    cluster.limit_each_flow(MEGABITS);
    let job = cluster.job(2, 1, 8 * MIB, 3);
    heading(&["2 hosts, each flow capped at 50 Mbit/s, allreduce of 8 MiB", "ms", "flows' rate"]);
    for (name, seconds) in contestants(cluster, job) {
        println!("| {name} | {:.0} | {:.2} |", 1e3 * seconds, job.megabits(seconds) / f64::from(MEGABITS));
    }
}

fn whole_link(cluster: &Cluster) {
    const MEGABITS: u32 = 1000;
    cluster.limit_links(MEGABITS);
    heading(&[
        "4 hosts at 1 Gbit/s, allreduce of 64 MiB",
        "ms",
        "share of the link; TCP's headers take 4.4%",
    ]);
    for ranks in [1, 2] {
        let job = cluster.job(4, ranks, 64 * MIB, 3);
        for (name, seconds) in contestants(cluster, job) {
            let share = 100.0 * job.megabits(seconds) / f64::from(MEGABITS);
            println!("| {name}, {} ranks | {:.0} | {share:.1}% |", 4 * ranks, 1e3 * seconds);
        }
    }
}

fn wire(cluster: &Cluster) {
    cluster.limit_links(200);
    heading(&["CCL_WIRE at 200 Mbit/s, allreduce of 16 MiB of f32", "ms", "times as fast as exact"]);
    for hosts in [2, 4] {
        let job = cluster.job(hosts, 1, 16 * MIB, 3);
        let exact = cluster.allreduce(job, &[]);
        println!("| exact, {hosts} hosts | {:.0} | |", 1e3 * exact);
        for wire in ["bf16", "int8"] {
            let seconds = cluster.allreduce(job, &[("CCL_WIRE", wire)]);
            println!("| {wire}, {hosts} hosts | {:.0} | {:.2} |", 1e3 * seconds, exact / seconds);
        }
    }
}

fn encryption(cluster: &Cluster) {
    heading(&["2 hosts, no limit on the link, allreduce", "µs", "with CCL_ENCRYPT=1", "ratio"]);
    for (name, bytes, calls) in [("8 B", 8, 5000), ("64 KiB", 64 << 10, 1000), ("32 MiB", 32 * MIB, 9)] {
        let job = cluster.job(2, 1, bytes, calls);
        let [plain, encrypted] = ["0", "1"].map(|value| cluster.allreduce(job, &[("CCL_ENCRYPT", value)]));
        println!("| {name} | {:.1} | {:.1} | {:.2} |", 1e6 * plain, 1e6 * encrypted, encrypted / plain);
    }
}

fn wait(cluster: &Cluster) {
    heading(&["4 hosts of 2 ranks, of which one is 10 s late", "share of a core"]);
    for (name, of_late_rank) in [("the busiest waiter", false), ("the late rank, which answers them", true)] {
        println!("| {name} | {:.2}% |", 100.0 * cluster.wait(10.0, of_late_rank));
    }
}
