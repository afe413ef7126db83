//! Pairs receives with messages, by source and tag, the oldest first.

use crate::Call;
use std::collections::BTreeMap;

/// Things that wait for their counterpart, each under a tag and a peer.
pub struct MatchQueue<T>(BTreeMap<(u64, usize, u64), T>);

impl<T> Default for MatchQueue<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> MatchQueue<T> {
    /// `age` rises with each insertion.
    pub fn insert(&mut self, tag: u64, peer: usize, age: u64, item: T) {
        self.0.insert((tag, peer, age), item);
    }

    fn oldest(&self, tag: u64, peers: std::ops::RangeInclusive<usize>) -> Option<(u64, usize, u64)> {
        self.0.range((tag, *peers.start(), 0)..=(tag, *peers.end(), u64::MAX)).next().map(|(key, _)| *key)
    }

    /// Among receives: the one that a message from `peer` belongs to.
    pub fn take_receive(&mut self, tag: u64, peer: usize) -> Option<T> {
        let candidates =
            [peer, Call::ANY_SOURCE].into_iter().filter_map(|peer| self.oldest(tag, peer..=peer));
        let key = candidates.min_by_key(|&(_, _, age)| age)?;
        self.0.remove(&key)
    }

    /// Among messages: the one that a receive from `peer` takes, and its source.
    pub fn take_message(&mut self, tag: u64, peer: usize) -> Option<(usize, T)> {
        let first_from = |lowest: usize| self.oldest(tag, lowest..=usize::MAX);
        let key = match peer {
            // Each source's oldest is looked at, so that a busy low rank cannot starve the others.
            Call::ANY_SOURCE => {
                std::iter::successors(first_from(0), |key| first_from(key.1 + 1)).min_by_key(|key| key.2)
            }
            _ => self.oldest(tag, peer..=peer),
        }?;
        Some((key.1, self.0.remove(&key)?))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }
}
