//! What each rank tells the others at start-up, and what they must agree on.

use super::{locality, shared::Shared, startup::Startup};
use crate::shm::{DescriptorServer, DescriptorServerAddress};
use crate::socket::random;
use ccl_core::topology::Locality;
use ccl_core::{Error, ErrorExt, Result, Settings, error, membership::Identity, settings};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What the ranks of a host usually have in common.
#[derive(Debug, Serialize, Deserialize)]
pub struct Environment {
    pub host: String,
    /// The running kernel, which containers on one machine share. Empty without /proc.
    boot: String,
    /// Descriptor servers are reachable only within one of these.
    network_namespace: String,
    user: u32,
    settings: BTreeMap<String, settings::Shared>,
    pub is_traced: bool,
    /// The communicator that the rank grows or repairs.
    pub origin: Option<u64>,
    /// Rank 0 draws the new communicator's id.
    id: Option<u64>,
}

/// What is a rank's own. Those of other machines are read only to name a rank in a message, and in a repair.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub descriptor_server: DescriptorServerAddress,
    /// The CPUs that the rank may run on, as a bit mask.
    pub cpus: Vec<u64>,
    /// Its rank in the communicator that it grows or repairs.
    old_rank: Option<usize>,
}

/// The communicator that a member comes from, and its rank there.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub communicator: u64,
    pub rank: usize,
}

/// What one rank knows of all.
pub struct RankInfos {
    /// Of the job's first communicator.
    pub id: u64,
    pub environments: Shared<Environment>,
    all: Shared<(), RankInfo>,
    /// The ranks that may be on this machine, this one included.
    pub nearby: BTreeMap<usize, RankInfo>,
    /// This rank's.
    pub locality: Locality,
}

impl RankInfos {
    /// All ranks call this, and get the same error if their settings differ.
    pub fn share(startup: &mut Startup, settings: &Settings, origin: Option<Origin>) -> Result<Self> {
        let rank = startup.rendezvous.rank();
        let descriptor_server = DescriptorServer::get().map(|server| server.address);
        let environment = descriptor_server.clone().and_then(|_| Environment::new(rank, settings, origin));
        let environments = startup.share(environment)?;
        check_agreement(&environments)?;

        let cpus = allowed_cpus();
        let old_rank = origin.map(|origin| origin.rank);
        let mine = RankInfo { descriptor_server: descriptor_server?, cpus: as_mask(&cpus), old_rank };
        let all = startup.share_with_detail(Ok(((), mine)))?;
        let own = &environments[rank];
        let nearby = environments.runs().filter(|(_, theirs)| own.may_share_machine(theirs));
        let nearby = nearby.flat_map(|(ranks, _)| ranks).map(|other| Ok((other, all.detail(other)?)));
        Ok(Self {
            id: environments[0].id.unwrap_or_default(),
            nearby: nearby.collect::<Result<_>>()?,
            locality: locality::of(&cpus, "/sys/devices/system".as_ref()),
            environments,
            all,
        })
    }

    pub fn ranks(&self) -> usize {
        self.environments.ranks()
    }

    pub fn identity(&self, rank: usize) -> Identity {
        let pid = self.all.detail(rank).map_or(0, |info| info.descriptor_server.pid);
        Identity { host: self.environments[rank].host.clone(), pid }
    }

    /// The place of `rank` among the ranks that have its host's name.
    pub fn local_rank(&self, rank: usize) -> usize {
        let host = &self.environments[rank].host;
        let on_host = self.environments.runs().filter(|(_, theirs)| theirs.host == *host);
        on_host.map(|(ranks, _)| ranks.end.min(rank).saturating_sub(ranks.start)).sum()
    }

    /// The old ranks of those that grow or repair a communicator, in the order of their new ones.
    pub fn old_ranks(&self) -> Vec<usize> {
        (0..self.ranks()).filter_map(|rank| self.all.detail(rank).ok()?.old_rank).collect()
    }

    /// The error for the process of `rank` having ended, where a communicator calls it `named`.
    pub fn death(&self, rank: usize, named: usize) -> Error {
        error!(RankLost, "start-up: rank {named} ({}) has died or exited", self.identity(rank)).blaming(named)
    }
}

impl Environment {
    fn new(rank: usize, settings: &Settings, origin: Option<Origin>) -> Result<Self> {
        let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        Ok(Self {
            host: Identity::own().host,
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network_namespace: namespace.to_string_lossy().into_owned(),
            user: rustix::process::geteuid().as_raw(),
            settings: settings.shared(),
            is_traced: settings.trace.is_some(),
            origin: origin.map(|origin| origin.communicator),
            id: (rank == 0).then(random).transpose()?.map(u64::from_ne_bytes),
        })
    }

    fn may_share_machine(&self, other: &Self) -> bool {
        self.boot.is_empty() || other.boot.is_empty() || self.boot == other.boot
    }

    /// Whether a rank there competes with this one for the CPUs.
    pub fn shares_machine(&self, other: &Self) -> bool {
        self.boot == other.boot && (!self.boot.is_empty() || self.host == other.host)
    }

    /// Whether trying to share memory with a rank there can succeed.
    pub fn may_neighbour(&self, other: &Self) -> bool {
        let unknown = self.boot.is_empty() || other.boot.is_empty();
        unknown || (&self.boot, &self.network_namespace) == (&other.boot, &other.network_namespace)
    }

    /// Whether a rank there can only be out of reach because it has died.
    pub fn must_neighbour(&self, other: &Self) -> bool {
        let alike = self.boot == other.boot && self.host == other.host;
        !self.boot.is_empty() && alike && self.may_neighbour(other) && self.user == other.user
    }
}

/// Gives every rank the same error if any differs from rank 0.
fn check_agreement(environments: &Shared<Environment>) -> Result<()> {
    let first = &environments[0];
    for (rank, environment) in environments.distinct() {
        for name in first.settings.keys().chain(environment.settings.keys()) {
            let [ours, theirs] = [first, environment].map(|environment| environment.settings.get(name));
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
