//! Puts a communicator together, for all of a job's ranks or some of them.

use super::meeting::{Patience, own_fault};
use super::membership::{Local, WideMembership};
use super::{Member, connectivity, cores::Cores, mixed::Mixed, network::Connection, rank_info::RankInfo};
use crate::control::{RankId, RemoteMembership};
use crate::shm::{self, DescriptorServer, HostMembership, Process, Segment, Shm};
use ccl_core::comm::{Comm, Parts};
use ccl_core::{ErrorExt, Result, Settings, Topology, error, flight_recorder::Lane, trace};
use ccl_core::{membership::Membership, transport::Transport};
use std::sync::{Arc, atomic::AtomicBool};

/// What the ranks of one meeting know of each other. Communicators derived from the first share it.
pub struct Job {
    pub settings: Arc<Settings>,
    pub rank_infos: Vec<RankInfo>,
    /// For each rank, the lowest that shares its memory.
    pub leaders: Vec<usize>,
    /// The processes of the ranks that share this one's memory.
    pub processes: Vec<Option<Arc<Process>>>,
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
        patience: &mut Patience,
        watch: &dyn Fn() -> Result<()>,
    ) -> Result<Member> {
        let mut topology = Topology::new(ranks.iter().map(|&rank| self.leaders[rank]), shm::message_bytes);
        topology.oversubscribed = topology.is_one_host() && self.cores.take_turns;
        let topology = Arc::new(topology);
        let neighbour = |&other: &usize| match &self.processes[ranks[other]] {
            Some(process) => Ok((other, process.clone())),
            None => Err(error!(Startup, "ranks {rank} and {other} disagree on whether they share memory")
                .blaming(other)),
        };
        let neighbours: Vec<_> = topology.neighbours(rank).iter().map(neighbour).collect::<Result<_>>()?;
        let leader = self.rank_infos[ranks[neighbours[0].0]].descriptor_server;
        let dead = |other: usize| {
            let process = self.processes[ranks[other]].as_ref();
            process.filter(|process| process.is_dead()).map(|_| self.rank_infos[ranks[other]].death(other))
        };
        let mut watch = |missing: &[usize]| {
            watch()?;
            missing.iter().copied().find_map(dead).map_or_else(|| patience.check(missing), Err)
        };
        let segment =
            Segment::share(id, neighbours, rank, leader, &mut watch, &|error| own_fault(rank, error))?;

        let (job, job_ranks) = (self.clone(), ranks.clone());
        let host = HostMembership::new(segment.clone(), move |rank| {
            job.rank_infos[job_ranks[rank]].identity.clone()
        });
        let eventcount = DescriptorServer::get()?.process.eventcount();
        let network = self.network.as_ref().filter(|_| !topology.is_one_host());
        let (nodes, peers): (Vec<_>, Vec<_>) =
            network.iter().flat_map(|it| ranks.iter().map(|&rank| it.processes[rank])).unzip();
        let peers = Arc::from(peers);
        let transport = |lane| -> Box<dyn Transport> {
            let near = Shm::new(segment.clone(), lane);
            match network.map(|it| it.endpoint.transport(id.into(), lane as u32, rank, Arc::clone(&peers))) {
                None => Box::new(near),
                Some(far) if topology.neighbours(rank).len() == 1 => Box::new(far),
                Some(far) => {
                    Box::new(Mixed { near, far, topology: topology.clone(), host: topology.host_of(rank) })
                }
            }
        };
        let (collectives, point_to_point) = (transport(Lane::Collectives), transport(Lane::PointToPoint));
        let (membership, remote): (Arc<dyn Membership>, _) = match network {
            None => (Arc::new(host), None),
            Some(Connection { node, endpoint, .. }) => {
                let local = Arc::new(Local { host, rank });
                let remote = Arc::new(RemoteMembership::new(
                    node.clone(),
                    endpoint.clone(),
                    RankId { communicator: id.into(), rank },
                    nodes.into(),
                    local.clone(),
                    connectivity::monitored(&topology, rank),
                ));
                (Arc::new(WideMembership { local, remote: remote.clone() }), Some(remote))
            }
        };
        let is_own = |rank_info: &&RankInfo| {
            rank_info.descriptor_server == self.rank_infos[ranks[rank]].descriptor_server
        };
        let in_process = self.rank_infos[..ranks[rank]].iter().filter(is_own).count();
        let comm = Comm::new(Parts {
            seat: trace::Seat { in_process, transports: self.transports(&topology) },
            id,
            rank,
            topology,
            settings: self.settings.clone(),
            membership,
            eventcount,
            collectives,
            point_to_point,
            worker_pool: self.cores.worker_pool.clone(),
            oversubscribed: self.cores.oversubscribed,
            callers_only: network.is_some_and(|it| it.endpoint.limits().callers_only),
        })?;
        Ok(Member { comm, job: self.clone(), ranks, remote, has_shrunk: AtomicBool::new(false) })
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
