//! A copy between a staging buffer and device memory, as a message from the NIC to itself. The device's driver cannot
//! be asked, since it may be locked by a thread that waits for the very kernel which waits for this data.

use super::{Destination, Rails, Route, Slot};
use crate::net::{Posted, Span};
use crate::ofi::abi;
use ccl_core::{Result, error};
use std::time::{Duration, Instant};

const RECEIVE: Slot = 0;
const SEND: Slot = 1;
const TIMEOUT: Duration = Duration::from_secs(10);

impl Rails {
    /// Waits until the copy is complete. No other message to the zero-copy port has this `tag`.
    ///
    /// # Safety
    /// The spans are valid, equally long, and fit in a message.
    pub unsafe fn copy(&mut self, from: Span, to: Span, tag: u64) -> Result<()> {
        self.copy_failure = None;
        // SAFETY: by the caller, and both operations have ended before this returns.
        let outcome = unsafe { self.run_copy(from, to, tag) };
        if outcome.is_err() {
            self.cancel_in(RECEIVE);
            self.cancel_in(SEND);
            while !(self.reclaim_in(RECEIVE) && self.reclaim_in(SEND)) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        outcome
    }

    unsafe fn run_copy(&mut self, from: Span, to: Span, tag: u64) -> Result<()> {
        let (port, began) = (self.zero_copy_port()?, Instant::now());
        let name = self.rails[0].endpoint(port)?.name()?;
        let receive = Route { rail: 0, port, peer: None, tag, to: None };
        let itself = Destination { name: &name, completion: abi::FI_TRANSMIT_COMPLETE };
        let send = Route { to: Some(itself), ..receive };
        for (slot, route, span) in [(RECEIVE, receive, to), (SEND, send, from)] {
            // SAFETY: as for `copy`.
            while unsafe { self.post_in(slot, route, span) }? != Posted::Pending {
                self.wait_for_copy(began)?;
            }
        }
        while self.operations[RECEIVE].is_some() || self.operations[SEND].is_some() {
            self.wait_for_copy(began)?;
        }
        Ok(())
    }

    fn wait_for_copy(&mut self, began: Instant) -> Result<()> {
        if began.elapsed() > TIMEOUT {
            return Err(error!(System, "the NIC did not copy to or from device memory in {TIMEOUT:?}"));
        }
        std::thread::yield_now();
        self.progress()?;
        self.copy_failure.take().map_or(Ok(()), Err)
    }
}
