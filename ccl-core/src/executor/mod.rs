//! Runs programs over a transport, one step at a time, without ever blocking.

mod crew;
pub mod program;
mod tiling;
mod work;

pub use crew::Crew;
pub use program::Program;
pub use tiling::Tiling;

use crate::kernel::Source;
use crate::transport::{Delivery, Transport};
use crate::{Call, Result, error};
use program::{BoundStep, INPUT, MESSAGES, OUTPUT, Routine, SCRATCH, Transfer};
use std::{ptr, sync::Arc};
use work::Work;

/// Below this, a copy through staging costs less than asking whether it can be skipped.
const LEAST_DIRECT_BYTES: usize = 4 << 10;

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
    /// The next message from `peer` belongs to another call than ours. `salts` says how far its stamp, and
    /// the one we expect, are above our digest.
    Refused {
        peer: usize,
        salts: [u64; 2],
    },
}

/// How far one call has come.
pub struct Cursor {
    input: *mut u8,
    output: *mut u8,
    stamp: u64,
    round: usize,
    step: usize,
    /// How many of the step's messages are already in the executor's table.
    gathered: usize,
}

// SAFETY: whoever starts a call lends its buffers until it ends, to whichever thread drives it.
unsafe impl Send for Cursor {}

impl Cursor {
    #[inline]
    pub fn new(call: &Call, stamp: u64) -> Self {
        Self { input: call.input.cast_mut(), output: call.output, stamp, round: 0, step: 0, gathered: 0 }
    }
}

/// A transport, and the working memory of the one call that runs on it.
pub struct Executor {
    pub transport: Box<dyn Transport>,
    /// Rises with every step, so that a waiter can tell slow from stuck.
    pub steps_done: u64,
    /// The addresses of the areas and of the current step's messages.
    table: Vec<*mut u8>,
    sources: Vec<Source>,
    destinations: Vec<*mut u8>,
    scratch: Vec<u8>,
    ragged_step: Routine,
    crew: Option<crew::Foreman>,
}

