//! What an exchange gives: every rank's bytes, in one block that is passed on as it is and read on demand.
//!
//! A value that several ranks gave is stored once. So what all ranks agree on takes a few bytes, and what they share
//! with their host grows with the number of hosts.

use crate::shm::{Mapping, memory_file};
use ccl_core::{Error, ErrorExt, Result, error};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::{collections::HashMap, fmt, ops::Range, os::fd::OwnedFd, sync::Arc};

const WORD: usize = size_of::<u32>();
/// The words that give the number of runs and of values.
const COUNTS: usize = 2;

enum Storage {
    Heap(Vec<u8>),
    /// The one copy on this host, and its length.
    Shared(Mapping, usize),
}

/// The counts; for each run of ranks with one value, its end and that value's index; the end of each value; and then
/// the values, in the order of their first ranks. Numbers are little-endian.
#[derive(Clone)]
pub struct Table(Arc<Storage>);

impl Table {
    /// All `values` together are shorter than 4 GiB, or no frame would hold them.
    pub(super) fn new(values: &[Vec<u8>]) -> Self {
        let mut indices = HashMap::new();
        let (mut runs, mut ends, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        let mut ranks = 0;
        for run in values.chunk_by(PartialEq::eq) {
            let index = *indices.entry(&run[0]).or_insert_with(|| {
                bytes.extend_from_slice(&run[0]);
                ends.push(bytes.len());
                ends.len() - 1
            });
            ranks += run.len();
            runs.extend([ranks, index]);
        }
        let words = [runs.len() / 2, ends.len()].into_iter().chain(runs).chain(ends);
        let block = words.flat_map(|word| (word as u32).to_le_bytes()).chain(bytes).collect();
        Self(Arc::new(Storage::Heap(block)))
    }

    /// A copy in shared memory, for [`map`](Self::map).
    pub(super) fn to_file(&self) -> Result<OwnedFd> {
        let bytes = self.bytes();
        let file = memory_file(bytes.len())?;
        let mapping = Mapping::new(&file, bytes.len())?;
        mapping.reserve(0..bytes.len())?;
        // SAFETY: the mapping is as long, and nobody else has the file yet.
        unsafe { mapping.at(0).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(file)
    }

    pub(super) fn map(file: &OwnedFd) -> Result<Self> {
        let len = rustix::fs::fstat(file).map_err(Error::system("examine shared memory"))?.st_size as usize;
        let storage = Storage::Shared(Mapping::new(file, len)?, len);
        Self::checked(storage).ok_or_else(|| error!(Startup, "the table of ranks is damaged"))
    }

    /// `None` unless the runs follow each other and name values that exist.
    fn checked(storage: Storage) -> Option<Self> {
        let table = Self(Arc::new(storage));
        let values = table.distinct();
        let has_all_words = table.bytes().len() >= (COUNTS + 2 * table.word(0) + values) * WORD;
        let is_sound =
            has_all_words && table.runs().all(|(ranks, index)| !ranks.is_empty() && index < values);
        is_sound.then_some(table)
    }

    fn bytes(&self) -> &[u8] {
        match &*self.0 {
            Storage::Heap(bytes) => bytes,
            // SAFETY: the mapping is as long, and the file was written before it was handed out.
            Storage::Shared(mapping, len) => unsafe {
                std::slice::from_raw_parts(mapping.at(0).as_ptr(), *len)
            },
        }
    }

    fn word(&self, index: usize) -> usize {
        let word = self.bytes().get(index * WORD..).and_then(<[u8]>::first_chunk);
        word.map_or(0, |&word| u32::from_le_bytes(word) as usize)
    }

    fn run_end(&self, run: usize) -> usize {
        self.word(COUNTS + 2 * run)
    }

    pub fn ranks(&self) -> usize {
        self.word(0).checked_sub(1).map_or(0, |last| self.run_end(last))
    }

    /// How many different values there are.
    pub fn distinct(&self) -> usize {
        self.word(1)
    }

    /// The runs of ranks that gave the same, in order, each with the index of its value.
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        (0..self.word(0)).map(|run| {
            let start = run.checked_sub(1).map_or(0, |previous| self.run_end(previous));
            (start..self.run_end(run), self.word(COUNTS + 2 * run + 1))
        })
    }

    /// The index of the value of `rank`, which is below the rank count.
    pub fn index_of(&self, rank: usize) -> usize {
        let mut runs = 0..self.word(0).saturating_sub(1);
        while !runs.is_empty() {
            let middle = runs.start.midpoint(runs.end);
            if self.run_end(middle) <= rank { runs.start = middle + 1 } else { runs.end = middle }
        }
        self.word(COUNTS + 2 * runs.start + 1)
    }

    /// The value with this index. It is empty if the table is damaged.
    pub fn value(&self, index: usize) -> &[u8] {
        let ends = COUNTS + 2 * self.word(0);
        let start = index.checked_sub(1).map_or(0, |previous| self.word(ends + previous));
        let values = &self.bytes()[(ends + self.distinct()) * WORD..];
        values.get(start..self.word(ends + index)).unwrap_or_default()
    }

    /// The bytes of `rank`.
    pub fn get(&self, rank: usize) -> &[u8] {
        self.value(self.index_of(rank))
    }

    /// Each rank's bytes.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.runs().flat_map(|(ranks, index)| std::iter::repeat_n(self.value(index), ranks.len()))
    }
}

impl Default for Table {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_map().entries(self.runs().map(|(ranks, index)| (ranks, self.value(index)))).finish()
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.bytes())
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        Self::checked(Storage::Heap(bytes.into())).ok_or_else(|| de::Error::custom("a damaged table"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    #[test]
    fn equal_values_are_stored_once() {
        assert!(Table::new(&vec![vec![7; 100]; 10_000]).bytes().len() <= 120);
        let by_host: Vec<_> = (0..10_000).map(|rank| vec![(rank / 100) as u8; 100]).collect();
        assert!(Table::new(&by_host).bytes().len() <= 100 * 120);
    }

    #[test]
    fn every_rank_gets_its_value_and_damage_is_refused_or_harmless() {
        let mut random = SmallRng::seed_from_u64(1);
        for size in (1..20).cycle().take(2000) {
            let value = |_| vec![random.random_range(0..2); random.random_range(0..3)];
            let values: Vec<Vec<u8>> = (0..size).map(value).collect();
            let table = Table::map(&Table::new(&values).to_file().unwrap()).unwrap();
            assert!(table.ranks() == size && table.iter().eq(&values));
            assert!((0..size).all(|rank| table.get(rank) == values[rank]));

            let mut bytes = table.bytes().to_vec();
            let place = random.random_range(0..bytes.len());
            bytes[place] = random.random();
            if let Some(damaged) = Table::checked(Storage::Heap(bytes)).filter(|it| it.ranks() == size) {
                assert!(damaged.iter().eq((0..size).map(|rank| damaged.get(rank))));
            }
        }
    }
}
