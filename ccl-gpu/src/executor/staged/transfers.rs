//! Sends and receives on device buffers. Each is the host's own, on pinned memory, so it is matched and checked
//! in the same way and its other end may be a host buffer. A large one passes through a ring.

use super::{blocked::BlockedQueue, staging::aligned};
use crate::executor::transfer::{Transfer, pair_self_sends};
use crate::executor::{call::OUTPUT, fail};
use crate::{Command, Memory, Place};
use ccl_core::Result;
use ccl_core::comm::{ProgressHook, Request, Ring};
use ccl_core::executor::Progress;
use ccl_core::sync::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;

const RING_BYTES: usize = 4 << 20;

/// A transfer, and its stretch of pinned memory.
pub struct Placed {
    pub transfer: Transfer,
    offset: usize,
    shortcut: Shortcut,
}

/// A send to this very rank whose receive is in the same group is a copy on the device.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortcut {
    None,
    /// The send.
    CopyTo(Place),
    /// The receive.
    Filled,
}

impl std::ops::Deref for Placed {
    type Target = Transfer;

    fn deref(&self) -> &Transfer {
        &self.transfer
    }
}

impl Placed {
    /// The host hands a message to this very rank over in one piece.
    fn pinned_bytes(&self) -> usize {
        match self.shortcut {
            Shortcut::None if self.is_to_self() => self.bytes(),
            Shortcut::None => self.bytes().min(RING_BYTES),
            _ => 0,
        }
    }
}

/// Gives each transfer its stretch of pinned memory, and tells the bytes of them all.
pub fn lay_out(transfers: Vec<Transfer>) -> (Vec<Placed>, usize) {
    let shortcut = |(transfer, partner): (&Transfer, Option<usize>)| match partner {
        Some(receive) if transfer.sends() => Shortcut::CopyTo(transfers[receive].call.places()[OUTPUT]),
        Some(_) => Shortcut::Filled,
        None => Shortcut::None,
    };
    let shortcuts: Vec<_> = transfers.iter().zip(pair_self_sends(&transfers)).map(shortcut).collect();
    let mut all = Vec::new();
    let mut offset = 0;
    for (transfer, shortcut) in transfers.into_iter().zip(shortcuts) {
        let placed = Placed { transfer, offset, shortcut };
        offset += aligned(placed.pinned_bytes());
        all.push(placed);
    }
    (all, offset)
}

/// What the transfers behind one stream block share. The stream block opens when the last of them has ended.
struct Batch {
    blocked: BlockedQueue,
    pinned: Arc<dyn Memory>,
    /// How many transfers have started on the host, which they do in the order of their calls.
    posted: usize,
    /// How many have not succeeded yet.
    open: usize,
}

/// Moves one transfer's data once.
struct RunningTransfer {
    transfer: Placed,
    position: usize,
    batch: Arc<Mutex<Batch>>,
    ring: Option<Arc<Ring>>,
    host: Option<Request>,
    /// Bytes that were submitted to the device, and each unfinished copy's submission and end.
    submitted: usize,
    copies: VecDeque<(u64, usize)>,
    copied: usize,
    has_started: bool,
}

/// Starts the transfers behind one stream block, and gives the request of each.
pub fn start(transfers: Vec<Placed>, blocked: BlockedQueue, pinned: Arc<dyn Memory>) -> Vec<Request> {
    let batch = Arc::new(Mutex::new(Batch { blocked, pinned, posted: 0, open: transfers.len() }));
    let start = |(position, transfer): (usize, Placed)| {
        let needs_ring = transfer.shortcut == Shortcut::None && transfer.pinned_bytes() < transfer.bytes();
        transfer.comm.clone().start_progress_hook(Box::new(RunningTransfer {
            transfer,
            position,
            batch: batch.clone(),
            ring: needs_ring.then(|| Ring::new(RING_BYTES)),
            host: None,
            submitted: 0,
            copies: VecDeque::new(),
            copied: 0,
            has_started: false,
        }))
    };
    transfers.into_iter().enumerate().map(start).collect()
}

