//! Ends a follower's failed calls. Its stream has no kernel that could, so the service thread takes the leader's
//! place: wherever the stream waits, it shuts the leader out, fills the output with ones, and lets the stream go on.

use super::{BUSY, DONE, ENTRY_BYTES, ENTRY_STAMP, READY, SharedGpu};
use crate::executor::call::{DeviceCall, OUTPUT};
use crate::executor::direct::control::{Status, Word};
use crate::{KernelDevice, Memory, MemoryKind, Place, Queue};
use ccl_core::sync::Mutex;
use ccl_core::{Result, log, membership::Liveness};
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Weak};

/// Pinned bytes of all ones. A word of zeros follows them.
const ONES_BYTES: usize = 1 << 20;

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
    /// With the number of the call whose output has been filled, while that call is held.
    queue: Mutex<(Box<dyn Queue>, Option<u64>)>,
    constants: Box<dyn Memory>,
}

impl Recovery {
    /// Allocates now, as nothing may wait for the device later.
    pub fn new(device: &dyn KernelDevice, statuses: [Arc<Status>; 2]) -> Result<Self> {
        let constants = device.allocate(MemoryKind::Pinned, ONES_BYTES + 8)?;
        let start = constants.place().address() as *mut u8;
        // SAFETY: it is host memory of that size.
        unsafe {
            start.write_bytes(0xff, ONES_BYTES);
            start.add(ONES_BYTES).write_bytes(0, 8);
        }
        Ok(Self { calls: Mutex::default(), statuses, queue: Mutex::new((device.queue()?, None)), constants })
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
    pub fn advance(&self, gpu: &SharedGpu, bounce: Place) -> bool {
        self.try_advance(gpu, bounce).unwrap_or_else(|error| {
            // A device that cannot copy runs nothing else either.
            log!(Debug, "rank {}: cannot end a failed call: {error}", gpu.comm.rank);
            false
        })
    }

    fn try_advance(&self, gpu: &SharedGpu, bounce: Place) -> Result<bool> {
        let rank = gpu.comm.rank;
        if gpu.waiting_round(rank).is_none() {
            return Ok(false);
        }
        // Before any copy, so that the process is ended even if that is stuck behind another stream's.
        if let Some((_, status)) = self.current().filter(|(call, _)| call.holds) {
            status.control.note_holding();
        }
        let (queue, filled) = &mut *self.queue.lock();
        // The leader's stream says that it is busy before its kernel looks for our stamp. So with the stamp gone,
        // a leader that is not busy will not touch our buffers.
        let stamp = gpu.entries.place().at(rank * ENTRY_BYTES + ENTRY_STAMP);
        if filled.is_none() {
            // SAFETY: both are our own memory, and the wait outlasts the copy.
            unsafe { gpu.streams.upload(queue.raw(), self.constants.place().at(ONES_BYTES), stamp, 8) }?;
            queue.finish()?;
            if gpu.flag(0, BUSY).load(SeqCst) != 0
                && gpu.comm.membership.observe(0).liveness != Liveness::Dead
            {
                return Ok(false);
            }
        }
        let (Some(round), Some((call, status))) = (gpu.waiting_round(rank), self.current()) else {
            return Ok(false);
        };
        if filled.replace(call.number).is_none() {
            let _ = status.word(Word::Failed).compare_exchange(0, call.number, SeqCst, SeqCst);
            for (place, bytes) in [(call.output, call.output_bytes), (bounce, call.bounced_bytes)] {
                for offset in (0..bytes).step_by(ONES_BYTES) {
                    let (ones, bytes) = (self.constants.place(), ONES_BYTES.min(bytes - offset));
                    // SAFETY: the stream is still in the call, so its output is valid.
                    unsafe { gpu.streams.upload(queue.raw(), ones, place.at(offset), bytes) }?;
                }
            }
        }
        queue.finish()?;
        if call.holds && !status.control.is_released() {
            return Ok(false);
        }
        *filled = None;
        if round == call.rounds {
            gpu.flag(rank, READY).fetch_and(!u64::from(u32::MAX), SeqCst);
        }
        gpu.flag(rank, DONE).store(round.into(), SeqCst);
        Ok(true)
    }
}
