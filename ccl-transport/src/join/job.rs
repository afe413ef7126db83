//! Puts a communicator together, for all of a job's ranks or some of them.

use super::membership::{Local, WideMembership};
use super::startup::{StartupDeadline, own_fault};
use super::{
    Member, connectivity, cores, cores::Cores, mixed::Mixed, network::Connection, rank_info::RankInfos,
};
use crate::control::{RankId, RemoteMembership};
use crate::shm::{DescriptorServer, HostMembership, Process, Segment, Shm};
use ccl_core::comm::{Comm, Parts};
use ccl_core::sync::Mutex;
use ccl_core::window::WindowTable;
use ccl_core::{ErrorExt, Result, Settings, Topology, error, flight_recorder::Lane, trace};
use ccl_core::{membership::Membership, topology::Locality, transport::Transport};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// The lanes before this one are those of [`Lane`].
const FIRST_FURTHER_CHANNEL: usize = 2;

/// Of all the ranks of a communicator. It keeps a rank's messages in flight under 16 MiB.
const MAX_CHANNELS_ON_A_HOST: usize = 48;

/// For the workers' sake. Each has its own staging buffers for the network, and over TCP its own connections.
const MAX_CHANNELS_BETWEEN_HOSTS: usize = 4;

/// Where a rank runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    /// The lowest rank that shares its memory.
    pub leader: usize,
    /// Its threads for large calls.
    pub workers: usize,
    pub locality: Locality,
}

/// What the ranks of one start-up know of each other. Communicators derived from the first share it.
pub struct Job {
    pub settings: Arc<Settings>,
    pub rank_infos: RankInfos,
    pub places: Vec<Place>,
    /// The processes of the ranks that share this one's memory.
    pub processes: BTreeMap<usize, Arc<Process>>,
    pub cores: Cores,
    /// `None` if all ranks share memory.
    pub network: Option<Connection>,
}

