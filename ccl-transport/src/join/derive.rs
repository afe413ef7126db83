//! Communicators made from another. They need no new meeting, since the ranks know each other.

use super::{Member, meeting::Patience};
use ccl_core::comm::check_interrupt;
use ccl_core::signature::{Purpose, mix};
use ccl_core::{Call, Collective, DataType, ErrorExt, Result, error};
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Shrunk {
    pub member: Member,
    /// The survivors' old ranks, in order.
    pub survivors: Vec<usize>,
    /// The number of the last collective that all of them completed.
    pub last_call: u64,
}

impl Member {
    /// The ranks of each colour make a communicator, ordered by `key` and then by rank.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let comm = &self.comm;
        let mine = [colour.is_some().into(), colour.unwrap_or(0), key as u64];
        let mut all = vec![[0u64; 3]; comm.size()];
        let gather =
            Call::new(Collective::Allgather, mine.as_ptr().cast(), all.as_mut_ptr().cast(), 3, DataType::U64);
        // SAFETY: both buffers have those lengths, and outlive the call.
        unsafe { comm.run(&gather, Purpose::Split) }?;

        let mut members: Vec<_> = (0..comm.size()).filter(|&rank| all[rank][..2] == mine[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2] as i64);
        let id = mix(mix(comm.id, comm.completed()?), mine[1]);
        let made = colour.map(|_| self.among(id, &members, &|| comm.check())).transpose();
        let made = made.map_err(|error| comm.fail(error.within("split")))?;
        // So that a rank which could not make its part fails the others here, and not by their timing out.
        // SAFETY: a barrier has no buffers.
        unsafe { comm.run(&Call::barrier(), Purpose::Split) }?;
        Ok(made)
    }

    /// Ends this communicator if it has not failed yet, and makes one of the ranks that also call this.
    pub fn shrink(&self) -> Result<Shrunk> {
        let comm = &self.comm;
        comm.check_owned()?;
        comm.check_reentry()?;
        if self.has_shrunk.swap(true, Relaxed) {
            return Err(error!(InvalidUsage, "shrink: this communicator has been shrunk already"));
        }
        comm.abort("began to shrink the communicator");
        comm.drain();
        let mut round = 0;
        loop {
            let completed =
                comm.membership.agree(round, comm.completed()?, comm.timeout(), &mut check_interrupt)?;
            let survivors: Vec<_> = (0..comm.size()).filter(|&rank| completed[rank].is_some()).collect();
            if !survivors.contains(&comm.rank) {
                return Err(error!(Timeout, "shrink: the others have gone on without rank {}", comm.rank)
                    .blaming(comm.rank));
            }
            let made = self.among(mix(!comm.id, round as u64), &survivors, &|| Ok(()));
            let outcomes = comm.membership.agree(
                round + 1,
                made.is_ok().into(),
                comm.timeout(),
                &mut check_interrupt,
            )?;
            round += 2;
            if survivors.iter().any(|&rank| outcomes[rank].is_none()) {
                continue;
            }
            let member = made?;
            if let Some(rank) = outcomes.iter().position(|&outcome| outcome == Some(0)) {
                return Err(error!(Startup, "shrink: rank {rank} could not make its part").blaming(rank));
            }
            return Ok(Shrunk {
                member,
                survivors,
                last_call: completed.into_iter().flatten().min().unwrap_or(0),
            });
        }
    }

    /// The communicator of `members`, which are ranks of this one and include this rank.
    fn among(&self, id: u64, members: &[usize], watch: &dyn Fn() -> Result<()>) -> Result<Self> {
        let (comm, ranks) = (&self.comm, members.iter().map(|&rank| self.ranks[rank]).collect::<Arc<[_]>>());
        let rank = members.iter().position(|&rank| rank == comm.rank).unwrap_or(0);
        let made = self.job.build(
            id,
            ranks,
            rank,
            &mut Patience::new(comm.rank, comm.timeout(), &comm.settings),
            watch,
        )?;
        made.comm.set_timeout(comm.timeout());
        Ok(made)
    }
}