// SAFETY: the pointers mean something only during a call, under the rule that `Cursor` states.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(transport: Box<dyn Transport>, crew: Option<Arc<Crew>>) -> Self {
        Self {
            transport,
            steps_done: 0,
            table: vec![ptr::null_mut(); MESSAGES],
            sources: Vec::new(),
            destinations: Vec::new(),
            scratch: Vec::new(),
            ragged_step: Routine::default(),
            crew: crew.map(crew::Foreman::new),
        }
    }

    /// Runs steps until one cannot run, or a round of the pipeline is over.
    ///
    /// # Safety
    /// The cursor's buffers are valid for the call that `program` was made for, and stay so until this gives
    /// `Done` or the transport is revoked. No other cursor is advanced meanwhile.
    #[inline]
    pub unsafe fn advance(&mut self, program: &Program, cursor: &mut Cursor) -> Result<Progress> {
        let (tiles, steps) = (program.tiling.tiles, &program.plan.steps);
        while let Some(step) = steps.get(cursor.step) {
            let tile = cursor.round.wrapping_sub(step.lag);
            if tile < tiles {
                let progress = if let Some(routines) = &program.routines {
                    let routine = &routines[usize::from(tile + 1 == tiles)];
                    // SAFETY: by the caller's promise.
                    unsafe { self.attempt(program, routine, &routine.steps[cursor.step], tile, cursor) }
                } else {
                    // SAFETY: by the caller's promise.
                    unsafe { self.attempt_ragged(program, tile, cursor) }
                }?;
                if progress != Progress::Done {
                    self.transport.poll()?;
                    return Ok(progress);
                }
                self.steps_done += 1;
            }
            cursor.step += 1;
        }
        let unflushed = self.transport.poll()?;
        if cursor.round + 1 < tiles + program.depth {
            (cursor.round, cursor.step) = (cursor.round + 1, 0);
            return Ok(Progress::Paused);
        }
        Ok(unflushed.map_or(Progress::Done, Progress::Waiting))
    }

    #[inline(never)]
    unsafe fn attempt_ragged(
        &mut self,
        program: &Program,
        tile: usize,
        cursor: &mut Cursor,
    ) -> Result<Progress> {
        let mut routine = std::mem::take(&mut self.ragged_step);
        routine.clear();
        program.bind(&program.plan.steps[cursor.step], tile, &mut routine);
        // SAFETY: as for `advance`.
        let progress = unsafe { self.attempt(program, &routine, &routine.steps[0], tile, cursor) };
        self.ragged_step = routine;
        progress
    }

    /// Runs one step, if its messages have come and there is room for those it sends.
    #[inline(always)]
    unsafe fn attempt(
        &mut self,
        program: &Program,
        routine: &Routine,
        step: &BoundStep,
        tile: usize,
        cursor: &mut Cursor,
    ) -> Result<Progress> {
        let transfers = &routine.transfers[step.transfers.clone()];
        if cursor.gathered == 0 {
            self.locate_areas(program, tile, cursor, transfers.len())?;
            if let [only] = transfers
                && only.bytes >= LEAST_DIRECT_BYTES
                && step.is_copy
                && (step.destinations, step.stretches.len()) == (1, 1)
                && self.transport.prefers_direct(only.peer, only.bytes)
            {
                // SAFETY: as for `advance`.
                return unsafe { self.move_directly(routine, step, only, cursor.stamp) };
            }
        }
        while let Some(&Transfer { peer, bytes, salt, is_reply }) = transfers.get(cursor.gathered) {
            let data = if cursor.gathered < step.receives {
                let message = self.transport.peek(peer)?;
                if let Some(message) = message
                    && (message.stamp, message.len) != (cursor.stamp.wrapping_add(salt), bytes)
                {
                    return Ok(Progress::Refused {
                        peer,
                        salts: [message.stamp.wrapping_sub(cursor.stamp), salt],
                    });
                }
                message.map(|message| message.data)
            } else if is_reply {
                self.transport.reserve_reply(peer, bytes)?
            } else {
                self.transport.reserve(peer, bytes)?
            };
            let Some(data) = data else { return Ok(Progress::Waiting(peer)) };
            self.table[MESSAGES + cursor.gathered] = data.as_ptr();
            cursor.gathered += 1;
        }
        cursor.gathered = 0;

        for stretch in &routine.stretches[step.stretches.clone()] {
            let operands = &routine.operands[stretch.first_operand..][..step.sources + step.destinations];
            let (sources, destinations) = operands.split_at(step.sources);
            let address = |operand: &program::Operand| self.table[operand.area].wrapping_add(operand.offset);
            self.sources.clear();
            self.sources
                .extend(sources.iter().map(|source| Source { data: address(source), form: source.form }));
            self.destinations.clear();
            self.destinations.extend(destinations.iter().map(address));
            let work = Work {
                program,
                step,
                sources: &self.sources,
                destinations: &self.destinations,
                count: stretch.count,
            };
            // SAFETY: binding keeps each operand within its buffer, the scratch or a message of that length.
            unsafe {
                match &mut self.crew {
                    Some(crew) if work.is_worth_sharing() => crew.share(&work),
                    _ => work.run(),
                }
            }?;
        }

        let (receives, sends) = transfers.split_at(step.receives);
        receives.iter().try_for_each(|from| self.transport.release(from.peer))?;
        sends.iter().try_for_each(|to| {
            self.transport.commit(to.peer, to.bytes, cursor.stamp.wrapping_add(to.salt))
        })?;
        Ok(Progress::Done)
    }

    #[inline(always)]
    fn locate_areas(
        &mut self,
        program: &Program,
        tile: usize,
        cursor: &Cursor,
        messages: usize,
    ) -> Result<()> {
        if self.table.len() < MESSAGES + messages {
            self.table.resize(MESSAGES + messages, ptr::null_mut());
        }
        self.table[INPUT] = cursor.input.wrapping_add(tile * program.stride_bytes);
        self.table[OUTPUT] = cursor.output.wrapping_add(tile * program.stride_bytes);
        if program.scratch_copies > 0 {
            let each: usize = program.scratch_bytes().iter().sum();
            let needed = each * program.scratch_copies;
            if let Some(more) = needed.checked_sub(self.scratch.len()) {
                self.scratch
                    .try_reserve_exact(more)
                    .map_err(|_| error!(System, "no memory for {needed} bytes of scratch"))?;
                self.scratch.resize(needed, 0);
            }
            self.table[SCRATCH] =
                self.scratch.as_mut_ptr().wrapping_add(tile % program.scratch_copies * each);
        }
        Ok(())
    }

    /// A step that only moves one stretch to or from one peer.
    unsafe fn move_directly(
        &mut self,
        routine: &Routine,
        step: &BoundStep,
        transfer: &Transfer,
        digest: u64,
    ) -> Result<Progress> {
        let local = routine.operands[routine.stretches[step.stretches.start].first_operand + step.receives];
        let data = self.table[local.area].wrapping_add(local.offset);
        let (peer, bytes, stamp) = (transfer.peer, transfer.bytes, digest.wrapping_add(transfer.salt));
        let delivery = if step.receives == 1 {
            // SAFETY: the step is tried again with the same memory until it is done or the transport is revoked.
            unsafe { self.transport.receive_direct(peer, data, bytes, stamp) }?
        } else {
            // SAFETY: as above.
            let sent = unsafe { self.transport.send_direct(peer, data, bytes, stamp) }?;
            if sent { Delivery::Done } else { Delivery::Pending }
        };
        Ok(match delivery {
            Delivery::Done => Progress::Done,
            Delivery::Pending => Progress::Waiting(peer),
            Delivery::Unexpected { stamp, .. } => {
                Progress::Refused { peer, salts: [stamp.wrapping_sub(digest), transfer.salt] }
            }
        })
    }
}
