//! Runs schedules over a transport, one step at a time, without ever blocking.

mod channels;
mod chunking;
mod fast_path;
pub mod schedule;
mod work;
mod worker_pool;

pub use chunking::Chunking;
pub use schedule::Schedule;
pub use worker_pool::WorkerPool;

use crate::kernel::{Form, Source, StandardFloatMode};
use crate::transport::{Buffers, Delivery, FastPath, Transport, spin_for};
use crate::{Error, ErrorExt, Result};
use channels::{Channels, Share};
use schedule::{Area, BoundStep, Operand};
use std::{ptr, sync::Arc};

/// About as long as a message takes from one core to another.
const SPINS_FOR_A_MESSAGE: u32 = 24;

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
#[derive(Clone, Copy)]
pub struct Cursor {
    buffers: Buffers,
    share: Share,
    is_new: bool,
    round: usize,
    step: usize,
    /// How many of the step's operands the executor already has the addresses of.
    gathered: usize,
}

// SAFETY: whoever starts a call lends its buffers until it ends, to whichever thread drives it.
unsafe impl Send for Cursor {}

impl Cursor {
    #[inline]
    pub fn new(buffers: Buffers) -> Self {
        Self { buffers, share: Share::ALL, is_new: true, round: 0, step: 0, gathered: 0 }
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
    further_channels: Option<Box<Channels>>,
}

// SAFETY: the pointers mean something only during a call, under the rule that `Cursor` states.
unsafe impl Send for Executor {}

impl Executor {
    /// `spins` says whether the peers run on other cores and answer within a few crossings.
    pub fn new(transport: Box<dyn Transport>, spins: bool) -> Self {
        Self {
            transport,
            steps_done: 0,
            salts: [0; 2],
            spin_count: if spins { SPINS_FOR_A_MESSAGE } else { 1 },
            sources: Vec::new(),
            destinations: Vec::new(),
            scratch: Vec::new(),
            further_channels: None,
        }
    }

    /// Spreads large calls over a further channel for each of `transports`. All ranks have equally many.
    pub fn with_channels(
        self,
        transports: Vec<Box<dyn Transport>>,
        workers: Option<Arc<WorkerPool>>,
    ) -> Self {
        let spins = self.spin_count > 1;
        let channels = (!transports.is_empty()).then(|| Box::new(Channels::new(transports, workers, spins)));
        Self { further_channels: channels, ..self }
    }

    /// The first attempt at a call, which is all that most small ones need. Gives where to go on, unless it is done.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance).
    #[inline(always)]
    pub unsafe fn begin(&mut self, schedule: &Schedule, buffers: Buffers) -> Result<Option<Cursor>> {
        let Some(path) = &schedule.fast_path else { return Ok(Some(Cursor::new(buffers))) };
        // SAFETY: by the caller's promise.
        match unsafe { self.transport.run_fast_path(path, buffers, self.spin_count) }? {
            FastPath::DONE => Ok(None),
            step => {
                self.steps_done += step as u64;
                Ok(Some(Cursor { step, is_new: false, ..Cursor::new(buffers) }))
            }
        }
    }

    /// Runs steps until one cannot run, or a round of the pipeline is over.
    ///
    /// # Safety
    /// The cursor's buffers are valid for the call that `schedule` was made for, and stay so until this gives
    /// `Done` or [`cancel`](Self::cancel) returns. No other cursor is advanced meanwhile.
    #[inline]
    pub unsafe fn advance(&mut self, schedule: &Arc<Schedule>, cursor: &mut Cursor) -> Result<Progress> {
        if cursor.is_new && schedule.fast_path.is_some() {
            // SAFETY: by the caller's promise.
            let Some(stopped) = unsafe { self.begin(schedule, cursor.buffers) }? else {
                *cursor = Cursor { step: schedule.plan.steps.len(), is_new: false, ..*cursor };
                self.steps_done += 1;
                return Ok(Progress::Done);
            };
            *cursor = stopped;
        }
        let is_large = schedule.chunking.chunks > schedule.chunks_in_a_run;
        let Some(channels) = self.further_channels.take_if(|_| is_large) else {
            // SAFETY: by the caller's promise.
            return unsafe { self.advance_share(schedule, cursor) };
        };
        if std::mem::take(&mut cursor.is_new) {
            channels.open(schedule, cursor);
        }
        // SAFETY: by the caller's promise.
        let first = unsafe { self.advance_share(schedule, cursor) };
        let progress = first.and_then(|first| channels.advance(self, first));
        self.further_channels = Some(channels);
        progress
    }

