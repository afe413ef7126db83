//! Values that the holders of a unique id leave for each other at its root: oneCCL's key-value store.

use super::wire::{Reply, SessionId};
use ccl_core::error;
use std::collections::HashMap;

/// For all ids of one process, which keeps its notes until it ends.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// What an entry costs beyond its key and value, roughly.
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct UserKvs {
    values: HashMap<(SessionId, String), Vec<u8>>,
    bytes: usize,
}

impl UserKvs {
    pub fn answer(&mut self, session: SessionId, key: String, value: Option<Vec<u8>>) -> Reply {
        let entry = (session, key);
        let old = self.values.get(&entry);
        let Some(value) = value else { return Reply::Kvs(old.cloned().unwrap_or_default()) };
        let cost = |value: &Vec<u8>| ENTRY_BYTES + entry.1.len() + value.len();
        let bytes = self.bytes - old.map_or(0, cost) + cost(&value);
        if bytes > MAX_KEPT_BYTES {
            return Reply::Failed(error!(InvalidUsage, "the store is full: it holds {MAX_KEPT_BYTES} bytes"));
        }
        self.bytes = bytes;
        self.values.insert(entry, value);
        Reply::Kvs(Vec::new())
    }
}
