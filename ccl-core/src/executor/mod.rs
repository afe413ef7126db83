//! Runs schedules over a transport, one step at a time, without ever blocking.

mod chunking;
mod fast_path;
pub mod schedule;
mod work;
mod worker_pool;

pub use chunking::Chunking;
pub(crate) use chunking::MAX_CHUNK_BYTES;
pub use fast_path::FastPath;
pub use schedule::Schedule;
pub use worker_pool::WorkerPool;

use crate::kernel::{Form, Source, StandardFloatMode};
use crate::transport::{Delivery, Message, Transport};
use crate::{Call, Error, ErrorExt, Result};
use schedule::{Area, BoundStep, Operand};
use std::{ptr, sync::Arc};
use work::Work;

/// Where an attempt to advance ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// More can be done at once.
    Paused,
    /// For a message from this rank, or for room to send it one.
    Waiting(usize),
    /// For something that cannot wake us, such as a device.
    Polling,
    /// The same, for a device that in turn waits for this rank.
    Watching(usize),
    /// The next message from this rank belongs to another call than ours; see [`Executor::salts`].
    Refused(usize),
}

/// How far one call has come.
pub struct Cursor {
    input: *mut u8,
    output: *mut u8,
    stamp: u64,
    round: usize,
    step: usize,
    /// How many of the step's operands the executor already has the addresses of.
    gathered: usize,
}

// SAFETY: whoever starts a call lends its buffers until it ends, to whichever thread drives it.
unsafe impl Send for Cursor {}

impl Cursor {
    #[inline]
    pub fn new(call: &Call, stamp: u64) -> Self {
        Self { input: call.input.cast_mut(), output: call.output, stamp, round: 0, step: 0, gathered: 0 }
    }

    /// The steps done in this round.
    pub fn step(&self) -> usize {
        self.step
    }
}

/// A transport, and the working memory of the one call that runs on it.
pub struct Executor {
    pub transport: Box<dyn Transport>,
    /// Rises with every step, so that a waiter can tell slow from stuck.
    pub steps_done: u64,
    /// After a refusal: how far that message's stamp, and the one expected, are above our digest.
    pub salts: [u64; 2],
    /// How often to look for a message before giving up on a step. Looking again here is far quicker than
    /// coming back through the caller's wait.
    spin_count: u32,
    /// The addresses of the current step's operands.
    sources: Vec<Source>,
    destinations: Vec<*mut u8>,
    scratch: Vec<u8>,
    worker_pool: Option<worker_pool::PoolHandle>,
}

// SAFETY: the pointers mean something only during a call, under the rule that `Cursor` states.
unsafe impl Send for Executor {}

impl Executor {
    /// `spins` says whether the peers run on other cores and answer within a few crossings.
    pub fn new(transport: Box<dyn Transport>, worker_pool: Option<Arc<WorkerPool>>, spins: bool) -> Self {
        let (sources, destinations, scratch) = Default::default();
        let (spin_count, worker_pool) =
            (if spins { 24 } else { 1 }, worker_pool.map(worker_pool::PoolHandle::new));
        Self {
            transport,
            steps_done: 0,
            salts: [0; 2],
            spin_count,
            sources,
            destinations,
            scratch,
            worker_pool,
        }
    }

    /// The first attempt at a call, which is all that most small ones need. Gives whether it is done.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance), and the cursor is new.
    #[inline(always)]
    pub unsafe fn begin(&mut self, schedule: &Schedule, cursor: &mut Cursor) -> Result<bool> {
        let Some(fast_path) = &schedule.fast_path else { return Ok(false) };
        // SAFETY: by the caller's promise.
        let done = unsafe { self.transport.run_fast_path(fast_path, cursor, self.spin_count) };
        self.steps_done += cursor.step as u64;
        done
    }

