//! What `grow` and `repair` share: a start-up in which the members of a communicator meet new processes.
//!
//! A start-up can succeed on some ranks and fail on others. That will not do here, since a member whose start-up
//! has failed goes back to its old communicator. So the ranks vote in the new one, and keep it only if all have.

use super::{
    Member, meet,
    rank_info::{Origin, RankInfos},
    startup::StartupDeadline,
};
use crate::bootstrap::Rendezvous;
use ccl_core::comm::check_interrupt;
use ccl_core::{Error, ErrorExt, ErrorKind, Result, error, settings::Network};

/// The ranks that have no origin, if others have one.
pub fn newcomers(RankInfos { environments, .. }: &RankInfos) -> Result<Vec<usize>> {
    let mut members = environments.distinct().filter_map(|(rank, it)| Some((rank, it.origin?)));
    let Some((first, communicator)) = members.next() else { return Ok(Vec::new()) };
    if let Some((other, _)) = members.find(|&(_, theirs)| theirs != communicator) {
        let error = error!(Mismatch, "ranks {first} and {other} grow or repair different communicators");
        return Err(error.blaming(other));
    }
    Ok(environments.runs().filter(|(_, it)| it.origin.is_none()).flat_map(|(ranks, _)| ranks).collect())
}

/// How a member's start-up ended, as one number that the others can be told. Of two, the larger explains more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Outcome(pub u64);

/// The upper half of an [`Outcome`]. The lower is the rank to blame.
const LOST: u64 = 1;
const LATE: u64 = 2;
const FAILED: u64 = 3;

impl Outcome {
    pub const READY: Self = Self(0);

    /// `rank` is this one's in the new communicator.
    pub fn of(error: &Error, rank: usize) -> Self {
        let cause = match error.kind() {
            ErrorKind::RankLost => LOST,
            ErrorKind::Timeout => LATE,
            _ => FAILED,
        };
        Self(cause << 32 | error.rank().unwrap_or(rank) as u64)
    }

    /// The error for a member that has only heard of this outcome.
    pub fn check(self) -> Result<()> {
        let rank = self.0 as u32 as usize;
        let error = match self.0 >> 32 {
            0 => return Ok(()),
            LOST => error!(RankLost, "rank {rank} died, left or was cut off while the ranks met"),
            LATE => error!(Timeout, "another rank gave up (CCL_TIMEOUT): rank {rank} never came"),
            _ => {
                error!(Startup, "the ranks could not meet because of rank {rank}, and another has the cause")
            }
        };
        Err(error.blaming(rank))
    }

    /// `own`, unless another member's outcome explains more.
    pub fn explain(self, own: Error, rank: usize) -> Error {
        let explains_more = self.0 >> 32 > Self::of(&own, rank).0 >> 32;
        self.check().err().filter(|_| explains_more).unwrap_or(own)
    }
}

/// The end of the vote in a new communicator.
pub enum Commit {
    Done,
    /// No rank keeps the communicator.
    Failed(Error),
    /// This rank has voted and cannot learn the result, so it must not go back to its old communicator.
    InDoubt(Error),
}

impl Member {
    /// Refuses a job that no new process can join.
    pub(super) fn check_admits_newcomers(&self) -> Result<()> {
        if self.comm.settings.network == Some(Network::Mpi) {
            return Err(error!(
                Unsupported,
                "a new process cannot join MPI_COMM_WORLD; set CCL_ATL_TRANSPORT to tcp or ofi"
            ));
        }
        Ok(())
    }

    /// Takes part in a start-up as a member of this communicator. `on_wait` can end its waits.
    pub(super) fn meet_newcomers(
        &self,
        rendezvous: Box<dyn Rendezvous>,
        on_wait: impl Fn() -> Result<()> + 'static,
    ) -> Result<Self> {
        let comm = &self.comm;
        let origin = Origin { communicator: comm.id, rank: comm.rank };
        let deadline =
            StartupDeadline::new(rendezvous.rank(), comm.timeout(), &comm.settings).with_on_wait(on_wait);
        let member = meet(rendezvous, comm.settings.clone(), Some(origin), deadline)?;
        member.comm.set_timeout(comm.timeout());
        Ok(member)
    }

    /// Votes for this new communicator. Once one rank's start-up has succeeded all have made their part, so a rank
    /// that drops it instead of voting is seen to have left.
    pub(super) fn commit(&self) -> Commit {
        let comm = &self.comm;
        let everyone: Vec<_> = (0..comm.size()).collect();
        self.rounds.lock().get_or_insert_default().next = 1;
        let votes = match comm.membership.agree(0, &everyone, 0, comm.timeout(), &mut check_interrupt) {
            Ok(votes) => votes,
            Err(error) => return Commit::InDoubt(error),
        };
        let Some(rank) = votes.iter().position(Option::is_none) else { return Commit::Done };
        let who = comm.membership.identity(rank);
        Commit::Failed(error!(RankLost, "rank {rank} ({who}) died or left during start-up").blaming(rank))
    }
}
