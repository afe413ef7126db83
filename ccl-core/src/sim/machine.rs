//! What a simulated host is made of, and what shared memory costs there.

use crate::topology::{Level, Locality, Topology};

/// Every host is alike. Its ranks lie evenly over its cores, in order.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// Each is a NUMA node.
    pub sockets: usize,
    /// Last-level caches, in all.
    pub caches: usize,
    /// `None` gives every rank a core.
    pub cores: Option<usize>,
}

/// Seconds for a core to turn from one rank to another.
pub const SWITCH_TIME: f64 = 1.5e-6;

/// What reading a message costs beyond the time within one cache: in latency, and for each byte.
pub fn surcharge(distance: Level) -> (f64, f64) {
    match distance {
        Level::Node => (0.08e-6, 1.0 / 30e9),
        Level::Host => (0.2e-6, 1.0 / 15e9),
        Level::Cache | Level::Job => (0.0, 0.0),
    }
}

impl Machine {
    pub const UNIFORM: Self = Self { sockets: 1, caches: 1, cores: None };

    /// A rank's core, and how many its host has.
    pub(super) fn core_of(self, topology: &Topology, rank: usize) -> (usize, usize) {
        let neighbours = topology.neighbours(rank);
        let cores = self.cores.unwrap_or(neighbours.len());
        (neighbours.partition_point(|&other| other < rank) * cores / neighbours.len(), cores)
    }

    /// The topology that start-up would find for ranks on these hosts.
    pub fn place(self, hosts: Topology) -> Topology {
        let mut topology = hosts.clone().with_localities(|rank| {
            let (core, cores) = self.core_of(&hosts, rank);
            let [node, cache] = [self.sockets, self.caches].map(|parts| Some((core * parts / cores) as u32));
            Locality { node, cache }
        });
        topology.shared_cores = self.cores.filter(|&cores| hosts.is_one_host() && 2 * cores <= hosts.size());
        topology
    }
}
