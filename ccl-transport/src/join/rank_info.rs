//! What each rank tells the others at start-up, and what they must agree on.

use super::locality;
use crate::shm::{DescriptorServer, DescriptorServerAddress};
use crate::socket::random;
use ccl_core::topology::Locality;
use ccl_core::{Error, ErrorExt, Result, Settings, error, membership::Identity, settings::Shared};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub identity: Identity,
    pub descriptor_server: DescriptorServerAddress,
    /// The running kernel, which containers on one machine share. Empty without /proc.
    pub boot: String,
    /// Descriptor servers are reachable only within one of these.
    pub network_namespace: String,
    /// The CPUs that the rank may run on, as a bit mask.
    pub cpus: Vec<u64>,
    pub locality: Locality,
    user: u32,
    settings: BTreeMap<String, Shared>,
    /// Random; rank 0's becomes the communicator's id.
    pub nonce: u64,
    pub is_traced: bool,
    /// For a member that grows or repairs its communicator.
    pub origin: Option<Origin>,
}

/// The communicator that a member comes from, and its rank there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub communicator: u64,
    pub rank: usize,
}

impl RankInfo {
    pub fn new(settings: &Settings, origin: Option<Origin>) -> Result<Self> {
        let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        let cpus = allowed_cpus();
        Ok(Self {
            identity: Identity::own(),
            descriptor_server: DescriptorServer::get()?.address,
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network_namespace: namespace.to_string_lossy().into_owned(),
            cpus: as_mask(&cpus),
            locality: locality::of(&cpus, "/sys/devices/system".as_ref()),
            user: rustix::process::geteuid().as_raw(),
            settings: settings.shared(),
            nonce: u64::from_ne_bytes(random()?),
            is_traced: settings.trace.is_some(),
            origin,
        })
    }

    /// The error for this rank info's process having ended, where it is `rank`.
    pub fn death(&self, rank: usize) -> Error {
        error!(RankLost, "start-up: rank {rank} ({}) has died or exited", self.identity).blaming(rank)
    }

    /// Whether trying to share memory with that rank can succeed.
    pub fn may_neighbour(&self, other: &Self) -> bool {
        let unknown = self.boot.is_empty() || other.boot.is_empty();
        unknown || (&self.boot, &self.network_namespace) == (&other.boot, &other.network_namespace)
    }

    /// Whether that rank can only be out of reach because it has died.
    pub fn must_neighbour(&self, other: &Self) -> bool {
        let alike = self.boot == other.boot && self.identity.host == other.identity.host;
        !self.boot.is_empty() && alike && self.may_neighbour(other) && self.user == other.user
    }
}

/// Gives every rank the same error if any differs from rank 0.
pub fn check_agreement(rank_infos: &[RankInfo]) -> Result<()> {
    let Some(first) = rank_infos.first() else { return Ok(()) };
    for (rank, rank_info) in rank_infos.iter().enumerate() {
        for name in first.settings.keys().chain(rank_info.settings.keys()) {
            let [ours, theirs] = [first, rank_info].map(|rank_info| rank_info.settings.get(name));
            if ours.map(|it| &it.meaning) != theirs.map(|it| &it.meaning) {
                let [ours, theirs] = [ours, theirs].map(|it| it.map_or("its default", |it| &it.text));
                let error = error!(Mismatch, "{name} is {ours} on rank 0 but {theirs} on rank {rank}");
                return Err(error.blaming(rank));
            }
        }
    }
    Ok(())
}

/// The CPUs that the calling thread may run on. There are none if the kernel does not say, as on a host with more
/// CPUs than a [`CpuSet`] holds: the rank then has no workers by default.
fn allowed_cpus() -> Vec<usize> {
    let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

fn as_mask(cpus: &[usize]) -> Vec<u64> {
    let mut mask = vec![0; cpus.last().map_or(0, |last| last / 64 + 1)];
    cpus.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
    mask
}
