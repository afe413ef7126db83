//! A process's one door to a network.

use super::{Limits, Network, NodeId, Peer, state::State};
use ccl_core::{Result, fork::Generation, sync::lock};
use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

/// A body is announced in one full poll, passed over in the next, and staged in the third.
const POLLS_TO_STAGE: usize = 3;

/// What all communicators of a process share.
pub struct Endpoint {
    name: String,
    limits: Limits,
    pub(super) made_in: Generation,
    state: Mutex<State>,
}

impl Endpoint {
    pub fn new(node: NodeId, network: Box<dyn Network>) -> Result<Arc<Self>> {
        let (name, limits, state) = (network.name(), network.limits(), State::new(node, network)?);
        Ok(Arc::new(Self { name, limits, made_in: Generation::current(), state: Mutex::new(state) }))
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
        let Ok(mut state) = self.state.try_lock() else { return false };
        if self.limits.callers_only || state.polled_at > unless_polled_since {
            return false;
        }
        let arrived = |state: &State| state.peers.iter().map(|counts| counts.arrived).sum::<u64>();
        let before = arrived(&state);
        // A failure sticks, and the next caller gets it.
        (0..POLLS_TO_STAGE).try_for_each(|_| state.poll_all()).is_ok() && arrived(&state) != before
    }

    /// How many messages this process has sent to that one.
    pub fn sent_to(&self, node: NodeId) -> u64 {
        let state = self.lock();
        state.numbers.get(&node).map_or(0, |&peer| state.peers[peer].sent)
    }

    /// Whether messages from a process are still on their way, if that can be told. `sent` is its own count;
    /// one that has ended gives none.
    pub fn expects_more(&self, node: NodeId, sent: Option<u64>) -> Option<bool> {
        let state = self.lock();
        let peer = *state.numbers.get(&node)?;
        let open = state.transfers.network.may_deliver(peer);
        sent.map_or(open, |sent| Some(state.peers[peer].arrived < sent && open != Some(false)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