impl Job {
    /// Makes the communicator of `ranks`, among whom this one is `rank`. All of them call it, with the same `id`.
    pub fn build(
        self: &Arc<Self>,
        id: u64,
        ranks: Arc<[usize]>,
        rank: usize,
        deadline: &mut StartupDeadline,
        on_wait: &dyn Fn() -> Result<()>,
    ) -> Result<Member> {
        let topology = Arc::new(self.topology(&ranks));
        let lanes = FIRST_FURTHER_CHANNEL + self.channels(&ranks, &topology) - 1;
        let neighbour = |&other: &usize| match self.processes.get(&ranks[other]) {
            Some(process) => Ok((other, process.clone())),
            None => Err(error!(Startup, "ranks {rank} and {other} disagree on whether they share memory")
                .blaming(other)),
        };
        let neighbours: Vec<_> = topology.neighbours(rank).iter().map(neighbour).collect::<Result<_>>()?;
        let descriptor_server = |rank: usize| self.rank_infos.nearby[&rank].descriptor_server;
        let leader = descriptor_server(ranks[neighbours[0].0]);
        let dead = |other: usize| {
            let process = self.processes.get(&ranks[other]);
            process.filter(|process| process.is_dead()).map(|_| self.rank_infos.death(ranks[other], other))
        };
        let mut on_wait = |missing: &[usize]| {
            on_wait()?;
            missing.iter().copied().find_map(dead).map_or_else(|| deadline.check(missing), Err)
        };
        let segment = Segment::share(id, neighbours, rank, lanes, leader, &mut on_wait, &|error| {
            own_fault(rank, error)
        })?;

        let (job, job_ranks) = (self.clone(), ranks.clone());
        let host = HostMembership::new(segment.clone(), move |rank| job.rank_infos.identity(job_ranks[rank]));
        let eventcount = DescriptorServer::get()?.process.eventcount();
        let network = self.network.as_ref().filter(|_| !topology.is_one_host());
        let channels = lanes - FIRST_FURTHER_CHANNEL + 1;
        let endpoints = network.map(|it| it.endpoints(channels, &ranks, &self.settings)).transpose()?;
        let endpoints = endpoints.unwrap_or_default();
        let windows = Arc::<WindowTable>::default();
        let transport = |lane: usize| -> Box<dyn Transport> {
            let near = Shm::new(segment.clone(), lane, windows.clone());
            let channel = (lane + 1).saturating_sub(FIRST_FURTHER_CHANNEL);
            let shared = endpoints.get(channel).or(endpoints.first());
            // A send has one lane for all its windows, where a collective has a channel for each.
            let scale = network.filter(|_| lane == Lane::PointToPoint as usize).map_or(1, |it| it.windows);
            let far = shared.map(|(endpoint, peers)| {
                endpoint.transport(id.into(), lane as u32, rank, peers.clone()).with_windows(scale)
            });
            match far {
                None => Box::new(near),
                Some(far) if topology.neighbours(rank).len() == 1 => Box::new(far),
                Some(far) => {
                    Box::new(Mixed { near, far, topology: topology.clone(), host: topology.host_of(rank) })
                }
            }
        };
        let collectives = transport(Lane::Collectives as usize);
        let point_to_point = transport(Lane::PointToPoint as usize);
        let further_channels = (FIRST_FURTHER_CHANNEL..lanes).map(transport).collect();
        // These have no shared memory, so their lanes come after the segment's.
        let further_point_to_point = (1..channels)
            .filter_map(|channel| {
                let (endpoint, peers) = endpoints.get(channel)?;
                let lane = (lanes + channel) as u32;
                Some(Box::new(endpoint.transport(id.into(), lane, rank, peers.clone())) as Box<dyn Transport>)
            })
            .collect();
        let callers_only = network.is_some_and(|it| it.endpoint.limits().callers_only);
        let (membership, remote): (Arc<dyn Membership>, _) = match network {
            None => (Arc::new(host), None),
            Some(Connection { node, processes, .. }) => {
                let local = Arc::new(Local { host, rank });
                let remote = Arc::new(RemoteMembership::new(
                    node.clone(),
                    endpoints.into_iter().map(|(endpoint, _)| endpoint).collect(),
                    RankId { communicator: id.into(), rank },
                    topology.clone(),
                    ranks.iter().map(|&rank| processes[rank].0).collect(),
                    local.clone(),
                    connectivity::monitored(&topology, rank),
                ));
                (Arc::new(WideMembership { local, remote: remote.clone() }), Some(remote))
            }
        };
        let earlier = self.rank_infos.nearby.range(..ranks[rank]);
        let in_process =
            earlier.filter(|(_, info)| info.descriptor_server == descriptor_server(ranks[rank])).count();
        let comm = Comm::new(Parts {
            trace_context: trace::RankContext { in_process, transports: self.transports(&topology) },
            id,
            rank,
            topology,
            settings: self.settings.clone(),
            membership,
            eventcount,
            collectives,
            further_channels,
            point_to_point,
            further_point_to_point,
            windows,
            worker_pool: self.cores.worker_pool.clone().filter(|_| !callers_only),
            oversubscribed: self.cores.oversubscribed,
            callers_only,
        })?;
        let rounds = Mutex::new(Some(Default::default()));
        Ok(Member { comm, job: self.clone(), ranks, remote, newcomers: Vec::new(), is_split: false, rounds })
    }

    fn topology(&self, ranks: &[usize]) -> Topology {
        let mut topology = Topology::new(ranks.iter().map(|&rank| self.places[rank].leader))
            .with_localities(|rank| self.places[ranks[rank]].locality);
        if let Some(network) = self.network.as_ref().filter(|_| !topology.is_one_host()) {
            topology.network_message_bytes = network.endpoint.limits().message_bytes;
        }
        if topology.is_one_host() {
            // The job's other ranks on the host compete for its cores too.
            let leader = self.places[ranks[0]].leader;
            let on_host =
                self.rank_infos.nearby.iter().filter(|&(&rank, _)| self.places[rank].leader == leader);
            topology.shared_cores = cores::shared_among(&on_host.map(|(_, info)| info).collect::<Vec<_>>());
        }
        topology
    }

    /// One for each worker that every rank has, and enough to keep a long link busy, as far as memory allows.
    fn channels(&self, ranks: &[usize], topology: &Topology) -> usize {
        let mut channels = ranks.iter().map(|&rank| self.places[rank].workers).min().unwrap_or(1);
        if let Some(network) = self.network.as_ref().filter(|_| !topology.is_one_host()) {
            channels = channels.min(MAX_CHANNELS_BETWEEN_HOSTS).max(network.windows as usize);
        }
        channels.min(MAX_CHANNELS_ON_A_HOST / topology.ranks_per_host()[1]).max(1)
    }

    pub fn transports(&self, topology: &Topology) -> String {
        let hosts = topology.hosts();
        match self.network.as_ref().filter(|_| hosts.len() > 1).map(|it| it.endpoint.name()) {
            None => "shm".to_owned(),
            Some(network) if hosts.len() == topology.size() => network.to_owned(),
            Some(network) => format!("shm+{network}"),
        }
    }
}
