//! A receive whose sender died or gave up waits for ever. Lest such receives fill the provider's queue, staged
//! ones take turns in it while it is too short for all.

use super::{MAIN, Operation, OperationState, Rails};
use crate::{net::Token, ofi::objects::Direction};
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
        if let Some(token) = self.operations.iter().position(|old| old.as_ref().is_some_and(is_stale)) {
            self.cancel_receive(token, OperationState::Fixed);
        }
    }

    /// Asks the provider to give up a receive, to be parked if `state` is `Leaving`, and else to end.
    pub(super) fn cancel_receive(&mut self, token: Token, state: OperationState) {
        let Some(operation) = &mut self.operations[token] else { return };
        if operation.state == OperationState::Parked {
            return self.finish(token, Err(error!(Aborted, "the receive was given up")));
        }
        operation.state = state;
        let main = &mut self.rails[operation.rail].endpoints[MAIN];
        main.iter_mut().for_each(|main| main.cancel(operation.transfer.context));
    }

    /// Ends the turn of the receives in the queues when it is time, and lets parked ones in.
    pub(super) fn rotate(&mut self) {
        if self.rotated_at.take_if(|began| began.elapsed() > ROTATION_PERIOD).is_some() {
            for token in 0..self.operations.len() {
                if self.operations[token].as_ref().is_some_and(|it| it.state == OperationState::Movable) {
                    self.cancel_receive(token, OperationState::Leaving);
                }
            }
        }
        while let Some(&token) = self.parked.front()
            && let Some(operation) = &mut self.operations[token]
            && let Some(main) = &mut self.rails[operation.rail].endpoints[MAIN]
        {
            let has_room = main.room(Direction::Receive) > KEPT_FREE;
            // SAFETY: all that the operation was first posted with is kept until it ends.
            match has_room.then(|| unsafe { main.post(operation.transfer) }) {
                Some(Ok(true)) => (operation.state, _) = (OperationState::Movable, self.parked.pop_front()),
                Some(Err(cause)) => self.finish(token, Err(cause)),
                Some(Ok(false)) | None => {
                    self.rotated_at.get_or_insert_with(Instant::now);
                    break;
                }
            }
        }
    }
}
