//! Warnings that every rank of a job would give alike, and that the user should read once.

use crate::sync::Mutex;
use crate::{fork::PerProcess, log, signature::mix};
use std::cell::RefCell;
use std::collections::HashSet;

/// A rank prints further ones at once, so that its start-up message stays short.
const MAX_HELD: usize = 64;

/// A hash of a warning's text, which is all that ranks exchange.
pub type Key = u64;

thread_local! {
    /// `Some` during this thread's start-up.
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

struct Held {
    /// Rank 0 prints at once, since the warning may explain why start-up hangs.
    is_first_rank: bool,
    keys: Vec<Key>,
    unprinted: Vec<(Key, String)>,
}

fn key(text: &str) -> Key {
    text.bytes().fold(0, |hash, byte| mix(hash, byte.into()))
}

/// Whether this process has not passed `text` here before.
pub fn is_new(text: &str) -> bool {
    static SEEN: PerProcess<Mutex<HashSet<Key>>> = PerProcess::new();
    SEEN.get().lock().insert(key(text))
}

/// Warns once in this process, and during a [`JobWarnings`] once in the whole job.
pub fn warn_once(text: String) {
    if !is_new(&text) {
        return;
    }
    let hold = |held: &mut Option<Held>| {
        let Some(held) = held.as_mut().filter(|held| held.keys.len() < MAX_HELD) else { return false };
        held.keys.push(key(&text));
        if !held.is_first_rank {
            held.unprinted.push((key(&text), text.clone()));
        }
        !held.is_first_rank
    };
    if !HELD.try_with(|held| hold(&mut held.borrow_mut())).unwrap_or(false) {
        log!(Warn, "{text}");
    }
}

/// Holds this thread's warnings back while it joins a job. Dropping it prints those that no lower rank has.
pub struct JobWarnings {
    rank: usize,
    of_lower_ranks: HashSet<Key>,
}

impl JobWarnings {
    pub fn hold(rank: usize) -> Self {
        HELD.set(Some(Held { is_first_rank: rank == 0, keys: Vec::new(), unprinted: Vec::new() }));
        Self { rank, of_lower_ranks: HashSet::new() }
    }

    /// What to tell the other ranks.
    pub fn keys(&self) -> Vec<Key> {
        HELD.with_borrow(|held| held.as_ref().map(|held| held.keys.clone()).unwrap_or_default())
    }

    /// Takes the ranks' different [`keys`](Self::keys), each with the lowest rank that has them.
    pub fn print<'a>(mut self, keys: impl Iterator<Item = (usize, &'a [Key])>) {
        let lower = keys.filter(|&(rank, _)| rank < self.rank);
        self.of_lower_ranks = lower.flat_map(|(_, keys)| keys).copied().collect();
    }
}

impl Drop for JobWarnings {
    fn drop(&mut self) {
        for (key, text) in HELD.take().into_iter().flat_map(|held| held.unprinted) {
            if !self.of_lower_ranks.contains(&key) {
                log!(Warn, "rank {}: {text}", self.rank);
            }
        }
    }
}