    /// Gives up after a failure. On return nothing touches the buffers of the call.
    pub fn cancel(&mut self) {
        self.further_channels.iter().for_each(|channels| channels.cancel());
        self.transport.cancel();
    }

    /// [`advance`](Self::advance), for one channel. After `Done` it may be called again.
    unsafe fn advance_share(&mut self, schedule: &Schedule, cursor: &mut Cursor) -> Result<Progress> {
        if schedule.widest_step > self.sources.len() || schedule.scratch_copies > 0 {
            self.make_room(schedule)?;
        }
        let chunks = cursor.share.len(schedule);
        // SAFETY: by the caller's promise.
        let stop = unsafe { self.run_round(schedule, cursor, chunks) }?;
        let unflushed = self.transport.poll()?;
        Ok(match stop {
            Some(progress) => progress,
            None if cursor.round + 1 == chunks + schedule.depth => {
                unflushed.map_or(Progress::Done, Progress::Waiting)
            }
            None => {
                cursor.round += 1;
                cursor.step = 0;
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
    unsafe fn run_round(
        &mut self,
        schedule: &Schedule,
        cursor: &mut Cursor,
        chunks: usize,
    ) -> Result<Option<Progress>> {
        let mut has_just_sent = false;
        while let Some(planned) = schedule.plan.steps.get(cursor.step) {
            let index = cursor.round.wrapping_sub(planned.stage);
            if index >= chunks {
                cursor.step += 1;
                continue;
            }
            let chunk = cursor.share.chunk(schedule, index);
            let ragged_step;
            let step = match &schedule.bound_steps {
                Some(steps) => steps[usize::from(chunk + 1 == schedule.chunking.chunks)].get(cursor.step),
                None => {
                    ragged_step = schedule.bind(planned, chunk);
                    ragged_step.as_ref()
                }
            };
            if let Some(step) = step {
                // The peer's answer is on its way by now. Asking for it sooner would take away the cache line
                // that the peer is about to write, which costs a second crossing.
                if has_just_sent && step.receives && chunks == 1 {
                    self.transport.poll()?;
                }
                has_just_sent = step.sends;
                let scratch = match schedule.scratch_copies {
                    0 | 1 => 0,
                    copies => index % copies * schedule.scratch_bytes().iter().sum::<usize>(),
                };
                let start = chunk * schedule.stride_bytes;
                let areas = [
                    cursor.buffers.input.cast_mut().wrapping_add(start),
                    cursor.buffers.output.wrapping_add(start),
                    self.scratch.as_mut_ptr().wrapping_add(scratch),
                ];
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
                return unsafe { self.move_directly(step, message, data, cursor.buffers.stamp) };
            }
        }
        // Reading the mode takes longer than a small sum, so it is done while the messages are on their way.
        let mode = (!step.is_copy).then(StandardFloatMode::enter);
        let (transport, stamp) = (&mut *self.transport, cursor.buffers.stamp.wrapping_add(step.salt));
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
                        self.salts = [other.stamp.wrapping_sub(cursor.buffers.stamp), step.salt];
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
                Area::Published => transport.publish(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
                _ => Some(local(to)),
            };
            let Some(room) = room else {
                cursor.gathered = gathered;
                return Ok(Some(Progress::Waiting(to.peer)));
            };
            destinations[gathered - sources.len()] = room;
            gathered += 1;
        }

        // SAFETY: binding keeps each operand within its buffer, the scratch or a message of that length.
        unsafe { work::run(schedule, step, sources, &mut destinations[..step.written], mode.as_ref()) }?;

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
