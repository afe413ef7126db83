//! A larger communicator, of the members of a working one and of newcomers that join by an id.

use super::Member;
use super::newcomers::{Commit, Outcome};
use crate::bootstrap::{self, JobKey, UniqueId};
use crate::{control::ranks_ahead, socket::random};
use bytemuck::{Pod, Zeroable};
use ccl_core::{Call, Collective, DataType, ErrorExt, Result, error};
use ccl_core::{comm::Comm, membership::Liveness, signature::Purpose};

/// One member's arguments.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    size: u64,
    has_id: u64,
    nonce: [u8; 16],
    /// Masked, since an id holds a key and data is not encrypted.
    id: [[u8; 32]; UniqueId::BYTES / 32],
}

impl Arguments {
    /// Hides the id, or reveals it again.
    fn masked(mut self, key: &JobKey) -> Self {
        let key = key.derive(&self.nonce);
        for (block, place) in self.id.iter_mut().zip(0..) {
            *block = key.mask(*block, &[place]);
        }
        self
    }
}

impl Member {
    /// Collective. At least one member gives `id`, at which the ranks from this size up to `size` join.
    /// This communicator goes on working, whether that succeeds or not, unless it loses a rank.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        let comm = &self.comm;
        self.check_admits_newcomers().map_err(|error| error.within("grow"))?;
        let id = self.share_arguments(id, size)?;
        let rendezvous = bootstrap::from_unique_id(&id, comm.rank, size, &comm.settings);
        let rendezvous = rendezvous.map_err(|error| error.within("grow"))?;
        let (watched, completed) = (comm.clone(), comm.completed()?);
        let error = match self.meet_newcomers(rendezvous, move || check_members(&watched, completed)) {
            Err(error) => error,
            Ok(grown) => match grown.commit() {
                Commit::Done => return Ok(grown),
                Commit::Failed(error) => error,
                Commit::InDoubt(error) => {
                    self.rounds.lock().take();
                    let error = error.within("grow");
                    comm.fail(error.clone());
                    return Err(error);
                }
            },
        };
        // Beginning this call is also what tells the members that are still waiting.
        let outcomes = self.allgather(Outcome::of(&error, comm.rank).0, Purpose::Grow)?;
        let worst = Outcome(outcomes.into_iter().max().unwrap_or(0));
        Err(worst.explain(error, comm.rank).within("grow"))
    }

    /// Gives every member the id, or all the same error.
    fn share_arguments(&self, id: Option<&UniqueId>, size: usize) -> Result<UniqueId> {
        let key = self.job.network.as_ref().map_or(&JobKey::NONE, |network| &network.key);
        let mine = Arguments {
            size: size as u64,
            has_id: id.is_some().into(),
            nonce: random()?,
            id: id.map_or(Zeroable::zeroed(), |id| bytemuck::cast(id.to_bytes())),
        };
        let all = self.allgather(mine.masked(key), Purpose::Grow)?;
        if let Some(rank) = all.iter().position(|theirs| theirs.size != all[0].size) {
            let (first, theirs) = (all[0].size, all[rank].size);
            let error = error!(Mismatch, "grow: size is {first} on rank 0 but {theirs} on rank {rank}");
            return Err(error.blaming(rank));
        }
        if size < all.len() {
            return Err(error!(InvalidArgument, "grow: size is {size}, but must be {} or more", all.len()));
        }
        let with_id = (0..all.len()).filter(|&rank| all[rank].has_id != 0);
        let mut ids = with_id.map(|rank| (rank, all[rank].masked(key).id));
        let (first, id) = ids.next().ok_or_else(|| error!(InvalidArgument, "grow: no rank gave an id"))?;
        if let Some((rank, _)) = ids.find(|(_, theirs)| *theirs != id) {
            return Err(error!(Mismatch, "grow: ranks {first} and {rank} gave different ids").blaming(rank));
        }
        UniqueId::from_bytes(id.as_flattened())
    }

    /// A collective that gives every rank's value.
    pub(super) fn allgather<T: Pod>(&self, mine: T, purpose: Purpose) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.comm.size()];
        let (input, output) = ((&raw const mine).cast(), all.as_mut_ptr().cast());
        let gather = Call::new(Collective::Allgather, input, output, size_of::<T>(), DataType::U8);
        // SAFETY: both buffers have those lengths and outlive the call, and any bytes are a `T`.
        unsafe { self.comm.run(&gather, purpose) }?;
        Ok(all)
    }
}

/// Fails once a member is gone or has given up. The root cannot tell that of one which never reached it.
fn check_members(comm: &Comm, completed: u64) -> Result<()> {
    comm.check()?;
    for rank in ranks_ahead(comm.rank, comm.size()) {
        let status = comm.membership.observe(rank);
        let has_given_up = status.flight_recorder.is_some_and(|record| record.started > completed);
        if has_given_up || status.liveness != Liveness::Alive {
            let who = comm.membership.identity(rank);
            return Err(error!(RankLost, "rank {rank} ({who}) has died or given up").blaming(rank));
        }
    }
    Ok(())
}
