//! Communicators made from another. They need no new start-up, since the ranks know each other.

use super::{Member, startup::StartupDeadline};
use ccl_core::signature::{Purpose, mix};
use ccl_core::{Call, ErrorExt, Result};
use std::sync::Arc;

impl Member {
    /// The ranks of each colour make a communicator, ordered by `key` and then by rank.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let comm = &self.comm;
        let mine = [colour.is_some().into(), colour.unwrap_or(0), key as u64];
        let all = self.allgather(mine, Purpose::Split)?;

        let mut members: Vec<_> = (0..comm.size()).filter(|&rank| all[rank][..2] == mine[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2] as i64);
        let id = mix(mix(comm.id, comm.completed()?), mine[1]);
        let make = |_| {
            let mut member = self.among(id, &members, &|| comm.check())?;
            member.comm.adopt_wire(comm.wire());
            member.is_split |= !members.iter().copied().eq(0..comm.size());
            member.wait_for_monitors(
                &mut StartupDeadline::new(comm.rank, comm.timeout(), &comm.settings),
                &|| comm.check(),
            )?;
            Ok(member)
        };
        let made: Result<_> = colour.map(make).transpose();
        let made = made.map_err(|error| comm.fail(error.within("split")))?;
        // So that a rank which could not make its part fails the others here, and not by their timing out.
        // SAFETY: a barrier has no buffers.
        unsafe { comm.run(&Call::barrier(), Purpose::Split) }?;
        Ok(made)
    }

    /// The communicator of `members`, in rising order, who alone call this. It makes no call on this communicator,
    /// which may have failed. `repetition` tells the communicators of the same members apart.
    pub fn subset(&self, members: &[usize], repetition: u64) -> Result<Self> {
        let comm = &self.comm;
        comm.check_owned()?;
        let id = members.iter().fold(mix(comm.id.swap_bytes(), repetition), |id, &rank| mix(id, rank as u64));
        let member = self.among(id, members, &|| Ok(()))?;
        let mut deadline = StartupDeadline::new(comm.rank, comm.timeout(), &comm.settings);
        member.wait_for_monitors(&mut deadline, &|| Ok(()))?;
        Ok(member)
    }

    /// The communicator of `members`, which are ranks of this one and include this rank.
    pub(super) fn among(&self, id: u64, members: &[usize], on_wait: &dyn Fn() -> Result<()>) -> Result<Self> {
        let (comm, ranks) = (&self.comm, members.iter().map(|&rank| self.ranks[rank]).collect::<Arc<[_]>>());
        let rank = members.iter().position(|&rank| rank == comm.rank).unwrap_or(0);
        let mut made = self.job.build(
            id,
            ranks,
            rank,
            &mut StartupDeadline::new(comm.rank, comm.timeout(), &comm.settings),
            on_wait,
        )?;
        made.is_split = self.is_split;
        made.comm.set_timeout(comm.timeout());
        Ok(made)
    }
}
