//! Pairs receives with messages, by source and tag, the oldest first.

use super::protocol::{Body, Header};
use crate::{Call, Error, ErrorExt, Result, transport::MAX_UNEXPECTED_BYTES};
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

    pub fn has_receive(&self, tag: u64, peer: usize) -> bool {
        [peer, Call::ANY_SOURCE].into_iter().any(|peer| self.oldest(tag, peer..=peer).is_some())
    }

    /// Among messages: the one that a receive from `peer` takes, and its source.
    fn take_message(&mut self, tag: u64, peer: usize) -> Option<(usize, T)> {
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

/// What each source may have beyond [`MAX_UNEXPECTED_BYTES`], so that one busy sender does not hold up the others.
const RESERVE_BYTES: usize = 64 << 10;

/// What a message costs beyond its data, roughly.
const ENTRY_BYTES: usize = 192;

/// Messages that came before their receives.
#[derive(Default)]
pub struct UnexpectedQueue {
    messages: MatchQueue<(Header, Body<Vec<u8>>)>,
    bytes: usize,
    bytes_by_source: BTreeMap<usize, usize>,
}

impl UnexpectedQueue {
    pub fn has_room(&self, source: usize, len: usize) -> bool {
        let cost = ENTRY_BYTES + len;
        self.bytes + cost <= MAX_UNEXPECTED_BYTES
            || self.bytes_by_source.get(&source).unwrap_or(&0) + cost <= RESERVE_BYTES
    }

    /// `age` rises with each insertion.
    pub fn insert(&mut self, source: usize, age: u64, header: Header, body: Body<&[u8]>) -> Result<()> {
        let kept = match body {
            Body::Eager(data) => {
                let mut copy = Vec::new();
                copy.try_reserve_exact(data.len())
                    .map_err(Error::system("keep a message until it is received"))?;
                copy.extend_from_slice(data);
                Body::Eager(copy)
            }
            Body::Rts(number) => Body::Rts(number),
        };
        self.bytes += cost(&kept);
        *self.bytes_by_source.entry(source).or_default() += cost(&kept);
        self.messages.insert(header.tag, source, age, (header, kept));
        Ok(())
    }

    /// The message that a receive from `peer` takes, after its source.
    pub fn take(&mut self, tag: u64, peer: usize) -> Option<(usize, Header, Body<Vec<u8>>)> {
        let (source, (header, body)) = self.messages.take_message(tag, peer)?;
        self.bytes -= cost(&body);
        *self.bytes_by_source.entry(source).or_default() -= cost(&body);
        Some((source, header, body))
    }
}

fn cost(body: &Body<Vec<u8>>) -> usize {
    match body {
        Body::Eager(data) => ENTRY_BYTES + data.len(),
        Body::Rts(_) => ENTRY_BYTES,
    }
}
