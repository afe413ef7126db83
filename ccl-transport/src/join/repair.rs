//! Going on with new processes in the places of the ranks that were lost.
//!
//! An attempt has four steps. The survivors agree on who they are. They start up again, with the newcomers. They
//! agree on how that went, which needs a quorum of the old communicator, so that at most one side of a cut gets
//! further, however many processes were started for it. Then all ranks [commit](super::newcomers).

use super::Member;
use super::newcomers::{Commit, Outcome};
use super::recovery::{Action, Recovery, Shrunk};
use crate::bootstrap::{self, Rendezvous, UniqueId};
use crate::control::ranks_ahead;
use ccl_core::{Error, ErrorExt, ErrorKind, Result, error, log, membership::AGREEMENT_ROUNDS};

/// The other half is kept for a `shrink`.
const MAX_ROUNDS: usize = AGREEMENT_ROUNDS / 2;

enum Attempt {
    Repaired(Shrunk),
    /// On all survivors, which can try again.
    Failed(Error),
}

impl Member {
    /// Ends this communicator if it has not failed yet, and makes one in which newcomers take the places of the
    /// ranks that do not call this. They come to `id`, or else to where the launcher has its ranks meet.
    pub fn repair(&self, id: Option<&UniqueId>) -> Result<Shrunk> {
        let comm = &self.comm;
        let rendezvous = || match id {
            Some(id) => bootstrap::from_unique_id(id, comm.rank, comm.size(), &comm.settings),
            None => self.launcher_rendezvous(),
        };
        self.check_admits_newcomers().and_then(|()| rendezvous()).map_err(|error| error.within("repair"))?;
        // An id admits no second process for a rank.
        let may_retry = comm.settings.replace_ranks && id.is_none();
        let mut recovery = Recovery::begin(self, Action::Repair)?;
        let error = loop {
            if recovery.round + 2 > MAX_ROUNDS {
                break error!(Startup, "this communicator has had its attempts, and can only shrink");
            }
            match self.attempt(&mut recovery, rendezvous()?)? {
                Attempt::Repaired(repaired) => return Ok(repaired),
                Attempt::Failed(error) if may_retry && error.kind() == ErrorKind::RankLost => {
                    log!(Warn, "rank {}: repair begins again: {error}", comm.rank);
                }
                Attempt::Failed(error) => break error,
            }
        };
        recovery.suspend();
        Err(error.within("repair"))
    }

    fn launcher_rendezvous(&self) -> Result<Box<dyn Rendezvous>> {
        const REMEDY: &str = "repair it with an id";
        let settings = &self.comm.settings;
        if let Some(launcher) =
            bootstrap::launcher(settings).filter(|launcher| !launcher.admits_replacements())
        {
            return Err(error!(Unsupported, "{launcher} cannot start one rank again; {REMEDY}"));
        }
        if self.is_split {
            return Err(error!(
                InvalidUsage,
                "this communicator comes from split; repair the whole one and split again, or {REMEDY}"
            ));
        }
        let rendezvous = bootstrap::from_launcher(settings)?;
        let (rank, size) = (self.ranks[self.comm.rank], self.job.rank_infos.ranks());
        if (rendezvous.rank(), rendezvous.size()) != (rank, size) {
            return Err(error!(
                InvalidUsage,
                "this process joined as rank {rank} of {size}, but init would give rank {} of {}; {REMEDY}",
                rendezvous.rank(),
                rendezvous.size()
            ));
        }
        Ok(rendezvous)
    }

    /// An error means that this rank is out.
    fn attempt(&self, recovery: &mut Recovery, rendezvous: Box<dyn Rendezvous>) -> Result<Attempt> {
        let completed = recovery.gather()?;
        let gathered = recovery.survivors.clone();
        let rank = rendezvous.rank();
        let met = self.meet_newcomers(rendezvous, self.watch_votes(recovery));
        let own = met.as_ref().map_or_else(|error| Outcome::of(error, rank), |_| Outcome::READY);
        let worst = Outcome(recovery.agree(own.0)?.into_iter().max().unwrap_or(0));
        let member = match (met, worst.check()) {
            (Ok(member), Ok(())) => member,
            (Ok(_), Err(error)) => return Ok(Attempt::Failed(error)),
            (Err(error), _) => return Ok(Attempt::Failed(worst.explain(error, rank))),
        };

        let survivors = recovery.survivors.clone();
        let is_survivor = |rank: &usize| survivors.binary_search(rank).is_ok();
        if let Some(rank) = member.job.rank_infos.old_ranks().into_iter().find(|rank| !is_survivor(rank)) {
            let who = self.comm.membership.identity(rank);
            let error = error!(RankLost, "rank {rank} ({who}) died, left or was cut off while the ranks met");
            return Ok(Attempt::Failed(error.blaming(rank)));
        }
        match member.commit() {
            Commit::Done => {}
            Commit::Failed(error) => return Ok(Attempt::Failed(error)),
            Commit::InDoubt(error) => return Err(error.within("repair")),
        }
        let completed = gathered.iter().zip(completed).filter(|(rank, _)| is_survivor(rank));
        let last_call = completed.map(|(_, calls)| calls).min().unwrap_or(0);
        Ok(Attempt::Repaired(Shrunk { member, survivors, last_call }))
    }

    /// Fails once a survivor has voted that its start-up failed. The root cannot tell that of one which never
    /// reached it, and there may be no root.
    fn watch_votes(&self, recovery: &Recovery) -> impl Fn() -> Result<()> + use<> {
        let (comm, round, survivors) = (self.comm.clone(), recovery.round, &recovery.survivors);
        let place = survivors.partition_point(|&rank| rank < comm.rank);
        let watched: Vec<_> = ranks_ahead(place, survivors.len()).map(|place| survivors[place]).collect();
        move || {
            let mut votes = watched.iter().filter_map(|&rank| comm.membership.vote_of(rank, round));
            votes.try_for_each(|vote| Outcome(vote).check())
        }
    }
}
