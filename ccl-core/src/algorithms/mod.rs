//! The algorithms, a file each, and the registry that selection, settings and tests go through.

mod binomial;
mod bruck;
mod cube;
mod double_tree;
mod one_shot;
mod pairwise;
mod rabenseifner;
mod recursive_doubling;
mod ring;
mod tree;
mod two_shot;

use crate::Collective::{self, *};
use crate::Topology;
use crate::plan::{Form, Place, Plan, Shape};

/// Whose plan is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Seat<'a> {
    pub rank: usize,
    /// At least 2.
    pub size: usize,
    pub root: usize,
    pub topology: &'a Topology,
}

impl<'a> Seat<'a> {
    pub fn new(topology: &'a Topology, rank: usize, root: usize) -> Self {
        Self { rank, size: topology.size(), root, topology }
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

type Build = fn(Seat) -> Plan;

pub struct Algorithm {
    pub name: &'static str,
    /// Whether it folds the ranks left to right, as the arithmetic promises on one host need.
    pub in_rank_order: bool,
    builders: &'static [(Collective, Build)],
}

macro_rules! algorithms {
    ($($constant:ident = $name:literal, $in_rank_order:literal, [$($collective:ident: $build:expr),+ $(,)?];)*) => {
        $(pub static $constant: Algorithm =
            Algorithm { name: $name, in_rank_order: $in_rank_order, builders: &[$(($collective, $build)),+] };)*

        pub static REGISTRY: &[&Algorithm] = &[$(&$constant),*];
    };
}

algorithms! {
    ONE_SHOT = "one_shot", true, [
        Allreduce: one_shot::allreduce, Reduce: one_shot::reduce, Broadcast: one_shot::broadcast,
        Allgather: one_shot::allgather, ReduceScatter: one_shot::reduce_scatter, Alltoall: one_shot::alltoall,
        Alltoallv: one_shot::alltoall, Gather: one_shot::gather, Scatter: one_shot::scatter,
    ];
    TWO_SHOT = "two_shot", true, [Allreduce: two_shot::allreduce, Reduce: two_shot::reduce, Broadcast: two_shot::broadcast];
    STAR = "star", true, [Allreduce: one_shot::star_allreduce];
    RING = "ring", false, [
        Allreduce: ring::allreduce, Reduce: ring::reduce, Broadcast: ring::broadcast, Allgather: ring::allgather,
        ReduceScatter: ring::reduce_scatter,
    ];
    BINOMIAL = "binomial", false, [
        Allreduce: binomial::allreduce, Reduce: binomial::reduce, Broadcast: binomial::broadcast,
        Gather: binomial::gather, Scatter: binomial::scatter,
    ];
    DOUBLE_TREE = "double_tree", false, [
        Allreduce: double_tree::allreduce, Reduce: double_tree::reduce, Broadcast: double_tree::broadcast,
    ];
    RECURSIVE_DOUBLING = "recursive_doubling", false, [
        Allreduce: recursive_doubling::allreduce, Allgather: recursive_doubling::allgather,
    ];
    RABENSEIFNER = "rabenseifner", false, [
        Allreduce: rabenseifner::allreduce, Reduce: rabenseifner::reduce, ReduceScatter: rabenseifner::reduce_scatter,
    ];
    BRUCK = "bruck", false, [Allgather: bruck::allgather, Alltoall: bruck::alltoall];
    PAIRWISE = "pairwise", false, [
        Allgather: pairwise::allgather, ReduceScatter: pairwise::reduce_scatter, Alltoall: pairwise::alltoall,
        Alltoallv: pairwise::alltoall,
    ];
}

impl Algorithm {
    fn builder(&self, collective: Collective) -> Option<Build> {
        let planned_as = match collective {
            Barrier => Allreduce,
            Allgatherv => Allgather,
            other => other,
        };
        self.builders.iter().find(|row| row.0 == planned_as).map(|row| row.1)
    }

    pub fn serves(&self, collective: Collective) -> bool {
        self.builder(collective).is_some()
    }

    /// `None` if the algorithm does not serve this collective.
    pub fn plan(&self, collective: Collective, seat: Seat) -> Option<Plan> {
        let build = self.builder(collective)?;
        Some(if seat.size == 1 { alone(collective) } else { build(seat) })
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
    let form = if collective.reduces() || collective == Barrier { Form::Raw } else { Form::Final };
    plan.fold(0, [Place::Input.holding(form)], Form::Final, [Place::Output]);
    plan
}
