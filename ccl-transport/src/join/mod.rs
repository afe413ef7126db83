//! Making a communicator: ranks meet, find out who shares memory, and set up their transports.

mod cores;
mod derive;
mod job;
mod meeting;
mod membership;
mod mixed;
mod network;
mod rank_info;

pub use derive::Shrunk;

use crate::bootstrap::Rendezvous;
use crate::shm::{DescriptorServer, Process};
use ccl_core::{Result, Settings, comm::Comm, log, trace};
use cores::Cores;
use job::Job;
use meeting::{Meeting, Patience};
use rank_info::RankInfo;
use std::sync::{Arc, atomic::AtomicBool};

/// A communicator, with what it takes to make more from it. Dropping it leaves the communicator.
pub struct Member {
    pub comm: Arc<Comm>,
    job: Arc<Job>,
    /// Each rank's number in the job.
    ranks: Arc<[usize]>,
    has_shrunk: AtomicBool,
}

impl Member {
    /// What carries this communicator's data, such as `shm`, `tcp` or `shm+tcp`.
    pub fn transports(&self) -> String {
        self.job.transports(&self.comm.topology)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.comm.leave();
    }
}

pub fn join(rendezvous: Box<dyn Rendezvous>, settings: Arc<Settings>) -> Result<Member> {
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    let mut meeting = Meeting { rendezvous, patience: Patience::new(rank, settings.timeout, &settings) };
    let rank_infos = meeting.share(RankInfo::new(&settings))?;
    rank_info::check_agreement(&rank_infos)?;

    let found = find_neighbours(rank, &rank_infos, &settings, &mut meeting.patience);
    let processes = found.clone().unwrap_or_default();
    let leaders = meeting.share(found.map(|found| found.iter().position(Option::is_some).unwrap_or(rank)))?;

    let is_spread = leaders.iter().any(|&leader| leader != 0);
    let network =
        is_spread.then(|| network::connect(&mut meeting, &rank_infos, &leaders, &settings)).transpose()?;

    let (id, cores) = (rank_infos[0].nonce, Cores::of(rank, &rank_infos, &leaders, &settings));
    let job = Arc::new(Job { settings, rank_infos, leaders, processes, cores, network });
    let member = job.build(id, (0..size).collect(), rank, &mut meeting.patience, &|| Ok(()));
    meeting.share_outcome(&member)?;
    let member = member?;
    if is_spread && job.rank_infos.iter().any(|rank_info| rank_info.is_traced) {
        trace::compare_clocks(&member.comm)?;
    }
    let (hosts, transports) = (member.comm.topology.hosts().len(), member.transports());
    log!(Info, "rank {rank} of {size} has joined; hosts: {hosts}; transports: {transports}");
    Ok(member)
}

/// Proves by trying which ranks share memory with this one: equal host names prove nothing.
fn find_neighbours(
    rank: usize,
    rank_infos: &[RankInfo],
    settings: &Settings,
    patience: &mut Patience,
) -> Result<Vec<Option<Arc<Process>>>> {
    let (descriptor_server, mine) = (DescriptorServer::get()?, &rank_infos[rank]);
    let reach = |(other, rank_info): (usize, &RankInfo)| {
        if other != rank && !(settings.shared_memory && mine.may_neighbour(rank_info)) {
            return Ok(None);
        }
        match descriptor_server.neighbour(rank_info.descriptor_server, &mut || patience.check(&[other]))? {
            None if mine.must_neighbour(rank_info) => Err(rank_info.death(other)),
            process => Ok(process),
        }
    };
    rank_infos.iter().enumerate().map(reach).collect()
}
