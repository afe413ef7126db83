//! The id by which ranks without a launcher find each other.

use crate::Result;
use ccl_transport::bootstrap;

/// Names a meeting place. One process makes it and gives its bytes to all ranks, by any means; it has to
/// stay alive until they have met. The id holds the job's key, so keep it out of logs.
#[derive(Clone, Debug)]
pub struct UniqueId(pub(crate) bootstrap::UniqueId);

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 128;

    /// An id for one communicator.
    pub fn new() -> Result<Self> {
        bootstrap::UniqueId::new().map(Self)
    }

    /// The id, to be sent to the ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0.to_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bootstrap::UniqueId::from_bytes(bytes).map(Self)
    }
}
