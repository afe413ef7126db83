//! Making a communicator: ranks meet, find out who shares memory, and set up their transports.

mod connectivity;
mod cores;
mod derive;
mod fabric;
mod grow;
mod interface;
mod job;
mod link;
mod locality;
mod membership;
mod mixed;
mod network;
mod newcomers;
mod rank_info;
mod recovery;
mod repair;
mod shared;
mod shrink;
mod startup;
mod window;

pub use recovery::Shrunk;

use crate::bootstrap::{self, Rendezvous};
use crate::control::RemoteMembership;
use crate::shm::{DescriptorServer, Process};
use ccl_core::sync::Mutex;
use ccl_core::{
    ErrorExt, ErrorKind, Result, Settings, Topology,
    comm::{self, Comm},
    error, log,
    warnings::JobWarnings,
};
use cores::Cores;
use job::{Job, Place};
use newcomers::Commit;
use rank_info::{Origin, RankInfos};
use recovery::Rounds;
use startup::{Startup, StartupDeadline};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

/// How often a start-up begins again after a death, where dead ranks are replaced.
const MAX_RETRIES: usize = 31;

/// A communicator, with what it takes to make more from it. Dropping it leaves the communicator.
pub struct Member {
    pub comm: Arc<Comm>,
    job: Arc<Job>,
    /// Each rank's number in the job.
    ranks: Arc<[usize]>,
    /// `None` if all ranks share memory.
    remote: Option<Arc<RemoteMembership>>,
    /// The ranks that were not members before the grow or repair that made this communicator.
    pub newcomers: Vec<usize>,
    /// Whether a split has left out or reordered the job's ranks.
    is_split: bool,
    /// `None` during a shrink or repair, and once no other is allowed.
    rounds: Mutex<Option<Rounds>>,
}

impl Member {
    /// What carries this communicator's data, such as `shm`, `tcp` or `shm+tcp`.
    pub fn transports(&self) -> String {
        self.job.transports(&self.comm.topology)
    }

    /// Connections for data are made on demand, but monitors must stand before a rank dies. They also show a
    /// firewall or a wrong interface at once.
    fn wait_for_monitors(
        &self,
        deadline: &mut StartupDeadline,
        on_wait: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let mut check = |other| match self.comm.check() {
            // One end is out of descriptors.
            Err(error) if error.kind() == ErrorKind::System => Err(error),
            _ => on_wait().and_then(|()| deadline.check(&[other])).map(|()| false),
        };
        let Some((other, why)) = remote.wait_for_monitors(&mut check)? else { return Ok(()) };
        let (rank, who) = (self.comm.rank, self.comm.membership.identity(other));
        let advice = "unless it has died, see CCL_TCP_IFACE and CCL_TCP_PORT_RANGE";
        let error =
            error!(RankLost, "start-up: rank {rank} cannot reach rank {other} ({who}): {why}; {advice}");
        Err(error.blaming(other))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.comm.leave();
    }
}

/// Joins the launcher's job.
pub fn join_launcher(settings: Arc<Settings>) -> Result<Member> {
    let admits_replacements = || bootstrap::launcher(&settings).is_some_and(|it| it.admits_replacements());
    let mut retries = if settings.replace_ranks && admits_replacements() { MAX_RETRIES } else { 0 };
    loop {
        let rendezvous = bootstrap::from_launcher(&settings)?;
        let rank = rendezvous.rank();
        match join(rendezvous, settings.clone()) {
            Err(error) if error.kind() == ErrorKind::RankLost && retries > 0 => {
                log!(Warn, "rank {rank}: start-up begins again: {error}");
                retries -= 1;
            }
            outcome => return outcome,
        }
    }
}