    /// Runs steps until one cannot run, or a round of the pipeline is over.
    ///
    /// # Safety
    /// The cursor's buffers are valid for the call that `schedule` was made for, and stay so until this gives
    /// `Done` or the transport is revoked. No other cursor is advanced meanwhile.
    pub unsafe fn advance(&mut self, schedule: &Schedule, cursor: &mut Cursor) -> Result<Progress> {
        if schedule.widest_step > self.sources.len() || schedule.scratch_copies > 0 {
            self.make_room(schedule)?;
        }
        // SAFETY: by the caller's promise.
        let stop = unsafe { self.run_round(schedule, cursor) }?;
        let unflushed = self.transport.poll()?;
        Ok(match stop {
            Some(progress) => progress,
            None if cursor.round + 1 == schedule.rounds => {
                unflushed.map_or(Progress::Done, Progress::Waiting)
            }
            None => {
                (cursor.round, cursor.step) = (cursor.round + 1, 0);
                Progress::Paused
            }
        })
    }

    #[inline(never)]
    fn make_room(&mut self, schedule: &Schedule) -> Result<()> {
        let operands = schedule.widest_step.max(self.sources.len());
        self.sources.resize(operands, Source { data: ptr::null(), form: Form::Raw });
        self.destinations.resize(operands, ptr::null_mut());
        let bytes =
            self.scratch.len().max(schedule.scratch_bytes().iter().sum::<usize>() * schedule.scratch_copies);
        self.scratch
            .try_reserve_exact(bytes - self.scratch.len())
            .map_err(Error::system("allocate scratch memory"))?;
        self.scratch.resize(bytes, 0);
        Ok(())
    }

    #[inline(always)]
    unsafe fn run_round(&mut self, schedule: &Schedule, cursor: &mut Cursor) -> Result<Option<Progress>> {
        let (chunks, mut sent) = (schedule.chunking.chunks, false);
        while let Some(planned) = schedule.plan.steps.get(cursor.step) {
            let (chunk, ragged) = (cursor.round.wrapping_sub(planned.stage), &mut None);
            let step = match &schedule.bound_steps {
                _ if chunk >= chunks => None,
                Some(bound_steps) => bound_steps[usize::from(chunk + 1 == chunks)].get(cursor.step),
                None => schedule.bind(planned, chunk).map(|step| &*ragged.insert(step)),
            };
            if let Some(step) = step {
                // The peer's answer is on its way by now. Asking for it sooner would take away the cache line
                // that the peer is about to write, which costs a second crossing.
                if std::mem::replace(&mut sent, step.sends) && step.receives && chunks == 1 {
                    self.transport.poll()?;
                }
                let scratch = match schedule.scratch_copies {
                    0 | 1 => 0,
                    copies => chunk % copies * schedule.scratch_bytes().iter().sum::<usize>(),
                };
                let [input, output] = [cursor.input, cursor.output]
                    .map(|start| start.wrapping_add(chunk * schedule.stride_bytes));
                let areas = [input, output, self.scratch.as_mut_ptr().wrapping_add(scratch)];
                // SAFETY: as for `advance`.
                if let Some(stop) = unsafe { self.attempt(schedule, step, areas, cursor) }? {
                    return Ok(Some(stop));
                }
            }
            cursor.step += 1;
        }
        Ok(None)
    }

