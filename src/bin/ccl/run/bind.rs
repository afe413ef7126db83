//! Sharing this process's CPUs out among the ranks.

use ccl_core::settings::parse;
use rustix::thread::{CpuSet, sched_getaffinity};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Bind {
    /// An equal share of the cores, within one NUMA node, if there are enough
    #[default]
    Auto,
    /// All that this command may use
    None,
}

/// The hardware threads of a core.
type Core = Vec<usize>;
type Node = Vec<Core>;

impl Bind {
    /// Each rank's CPUs, or nothing where ranks stay unbound.
    pub fn shares(self, ranks: usize) -> Vec<CpuSet> {
        let shares = if self == Self::Auto { divide(&nodes(), ranks) } else { Vec::new() };
        let set = |cpus: Vec<usize>| {
            let mut set = CpuSet::new();
            cpus.into_iter().for_each(|cpu| set.set(cpu));
            set
        };
        shares.into_iter().map(set).collect()
    }
}

/// The CPUs that this process may use. What sysfs does not tell counts as one node of single threads.
fn nodes() -> Vec<Node> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let list = |path: String| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/{path}")).unwrap_or_default();
        parse::cpus(text.trim()).unwrap_or_default()
    };
    let numa: Vec<_> =
        list("node/online".into()).into_iter().map(|node| list(format!("node/node{node}/cpulist"))).collect();
    let mut nodes = BTreeMap::<_, BTreeMap<_, Core>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let core =
            list(format!("cpu/cpu{cpu}/topology/thread_siblings_list")).first().copied().unwrap_or(cpu);
        nodes
            .entry(numa.iter().position(|cpus| cpus.contains(&cpu)))
            .or_default()
            .entry(core)
            .or_default()
            .push(cpu);
    }
    nodes.into_values().map(|cores| cores.into_values().collect()).collect()
}

/// Whole cores if there are enough, else single hardware threads.
fn divide(nodes: &[Node], ranks: usize) -> Vec<Vec<usize>> {
    let threads: Vec<Node> =
        nodes.iter().map(|node| node.concat().into_iter().map(|cpu| vec![cpu]).collect()).collect();
    equal_shares(nodes, ranks).or_else(|| equal_shares(&threads, ranks)).unwrap_or_default()
}

fn equal_shares(nodes: &[Node], ranks: usize) -> Option<Vec<Vec<usize>>> {
    let fits = |share: &usize| nodes.iter().map(|node| node.len() / share).sum::<usize>() >= ranks;
    let share = (1..=nodes.iter().map(Vec::len).max()?).rfind(fits)?;
    // Nodes take turns, so that all their memory channels are used; neighbouring ranks then share a node.
    let mut places: Vec<_> = nodes
        .iter()
        .enumerate()
        .flat_map(|(node, cores)| {
            cores.chunks_exact(share).enumerate().map(move |(turn, cores)| (turn, node, cores))
        })
        .collect();
    places.sort();
    places.truncate(ranks);
    places.sort_by_key(|&(turn, node, _)| (node, turn));
    Some(places.into_iter().map(|(_, _, cores)| cores.concat()).collect())
}

#[test]
fn shares_are_equal_and_within_one_node() {
    // Two nodes of four cores, whose second threads are numbered from 8.
    let nodes: Vec<Node> = [0..4, 4..8].map(|cores| cores.map(|core| vec![core, core + 8]).collect()).into();
    assert_eq!(divide(&nodes, 1), [[0, 8, 1, 9, 2, 10, 3, 11]]);
    assert_eq!(divide(&nodes, 3), [[0, 8, 1, 9], [2, 10, 3, 11], [4, 12, 5, 13]]);
    assert_eq!(divide(&nodes, 6), [[0, 8], [1, 9], [2, 10], [4, 12], [5, 13], [6, 14]]);
    assert_eq!(divide(&nodes, 10).concat(), [0, 8, 1, 9, 2, 4, 12, 5, 13, 6]);
    assert!(divide(&nodes, 17).is_empty());
    assert_eq!(divide(&[vec![vec![0]], vec![vec![1], vec![2], vec![3]]], 2), [[0], [1]]);
}
