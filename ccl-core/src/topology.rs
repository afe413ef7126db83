//! Where the ranks are: on which host, and there on which NUMA node and last-level cache. All ranks of a
//! communicator hold the same topology.

use crate::{
    grid::Grid,
    transport::{NETWORK_MESSAGE_BYTES, QUEUE_DEPTH},
};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// The length of a slot in a rank's send buffer.
pub const LOCAL_MESSAGE_BYTES: usize = 64 << 10;

/// Up to so many ranks on a host, each pair also has slots of its own, for messages with one reader.
pub const MAX_PAIRED_RANKS: usize = 8;

/// Up to so many ranks on a host, a send buffer has a slot of that length for every place in the rank's queues.
pub const MAX_FULLY_BUFFERED_RANKS: usize = 256;

/// The longest message that every queue between so many ranks of a host takes at its full depth.
pub fn local_message_bytes(ranks: usize) -> usize {
    match ranks {
        0..=2 => 2 * LOCAL_MESSAGE_BYTES,
        // Every pair has ten slots, which bounds a rank's share of them to about 1 MiB.
        5..=MAX_PAIRED_RANKS => LOCAL_MESSAGE_BYTES / 2,
        _ if ranks <= MAX_FULLY_BUFFERED_RANKS => LOCAL_MESSAGE_BYTES,
        _ => 2 << 10,
    }
}

/// How many long slots a send buffer has, among so many ranks of a host.
pub fn send_buffer_slots(ranks: usize) -> usize {
    if ranks <= MAX_FULLY_BUFFERED_RANKS { QUEUE_DEPTH * (ranks - 1) } else { few_slots(ranks) }
}

/// The slots that are enough for a plan whose shape says that it needs few.
pub fn few_slots(ranks: usize) -> usize {
    QUEUE_DEPTH * Grid::new(ranks).reach()
}

/// Where on its host a rank runs. Ranks with equal numbers share that part. A rank that may run on several nodes or
/// caches has `None` for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Locality {
    pub node: Option<u32>,
    /// The last-level cache.
    pub cache: Option<u32>,
}

/// The levels of the topology's tree, from the leaves up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Cache,
    Node,
    Host,
    Job,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::Cache, Self::Node, Self::Host, Self::Job];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<usize>,
    hosts: Vec<Vec<usize>>,
    ranks_per_host: [usize; 2],
    /// For each rank, or empty where nothing is known.
    localities: Vec<Locality>,
    /// On one host: its cores, if the ranks are at least twice as many. The work of all ranks then counts, and not
    /// the longest path.
    pub shared_cores: Option<usize>,
    /// The longest message of a collective between hosts.
    pub network_message_bytes: usize,
    /// The longest message within a host, where FIFOs between devices carry it instead of shared memory.
    pub device_message_bytes: Option<usize>,
}

impl Topology {
    /// Ranks with equal labels share memory.
    pub fn new(labels: impl IntoIterator<Item = usize>) -> Self {
        Self::of_labels(&labels.into_iter().collect::<Vec<_>>())
    }

    fn of_labels(labels: &[usize]) -> Self {
        let mut numbers = HashMap::new();
        let mut hosts = Vec::<Vec<usize>>::new();
        let mut host_of = Vec::new();
        for run in labels.chunk_by(usize::eq) {
            let host = *numbers.entry(run[0]).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            let ranks = host_of.len()..host_of.len() + run.len();
            host_of.resize(ranks.end, host);
            hosts[host].extend(ranks);
        }
        let sizes = || hosts.iter().map(Vec::len);
        let ranks_per_host = [sizes().min(), sizes().max()].map(|ranks| ranks.unwrap_or(1));
        Self {
            host_of,
            hosts,
            ranks_per_host,
            localities: Vec::new(),
            shared_cores: None,
            network_message_bytes: NETWORK_MESSAGE_BYTES,
            device_message_bytes: None,
        }
    }

    pub fn with_localities(self, locality_of: impl Fn(usize) -> Locality) -> Self {
        Self { localities: (0..self.size()).map(locality_of).collect(), ..self }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    /// Each host's ranks in order, the hosts in the order of their lowest ranks.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    #[inline]
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The ranks that share memory with `rank`, itself included.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of[rank]]
    }

    /// What is equal for two ranks exactly if they share that level of the tree.
    pub fn domain(&self, rank: usize, level: Level) -> (usize, Locality) {
        let locality = self.localities.get(rank).copied().unwrap_or_default();
        match level {
            Level::Cache => (self.host_of[rank], locality),
            Level::Node => (self.host_of[rank], Locality { cache: None, ..locality }),
            Level::Host => (self.host_of[rank], Locality::default()),
            Level::Job => Default::default(),
        }
    }

    /// The lowest level that two ranks share.
    pub fn distance(&self, one: usize, other: usize) -> Level {
        if self.host_of[one] != self.host_of[other] {
            return Level::Job;
        }
        let is_shared = |level: &Level| self.domain(one, *level) == self.domain(other, *level);
        Level::ALL.into_iter().find(is_shared).unwrap_or(Level::Job)
    }

    /// The fewest and the most.
    pub fn ranks_per_host(&self) -> [usize; 2] {
        self.ranks_per_host
    }

    /// The longest message that shared memory takes on every host.
    pub fn local_message_bytes(&self) -> usize {
        self.device_message_bytes.unwrap_or(local_message_bytes(self.ranks_per_host[1]))
    }

    /// Whether any two ranks share memory.
    pub fn shares_hosts(&self) -> bool {
        self.hosts.len() < self.size()
    }

    #[inline]
    pub fn is_one_host(&self) -> bool {
        self.hosts.len() == 1
    }
}
