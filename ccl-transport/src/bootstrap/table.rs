//! What an exchange gives: every rank's bytes, in one block that is passed on as it is and read on demand.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::sync::Arc;

const WORD: usize = size_of::<u32>();

/// The rank count, the end of each rank's value, and then the values. Numbers are little-endian.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table(Arc<[u8]>);

impl Table {
    /// All `values` together are shorter than 4 GiB, or no frame would hold them.
    pub(super) fn new(values: &[Vec<u8>]) -> Self {
        let mut bytes = (values.len() as u32).to_le_bytes().to_vec();
        let mut end = 0;
        for value in values {
            end += value.len();
            bytes.extend((end as u32).to_le_bytes());
        }
        values.iter().for_each(|value| bytes.extend_from_slice(value));
        Self(bytes.into())
    }

    fn word(&self, index: usize) -> Option<usize> {
        Some(u32::from_le_bytes(*self.0.get(index * WORD..)?.first_chunk()?) as usize)
    }

    pub fn ranks(&self) -> usize {
        self.word(0).unwrap_or(0)
    }

    /// The bytes of `rank`. There are none if the table is damaged.
    pub fn get(&self, rank: usize) -> &[u8] {
        let find = || {
            let start = if rank == 0 { 0 } else { self.word(rank)? };
            let values = self.0.get((1 + self.ranks()) * WORD..)?;
            values.get(start..self.word(rank + 1)?)
        };
        find().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.ranks()).map(|rank| self.get(rank))
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}
