//! Taking memory back from the provider.
//!
//! A send that has begun can be taken back only by closing its endpoint. So sends from the caller's memory
//! leave through a second endpoint, which receives nothing and whose name no peer needs: closing that one
//! leaves the network whole for the survivors of a failure.

use super::{MAIN, Operation, OperationState, Rails, ZERO_COPY};
use crate::net::{Peer, Token};
use crate::ofi::objects::Direction;
use ccl_core::{Error, error};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// How long a cancelled send may take to end by itself before its endpoint is closed.
const SEND_TIMEOUT: Duration = Duration::from_millis(200);
/// The same for a receive, where closing ends the whole network.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(5);

impl Rails {
    pub fn cancel(&mut self, token: Token) {
        let Some(&Some(Operation { rail, endpoint, .. })) = self.operations.get(token) else {
            return;
        };
        if endpoint == MAIN {
            self.cancel_receive(token, OperationState::Fixed);
        }
        let deadline = Instant::now() + if endpoint == ZERO_COPY { SEND_TIMEOUT } else { RECEIVE_TIMEOUT };
        while self.progress().is_ok() && self.operations[token].is_some() {
            if Instant::now() < deadline {
                std::thread::yield_now();
            } else if endpoint == ZERO_COPY {
                let cause = error!(System, "the send was dropped together with that of a failed call");
                return self.close(rail, ZERO_COPY, &cause);
            } else {
                return self.close_all(error!(
                    System,
                    "libfabric was closed to take back a buffer from a peer that stopped in mid-transfer"
                ));
            }
        }
    }

    /// Gives up the receives from a process that has ended, whose pieces have these `tags`, and its addresses.
    pub fn remove_peer(&mut self, peer: Peer, tags: RangeInclusive<u64>) {
        for token in 0..self.operations.len() {
            let Some(Operation { transfer, .. }) = &self.operations[token] else { continue };
            if transfer.direction == Direction::Receive && tags.contains(&transfer.tag) {
                self.cancel_receive(token, OperationState::Fixed);
            }
        }
        for (index, rail) in self.rails.iter_mut().enumerate() {
            for (which, endpoint) in rail.endpoints.iter_mut().enumerate() {
                let Some(endpoint) = endpoint else { continue };
                let is_in_use = |address| {
                    let mut pending = self.operations.iter().flatten();
                    pending.any(|it| (it.rail, it.endpoint, it.transfer.address) == (index, which, address))
                };
                endpoint.remove_peer(peer, is_in_use);
            }
        }
    }

    /// Closes one endpoint, and fails its operations.
    fn close(&mut self, index: usize, endpoint: usize, cause: &Error) {
        let is_on_it = |operation: &Operation| (operation.rail, operation.endpoint) == (index, endpoint);
        let rail = &mut self.rails[index];
        if rail.domain.binds_registrations() {
            for operation in self.operations.iter_mut().flatten().filter(|it| is_on_it(it)) {
                operation.registration = None;
            }
            if endpoint == MAIN {
                rail.regions.clear();
            }
        }
        rail.endpoints[endpoint] = None;
        for token in 0..self.operations.len() {
            if self.operations[token].as_ref().is_some_and(is_on_it) {
                self.finish(token, Err(cause.clone()));
            }
        }
    }

    /// Ends the network, so that nothing touches lent memory any more.
    pub(super) fn close_all(&mut self, cause: Error) {
        for rail in 0..self.rails.len() {
            [ZERO_COPY, MAIN].into_iter().for_each(|endpoint| self.close(rail, endpoint, &cause));
        }
        self.failure = Some(cause);
    }
}

impl Drop for Rails {
    fn drop(&mut self) {
        self.close_all(error!(System, "libfabric was closed"));
        // SAFETY: each is a leaked box, which no endpoint is left to use.
        self.contexts.drain(..).for_each(|context| drop(unsafe { Box::from_raw(context.as_ptr()) }));
    }
}
