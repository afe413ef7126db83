//! Ends a follower's failed calls. Its stream has no kernel that could, so a thread takes the leader's place:
//! wherever the stream waits, it shuts the leader out, fills the output with ones, and lets the stream go on.
//!
//! The program may be waiting for that stream inside the driver, so this thread calls the driver only through a
//! [`Filler`].

use super::{BUSY, DONE, ENTRY_STAMP, READY, SharedGpu, entry_of};
use crate::executor::call::{DeviceCall, OUTPUT};
use crate::executor::direct::control::{Status, Word};
use crate::executor::failure::{FILL_TIMEOUT, end_process_if_stuck, end_process_unfilled};
use crate::streams::Filler;
use crate::{Memory, Place};
use ccl_core::sync::Mutex;
use ccl_core::{Result, membership::Liveness};
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Weak};
use std::time::Instant;

#[derive(Clone, Copy)]
struct Call {
    number: u64,
    output: Place,
    output_bytes: usize,
    rounds: u32,
    bounced_bytes: usize,
    holds: bool,
}

#[derive(Default)]
struct Calls {
    queued: VecDeque<Call>,
    captured: HashMap<u64, (Call, Weak<()>)>,
}

pub struct Recovery {
    calls: Mutex<Calls>,
    /// Those of ordinary calls, and of captured ones.
    statuses: [Arc<Status>; 2],
    filling: Mutex<Filling>,
}

#[derive(Default)]
struct Filling {
    filler: Option<Box<dyn Filler>>,
    /// Whether the output of the call that the stream is in has been filled, while that call is held.
    is_filled: bool,
    /// The rounds of that call that have failed so far.
    failed_rounds: u32,
    /// When the driver began to refuse fills.
    failing_since: Option<Instant>,
}

impl Filling {
    /// # Safety
    /// As for [`Filler::fill`].
    unsafe fn fill(&mut self, gpu: &SharedGpu, place: Place, bytes: usize, value: u8) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        end_process_if_stuck(&gpu.comm, || {
            let filler = self.filler.get_or_insert_with(|| gpu.streams.filler());
            // SAFETY: by the caller's promise.
            unsafe { filler.fill(place, bytes, value) }
        })
    }
}

impl Recovery {
    pub fn new(statuses: [Arc<Status>; 2]) -> Self {
        Self { calls: Mutex::default(), statuses, filling: Mutex::default() }
    }

    pub fn note(
        &self,
        number: u64,
        call: &DeviceCall,
        rounds: usize,
        bounced_bytes: usize,
        holds: bool,
        graph: Option<Weak<()>>,
    ) {
        let (output, output_bytes) = (call.places()[OUTPUT], call.extent.output);
        let call = Call { number, output, output_bytes, rounds: rounds as u32, bounced_bytes, holds };
        let mut calls = self.calls.lock();
        match graph {
            Some(graph) => {
                if calls.captured.len() == calls.captured.capacity() {
                    calls.captured.retain(|_, (_, graph)| graph.strong_count() > 0);
                }
                calls.captured.insert(number, (call, graph));
            }
            None => {
                while calls.queued.front().is_some_and(|oldest| self.statuses[0].has_finished(oldest.number))
                {
                    calls.queued.pop_front();
                }
                calls.queued.push_back(call);
            }
        }
    }

    pub fn is_due(&self) -> bool {
        self.statuses[0].control.is_cancelled()
    }

    /// The call that the stream is in, and its status.
    fn current(&self) -> Option<(Call, &Status)> {
        let ([ordinary, captured], calls) = (&self.statuses, self.calls.lock());
        match captured.load(Word::Replaying) {
            0 => calls
                .queued
                .iter()
                .find(|call| !ordinary.has_finished(call.number))
                .map(|&call| (call, &**ordinary)),
            number => calls.captured.get(&number).map(|&(call, _)| (call, &**captured)),
        }
    }

    /// Says whether the stream was let go on.
    pub fn advance(&self, gpu: &SharedGpu, bounce: &dyn Memory) -> bool {
        let advanced = self.try_advance(gpu, bounce);
        let failing_since = &mut self.filling.lock().failing_since;
        match &advanced {
            Ok(_) => *failing_since = None,
            // If the program's own kernel has broken the context, the program gets the time to report that.
            Err(error) if failing_since.get_or_insert_with(Instant::now).elapsed() > FILL_TIMEOUT => {
                end_process_unfilled(error)
            }
            Err(_) => {}
        }
        advanced.unwrap_or(false)
    }

    fn try_advance(&self, gpu: &SharedGpu, bounce: &dyn Memory) -> Result<bool> {
        let rank = gpu.comm.rank;
        if gpu.waiting_round(rank).is_none() {
            return Ok(false);
        }
        if let Some((_, status)) = self.current().filter(|(call, _)| call.holds) {
            status.control.note_holding();
        }
        let mut filling = self.filling.lock();
        // The leader's stream says that it is busy before its kernel looks for our stamp. So with the stamp gone,
        // a leader that is not busy will not touch our buffers.
        if !filling.is_filled {
            let stamp = entry_of(bounce).at(ENTRY_STAMP);
            // SAFETY: the word is this rank's, and its stream is waiting.
            unsafe { filling.fill(gpu, stamp, 8, 0) }?;
            if gpu.flag(0, BUSY).load(SeqCst) != 0
                && gpu.comm.membership.observe(0).liveness != Liveness::Dead
            {
                return Ok(false);
            }
        }
        let (Some(round), Some((call, status))) = (gpu.waiting_round(rank), self.current()) else {
            return Ok(false);
        };
        if !filling.is_filled {
            let _ = status.word(Word::Failed).compare_exchange(0, call.number, SeqCst, SeqCst);
            // The stream copies the bounce buffer to the output, which then needs no fill unless a round succeeded.
            let is_all_bounced = call.bounced_bytes > 0 && filling.failed_rounds + 1 == round;
            let output_bytes = if is_all_bounced { 0 } else { call.output_bytes };
            for (place, bytes) in [(call.output, output_bytes), (bounce.place(), call.bounced_bytes)] {
                // SAFETY: the stream is still in the call, so its output is valid.
                unsafe { filling.fill(gpu, place, bytes, 0xff) }?;
            }
            filling.failed_rounds += 1;
            filling.is_filled = true;
        }
        if call.holds && !status.control.is_released() {
            return Ok(false);
        }
        filling.is_filled = false;
        if round == call.rounds {
            filling.failed_rounds = 0;
            gpu.flag(rank, READY).fetch_and(!u64::from(u32::MAX), SeqCst);
        }
        gpu.flag(rank, DONE).store(round.into(), SeqCst);
        Ok(true)
    }
}
