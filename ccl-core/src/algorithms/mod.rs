//! The algorithms, a file each, and the registry that selection, settings and tests go through.

mod binomial;
mod bruck;
mod circulant;
mod cube;
mod direct;
mod double_tree;
mod grid;
mod knomial;
mod method;
mod one_shot;
mod pairwise;
mod rabenseifner;
mod recursive_doubling;
mod ring;
mod star;
mod tree;
mod two_level;
mod two_shot;

pub use direct::DIRECT;
pub use knomial::RADIX as KNOMIAL_RADIX;
pub use method::Method;

use crate::Collective::{self, *};
use crate::Topology;
use crate::plan::{Form, Place, Plan, Shape};

/// Whose plan is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Participant<'a> {
    pub rank: usize,
    /// At least 2.
    pub size: usize,
    pub root: usize,
    pub topology: &'a Topology,
    /// What an algorithm of two levels runs between hosts.
    pub between: &'static Algorithm,
    /// The fewest messages in which such an algorithm moves a stripe within a host, where messages are smaller.
    pub pieces: usize,
    /// How many ranks own a block in `two_shot`, from 1 to `size`.
    pub owners: usize,
}

impl<'a> Participant<'a> {
    pub fn new(topology: &'a Topology, rank: usize, root: usize) -> Self {
        let size = topology.size();
        Self { rank, size, root, topology, between: &ONE_SHOT, pieces: 1, owners: size }
    }

    fn ahead(self, places: usize) -> usize {
        (self.rank + places) % self.size
    }

    fn behind(self, places: usize) -> usize {
        (self.rank + self.size - places % self.size) % self.size
    }

    /// The other ranks, the next one first, so that not all ranks turn to the same one at once.
    fn others(self) -> impl DoubleEndedIterator<Item = usize> + use<'a> {
        (1..self.size).map(move |places| self.ahead(places))
    }

    /// This rank's place when ranks are counted from the root.
    fn position(self) -> usize {
        self.behind(self.root)
    }

    fn rank_at(self, position: usize) -> usize {
        (self.root + position) % self.size
    }
}

type Build = fn(Participant) -> Plan;

