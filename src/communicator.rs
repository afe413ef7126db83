//! A communicator's life: making others from it, and ending it. `options.rs` makes the first.

use crate::{Result, UniqueId, Wire};
use ccl_core::{Call, comm::Comm, signature::Purpose};
use ccl_transport::join::{self, Member};
use std::{fmt, sync::Arc, time::Duration};

/// Some ranks that make calls together.
///
/// It is `Send` and `Sync`. Collectives run in the order in which they are made, so threads that share one
/// communicator have to agree on an order. Dropping it waits for no other rank; if calls are still running,
/// that aborts it. After any error but a refused argument, every call fails: see [`shrink`](Self::shrink)
/// and [`repair`](Self::repair).
pub struct Communicator {
    pub(crate) member: Member,
    pub(crate) devices: Arc<ccl_gpu::Engine>,
}

/// What [`Communicator::shrink`] and [`Communicator::repair`] give. The survivors all get the same `survivors` and
/// `last_call`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors in their old order, and after a repair the newcomers too.
    pub communicator: Communicator,
    /// The survivors' old ranks, in order. After a shrink, each new rank finds its old one at its own place.
    pub survivors: Vec<usize>,
    /// The last collective that all survivors completed, as [`Communicator::completed_calls`] counts.
    pub last_call: u64,
}

impl Shrunk {
    fn new(join::Shrunk { member, survivors, last_call }: join::Shrunk) -> Self {
        Self { communicator: Communicator::new(member), survivors, last_call }
    }
}

impl Communicator {
    pub(crate) fn new(member: Member) -> Self {
        Self { devices: Arc::new(ccl_gpu::Engine::new(member.comm.clone())), member }
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<Comm> {
        &self.member.comm
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.core().rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.core().size()
    }

    /// Collective: the ranks of each `color` get a communicator of their own, ordered by `key` and then by
    /// their rank here. A rank without a color gets none.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        Ok(self.member.split(color, key)?.map(Self::new))
    }

    /// What sums of floats send between hosts. It starts as `CCL_WIRE`, or after a split as the parent's.
    pub fn wire(&self) -> Wire {
        self.core().wire()
    }

    /// Collective: changes [`wire`](Self::wire) for the calls that follow. Ranks that give different formats get an error.
    pub fn set_wire(&self, wire: Wire) -> Result<()> {
        self.core().set_wire(wire)
    }

    /// Collective: a communicator of the same ranks, whose calls are independent of this one's.
    pub fn duplicate(&self) -> Result<Self> {
        self.split(Some(0), 0)?.ok_or_else(|| ccl_core::error!(Startup, "duplicate made no communicator"))
    }

    /// How long calls wait for a live rank before they fail. `None` is for ever.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.core().set_timeout(timeout);
    }

    /// The error that has ended this communicator, on any rank, if one has. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.core().check().inspect_err(|_| self.devices.acknowledge())
    }

    /// How many collectives this rank has completed: the number that errors give the last of them.
    /// Refused calls count, a fused batch is one, a split is two, and a grow is one, or two if the ranks
    /// fail to meet.
    pub fn completed_calls(&self) -> u64 {
        self.core().completed().unwrap_or(0)
    }

    /// Ends every wait on this communicator, on all ranks, with an error that no rank prints. Any thread may call it.
    pub fn abort(&self) {
        self.core().abort_on_request();
        self.devices.acknowledge();
    }

    /// Makes a working communicator of the ranks that also call this. It waits for each other rank to do so,
    /// die, drop the communicator, or stay silent for the timeout. This communicator fails, if it has not.
    pub fn shrink(&self) -> Result<Shrunk> {
        self.member.shrink().map(Shrunk::new)
    }

    /// As [`shrink`](Self::shrink), but new processes take the places of the lost ranks, by calling
    /// [`init`](crate::init). `ccl run --replace` starts them. The result has the size and the rank numbers that
    /// `init` gave, even if the communicator has been shrunk since.
    ///
    /// If the newcomers do not come within the timeout, all survivors get an error, and can still shrink or repair.
    pub fn repair(&self) -> Result<Shrunk> {
        self.member.repair(None).map(Shrunk::new)
    }

    /// As [`repair`](Self::repair), under any launcher or none, and with this communicator's size and rank numbers.
    /// All survivors give the same new `id`, and the newcomers join by [`from_unique_id`](Self::from_unique_id).
    pub fn repair_with_id(&self, id: &UniqueId) -> Result<Shrunk> {
        self.member.repair(Some(&id.0)).map(Shrunk::new)
    }

    /// Collective: makes a communicator of `size` ranks, in which these keep their numbers. The further ranks join
    /// by [`from_unique_id`](Self::from_unique_id), with an `id` that is new. One member that gives it is enough.
    ///
    /// It succeeds on all ranks or on none. Either way this communicator goes on working, unless it has lost a rank.
    ///
    /// ```
    /// let (comm, id) = (ccl::init()?, ccl::UniqueId::new()?);
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| ccl::Communicator::from_unique_id(&id, 1, 2)?.barrier());
    ///     let grown = comm.grow(Some(&id), 2)?;
    ///     assert_eq!(grown.newcomers(), [1]);
    ///     grown.barrier()
    /// })?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.member.grow(id.map(|id| &id.0), size).map(Self::new)
    }

    /// The ranks that joined in the grow or repair that made this communicator, in order. There are none if it was
    /// made in another way.
    pub fn newcomers(&self) -> &[usize] {
        &self.member.newcomers
    }

    /// Whether this rank is one of the [`newcomers`](Self::newcomers), which lack the others' state.
    pub fn is_newcomer(&self) -> bool {
        self.newcomers().contains(&self.rank())
    }

    /// Collective: waits for all ranks and checks that they made the same calls, which a rank that only
    /// sent in its last call cannot know otherwise.
    pub fn close(self) -> Result<()> {
        self.finalize()
    }

    pub(crate) fn finalize(&self) -> Result<()> {
        self.devices.finish()?;
        // SAFETY: a barrier has no buffers.
        unsafe { self.core().run(&Call::barrier(), Purpose::Close) }.map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.devices.close();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
