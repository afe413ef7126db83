//! The control plane among the ranks of one host.

use super::{Segment, layout::ERROR_BYTES};
use ccl_core::flight_recorder::FlightRecorder;
use ccl_core::membership::{Identity, Liveness, Membership, PeerStatus};
use ccl_core::sync::Mutex;
use ccl_core::{Deadline, Error, ErrorExt, Result, error, eventcount::before_waking};
use std::sync::Arc;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

/// A vote is 0 until it is cast, by its rank or by one that has given up on that rank.
const ABSENT: u64 = 1;
const CAST: u64 = 1 << 63;

/// The whole membership of a communicator on one host, and the local part of any other.
pub struct HostMembership {
    segment: Arc<Segment>,
    identity: Box<dyn Fn(usize) -> Identity + Send + Sync>,
    writing_error: Mutex<()>,
}

impl HostMembership {
    pub fn new(segment: Arc<Segment>, identity: impl Fn(usize) -> Identity + Send + Sync + 'static) -> Self {
        Self { segment, identity: Box::new(identity), writing_error: Mutex::new(()) }
    }

    /// Wakes this rank's own sleepers.
    pub fn wake(&self) {
        before_waking();
        self.segment.wake(self.segment.index);
    }

    fn liveness(&self, index: usize) -> Liveness {
        // Death is read first, so that a rank which left and then exited has left.
        match (self.segment.members[index].1.is_dead(), self.segment.record(index).left.load(Acquire)) {
            (_, true) => Liveness::Left,
            (true, _) => Liveness::Dead,
            _ => Liveness::Alive,
        }
    }
}

// SAFETY: the flight recorders lie in the segment that it holds.
unsafe impl Membership for HostMembership {
    fn flight_recorder(&self, rank: usize) -> Option<&FlightRecorder> {
        Some(&self.segment.record(self.segment.index_of(rank)?).flight_recorder)
    }

    fn observe(&self, rank: usize) -> PeerStatus {
        let liveness = self.segment.index_of(rank).map_or(Liveness::Alive, |index| self.liveness(index));
        PeerStatus { liveness, flight_recorder: self.flight_recorder(rank).map(FlightRecorder::snapshot) }
    }

    fn is_alive(&self, rank: usize) -> bool {
        self.segment.index_of(rank).is_none_or(|index| self.liveness(index) == Liveness::Alive)
    }

    fn identity(&self, rank: usize) -> Identity {
        (self.identity)(rank)
    }

    fn failure(&self) -> Option<Error> {
        let index = self.segment.header().failed.load(Acquire).checked_sub(1)?;
        let bytes = self.segment.record(index).error.each_ref().map(|byte| byte.load(Relaxed));
        Some(
            postcard::from_bytes(&bytes)
                .unwrap_or_else(|_| error!(System, "the communicator's shared memory is damaged")),
        )
    }

    fn revoke(&self, error: &Error) {
        let (segment, _only_writer) = (&self.segment, self.writing_error.lock());
        if segment.header().failed.load(Relaxed) == 0 {
            let mut text = error.to_string();
            while text.len() > ERROR_BYTES - 32 {
                text.pop();
            }
            let short = error.rank().into_iter().fold(Error::new(error.kind(), text), Error::blaming);
            let bytes = postcard::to_stdvec(&short).unwrap_or_default();
            segment
                .record(segment.index)
                .error
                .iter()
                .zip(bytes)
                .for_each(|(place, byte)| place.store(byte, Relaxed));
        }
        let _ = segment.header().failed.compare_exchange(0, segment.index + 1, AcqRel, Acquire);
        (0..segment.members.len())
            .for_each(|index| segment.record(index).flight_recorder.flags.abort_flag.store(true, Release));
        before_waking();
        (0..segment.members.len()).for_each(|index| segment.wake(index));
    }

    /// Each vote is decided by one compare-and-swap, so all who read it agree, whoever dies meanwhile.
    fn agree(
        &self,
        round: usize,
        voters: &[usize],
        value: u64,
        timeout: Option<Duration>,
        on_wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Option<u64>>> {
        let segment = &self.segment;
        let mut deadline = Deadline::new(timeout, None);
        let vote = |index| {
            segment
                .record(index)
                .votes
                .get(round)
                .ok_or_else(|| error!(RankLost, "too many ranks were lost while agreeing"))
        };
        let _ = vote(segment.index)?.compare_exchange(0, CAST | value, AcqRel, Acquire);
        let settle = |index| loop {
            let (vote, waited) = (vote(index)?, deadline.waited());
            if voters.binary_search(&index).is_err()
                || self.liveness(index) != Liveness::Alive
                || deadline.has_expired()
            {
                let _ = vote.compare_exchange(0, ABSENT, AcqRel, Acquire);
            }
            match vote.load(Acquire) {
                0 => on_wait()?,
                cast => return Ok(cast.checked_sub(CAST)),
            }
            std::thread::sleep((waited / 4).clamp(Duration::from_micros(50), Duration::from_millis(20)));
        };
        (0..segment.members.len()).map(settle).collect()
    }

    fn vote_of(&self, rank: usize, round: usize) -> Option<u64> {
        self.segment.record(self.segment.index_of(rank)?).votes.get(round)?.load(Acquire).checked_sub(CAST)
    }

    fn leave(&self) {
        self.segment.record(self.segment.index).left.store(true, Release);
    }
}
