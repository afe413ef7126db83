//! Runs programs over a transport, one step at a time, without ever blocking.

mod brief;
mod crew;
pub mod program;
mod tiling;
mod work;

pub use brief::Brief;
pub use crew::Crew;
pub use program::Program;
pub(crate) use tiling::MAX_TILE_BYTES;
pub use tiling::Tiling;

use crate::kernel::{Form, Source, StandardFloatMode};
use crate::transport::{Delivery, Message, Transport};
use crate::{Call, Error, ErrorExt, Result};
use program::{Area, BoundStep, Operand};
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
    looks: u32,
    /// The addresses of the current step's operands.
    sources: Vec<Source>,
    destinations: Vec<*mut u8>,
    scratch: Vec<u8>,
    crew: Option<crew::Foreman>,
}

// SAFETY: the pointers mean something only during a call, under the rule that `Cursor` states.
unsafe impl Send for Executor {}

impl Executor {
    /// `spins` says whether the peers run on other cores and answer within a few crossings.
    pub fn new(transport: Box<dyn Transport>, crew: Option<Arc<Crew>>, spins: bool) -> Self {
        let (sources, destinations, scratch) = Default::default();
        let (looks, crew) = (if spins { 24 } else { 1 }, crew.map(crew::Foreman::new));
        Self { transport, steps_done: 0, salts: [0; 2], looks, sources, destinations, scratch, crew }
    }

    /// The first attempt at a call, which is all that most small ones need. Gives whether it is done.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance), and the cursor is new.
    #[inline(always)]
    pub unsafe fn begin(&mut self, program: &Program, cursor: &mut Cursor) -> Result<bool> {
        let Some(brief) = &program.brief else { return Ok(false) };
        // SAFETY: by the caller's promise.
        let done = unsafe { self.transport.run_brief(brief, cursor, self.looks) };
        self.steps_done += cursor.step as u64;
        done
    }

    /// Runs steps until one cannot run, or a round of the pipeline is over.
    ///
    /// # Safety
    /// The cursor's buffers are valid for the call that `program` was made for, and stay so until this gives
    /// `Done` or the transport is revoked. No other cursor is advanced meanwhile.
    pub unsafe fn advance(&mut self, program: &Program, cursor: &mut Cursor) -> Result<Progress> {
        if program.widest_step > self.sources.len() || program.scratch_copies > 0 {
            self.make_room(program)?;
        }
        // SAFETY: by the caller's promise.
        let stop = unsafe { self.run_round(program, cursor) }?;
        let unflushed = self.transport.poll()?;
        Ok(match stop {
            Some(progress) => progress,
            None if cursor.round + 1 == program.rounds => unflushed.map_or(Progress::Done, Progress::Waiting),
            None => {
                (cursor.round, cursor.step) = (cursor.round + 1, 0);
                Progress::Paused
            }
        })
    }

    #[inline(never)]
    fn make_room(&mut self, program: &Program) -> Result<()> {
        let operands = program.widest_step.max(self.sources.len());
        self.sources.resize(operands, Source { data: ptr::null(), form: Form::Raw });
        self.destinations.resize(operands, ptr::null_mut());
        let bytes =
            self.scratch.len().max(program.scratch_bytes().iter().sum::<usize>() * program.scratch_copies);
        self.scratch
            .try_reserve_exact(bytes - self.scratch.len())
            .map_err(Error::system("allocate scratch memory"))?;
        self.scratch.resize(bytes, 0);
        Ok(())
    }

    #[inline(always)]
    unsafe fn run_round(&mut self, program: &Program, cursor: &mut Cursor) -> Result<Option<Progress>> {
        let (tiles, mut sent) = (program.tiling.tiles, false);
        while let Some(planned) = program.plan.steps.get(cursor.step) {
            let (tile, ragged) = (cursor.round.wrapping_sub(planned.lag), &mut None);
            let step = match &program.routines {
                _ if tile >= tiles => None,
                Some(routines) => routines[usize::from(tile + 1 == tiles)].get(cursor.step),
                None => program.bind(planned, tile).map(|step| &*ragged.insert(step)),
            };
            if let Some(step) = step {
                // The peer's answer is on its way by now. Asking for it sooner would take away the cache line
                // that the peer is about to write, which costs a second crossing.
                if std::mem::replace(&mut sent, step.sends) && step.receives && tiles == 1 {
                    self.transport.poll()?;
                }
                let scratch = match program.scratch_copies {
                    0 | 1 => 0,
                    copies => tile % copies * program.scratch_bytes().iter().sum::<usize>(),
                };
                let [input, output] = [cursor.input, cursor.output]
                    .map(|start| start.wrapping_add(tile * program.stride_bytes));
                let areas = [input, output, self.scratch.as_mut_ptr().wrapping_add(scratch)];
                // SAFETY: as for `advance`.
                if let Some(stop) = unsafe { self.attempt(program, step, areas, cursor) }? {
                    return Ok(Some(stop));
                }
            }
            cursor.step += 1;
        }
        Ok(None)
    }

    /// Runs one step, or says why it cannot run yet. `areas` are the tile's input, output and scratch.
    #[inline(always)]
    unsafe fn attempt(
        &mut self,
        program: &Program,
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
                Area::Message => match look_for(transport, from.peer, self.looks)? {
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

        let work = Work { program, step, sources, destinations, count: step.count };
        // SAFETY: binding keeps each operand within its buffer, the scratch or a message of that length.
        unsafe {
            match &mut self.crew {
                Some(crew) if work.is_worth_sharing() => crew.share(&work),
                _ => work.run(mode.as_ref()),
            }?;
            if !step.further.is_empty() {
                work::run_further(program, step, sources, destinations)?;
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
fn look_for<T: Transport + ?Sized>(
    transport: &mut T,
    peer: usize,
    mut looks: u32,
) -> Result<Option<Message>> {
    loop {
        let message = transport.peek(peer)?;
        looks -= 1;
        if message.is_some() || looks == 0 {
            return Ok(message);
        }
        std::hint::spin_loop();
    }
}