/// Joins a new job, or as a newcomer the members of a communicator that they grow or repair.
pub fn join(rendezvous: Box<dyn Rendezvous>, settings: Arc<Settings>) -> Result<Member> {
    let deadline = StartupDeadline::new(rendezvous.rank(), settings.timeout, &settings);
    let member = meet(rendezvous, settings, None, deadline)?;
    if member.newcomers.is_empty() {
        return Ok(member);
    }
    match member.commit() {
        Commit::Done => Ok(member),
        Commit::Failed(error) | Commit::InDoubt(error) => Err(error),
    }
}

fn meet(
    rendezvous: Box<dyn Rendezvous>,
    settings: Arc<Settings>,
    origin: Option<Origin>,
    deadline: StartupDeadline,
) -> Result<Member> {
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    let warnings = JobWarnings::hold(rank);
    settings.warn();
    let mut startup = Startup { rendezvous, deadline };
    let rank_infos = RankInfos::share(&mut startup, &settings, origin)?;
    let newcomers = newcomers::newcomers(&rank_infos)?;

    let found = find_neighbours(rank, &rank_infos, &settings, &mut startup.deadline);
    let processes = found.clone().unwrap_or_default();
    let cores = Cores::of(rank, &rank_infos, &settings);
    let leader = found.map(|found| found.into_keys().next().unwrap_or(rank));
    let place = leader.map(|leader| Place { leader, workers: cores.workers, locality: rank_infos.locality });
    let places = startup.share(place)?.expand(|_, &place| Ok(place))?;

    let topology = Topology::new(places.iter().map(|place| place.leader));
    let spans_hosts = !topology.is_one_host();
    let network =
        spans_hosts.then(|| network::connect(&mut startup, &rank_infos, &topology, &settings)).transpose()?;

    let id = rank_infos.id;
    let job = Arc::new(Job { settings, rank_infos, places, processes, cores, network });
    // A neighbour whose start-up has failed may live on, and only the root can tell that it will not come.
    let rendezvous = RefCell::new(&mut startup.rendezvous);
    let check_root = || rendezvous.borrow_mut().check();
    let member = job.build(id, (0..size).collect(), rank, &mut startup.deadline, &check_root);
    let connect = |member: &Member| member.wait_for_monitors(&mut startup.deadline, &|| Ok(()));
    let outcome = member.as_ref().map_err(Clone::clone).and_then(connect);
    if let Ok(member) = &member {
        job.settings.warn_of_unused_tuning(&member.comm.topology);
    }
    let keys = startup.share(outcome.map(|()| warnings.keys()))?;
    warnings.print(keys.distinct().map(|(rank, keys)| (rank, keys.as_slice())));
    let mut member = member?;
    member.newcomers = newcomers;
    if spans_hosts && job.rank_infos.environments.distinct().any(|(_, it)| it.is_traced) {
        comm::compare_clocks(&member.comm)?;
    }
    let (hosts, transports) = (member.comm.topology.hosts().len(), member.transports());
    log!(Info, "rank {rank} of {size} has joined; hosts: {hosts}; transports: {transports}");
    Ok(member)
}

/// Proves by trying which ranks share memory with this one: equal host names prove nothing.
fn find_neighbours(
    rank: usize,
    rank_infos: &RankInfos,
    settings: &Settings,
    deadline: &mut StartupDeadline,
) -> Result<BTreeMap<usize, Arc<Process>>> {
    let (descriptor_server, mine) = (DescriptorServer::get()?, &rank_infos.environments[rank]);
    let mut neighbours = BTreeMap::new();
    for (&other, rank_info) in &rank_infos.nearby {
        let theirs = &rank_infos.environments[other];
        if other != rank && !(settings.shared_memory && mine.may_neighbour(theirs)) {
            continue;
        }
        match descriptor_server.neighbour(rank_info.descriptor_server, &mut || deadline.check(&[other]))? {
            Some(process) => _ = neighbours.insert(other, process),
            None if mine.must_neighbour(theirs) => return Err(rank_infos.death(other, other)),
            None => {}
        }
    }
    Ok(neighbours)
}
