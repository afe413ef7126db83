//! Making a communicator: ranks meet, find out who shares memory, and set up their transports.

mod card;
mod cores;
mod derive;
mod meeting;
mod mixed;
mod network;
mod roster;

pub use derive::Shrunk;

use crate::bootstrap::Rendezvous;
use crate::control;
use crate::shm::{self, Block, HostRoster, Keeper, Process, Shm};
use card::Card;
use ccl_core::comm::{Comm, Parts};
use ccl_core::{Error, Result, Settings, Topology, error, journal::Lane, log, trace};
use ccl_core::{roster::Roster, transport::Transport};
use cores::Cores;
use meeting::{Meeting, Patience, own_fault};
use mixed::Mixed;
use network::Connection;
use roster::{Local, WideRoster};
use std::sync::{Arc, atomic::AtomicBool};

/// What the ranks of one meeting know of each other. Communicators derived from the first share it.
struct Job {
    settings: Arc<Settings>,
    cards: Vec<Card>,
    /// For each rank, the lowest that shares its memory.
    leaders: Vec<usize>,
    /// The processes of the ranks that share this one's memory.
    processes: Vec<Option<Arc<Process>>>,
    cores: Cores,
    /// `None` if all ranks share memory.
    network: Option<Connection>,
}

/// A communicator, with what it takes to make more from it. Dropping it leaves the communicator.
pub struct Member {
    pub comm: Arc<Comm>,
    job: Arc<Job>,
    /// Each rank's number in the job.
    ranks: Arc<[usize]>,
    has_shrunk: AtomicBool,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.comm.leave();
    }
}

fn death(rank: usize, card: &Card) -> Error {
    error!(RankLost, "start-up: rank {rank} ({}) has died or exited", card.identity).blaming(rank)
}

pub fn join(rendezvous: Box<dyn Rendezvous>, settings: Arc<Settings>) -> Result<Member> {
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    let mut meeting = Meeting { rendezvous, patience: Patience::new(rank, settings.timeout, &settings) };
    let cards = meeting.share(Card::new(&settings))?;
    card::check_agreement(&cards)?;

    let found = find_neighbours(rank, &cards, &settings, &mut meeting.patience);
    let processes = found.clone().unwrap_or_default();
    let leaders = meeting.share(found.map(|found| found.iter().position(Option::is_some).unwrap_or(rank)))?;

    let is_spread = leaders.iter().any(|&leader| leader != 0);
    let network =
        is_spread.then(|| network::connect(&mut meeting, &cards, &leaders, &settings)).transpose()?;

    let (id, cores) = (cards[0].nonce, Cores::of(rank, &cards, &settings));
    let job = Arc::new(Job { settings, cards, leaders, processes, cores, network });
    let member = job.build(id, (0..size).collect(), rank, &mut meeting.patience, &|| Ok(()));
    meeting.share(member.as_ref().map(drop).map_err(Clone::clone))?;
    if let Some(member) =
        member.as_ref().ok().filter(|_| is_spread && job.cards.iter().any(|it| it.is_traced))
    {
        trace::compare_clocks(&member.comm)?;
    }
    member.inspect(|member| {
        let (hosts, transports) = (member.comm.topology.hosts().len(), member.transports());
        log!(Info, "rank {rank} of {size} has joined; hosts: {hosts}; transports: {transports}");
    })
}

/// Proves by trying which ranks share memory with this one: equal host names prove nothing.
fn find_neighbours(
    rank: usize,
    cards: &[Card],
    settings: &Settings,
    patience: &mut Patience,
) -> Result<Vec<Option<Arc<Process>>>> {
    let (keeper, mine) = (Keeper::get()?, &cards[rank]);
    let reach = |(other, card): (usize, &Card)| {
        if other != rank && !(settings.shared_memory && mine.may_neighbour(card)) {
            return Ok(None);
        }
        match keeper.neighbour(card.keeper, &mut || patience.check(&[other]))? {
            None if mine.must_neighbour(card) => Err(death(other, card)),
            process => Ok(process),
        }
    };
    cards.iter().enumerate().map(reach).collect()
}

