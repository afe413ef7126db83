//! The control plane of one communicator: who is there, what they are doing, and what went wrong.

use crate::flight_recorder::{FlightRecorder, Snapshot};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};

/// How many rounds [`Membership::agree`] has. A shrink or repair takes two, and two more for each death meanwhile.
pub const AGREEMENT_ROUNDS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
}

impl Identity {
    /// This process.
    pub fn own() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { host, pid: std::process::id() }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host, self.pid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Liveness {
    /// As far as is known.
    Alive,
    /// It dropped the communicator.
    Left,
    /// Its process has ended.
    Dead,
    /// It may be alive, but the way to it is broken.
    Unreachable,
}

/// What is known of a rank. One that is not alive will send nothing beyond what the transport already has, or
/// gets within a few tens of milliseconds.
#[derive(Clone, Debug)]
pub struct PeerStatus {
    pub liveness: Liveness,
    /// For a rank on another host, the last one it gave, if any.
    pub flight_recorder: Option<Snapshot>,
}

/// None of this is on the fast path, and only `agree` blocks.
///
/// # Safety
/// A flight recorder stays at its address for as long as the membership lives.
pub unsafe trait Membership: Send + Sync {
    /// The flight recorder of a rank that shares memory with this one, or of this one. It lives as long as the membership.
    fn flight_recorder(&self, rank: usize) -> Option<&FlightRecorder>;

    /// For a rank on another host, this also asks for a fresh answer, which a later call gives.
    fn observe(&self, rank: usize) -> PeerStatus;

    /// What [`observe`](Self::observe) says of that, without copying the flight recorder.
    fn is_alive(&self, rank: usize) -> bool;

    /// How a rank on another host was found to be gone, with the addresses that were tried.
    fn evidence(&self, _rank: usize) -> Option<String> {
        None
    }

    fn identity(&self, rank: usize) -> Identity;

    /// The first failure that has reached this host. This rank's abort flag is set once there is one.
    fn failure(&self) -> Option<Error>;

    /// Makes `error` the failure of all ranks that have none yet, sets their abort flags and wakes them.
    fn revoke(&self, error: &Error);

    /// Gives all `voters`, which are in order, the same answer: each rank's `value` (below 2⁶³), or `None` for one that
    /// is gone, or stayed silent for all of `timeout`. Rounds count from 0, and the voters of each follow from the
    /// answer of the last. `on_wait` is called while it waits.
    fn agree(
        &self,
        round: usize,
        voters: &[usize],
        value: u64,
        timeout: Option<Duration>,
        on_wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Option<u64>>>;

    /// The value that a rank has given to a round, as far as is known without taking part.
    fn vote_of(&self, rank: usize, round: usize) -> Option<u64>;

    /// Has this rank's sleepers woken when something next comes from another host, or can go there. Gives `false`
    /// if only polling will tell.
    fn watch_network(&self) -> bool {
        true
    }

    /// This rank has dropped the communicator.
    fn leave(&self);
}
