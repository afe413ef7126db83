//! Taking memory back from the provider.
//!
//! A transfer that has begun can be taken back only by closing its endpoint. So the caller's memory never passes
//! through the main endpoint, but through a second one that can be replaced. Once a cancelled transfer is stuck there,
//! that endpoint is *retired*: the peers are offered a new one, the other transfers get time to end, and it is closed.

use super::{COPY_SLOTS, Operation, OperationState, Rails, Slot, closed_port};
use crate::net::{MAIN_PORT, PORTS, Peer, Port, Token};
use crate::ofi::objects::Direction;
use ccl_core::{Error, error, log};
use std::time::{Duration, Instant};

/// How long a cancelled transfer may take to end by itself.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(200);
/// How long peers get to hear of the new endpoint. One that makes no call polls every 40 ms.
const MIN_DRAIN_TIME: Duration = Duration::from_millis(500);
/// How long the transfers of other communicators may take.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Retired {
    port: Port,
    since: Instant,
}

impl Rails {
    pub fn cancel(&mut self, token: Token) {
        self.cancel_in(COPY_SLOTS + token);
    }

    pub(super) fn cancel_in(&mut self, slot: Slot) {
        let Some(Some(operation)) = self.operations.get_mut(slot) else { return };
        operation.is_awaited = false;
        // A staging buffer can wait for its completion, unless a copy has only borrowed it.
        if operation.transfer.span.region.is_none() || slot < COPY_SLOTS {
            operation.cancelled_at.get_or_insert_with(Instant::now);
        }
        if operation.transfer.direction == Direction::Receive {
            self.cancel_receive(slot, OperationState::Fixed);
        }
    }

    pub fn disregard(&mut self, token: Token) {
        if let Some(Some(operation)) = self.operations.get_mut(COPY_SLOTS + token) {
            operation.is_awaited = false;
        }
    }

    /// As [`Network::reclaim`](crate::net::Network::reclaim).
    pub fn reclaim(&mut self, token: Token) -> bool {
        self.reclaim_in(COPY_SLOTS + token)
    }

    pub(super) fn reclaim_in(&mut self, slot: Slot) -> bool {
        // A failure closes every endpoint.
        let _ = self.progress();
        let Some(&Some(Operation { port, cancelled_at: Some(cancelled_at), .. })) = self.operations.get(slot)
        else {
            return true;
        };
        if self.retired.is_none() && cancelled_at.elapsed() > CANCEL_TIMEOUT {
            log!(Info, "a cancelled transfer is stuck, so its libfabric endpoint is replaced");
            self.zero_copy = None;
            self.generation += 1;
            // Opening can be slow, and must not use up the peers' time. If it fails, they are offered the main port.
            let _ = self.zero_copy_port();
            self.retired = Some(Retired { port, since: Instant::now() });
        }
        false
    }

    /// Closes the retired endpoints once it is time.
    pub(super) fn close_retired(&mut self) {
        let Some(Retired { port, since }) = self.retired else { return };
        if since.elapsed() < MIN_DRAIN_TIME {
            return;
        }
        let is_in_use = self.operations.iter().flatten().any(|it| it.port == port && it.is_awaited);
        if !is_in_use || since.elapsed() > MAX_DRAIN_TIME {
            self.retired = None;
            self.close(port, &closed_port());
        }
    }

    /// Gives up the receives from a process that has ended, and its addresses.
    pub fn remove_peer(&mut self, peer: Peer) {
        let is_from_peer =
            |it: &Operation| it.transfer.direction == Direction::Receive && it.peer == Some(peer);
        for slot in 0..self.operations.len() {
            if self.operations[slot].as_ref().is_some_and(is_from_peer) {
                self.cancel_receive(slot, OperationState::Fixed);
            }
        }
        for (index, rail) in self.rails.iter_mut().enumerate() {
            for (port, endpoint) in rail.endpoints.iter_mut().enumerate() {
                let Some(endpoint) = endpoint else { continue };
                let is_in_use = |address| {
                    let mut pending = self.operations.iter().flatten();
                    pending.any(|it| (it.rail, it.port, it.transfer.address) == (index, port, address))
                };
                endpoint.remove_peer(peer, is_in_use);
            }
        }
    }

    /// Closes a port's endpoints, and fails their operations.
    fn close(&mut self, port: Port, cause: &Error) {
        for (index, rail) in self.rails.iter_mut().enumerate() {
            if rail.domain.binds_registrations() {
                let pending = self.operations.iter_mut().flatten();
                pending
                    .filter(|it| (it.rail, it.port) == (index, port))
                    .for_each(|it| it.registration = None);
                rail.registrations[port].clear();
            }
            rail.endpoints[port] = None;
        }
        for slot in 0..self.operations.len() {
            if self.operations[slot].as_ref().is_some_and(|it| it.port == port) {
                self.finish(slot, Err(cause.clone()));
            }
        }
    }

    /// Ends the network, so that nothing touches lent memory any more.
    pub(super) fn close_all(&mut self, cause: Error) {
        (MAIN_PORT..PORTS).rev().for_each(|port| self.close(port, &cause));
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