impl RunningTransfer {
    /// Submits the next copy between the buffer and pinned memory, if it can run.
    fn copy_more(&mut self, batch: &mut Batch) -> Result<()> {
        let (transfer, [input, output]) = (&self.transfer, self.transfer.call.places());
        // Without a ring, the whole message is half a lap.
        let (lap, moved) = match (&self.ring, &self.host) {
            (Some(ring), _) => (ring.lap(), ring.moved()),
            (None, Some(host)) if host.result().is_some_and(|result| result.is_ok()) => {
                (2 * transfer.bytes(), transfer.bytes())
            }
            (None, _) => (2 * transfer.bytes(), 0),
        };
        let end = transfer.bytes().min(self.submitted + lap / 2);
        if end == self.submitted || end > moved + if transfer.sends() { lap } else { 0 } {
            return Ok(());
        }
        let (pinned, bytes) =
            (batch.pinned.place().at(transfer.offset + self.submitted % lap), end - self.submitted);
        let command = match transfer.shortcut {
            Shortcut::CopyTo(receiver) => Command::copy(input, receiver, bytes),
            _ if transfer.sends() => Command::copy(input.at(self.submitted), pinned, bytes),
            _ => Command::copy(pinned, output.at(self.submitted), bytes),
        };
        // SAFETY: the buffers were checked, and the host's end is not using this half of the ring.
        self.copies.push_back((unsafe { batch.blocked.submit(command.as_slice()) }?, end));
        self.submitted = end;
        Ok(())
    }

    fn post(&mut self, pinned: Place) -> Result<()> {
        let mut call = self.transfer.call.arguments();
        let data = pinned.at(self.transfer.offset).address() as *mut u8;
        (call.input, call.output) = (data, data);
        // SAFETY: the stretch is this transfer's, and the transfer ends only once the request has.
        self.host = Some(unsafe { self.transfer.comm.post(&call, self.ring.clone()) }?);
        Ok(())
    }

    fn step(&mut self) -> Result<Progress> {
        let batch = self.batch.clone();
        let mut batch = batch.lock();
        if !batch.blocked.reached()? {
            return Ok(Progress::Polling);
        }
        let (before, bytes) = ((self.submitted, self.copied, self.has_started), self.transfer.bytes());
        while let Some(&(submission, end)) = self.copies.front()
            && batch.blocked.has_finished(submission)?
        {
            self.copies.pop_front();
            self.copied = end;
            self.ring.iter().for_each(|ring| ring.set_ready(end));
        }
        if self.transfer.shortcut == Shortcut::Filled {
            (self.submitted, self.copied) = (bytes, bytes);
        }
        self.copy_more(&mut batch)?;
        let has_data = !self.transfer.sends() || self.ring.is_some() || self.copied == bytes;
        if batch.posted == self.position && has_data {
            if self.transfer.shortcut == Shortcut::None {
                self.post(batch.pinned.place())?;
            }
            (batch.posted, self.has_started) = (self.position + 1, true);
        }
        let has_ended = self
            .host
            .as_ref()
            .map_or(Ok(self.has_started), |host| host.result().transpose().map(|result| result.is_some()))?;
        Ok(match () {
            () if has_ended && self.copied == bytes => {
                batch.open -= 1;
                batch.blocked.has_succeeded = batch.open == 0;
                Progress::Done
            }
            () if before != (self.submitted, self.copied, self.has_started) => Progress::Paused,
            () => Progress::Polling,
        })
    }
}

impl ProgressHook for RunningTransfer {
    fn advance(&mut self) -> Result<Progress> {
        let comm = self.transfer.comm.clone();
        match comm
            .check()
            .and_then(|()| self.step())
            .map_err(|error| fail(&comm, self.transfer.call.signature().name(), error))
        {
            // The transport may use the pinned memory until the host's request has ended too.
            Err(_) if self.host.as_ref().is_some_and(|host| host.result().is_none()) => Ok(Progress::Polling),
            Err(error) => {
                // The transfers after this one may be those of a communicator that is still well.
                let mut batch = self.batch.lock();
                batch.posted = batch.posted.max(self.position + 1);
                Err(error)
            }
            progress => progress,
        }
    }

    fn source(&self) -> Option<usize> {
        match self.transfer.shortcut {
            Shortcut::Filled => Some(self.transfer.comm.rank),
            _ => self.host.as_ref()?.result()?.ok()?,
        }
    }
}
