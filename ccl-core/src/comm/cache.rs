//! Which schedule runs a call. A communicator keeps those of its recent calls.

use super::{Comm, Extent, extent};
use crate::executor::Schedule;
use crate::selection::{self, Choice, Problem};
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective, Op, Result, Wire, error};
use std::sync::Arc;

/// Each call has one place in the cache, so a hit is one comparison.
const CACHED_SCHEDULES: usize = 64;

impl Comm {
    /// How a valid call runs.
    pub fn choose(&self, call: &Call, wire: Wire) -> Choice {
        let problem = Problem::new(call, &self.topology, wire);
        match *self.trial.lock() {
            Some((tried, method)) if tried == call.collective => problem.by(method),
            _ => selection::choose(problem, &self.settings),
        }
    }
}

/// What a schedule is cached by.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub signature: Signature,
    /// What tells two operators of one kind apart. The schedule keeps a custom one, and so its address, alive.
    parameter: u64,
}

impl Key {
    #[inline(always)]
    pub fn new(call: &Call, purpose: Purpose) -> Self {
        let parameter = match &call.op {
            Op::PreMulSum(factor) => factor.to_bits(),
            Op::Custom(custom) => Arc::as_ptr(&custom.function).addr() as u64,
            _ => 0,
        };
        Self { signature: Signature::new(call, purpose), parameter }
    }
}

/// What it takes to repeat a call.
pub(super) struct Cached {
    pub key: Key,
    pub hash: u64,
    pub extent: Extent,
    pub schedule: Arc<Schedule>,
}

impl Cached {
    /// Gives whether the schedule now has the counts of `call`, which is ragged and has its key.
    fn rebind(&mut self, comm: &Comm, call: &Call) -> bool {
        let Ok(extent) = extent(call, comm.rank, comm.size()) else { return false };
        self.extent = extent;
        Arc::get_mut(&mut self.schedule).is_some_and(|schedule| schedule.rebind(call))
    }
}

pub(super) struct Schedules([Option<Box<Cached>>; CACHED_SCHEDULES]);

impl Schedules {
    pub const EMPTY: Self = Self([const { None }; CACHED_SCHEDULES]);

    /// Fails if an argument other than the addresses is bad.
    #[inline(always)]
    pub fn get(&mut self, comm: &Comm, call: &Call, key: Key) -> Result<&Cached> {
        let place = &mut self.0[key.signature.quick_hash() % CACHED_SCHEDULES];
        // The key does not hold all the counts of these.
        let is_ragged = matches!(call.collective, Collective::Allgatherv | Collective::Alltoallv);
        if is_ragged || !matches!(place, Some(cached) if cached.key == key) {
            return refresh(place, comm, &call.spilled(), key.signature.purpose());
        }
        place.as_deref().ok_or_else(|| error!(System, "a cached schedule is gone"))
    }
}

/// Puts the schedule of `call` in its place.
#[inline(never)]
fn refresh<'a>(
    place: &'a mut Option<Box<Cached>>,
    comm: &Comm,
    call: &Call,
    purpose: Purpose,
) -> Result<&'a Cached> {
    let key = Key::new(call, purpose);
    place.take_if(|cached| cached.key != key || !cached.rebind(comm, call));
    Ok(match place {
        Some(cached) => cached,
        none => {
            let extent = extent(call, comm.rank, comm.size())?;
            // The calls of a batch are small, and must not share their scales.
            let wire = if purpose == Purpose::Fused { Wire::Exact } else { comm.wire() };
            let call = &call.clone().with_op(comm.guard_operator(&call.op));
            let schedule = Arc::new(Schedule::new(call, comm.choose(call, wire), &comm.topology, comm.rank)?);
            none.insert(Box::new(Cached { key, hash: key.signature.hash(), extent, schedule }))
        }
    })
}
