//! Sends and receives on device buffers. Each is the host's own, on pinned memory, so it is matched and checked
//! in the same way and its other end may be a host buffer. A large one passes through a ring.

use super::call::{DeviceCall, OUTPUT};
use super::{On, blocked::BlockedQueue, relay::Recipe, staging::aligned};
use crate::{Command, Device, Memory, Place};
use ccl_core::comm::{Comm, ProgressHook, Request, Ring};
use ccl_core::executor::Progress;
use ccl_core::{Call, Collective, Result};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};

const RING_BYTES: usize = 4 << 20;

/// Arbitrary, and far from the tags that programs use.
const ALLTOALLV_TAG: u64 = 0xa117_0a11_9e37_79b9;

/// One send or receive, and its stretch of pinned memory.
pub struct Transfer {
    pub comm: Arc<Comm>,
    pub call: DeviceCall,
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

impl Transfer {
    pub fn new(comm: Arc<Comm>, call: DeviceCall) -> Self {
        Self { comm, call, offset: 0, shortcut: Shortcut::None }
    }

    fn sends(&self) -> bool {
        self.call.collective() == Collective::Send
    }

    fn is_to_self(&self) -> bool {
        self.call.arguments().root == self.comm.rank
    }

    fn bytes(&self) -> usize {
        self.call.extent.larger()
    }

    /// The host hands a message to this very rank over in one piece.
    fn pinned_bytes(&self) -> usize {
        match self.shortcut {
            Shortcut::None if self.is_to_self() => self.bytes(),
            Shortcut::None => self.bytes().min(RING_BYTES),
            _ => 0,
        }
    }
}

/// A captured alltoallv is replayed as a send to and a receive from every rank.
pub fn pairs_of(comm: &Arc<Comm>, device: &dyn Device, whole: &DeviceCall) -> Result<Vec<Transfer>> {
    let (call, on) = (whole.arguments(), On::queue(whole.queue.clone()));
    let [mut input, mut output] = whole.places().map(|place| place.address() as *mut u8);
    let mut transfers = Vec::new();
    for (peer, (&sent, &received)) in call.input_counts.iter().zip(call.output_counts).enumerate() {
        for transfer in [
            Call::send(input, sent, call.dtype, peer, ALLTOALLV_TAG),
            Call::recv(output, received, call.dtype, peer, ALLTOALLV_TAG),
        ] {
            transfers.push(Transfer::new(comm.clone(), DeviceCall::new(comm, device, &transfer, &on)?));
        }
        (input, output) =
            (input.wrapping_add(sent * call.dtype.size()), output.wrapping_add(received * call.dtype.size()));
    }
    Ok(transfers)
}

fn find_shortcuts(transfers: &mut [Transfer]) {
    let envelope = |transfer: &Transfer| {
        let call = transfer.call.arguments();
        (transfer.is_to_self() && transfer.shortcut == Shortcut::None)
            .then_some((Arc::as_ptr(&transfer.comm), call.tag))
    };
    for send in 0..transfers.len() {
        let Some(key) = envelope(&transfers[send]).filter(|_| transfers[send].sends()) else { continue };
        let Some(receive) =
            transfers.iter().position(|transfer| !transfer.sends() && envelope(transfer) == Some(key))
        else {
            continue;
        };
        let contents = [send, receive]
            .map(|transfer| transfers[transfer].call.arguments())
            .map(|call| (call.count, call.dtype));
        if contents[0] == contents[1] {
            transfers[send].shortcut = Shortcut::CopyTo(transfers[receive].call.places()[OUTPUT]);
            transfers[receive].shortcut = Shortcut::Filled;
        }
    }
}

/// Gives each transfer its stretch of pinned memory, and tells the bytes of them all.
pub fn lay_out(transfers: &mut [Transfer]) -> usize {
    find_shortcuts(transfers);
    transfers.iter_mut().fold(0, |offset, transfer| {
        transfer.offset = offset;
        offset + aligned(transfer.pinned_bytes())
    })
}

/// How many copies the transfers submit to the device: one for each half of a ring.
pub fn submissions(transfers: &[Transfer]) -> usize {
    transfers.iter().map(|transfer| transfer.bytes().div_ceil(RING_BYTES / 2)).sum()
}

/// What the transfers behind one stream block share. The stream block opens when the last of them has ended.
struct Batch {
    blocked: BlockedQueue,
    pinned: Arc<dyn Memory>,
    /// How many transfers have started on the host, which they do in the order of their calls.
    posted: usize,
}

/// Moves one transfer's data once.
struct RunningTransfer {
    transfer: Arc<Transfer>,
    position: usize,
    batch: Arc<Mutex<Batch>>,
    ring: Option<Arc<Ring>>,
    host: Option<Request>,
    /// Bytes that were submitted to the device, and each unfinished copy's ticket and end.
    submitted: usize,
    copies: VecDeque<(u64, usize)>,
    copied: usize,
    has_started: bool,
}

/// Starts the transfers behind one stream block, and gives the request of each.
pub fn start(transfers: &[Arc<Transfer>], blocked: BlockedQueue, pinned: Arc<dyn Memory>) -> Vec<Request> {
    let batch = Arc::new(Mutex::new(Batch { blocked, pinned, posted: 0 }));
    let start = |(position, transfer): (usize, &Arc<Transfer>)| {
        let needs_ring = transfer.shortcut == Shortcut::None && transfer.pinned_bytes() < transfer.bytes();
        transfer.comm.start_progress_hook(Box::new(RunningTransfer {
            transfer: transfer.clone(),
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
    transfers.iter().enumerate().map(start).collect()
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
        while let Some(&(ticket, end)) = self.copies.front()
            && batch.blocked.has_finished(ticket)?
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
            () if has_ended && self.copied == bytes => Progress::Done,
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
            .map_err(|error| comm.fail(super::own_fault(&comm, &self.transfer.call, error)))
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

/// Sends and receives in a captured graph: whenever its stream reaches their relay, they are started afresh.
pub struct Replayed {
    pub transfers: Vec<Arc<Transfer>>,
    pub recipe: Recipe,
    pub pinned: Arc<dyn Memory>,
    pub running: Vec<Request>,
    pub is_closing: Arc<AtomicBool>,
}

impl ProgressHook for Replayed {
    fn advance(&mut self) -> Result<Progress> {
        self.running.retain(|request| request.result().is_none());
        if !self.running.is_empty() {
            return Ok(Progress::Polling);
        }
        if self.is_closing.load(Acquire)
            || self.transfers.iter().any(|transfer| transfer.comm.check().is_err())
        {
            self.recipe.cell.release_for_ever();
            return Ok(Progress::Done);
        }
        if !self.recipe.cell.is_reached() {
            return Ok(Progress::Polling);
        }
        self.running =
            start(&self.transfers, BlockedQueue::new(self.recipe.block(), None), self.pinned.clone());
        Ok(Progress::Paused)
    }
}
