//! A receive whose sender died or gave up waits for ever. Lest such receives fill the provider's queue, staged
//! ones take turns in it while it is too short for all.

use super::{Operation, OperationState, Rails, Slot};
use crate::ofi::objects::Direction;
use ccl_core::error;
use std::time::{Duration, Instant};

/// How long a receive keeps its place in a queue that others wait for.
const ROTATION_PERIOD: Duration = Duration::from_millis(50);
/// Places in a queue that parked receives leave to new ones.
const KEPT_FREE: usize = 8;

impl Rails {
    /// Drops the receive, if any, that has waited for this tag since its last use.
    pub(super) fn forget(&mut self, tag: u64) {
        let is_stale =
            |old: &Operation| (old.transfer.direction, old.transfer.tag) == (Direction::Receive, tag);
        if let Some(slot) = self.operations.iter().position(|old| old.as_ref().is_some_and(is_stale)) {
            self.cancel_receive(slot, OperationState::Fixed);
        }
    }

    /// Asks the provider to give up a receive, to be parked if `state` is `Leaving`, and else to end.
    pub(super) fn cancel_receive(&mut self, slot: Slot, state: OperationState) {
        let Some(operation) = &mut self.operations[slot] else { return };
        if operation.state == OperationState::Parked {
            return self.finish(slot, Err(error!(Aborted, "the receive was given up")));
        }
        operation.state = state;
        let endpoint = &mut self.rails[operation.rail].endpoints[operation.port];
        endpoint.iter_mut().for_each(|endpoint| endpoint.cancel(operation.transfer.context));
    }

    /// Ends the turn of the receives in the queues when it is time, and lets parked ones in.
    pub(super) fn rotate(&mut self) {
        if self.rotated_at.take_if(|began| began.elapsed() > ROTATION_PERIOD).is_some() {
            for slot in 0..self.operations.len() {
                if self.operations[slot].as_ref().is_some_and(|it| it.state == OperationState::Movable) {
                    self.cancel_receive(slot, OperationState::Leaving);
                }
            }
        }
        while let Some(&slot) = self.parked.front()
            && let Some(operation) = &mut self.operations[slot]
            && let Some(endpoint) = &mut self.rails[operation.rail].endpoints[operation.port]
        {
            let has_room = endpoint.room(Direction::Receive) > KEPT_FREE;
            // SAFETY: all that the operation was first posted with is kept until it ends.
            match has_room.then(|| unsafe { endpoint.post(operation.transfer) }) {
                Some(Ok(true)) => {
                    operation.state = OperationState::Movable;
                    self.parked.pop_front();
                }
                Some(Err(cause)) => self.finish(slot, Err(cause)),
                Some(Ok(false)) | None => {
                    self.rotated_at.get_or_insert_with(Instant::now);
                    break;
                }
            }
        }
    }
}
