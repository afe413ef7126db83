//! How to reach a process, as the members of one job tell each other.

use crate::{net::NodeId, socket::JobKey};
use ccl_core::{Result, error};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// A listener serves all of a process's jobs, so it demands a secret of its own. That travels encrypted with the
/// job's key: to prove the one is to prove the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub node: NodeId,
    pub addresses: Vec<SocketAddr>,
    sealed_secret: [u8; 32],
    seal: [u8; 32],
}

impl Contact {
    pub(super) fn new(node: NodeId, addresses: Vec<SocketAddr>, secret: &JobKey, key: &JobKey) -> Self {
        Self {
            node,
            addresses,
            sealed_secret: key.mask(secret.0, &node.to_le_bytes()),
            seal: secret.derive(b"seal").0,
        }
    }

    /// The listener's secret.
    pub fn open(&self, key: &JobKey) -> Result<JobKey> {
        Some(JobKey(key.mask(self.sealed_secret, &self.node.to_le_bytes())))
            .filter(|secret| secret.derive(b"seal").0 == self.seal)
            .ok_or_else(|| {
                error!(Startup, "its job key differs; set CCL_JOB_KEY to the same secret on every rank")
            })
    }
}
