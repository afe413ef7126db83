//! The rounds of agreement in which the survivors of a failure decide how to go on.

use super::Member;
use ccl_core::{ErrorExt, Result, comm::check_interrupt, error};

/// What [`Member::shrink`] and [`Member::repair`] give.
pub struct Shrunk {
    pub member: Member,
    /// The survivors' old ranks, in order.
    pub survivors: Vec<usize>,
    /// The number of the last collective that all of them completed.
    pub last_call: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Shrink,
    Repair,
}

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::Shrink => "shrink",
            Self::Repair => "repair",
        }
    }
}

/// How far a communicator's agreement has come. A repair that fails leaves this for the next try.
#[derive(Default)]
pub struct Rounds {
    pub next: usize,
    /// `None` while all ranks are still in.
    survivors: Option<Vec<usize>>,
}

/// One call of `shrink` or `repair`. It is the communicator's last, unless it is [suspended](Self::suspend).
pub struct Recovery<'a> {
    member: &'a Member,
    action: Action,
    pub round: usize,
    pub survivors: Vec<usize>,
}

impl<'a> Recovery<'a> {
    /// Ends the communicator, if it has not failed yet.
    pub fn begin(member: &'a Member, action: Action) -> Result<Self> {
        let (comm, name) = (&member.comm, action.name());
        comm.check_owned()?;
        comm.check_reentry()?;
        let Some(rounds) = member.rounds.lock().take() else {
            return Err(error!(
                InvalidUsage,
                "{name}: this communicator has been shrunk or repaired already, or the others may have gone on \
                 without this rank"
            ));
        };
        comm.abort(&format!("began to {name} the communicator"));
        comm.drain();
        let survivors = rounds.survivors.unwrap_or_else(|| (0..comm.size()).collect());
        Ok(Self { member, action, round: rounds.next, survivors })
    }

    /// Allows another `shrink` or `repair`. All survivors must know that none of them has gone on.
    pub fn suspend(self) {
        *self.member.rounds.lock() = Some(Rounds { next: self.round, survivors: Some(self.survivors) });
    }

    /// The round that opens each attempt. It gives the number of collectives that each survivor has completed.
    pub fn gather(&mut self) -> Result<Vec<u64>> {
        let votes = self.agree(self.member.comm.completed()? << 1 | self.action as u64)?;
        let first_to =
            |action| Some(self.survivors[votes.iter().position(|vote| vote & 1 == action as u64)?]);
        if let Some((shrinks, repairs)) = first_to(Action::Shrink).zip(first_to(Action::Repair)) {
            let other = if self.action == Action::Shrink { repairs } else { shrinks };
            let error = error!(Mismatch, "the call is shrink on rank {shrinks} but repair on rank {repairs}");
            return Err(error.blaming(other));
        }
        Ok(votes.into_iter().map(|vote| vote >> 1).collect())
    }

    /// Runs the next round, keeps the survivors that took part, and gives their values.
    pub fn agree(&mut self, value: u64) -> Result<Vec<u64>> {
        let (comm, name) = (&self.member.comm, self.action.name());
        let values = comm.membership.agree(
            self.round,
            &self.survivors,
            value,
            comm.timeout(),
            &mut check_interrupt,
        )?;
        self.round += 1;
        if values[comm.rank].is_none() {
            let rank = comm.rank;
            return Err(error!(Timeout, "{name}: the others have gone on without rank {rank}").blaming(rank));
        }
        self.survivors.retain(|&rank| values[rank].is_some());
        Ok(self.survivors.iter().filter_map(|&rank| values[rank]).collect())
    }
}