impl Job {
    /// Makes the communicator of `ranks`, among whom this one is `rank`. All of them call it, with the same `id`.
    fn build(
        self: &Arc<Self>,
        id: u64,
        ranks: Arc<[usize]>,
        rank: usize,
        patience: &mut Patience,
        watch: &dyn Fn() -> Result<()>,
    ) -> Result<Member> {
        let topology =
            Arc::new(Topology::new(ranks.iter().map(|&rank| self.leaders[rank]), shm::message_bytes));
        let neighbour = |&other: &usize| match &self.processes[ranks[other]] {
            Some(process) => Ok((other, process.clone())),
            None => Err(error!(Startup, "ranks {rank} and {other} disagree on whether they share memory")
                .blaming(other)),
        };
        let neighbours: Vec<_> = topology.neighbours(rank).iter().map(neighbour).collect::<Result<_>>()?;
        let leader = self.cards[ranks[neighbours[0].0]].keeper;
        let dead = |other: usize| {
            let process = self.processes[ranks[other]].as_ref();
            process.filter(|process| process.is_dead()).map(|_| death(other, &self.cards[ranks[other]]))
        };
        let mut watch = |missing: &[usize]| {
            watch()?;
            missing.iter().copied().find_map(dead).map_or_else(|| patience.check(missing), Err)
        };
        let block = Block::share(id, neighbours, rank, leader, &mut watch, &|error| own_fault(rank, error))?;

        let (job, job_ranks) = (self.clone(), ranks.clone());
        let host = HostRoster::new(block.clone(), move |rank| job.cards[job_ranks[rank]].identity.clone());
        let bell = Keeper::get()?.process.bell();
        let network = self.network.as_ref().filter(|_| !topology.is_one_host());
        let (nodes, peers): (Vec<_>, Vec<_>) =
            network.iter().flat_map(|it| ranks.iter().map(|&rank| it.processes[rank])).unzip();
        let peers = Arc::from(peers);
        let transport = |lane| -> Box<dyn Transport> {
            let near = Shm::new(block.clone(), lane);
            match network.map(|it| it.endpoint.transport(id.into(), lane as u32, rank, Arc::clone(&peers))) {
                None => Box::new(near),
                Some(far) if topology.neighbours(rank).len() == 1 => Box::new(far),
                Some(far) => {
                    Box::new(Mixed { near, far, topology: topology.clone(), host: topology.host_of(rank) })
                }
            }
        };
        let (collectives, point_to_point) = (transport(Lane::Collectives), transport(Lane::PointToPoint));
        let roster: Arc<dyn Roster> = match network {
            None => Arc::new(host),
            Some(Connection { node, endpoint, .. }) => {
                let (local, seat) = (Arc::new(Local { host, rank }), (id.into(), rank));
                let remote =
                    control::Member::new(node.clone(), endpoint.clone(), seat, nodes.into(), local.clone());
                Arc::new(WideRoster { local, remote })
            }
        };
        let is_own = |card: &&Card| card.keeper == self.cards[ranks[rank]].keeper;
        let in_process = self.cards[..ranks[rank]].iter().filter(is_own).count();
        let comm = Comm::new(Parts {
            seat: trace::Seat { in_process, transports: self.transports(&topology) },
            id,
            rank,
            topology,
            settings: self.settings.clone(),
            roster,
            bell,
            collectives,
            point_to_point,
            crew: self.cores.crew.clone(),
            crowded: self.cores.crowded,
            callers_only: network.is_some_and(|it| it.endpoint.limits().callers_only),
        })?;
        Ok(Member { comm, job: self.clone(), ranks, has_shrunk: AtomicBool::new(false) })
    }

    fn transports(&self, topology: &Topology) -> String {
        let hosts = topology.hosts();
        match self.network.as_ref().filter(|_| hosts.len() > 1).map(|it| it.endpoint.name()) {
            None => "shm".to_owned(),
            Some(network) if hosts.len() == topology.size() => network.to_owned(),
            Some(network) => format!("shm+{network}"),
        }
    }
}

impl Member {
    /// What carries this communicator's data, such as `shm`, `tcp` or `shm+tcp`.
    pub fn transports(&self) -> String {
        self.job.transports(&self.comm.topology)
    }
}
