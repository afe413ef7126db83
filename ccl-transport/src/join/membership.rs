//! The membership of a communicator on several hosts: shared memory for neighbours, the control plane for the rest.

use crate::control::{RankState, RemoteMembership, RemoteStatus};
use crate::{net::Sleeper, shm::HostMembership, tcp::Unreachable};
use ccl_core::membership::{Identity, Liveness, Membership, PeerStatus};
use ccl_core::{Error, Result, flight_recorder::FlightRecorder};
use std::{sync::Arc, time::Duration};

/// One rank's part of its host's membership.
pub struct Local {
    pub host: HostMembership,
    pub rank: usize,
}

impl Sleeper for Local {
    fn wake(&self) {
        self.host.wake();
    }
}

impl RankState for Local {
    fn flight_recorder(&self) -> Vec<u8> {
        let snapshot = self.host.flight_recorder(self.rank).map(FlightRecorder::snapshot);
        snapshot.and_then(|snapshot| postcard::to_stdvec(&snapshot).ok()).unwrap_or_default()
    }

    fn failure(&self) -> Option<Error> {
        self.host.failure()
    }

    fn fail(&self, error: &Error) {
        self.host.revoke(error);
    }
}

pub struct WideMembership {
    pub local: Arc<Local>,
    pub remote: Arc<RemoteMembership>,
}

// SAFETY: the flight recorders lie in the segment that it holds.
unsafe impl Membership for WideMembership {
    fn flight_recorder(&self, rank: usize) -> Option<&FlightRecorder> {
        self.local.host.flight_recorder(rank)
    }

    fn observe(&self, rank: usize) -> PeerStatus {
        if self.flight_recorder(rank).is_some() {
            return self.local.host.observe(rank);
        }
        let (status, flight_recorder) = self.remote.observe(rank);
        let liveness = match status {
            RemoteStatus::Present => Liveness::Alive,
            RemoteStatus::Left => Liveness::Left,
            RemoteStatus::Lost(Unreachable::Exited(_)) => Liveness::Dead,
            RemoteStatus::Lost(_) => Liveness::Unreachable,
        };
        PeerStatus {
            liveness,
            flight_recorder: flight_recorder.and_then(|bytes| postcard::from_bytes(&bytes).ok()),
        }
    }

    fn is_alive(&self, rank: usize) -> bool {
        match self.flight_recorder(rank) {
            Some(_) => self.local.host.is_alive(rank),
            None => matches!(self.remote.observe(rank).0, RemoteStatus::Present),
        }
    }

    fn evidence(&self, rank: usize) -> Option<String> {
        match self.flight_recorder(rank).is_none().then(|| self.remote.observe(rank))? {
            (RemoteStatus::Lost(why), _) => Some(why.to_string()),
            _ => None,
        }
    }

    fn identity(&self, rank: usize) -> Identity {
        self.local.host.identity(rank)
    }

    fn failure(&self) -> Option<Error> {
        // Whoever learns of a failure may exit next, and has to pass it on first.
        self.local.failure().inspect(|error| self.remote.revoke(error))
    }

    fn revoke(&self, error: &Error) {
        self.local.fail(error);
        self.remote.revoke(error);
    }

    fn agree(
        &self,
        round: usize,
        voters: &[usize],
        value: u64,
        deadline: Option<Duration>,
        on_wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Option<u64>>> {
        self.remote.agree(round, voters, value, deadline, on_wait)
    }

    fn vote_of(&self, rank: usize, round: usize) -> Option<u64> {
        self.remote.vote_of(rank, round)
    }

    fn watch_network(&self) -> bool {
        self.remote.watch_network()
    }

    fn leave(&self) {
        self.local.host.leave();
        self.remote.leave();
    }
}
