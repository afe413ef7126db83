//! Runs schedules over a transport, one step at a time, without ever blocking.

mod bound_step;
mod channels;
mod chunking;
mod fast_path;
mod in_flight;
mod narrowing;
pub mod schedule;
mod stream;
mod work;
mod worker_pool;

pub use chunking::Chunking;
pub use narrowing::NarrowedMessage;
pub(crate) use schedule::MIN_DIRECT_BYTES;
pub use schedule::Schedule;
pub use stream::Stream;
pub use worker_pool::WorkerPool;

use crate::kernel::{Form, Source, StandardFloatMode};
use crate::transport::{Buffers, FastPath, Transport, spin_for};
use crate::{Error, ErrorExt, Result};
use bound_step::{Area, BoundStep, Operand};
use channels::{Channels, Share};
use in_flight::{Admission, InFlight};
use std::{borrow::Cow, ptr, sync::Arc};
use work::Work;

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

/// A round, and a step of the plan.
type Position = (usize, usize);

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
    /// Whether a step has skipped staging, so that transfers may be in flight.
    is_direct: bool,
}

// SAFETY: whoever starts a call lends its buffers until it ends, to whichever thread drives it.
unsafe impl Send for Cursor {}

impl Cursor {
    #[inline]
    pub fn new(buffers: Buffers) -> Self {
        Self { buffers, share: Share::ALL, is_new: true, round: 0, step: 0, gathered: 0, is_direct: false }
    }

    /// The steps done in this round.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The step at a position of a channel that has so many `chunks`, with its input, output and scratch. `None`
    /// if it has nothing to do in that round.
    #[inline(always)]
    fn locate<'a>(
        &self,
        schedule: &'a Schedule,
        (round, step): Position,
        chunks: usize,
        scratch: *mut u8,
    ) -> Option<(Cow<'a, BoundStep>, [*mut u8; 3])> {
        let planned = &schedule.plan.steps[step];
        let index = round.checked_sub(planned.stage).filter(|&index| index < chunks)?;
        let chunk = self.share.chunk(schedule, index);
        let step = match &schedule.bound_steps {
            Some(steps) => {
                Cow::Borrowed(steps[usize::from(chunk + 1 == schedule.chunking.chunks)].get(step)?)
            }
            None => Cow::Owned(schedule.bind(planned, chunk)?),
        };
        let scratch_offset = match schedule.scratch_copies {
            0 | 1 => 0,
            copies => index % copies * schedule.scratch_bytes().iter().sum::<usize>(),
        };
        let start = chunk * schedule.stride_bytes;
        let input = self.buffers.input.cast_mut().wrapping_add(start);
        Some((step, [input, self.buffers.output.wrapping_add(start), scratch.wrapping_add(scratch_offset)]))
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
    /// Made by the first call that moves data without staging.
    in_flight: Option<Box<InFlight>>,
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
            in_flight: None,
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
        // SAFETY: by the caller's promise.
        let progress = unsafe { self.advance_round(schedule, cursor) }?;
        Ok(match self.transport.poll()? {
            Some(unflushed) if progress == Progress::Done => Progress::Waiting(unflushed),
            _ => progress,
        })
    }

    /// The same, without polling the transport.
    #[inline(always)]
    unsafe fn advance_round(&mut self, schedule: &Schedule, cursor: &mut Cursor) -> Result<Progress> {
        if schedule.widest_step > self.sources.len() || schedule.scratch_copies > 0 {
            self.make_room(schedule)?;
        }
        let chunks = cursor.share.len(schedule);
        // SAFETY: by the caller's promise.
        let mut stop = unsafe { self.run_round(schedule, cursor, chunks) }?;
        let is_last_round = cursor.round + 1 == chunks + schedule.depth;
        if cursor.is_direct && (stop.is_some() || is_last_round) {
            stop = self.complete_transfers(cursor, stop)?;
        }
        Ok(match stop {
            Some(progress) => progress,
            None if is_last_round => Progress::Done,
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
        while cursor.step < schedule.plan.steps.len() {
            let position = (cursor.round, cursor.step);
            if let Some((step, areas)) = cursor.locate(schedule, position, chunks, self.scratch.as_mut_ptr())
            {
                // The peer's answer is on its way by now. Asking for it sooner would take away the cache line
                // that the peer is about to write, which costs a second crossing.
                if has_just_sent && step.receives && chunks == 1 {
                    self.transport.poll()?;
                }
                has_just_sent = step.sends;
                let admission = if step.may_go_direct || cursor.is_direct {
                    // SAFETY: as for `advance`.
                    unsafe { self.admit(schedule, &step, areas, cursor) }?
                } else {
                    Admission::Staged
                };
                let stop = match admission {
                    // SAFETY: as for `advance`, and no transfer in flight conflicts with the step.
                    Admission::Staged => unsafe { self.attempt(schedule, &step, areas, cursor) }?,
                    Admission::Posted => None,
                    Admission::Blocked(peer) => Some(Progress::Waiting(peer)),
                };
                if stop.is_some() {
                    return Ok(stop);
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
        // Reading the mode takes longer than a small sum, so it is done while the messages are on their way.
        let mode = (!step.is_copy).then(StandardFloatMode::enter);
        let (transport, stamp) = (&mut *self.transport, cursor.buffers.stamp.wrapping_add(step.salt));
        let lent = step.lendable.as_ref().and_then(|operand| {
            let Buffers { input, output, .. } = cursor.buffers;
            let may_lend = input.addr().abs_diff(output.addr()) >= schedule.lending_distance;
            ptr::NonNull::new(local(operand))
                .filter(|&data| may_lend && transport.is_lendable(data, operand.bytes))
        });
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
            let room = match (to.area, lent) {
                (Area::Input | Area::Output | Area::Scratch, _) => Some(local(to)),
                (_, Some(data)) => transport.lend(to.peer, data, to.bytes)?.map(ptr::NonNull::as_ptr),
                (Area::Message, _) => transport.reserve(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
                (Area::Reply, _) => transport.reserve_reply(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
                (Area::Published, _) => transport.publish(to.peer, to.bytes)?.map(ptr::NonNull::as_ptr),
            };
            let Some(room) = room else {
                cursor.gathered = gathered;
                return Ok(Some(Progress::Waiting(to.peer)));
            };
            destinations[gathered - sources.len()] = room;
            gathered += 1;
        }

        let written = lent.map_or(step.written, |data| drop_lent(step, destinations, data.as_ptr()));
        // What a peer is about to read should stay in the cache.
        let streams = step.streams && step.lendable.is_none_or(|it| lent.is_none() || it.area == Area::Input);
        let work = Work { schedule, step, streams, mode: mode.as_ref() };
        // SAFETY: binding keeps each operand within its buffer, the scratch or a message of that length.
        unsafe { work.run(sources, &mut destinations[..written]) }?;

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
}

/// Takes the messages that are `lent` out of a step's addresses, and gives how many addresses are left to write.
fn drop_lent(step: &BoundStep, destinations: &mut [*mut u8], lent: *mut u8) -> usize {
    let mut written = 0;
    for (index, to) in step.destinations.iter().enumerate() {
        if !to.is_message() || destinations[index] != lent {
            destinations[written] = destinations[index];
            written += 1;
        }
    }
    written
}
