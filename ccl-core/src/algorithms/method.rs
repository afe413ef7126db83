//! An algorithm, together with what it runs between hosts if it has two levels.

use super::{Algorithm, HIERARCHICAL, ONE_SHOT, RABENSEIFNER, RECURSIVE_DOUBLING, serving};
use crate::{Collective, Topology};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method {
    pub algorithm: &'static Algorithm,
    /// `None` for a flat algorithm.
    pub between: Option<&'static Algorithm>,
}

impl Method {
    pub fn flat(algorithm: &'static Algorithm) -> Self {
        Self { algorithm, between: None }
    }

    pub(crate) fn flat_ones(collective: Collective) -> impl Iterator<Item = &'static Algorithm> {
        serving(collective).filter(|algorithm| algorithm.is_flat())
    }

    /// Whether two levels differ from one.
    pub(crate) fn has_levels(collective: Collective, topology: &Topology) -> bool {
        topology.shares_hosts() && !topology.is_one_host() && HIERARCHICAL.serves(collective)
    }

    /// All that serve a collective and differ on this topology.
    pub fn all(collective: Collective, topology: &Topology) -> Vec<Self> {
        let around = serving(collective).filter(|it| !it.is_flat() && Self::has_levels(collective, topology));
        let two_level = around.flat_map(|algorithm| {
            Self::flat_ones(collective).map(move |between| Self { algorithm, between: Some(between) })
        });
        Self::flat_ones(collective).map(Self::flat).chain(two_level).collect()
    }

    /// The flat algorithm that carries the data between hosts.
    pub(crate) fn carrier(self) -> &'static Algorithm {
        self.between.unwrap_or(self.algorithm)
    }

    /// Whether every rank or host computes the whole result for itself.
    pub(crate) fn reduces_redundantly(self, collective: Collective) -> bool {
        collective == Collective::Allreduce && [&ONE_SHOT, &RECURSIVE_DOUBLING].contains(&self.carrier())
    }

    /// Whether a flat algorithm reduces every element in the tree that reproducible reductions use between hosts.
    pub(crate) fn has_fixed_tree(algorithm: &Algorithm) -> bool {
        algorithm == &RECURSIVE_DOUBLING || algorithm == &RABENSEIFNER
    }

    /// Whether its bits are those that are promised: always on one host, and with `CCL_REPRODUCIBLE` on several.
    pub fn is_reproducible(self, collective: Collective, topology: &Topology) -> bool {
        if !collective.reduces() || topology.is_one_host() {
            return !collective.reduces() || self.algorithm.in_rank_order;
        }
        let within_hosts_first = self.between.is_some() || !topology.shares_hosts();
        // Two hosts have only one tree.
        let in_order = topology.hosts().len() == 2 && self.carrier().in_rank_order;
        within_hosts_first && (in_order || Self::has_fixed_tree(self.carrier()))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.between {
            Some(between) => f.pad(&format!("{}/{}", self.algorithm.name, between.name)),
            None => f.pad(self.algorithm.name),
        }
    }
}