    /// Runs one step, or says why it cannot run yet. `areas` are the chunk's input, output and scratch.
    #[inline(always)]
    unsafe fn attempt(
        &mut self,
        schedule: &Schedule,
        step: &BoundStep,
        areas: [*mut u8; 3],
        cursor: &mut Cursor,
    ) -> Result<Option<Progress>> {
        let local = |operand: &Operand| areas[(operand.area as usize).min(2)].wrapping_add(operand.offset);
        if step.may_go_direct && cursor.gathered == 0 {
            let (from, to) = (&step.sources[0], &step.destinations[0]);
            let (message, data) = if step.sends { (to, local(from)) } else { (from, local(to)) };
            if self.transport.prefers_direct(message.peer, message.bytes) {
                // SAFETY: as for `advance`.
                return unsafe { self.move_directly(step, message, data, cursor.stamp) };
            }
        }
        // Reading the mode takes longer than a small sum, so it is done while the messages are on their way.
        let mode = (!step.is_copy).then(StandardFloatMode::enter);
        let (transport, stamp) = (&mut *self.transport, cursor.stamp.wrapping_add(step.salt));
        let sources = &mut self.sources[..step.sources.len()];
        let destinations = &mut self.destinations[..step.destinations.len()];

        let mut gathered = std::mem::take(&mut cursor.gathered);
        while let Some(from) = step.sources.get(gathered) {
            let data = match from.area {
                Area::Message => match spin_for(transport, from.peer, self.spin_count)? {
                    Some(message) if (message.stamp, message.len) == (stamp, from.bytes) => {
                        message.data.as_ptr()
                    }
                    other => {
                        cursor.gathered = gathered;
                        let Some(other) = other else { return Ok(Some(Progress::Waiting(from.peer))) };
                        self.salts = [other.stamp.wrapping_sub(cursor.stamp), step.salt];
                        return Ok(Some(Progress::Refused(from.peer)));
                    }
                },
                _ => local(from),
            };
            sources[gathered] = Source { data, form: from.form };
            gathered += 1;
        }
        while let Some(to) = step.destinations.get(gathered - sources.len()) {
            let room = match to.area {
                Area::Message => transport.reserve(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
                Area::Reply => transport.reserve_reply(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
                _ => Some(local(to)),
            };
            let Some(room) = room else {
                cursor.gathered = gathered;
                return Ok(Some(Progress::Waiting(to.peer)));
            };
            destinations[gathered - sources.len()] = room;
            gathered += 1;
        }

        let work = Work { schedule, step, sources, destinations, count: step.count };
        // SAFETY: binding keeps each operand within its buffer, the scratch or a message of that length.
        unsafe {
            match &mut self.worker_pool {
                Some(worker_pool) if work.is_worth_sharing() => worker_pool.share(&work),
                _ => work.run(mode.as_ref()),
            }?;
            if !step.further.is_empty() {
                work::run_further(schedule, step, sources, destinations)?;
            }
        }

        if step.receives {
            step.sources
                .iter()
                .filter(|from| from.is_message())
                .try_for_each(|from| transport.release(from.peer))?;
        }
        if step.sends {
            let mut messages = step.destinations.iter().filter(|to| to.is_message());
            messages.try_for_each(|to| transport.commit(to.peer, to.bytes, stamp))?;
        }
        self.steps_done += 1;
        Ok(None)
    }

    #[inline(never)]
    unsafe fn move_directly(
        &mut self,
        step: &BoundStep,
        message: &Operand,
        data: *mut u8,
        digest: u64,
    ) -> Result<Option<Progress>> {
        let (peer, bytes, stamp) = (message.peer, message.bytes, digest.wrapping_add(step.salt));
        let delivery = if step.receives {
            // SAFETY: the step is tried again with the same memory until it is done or the transport is revoked.
            unsafe { self.transport.receive_direct(peer, data, bytes, stamp) }?
        } else {
            // SAFETY: as above.
            let sent = unsafe { self.transport.send_direct(peer, data, bytes, stamp) }?;
            if sent { Delivery::Done } else { Delivery::Pending }
        };
        self.steps_done += u64::from(delivery == Delivery::Done);
        Ok(match delivery {
            Delivery::Done => None,
            Delivery::Pending => Some(Progress::Waiting(peer)),
            Delivery::Unexpected { stamp, .. } => {
                self.salts = [stamp.wrapping_sub(digest), step.salt];
                Some(Progress::Refused(peer))
            }
        })
    }
}

#[inline(always)]
fn spin_for<T: Transport + ?Sized>(
    transport: &mut T,
    peer: usize,
    mut spin_count: u32,
) -> Result<Option<Message>> {
    loop {
        let message = transport.peek(peer)?;
        spin_count -= 1;
        if message.is_some() || spin_count == 0 {
            return Ok(message);
        }
        std::hint::spin_loop();
    }
}
