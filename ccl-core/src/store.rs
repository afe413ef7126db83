//! The meeting place that a user can supply.

use crate::Result;

/// A key-value store that all ranks reach, through which they find each other.
///
/// Each key is set once. Give every communicator a store, or a key prefix, of its own.
pub trait Store: Send + Sync {
    /// Makes `value` visible to all ranks under `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value under `key`, or `None` if there is none yet. It may also wait for the value, but then a
    /// rank that never comes is reported by the store and not by this library.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
}