enum Builders {
    Flat(&'static [(Collective, Build)]),
    /// Around the participant's algorithm between hosts.
    TwoLevel(fn(Collective, Participant) -> Option<Plan>),
}

pub struct Algorithm {
    pub name: &'static str,
    /// Whether it reduces the ranks of one host left to right, as the arithmetic promises need.
    pub in_rank_order: bool,
    builders: Builders,
}

macro_rules! algorithms {
    ($($constant:ident = $name:literal, $in_rank_order:literal, $builders:expr;)*) => {
        $(pub static $constant: Algorithm =
            Algorithm { name: $name, in_rank_order: $in_rank_order, builders: $builders };)*

        pub static REGISTRY: &[&Algorithm] = &[$(&$constant),*];
    };
}

macro_rules! flat {
    ($($collective:ident: $build:expr),+ $(,)?) => {
        Builders::Flat(&[$(($collective, $build)),+])
    };
}

algorithms! {
    ONE_SHOT = "one_shot", true, flat![
        Allreduce: one_shot::allreduce, Reduce: one_shot::reduce, Broadcast: one_shot::broadcast,
        Allgather: one_shot::allgather, ReduceScatter: one_shot::reduce_scatter, Alltoall: one_shot::alltoall,
        Alltoallv: one_shot::alltoall, Gather: one_shot::gather, Scatter: one_shot::scatter,
    ];
    TWO_SHOT = "two_shot", true, flat![
        Allreduce: two_shot::allreduce, Reduce: two_shot::reduce, Broadcast: two_shot::broadcast,
    ];
    GRID = "grid", true, flat![
        Allreduce: grid::allreduce, Reduce: grid::reduce, Broadcast: grid::broadcast,
    ];
    STAR = "star", true, flat![
        Allreduce: star::allreduce, Allgather: star::allgather, ReduceScatter: star::reduce_scatter,
    ];
    KNOMIAL = "knomial", true, flat![
        Allreduce: knomial::allreduce, Reduce: knomial::reduce, Broadcast: knomial::broadcast,
        Allgather: knomial::allgather,
    ];
    RING = "ring", false, flat![
        Allreduce: ring::allreduce, Reduce: ring::reduce, Broadcast: ring::broadcast, Allgather: ring::allgather,
        ReduceScatter: ring::reduce_scatter,
    ];
    BINOMIAL = "binomial", false, flat![
        Allreduce: binomial::allreduce, Reduce: binomial::reduce, Broadcast: binomial::broadcast,
        Gather: binomial::gather, Scatter: binomial::scatter,
    ];
    DOUBLE_TREE = "double_tree", false, flat![
        Allreduce: double_tree::allreduce, Reduce: double_tree::reduce, Broadcast: double_tree::broadcast,
    ];
    RECURSIVE_DOUBLING = "recursive_doubling", false, flat![
        Allreduce: recursive_doubling::allreduce, Reduce: recursive_doubling::reduce,
        Allgather: recursive_doubling::allgather,
    ];
    RABENSEIFNER = "rabenseifner", false, flat![
        Allreduce: rabenseifner::allreduce, Reduce: rabenseifner::reduce, ReduceScatter: rabenseifner::reduce_scatter,
    ];
    CIRCULANT = "circulant", false, flat![
        Allreduce: circulant::allreduce, Allgather: circulant::allgather, ReduceScatter: circulant::reduce_scatter,
    ];
    BRUCK = "bruck", false, flat![Allgather: bruck::allgather, Alltoall: bruck::alltoall];
    PAIRWISE = "pairwise", false, flat![
        Allgather: pairwise::allgather, ReduceScatter: pairwise::reduce_scatter, Alltoall: pairwise::alltoall,
        Alltoallv: pairwise::alltoall,
    ];
    HIERARCHICAL = "hierarchical", true, Builders::TwoLevel(two_level::hierarchical);
    LEADERS = "leaders", true, Builders::TwoLevel(two_level::leaders);
}

/// The collective whose plans this one uses.
pub fn planned_as(collective: Collective) -> Collective {
    match collective {
        Barrier => Allreduce,
        Allgatherv => Allgather,
        other => other,
    }
}

impl Algorithm {
    pub fn serves(&self, collective: Collective) -> bool {
        match self.builders {
            Builders::Flat(rows) => rows.iter().any(|row| row.0 == planned_as(collective)),
            Builders::TwoLevel(_) => two_level::COLLECTIVES.contains(&planned_as(collective)),
        }
    }

    /// Whether it treats all ranks alike, wherever they are. The others run a flat one between hosts.
    pub fn is_flat(&self) -> bool {
        matches!(self.builders, Builders::Flat(_))
    }

    /// `None` if the algorithm does not serve this collective.
    pub fn plan(&self, collective: Collective, me: Participant) -> Option<Plan> {
        let collective = planned_as(collective);
        match self.builders {
            _ if !self.serves(collective) => None,
            _ if me.size == 1 => Some(alone(collective)),
            Builders::Flat(rows) => rows.iter().find(|row| row.0 == collective).map(|row| row.1(me)),
            Builders::TwoLevel(build) => build(collective, me),
        }
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl std::fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

pub fn serving(collective: Collective) -> impl Iterator<Item = &'static Algorithm> {
    REGISTRY.iter().copied().filter(move |algorithm| algorithm.serves(collective))
}

/// A single rank copies, but still scales its input and mends its NaNs.
fn alone(collective: Collective) -> Plan {
    let mut plan = Plan::new(Shape::of(1));
    let form = if collective.reduces() { Form::Raw } else { Form::Final };
    plan.reduce(0, [Place::Input.holding(form)], Form::Final, [Place::Output]);
    plan
}
