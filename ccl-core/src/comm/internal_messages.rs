//! Sends and receives that the library makes for a user's call, such as those of a device's proxy. They are no calls
//! of their own: errors and the flight recorder name the user's call, and the trace leaves them out.
//!
//! Between hosts they have a channel for each worker. Only their owner drives the channels after the first.

use super::point_to_point::PointToPoint;
use super::{Comm, PollStatus, Request};
use crate::signature::UserCall;
use crate::sync::Mutex;
use crate::{Call, Result};
use std::sync::Arc;

impl Comm {
    /// How many channels lead to `peer`, which may be this rank. Both ends get the same number.
    pub fn channels_to(&self, peer: usize) -> usize {
        let is_local = self.topology.host_of(peer) == self.topology.host_of(self.rank);
        if is_local && peer != self.rank { 1 } else { 1 + self.further_point_to_point.len() }
    }

    /// Queues a send or receive for `user_call`, on one of the [channels](Self::channels_to) to its peer.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn post_for(
        self: &Arc<Self>,
        user_call: UserCall,
        channel: usize,
        call: &Call,
    ) -> Result<Request> {
        // SAFETY: by the caller's promise.
        unsafe { self.post_on(self.channel(channel), call, None, Some(user_call)) }
    }

    /// Advances a channel's messages, unless another thread is doing so. Says whether any moved.
    pub fn drive_channel(&self, channel: usize) -> bool {
        self.channel(channel).try_lock().is_some_and(|mut lane| lane.drive(self) == PollStatus::Moved)
    }

    /// Has a send or receive that only devices take part in appear in the flight recorder.
    pub fn note_transfer(&self, user_call: UserCall) {
        self.flight_recorder().note_transfer(user_call.signature, user_call.tag);
    }

    /// After a failure their owner may be gone, so whoever drives the first channel ends the others' messages.
    #[inline]
    pub(super) fn end_further_channels_if_failed(&self) {
        if !self.further_point_to_point.is_empty()
            && let Err(error) = self.check()
        {
            self.further_point_to_point.iter().for_each(|lane| lane.lock().fail(self, error.clone()));
        }
    }

    fn channel(&self, channel: usize) -> &Mutex<PointToPoint> {
        channel.checked_sub(1).map_or(&self.point_to_point, |index| &self.further_point_to_point[index])
    }
}
