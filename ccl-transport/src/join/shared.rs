//! What all ranks have told each other in one exchange of start-up.

use crate::bootstrap::Table;
use ccl_core::{ErrorExt, Result, error};
use serde::de::DeserializeOwned;
use std::{marker::PhantomData, ops::Index, ops::Range};

/// Each rank's `T`, which is decoded at once, and its `Detail`, which stays in the host's table until it is asked
/// for. Ranks that gave the same share one value, so the work grows with the number of different ones.
pub struct Shared<T, Detail = ()> {
    table: Table,
    values: Vec<T>,
    detail: PhantomData<fn() -> Detail>,
}

impl<T: DeserializeOwned, Detail: DeserializeOwned> Shared<T, Detail> {
    /// Each of the table's values is a `Result<(T, Detail)>`. This gives the error of the lowest rank that has one.
    pub fn new(table: Table) -> Result<Self> {
        // Decoding stops after the `T`.
        let values = (0..table.distinct()).map(|index| decode(&table, index)).collect::<Result<_>>()?;
        Ok(Self { table, values, detail: PhantomData })
    }

    pub fn detail(&self, rank: usize) -> Result<Detail> {
        decode::<(T, Detail)>(&self.table, self.table.index_of(rank)).map(|(_, detail)| detail)
    }
}

fn decode<T: DeserializeOwned>(table: &Table, index: usize) -> Result<T> {
    postcard::from_bytes::<Result<T>>(table.value(index)).unwrap_or_else(|_| {
        let rank = table.runs().find(|run| run.1 == index).map_or(0, |(ranks, _)| ranks.start);
        Err(error!(Startup, "rank {rank} sent a start-up message that cannot be read").blaming(rank))
    })
}

impl<T, Detail> Shared<T, Detail> {
    pub fn ranks(&self) -> usize {
        self.table.ranks()
    }

    pub fn get(&self, rank: usize) -> Option<&T> {
        (rank < self.ranks()).then(|| &self[rank])
    }

    /// The runs of ranks that gave the same, in order.
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, &T)> {
        self.table.runs().map(|(ranks, index)| (ranks, &self.values[index]))
    }

    /// Each different value, with the lowest rank that gave it, in the order of those.
    pub fn distinct(&self) -> impl Iterator<Item = (usize, &T)> {
        let mut seen = 0;
        self.table.runs().filter_map(move |(ranks, index)| {
            let is_new = index >= seen;
            seen = seen.max(index + 1);
            is_new.then(|| (ranks.start, &self.values[index]))
        })
    }

    /// Each rank's value.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.runs().flat_map(|(ranks, value)| std::iter::repeat_n(value, ranks.len()))
    }

    /// Something for each rank. `make` gets the first rank and the value of each run.
    pub fn expand<U: Clone>(&self, mut make: impl FnMut(usize, &T) -> Result<U>) -> Result<Vec<U>> {
        let mut all = Vec::with_capacity(self.ranks());
        for (ranks, value) in self.runs() {
            all.resize(ranks.end, make(ranks.start, value)?);
        }
        Ok(all)
    }
}

impl<T, Detail> Index<usize> for Shared<T, Detail> {
    type Output = T;

    fn index(&self, rank: usize) -> &T {
        &self.values[self.table.index_of(rank)]
    }
}
