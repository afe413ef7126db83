//! A process's access to a network, which all its communicators share.

use super::{Fabric, Limits, Network, NodeId, Peer, Sleeper, state::State};
use ccl_core::sync::{Mutex, MutexGuard};
use ccl_core::{Result, fork::Generation};
use std::{sync::Arc, time::Instant};

/// A body is announced in one full poll, passed over in the next, and staged in the third.
const POLLS_TO_STAGE: usize = 3;

/// The messages between this process and another.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent: u64,
    pub arrived: u64,
    /// As [`Network::may_deliver`].
    pub may_deliver: Option<bool>,
}

pub struct Endpoint {
    name: String,
    limits: Limits,
    pub(super) made_in: Generation,
    state: Mutex<State>,
}

impl Endpoint {
    pub fn new(node: NodeId, network: Box<dyn Network>) -> Result<Arc<Self>> {
        let (name, limits) = (network.name(), network.limits());
        let state = Mutex::new(State::new(node, network)?);
        Ok(Arc::new(Self { name, limits, made_in: Generation::current(), state }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn address(&self) -> Vec<u8> {
        self.lock().transfers.network.address()
    }

    pub fn fabric(&self) -> Option<Fabric> {
        self.lock().transfers.network.fabric()
    }

    /// Learns of a process, which must happen before that process sends. Adding one again changes nothing.
    pub fn add_peer(&self, node: NodeId, address: &[u8]) -> Result<Peer> {
        self.lock().add_peer(node, address)
    }

    /// Forgets a process that has ended, and that no transport has a rank in.
    pub fn remove_peer(&self, node: NodeId) {
        self.lock().remove_peer(node);
    }

    /// Moves messages while the program is busy with something else, and tells whether any are under way.
    pub fn drive(&self, unless_polled_since: Instant) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        if self.limits.callers_only || state.polled_at > unless_polled_since {
            return false;
        }
        // The control thread is woken for whatever comes.
        if !state.sleepers.is_empty() {
            return false;
        }
        let before = state.completed;
        // A failure sticks, and the next caller gets it.
        (0..POLLS_TO_STAGE).try_for_each(|_| state.poll_all()).is_ok() && state.completed != before
    }

    /// Has `sleeper` woken once anything comes or goes. If this gives `false`, only polling will tell.
    pub fn arm(&self, sleeper: &Arc<dyn Sleeper>) -> bool {
        let mut state = self.lock();
        let is_armed =
            !state.sleepers.is_empty() || state.announced.is_empty() && state.transfers.network.arm();
        if is_armed && !state.sleepers.iter().any(|other| Arc::ptr_eq(other, sleeper)) {
            state.sleepers.push(sleeper.clone());
        }
        is_armed
    }

    pub fn is_armed(&self) -> bool {
        self.state.try_lock().is_some_and(|state| !state.sleepers.is_empty())
    }

    pub fn wake_sleepers(&self) {
        self.lock().wake_sleepers();
    }

    /// `None` if that process is no peer of this endpoint.
    pub fn traffic(&self, node: NodeId) -> Option<Traffic> {
        let state = self.lock();
        let peer = *state.numbers.get(&node)?;
        let may_deliver = state.transfers.network.may_deliver(peer);
        Some(Traffic { sent: state.peers[peer].sent, arrived: state.arrived(peer), may_deliver })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}
