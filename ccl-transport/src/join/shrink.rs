//! Going on without the ranks that were lost.
//!
//! The ranks agree on who takes part, each makes its part of the new communicator and tries the other hosts, and
//! they agree on how that went. After a further loss they start again.

use super::recovery::{Action, Recovery, Shrunk};
use super::{Member, connectivity};
use ccl_core::{Deadline, ErrorExt, Result, Topology, comm::check_interrupt, error, log, signature::mix};

/// A rank's vote on its part of the new communicator. From `CANNOT_REACH` on, it names a rank of that.
const FAILED: u64 = 0;
const READY: u64 = 1;
const CANNOT_REACH: u64 = 2;

impl Member {
    /// Ends this communicator if it has not failed yet, and makes one of the ranks that also call this.
    pub fn shrink(&self) -> Result<Shrunk> {
        let mut recovery = Recovery::begin(self, Action::Shrink)?;
        loop {
            let completed = recovery.gather()?;
            let members = recovery.survivors.clone();
            let made = self.among(mix(!self.comm.id, recovery.round as u64), &members, &|| Ok(()));
            let vote = match &made {
                Ok(member) => self.probe(member, &members)?.map_or(READY, |rank| CANNOT_REACH + rank as u64),
                Err(_) => FAILED,
            };
            let votes = recovery.agree(vote)?;
            if recovery.survivors != members {
                continue;
            }
            let member = made?;
            if let Some(place) = votes.iter().position(|&vote| vote == FAILED) {
                let rank = members[place];
                return Err(error!(Startup, "shrink: rank {rank} could not make its part").blaming(rank));
            }
            if votes.iter().all(|&vote| vote == READY) {
                let last_call = completed.into_iter().min().unwrap_or(0);
                return Ok(Shrunk { member, survivors: members, last_call });
            }
            // A rank that could not be reached may have died just after its vote, and then no host is to blame.
            recovery.agree(0)?;
            if recovery.survivors == members {
                recovery.survivors = self.exclude_hosts(&member.comm.topology, &members, &votes)?;
            }
        }
    }

    /// A rank of `new`, on another host, that this one cannot reach. `members` are the old ranks of `new`.
    fn probe(&self, new: &Self, members: &[usize]) -> Result<Option<usize>> {
        let (Some(old_remote), Some(new_remote)) = (&self.remote, &new.remote) else { return Ok(None) };
        let (topology, me) = (&new.comm.topology, new.comm.rank);
        let new_rank = |old: usize| members.partition_point(|&member| member < old);
        let mut ranks = connectivity::monitored(topology, me);
        ranks.extend(connectivity::probed(topology, me));
        ranks.extend(old_remote.suspects(members).into_iter().map(new_rank));
        ranks.retain(|&rank| topology.host_of(rank) != topology.host_of(me));

        // The others wait for this rank's vote for a whole timeout.
        let mut deadline = Deadline::new(self.comm.timeout().map(|timeout| timeout / 2), None);
        let mut is_overdue = || check_interrupt().map(|()| deadline.has_expired());
        let old_ranks = ranks.into_iter().map(|rank| members[rank]).collect();
        let unreachable = old_remote.probe(old_ranks, &mut is_overdue)?;
        if unreachable.is_none() {
            new_remote.wait_for_monitors(&mut |_| is_overdue())?;
        }
        Ok(unreachable.map(new_rank))
    }

    /// The members that remain once hosts that cannot reach each other are left out. All ranks find the same.
    fn exclude_hosts(&self, topology: &Topology, members: &[usize], votes: &[u64]) -> Result<Vec<usize>> {
        let broken: Vec<[usize; 2]> = (0..members.len())
            .filter_map(|rank| Some([rank, votes[rank].checked_sub(CANNOT_REACH)? as usize]))
            .filter(|&[_, other]| other < members.len())
            .collect();
        let hosts_of = |pair: &[usize; 2]| pair.map(|rank| topology.host_of(rank));
        let excluded = connectivity::hosts_to_exclude(topology, broken.iter().map(hosts_of));
        let describe = |&[rank, other]: &[usize; 2]| {
            let (rank, other) = (members[rank], members[other]);
            let who = self.comm.membership.identity(other);
            format!("rank {rank} cannot reach rank {other} ({who})")
        };
        let me = self.comm.rank;
        let own_host = topology.host_of(members.partition_point(|&member| member < me));
        if excluded.contains(&own_host)
            && let Some(pair) = broken.iter().find(|pair| hosts_of(pair).contains(&own_host))
        {
            let cause = describe(pair);
            let error = error!(RankLost, "shrink: the host of rank {me} is left out, since {cause}");
            return Err(error.blaming(me));
        }
        if let Some(pair) = broken.first() {
            log!(
                Info,
                "rank {me}: shrink: leaves out {} of the hosts, since {}",
                excluded.len(),
                describe(pair)
            );
        }
        let remaining = (0..members.len()).filter(|&rank| !excluded.contains(&topology.host_of(rank)));
        Ok(remaining.map(|rank| members[rank]).collect())
    }
}
