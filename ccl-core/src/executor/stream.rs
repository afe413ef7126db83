//! The data of a send or a receive. Any number of streams take turns on one executor, one each way for each peer.

use super::{Cursor, Executor, InFlight, Progress, Schedule};
use crate::algorithms::DIRECT;
use crate::selection::Choice;
use crate::transport::Buffers;
use crate::{Call, Collective, DataType, Result, Topology, Wire};
use std::{mem::swap, ptr};

/// It is bound anew for each use, which allocates nothing.
pub struct Stream {
    schedule: Schedule,
    cursor: Cursor,
    in_flight: Option<Box<InFlight>>,
}

impl Stream {
    /// `direction` is a send or a receive.
    pub fn new(direction: Collective) -> Result<Self> {
        // Two chunks of one byte, so that the schedule has a full and a last step to bind.
        let call = Call::new(direction, ptr::null(), ptr::null_mut(), 2, DataType::U8);
        let (algorithm, between) = (&DIRECT, &DIRECT);
        let choice = Choice {
            algorithm,
            message_bytes: 1,
            chunk_bytes: 1,
            between,
            pieces: 1,
            owners: 1,
            wire: Wire::Exact,
        };
        let schedule = Schedule::new(&call, choice, &Topology::new([0, 0]), 0)?;
        Ok(Self { schedule, cursor: Cursor::new(Buffers::of(&call, 0)), in_flight: None })
    }

    /// Starts over, to move `bytes` to or from `peer` in messages of `message_bytes` that carry `stamp`.
    pub fn bind(&mut self, peer: usize, data: *mut u8, bytes: usize, message_bytes: usize, stamp: u64) {
        self.schedule.rebind_transfer(peer, bytes, message_bytes);
        self.cursor = Cursor::new(Buffers { input: data, output: data, stamp });
    }

    /// Until the next `bind`, the executor does not touch the bytes itself, however few they are.
    pub fn forbid_staging(&mut self) {
        self.schedule.forbid_staging();
    }
}

impl Executor {
    /// Moves a stream on by one message. The caller polls the transport, and ends a send only once that is flushed.
    ///
    /// # Safety
    /// The stream's bytes stay valid until this gives `Done` or `Refused`, or [`cancel`](Self::cancel) returns.
    pub unsafe fn advance_stream(&mut self, stream: &mut Stream) -> Result<Progress> {
        // Another stream may have overwritten the addresses that this one had gathered.
        stream.cursor.gathered = 0;
        swap(&mut self.in_flight, &mut stream.in_flight);
        // SAFETY: by the caller's promise.
        let progress = unsafe { self.advance_round(&stream.schedule, &mut stream.cursor) };
        swap(&mut self.in_flight, &mut stream.in_flight);
        progress
    }
}
