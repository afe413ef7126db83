//! Which ranks share memory. All ranks of a communicator hold the same topology.

use crate::grid::Grid;
use std::collections::HashMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<usize>,
    hosts: Vec<Vec<usize>>,
    ranks_per_host: [usize; 2],
    /// The largest message that shared memory takes on every host.
    pub local_message_bytes: usize,
    /// The same for a collective, along the rows and columns of the [`Grid`] of all ranks.
    pub grid_message_bytes: usize,
    /// On one host: its ranks take turns on the cores, so the work of all counts, and not the longest path.
    pub oversubscribed: bool,
}

impl Topology {
    /// Ranks with equal labels share memory. `message_bytes` gives the largest message among so many ranks.
    pub fn new(labels: impl IntoIterator<Item = usize>, message_bytes: impl Fn(usize) -> usize) -> Self {
        let (mut numbers, mut hosts, mut host_of) = (HashMap::new(), Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[host].push(rank);
            host_of.push(host);
        }
        let sizes = || hosts.iter().map(Vec::len);
        let ranks_per_host = [sizes().min(), sizes().max()].map(|ranks| ranks.unwrap_or(1));
        let reach = if hosts.len() == 1 { Grid::new(host_of.len()).reach() } else { ranks_per_host[1] };
        let [local_message_bytes, grid_message_bytes] = [ranks_per_host[1], reach].map(message_bytes);
        Self {
            host_of,
            hosts,
            ranks_per_host,
            local_message_bytes,
            grid_message_bytes,
            oversubscribed: false,
        }
    }

    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    /// Each host's ranks in order, the hosts in the order of their lowest ranks.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The ranks that share memory with `rank`, itself included.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of[rank]]
    }

    /// The fewest and the most.
    pub fn ranks_per_host(&self) -> [usize; 2] {
        self.ranks_per_host
    }

    /// Whether any two ranks share memory.
    pub fn shares_hosts(&self) -> bool {
        self.hosts.len() < self.size()
    }

    pub fn is_one_host(&self) -> bool {
        self.hosts.len() == 1
    }
}
