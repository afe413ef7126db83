//! One rank's view of the ranks on other hosts.

use super::{
    Node, RankId,
    agreement::{Agreement, Ballot, Decision, End, View},
    plane::{Plane, RankState},
};
use crate::{
    net::{Endpoint, NodeId},
    tcp::Unreachable,
};
use ccl_core::{Error, ErrorExt, Result, error, sync::lock};
use std::{
    sync::{Arc, Mutex, Once},
    thread::sleep,
    time::{Duration, Instant},
};

/// A death is told this much later, so that the error which made the rank exit can get here first.
const CAUSE_HEAD_START: Duration = Duration::from_millis(40);
/// The same where the network cannot tell whether the rank's last messages have all come.
const DATA_HEAD_START: Duration = Duration::from_millis(120);
/// The longest that a departure is kept back for messages that are known to be on their way.
const MAX_DRAIN: Duration = Duration::from_secs(20);
/// A control thread that has not answered for this long is not running.
const UNRESPONSIVE: Duration = Duration::from_secs(3);
/// How long a rank that fails waits for the news to leave, since its process may exit next.
const LAST_WORDS_TO_ALL: Duration = Duration::from_millis(100);
const LAST_WORDS_TO_ANY: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(1);

/// Whether a rank still takes part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteStatus {
    Present,
    Left,
    Lost(Unreachable),
}

pub struct RemoteMembership {
    node: Arc<Node>,
    endpoint: Arc<Endpoint>,
    id: RankId,
    nodes: Arc<[NodeId]>,
    /// That of the last round, whose dropped ranks stay dropped.
    decision: Mutex<Option<Decision>>,
    is_revoked: Once,
}

impl RemoteMembership {
    /// `nodes` holds each rank's process.
    pub fn new(
        node: Arc<Node>,
        endpoint: Arc<Endpoint>,
        id: RankId,
        nodes: Arc<[NodeId]>,
        state: Arc<dyn RankState>,
    ) -> Self {
        let weak = Arc::downgrade(&endpoint);
        let sent = Arc::new(move |to| weak.upgrade().map_or(0, |endpoint| endpoint.sent_to(to)));
        node.with_plane(|plane| plane.join(id, nodes.clone(), state, sent, Instant::now()));
        Self { node, endpoint, id, nodes, decision: Mutex::new(None), is_revoked: Once::new() }
    }

    /// A rank's standing and flight recorder, as last heard. It stays present until all that it sent is here.
    pub fn observe(&self, rank: usize) -> (RemoteStatus, Option<Vec<u8>>) {
        let now = Instant::now();
        let (flight_recorder, departure) = self.node.with_plane(|plane| {
            let Some((watch, lost)) = plane.observe(RankId { rank, ..self.id }, now) else {
                return (None, None);
            };
            let left = watch.status.as_ref().and_then(|status| status.left_after);
            // An old flight recorder would say that the rank waits for a third, or blame it for the wrong call.
            let current =
                watch.status.as_ref().filter(|_| left.is_some() || now - watch.answered < UNRESPONSIVE);
            let departure = match (left, lost) {
                (Some(_), _) => Some((RemoteStatus::Left, left, watch.changed)),
                (None, lost) => lost.map(|(why, since)| (RemoteStatus::Lost(why.clone()), None, *since)),
            };
            (
                current
                    .map(|status| status.flight_recorder.clone())
                    .filter(|flight_recorder| !flight_recorder.is_empty()),
                departure,
            )
        });
        let Some((remote_status, sent, since)) = departure else {
            return (RemoteStatus::Present, flight_recorder);
        };
        let delay = match (&remote_status, self.endpoint.expects_more(self.nodes[rank], sent)) {
            (RemoteStatus::Lost(Unreachable::Silent(_)), _) | (RemoteStatus::Left, Some(false)) => {
                Duration::ZERO
            }
            (_, Some(true)) => MAX_DRAIN,
            (_, Some(false)) => CAUSE_HEAD_START,
            (_, None) => DATA_HEAD_START,
        };
        (if since.elapsed() >= delay { remote_status } else { RemoteStatus::Present }, flight_recorder)
    }

    /// Passes on this rank's failure, whoever found it. The first call waits briefly for the news to leave.
    pub fn revoke(&self, error: &Error) {
        self.is_revoked.call_once(|| {
            let began = Instant::now();
            let listeners = self.node.with_plane(|plane| {
                plane.fail(self.id, error, began);
                plane.next_to_hear(self.id)
            });
            loop {
                let shared = self.node.lock();
                let untold = listeners.iter().filter(|&&node| !shared.links.is_flushed(node)).count();
                drop(shared);
                let limit = if untold == listeners.len() { LAST_WORDS_TO_ANY } else { LAST_WORDS_TO_ALL };
                if untold == 0 || began.elapsed() >= limit {
                    return;
                }
                sleep(NAP);
            }
        });
    }

    pub fn leave(&self) {
        self.node.with_plane(|plane| plane.leave(self.id));
    }

    /// As [`Membership::agree`](ccl_core::membership::Membership::agree).
    pub fn agree(
        &self,
        round: usize,
        value: u64,
        timeout: Option<Duration>,
        watch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Option<u64>>> {
        let mut last = lock(&self.decision);
        let (me, size, began) = (self.id.rank, self.nodes.len(), Instant::now());
        let electorate = (0..size).map(|rank| last.as_ref().is_none_or(|last| last[rank].is_some()));
        let mut agreement = Agreement::new(me, value, electorate.collect());
        let mut deadline = ccl_core::Deadline::new(timeout, None);
        let end = loop {
            let (now, carry_on) = (Instant::now(), watch());
let overdue = deadline.has_expired();
            self.node.with_plane(|plane| {
                match carry_on {
                    Ok(()) => agreement.advance(&mut |rank| self.view(plane, rank, round, overdue)),
                    Err(_) => agreement.ballot.end = Some(End::Withdrawn(Vec::new())),
                }
                plane.vote(self.id, round, &agreement.ballot, now);
            });
            carry_on?;
            match agreement.ballot.end.take() {
                Some(end) => break end,
                None => sleep((began.elapsed() / 16).clamp(NAP, 30 * NAP)),
            }
        };
        match end {
            End::Decided(decision) if decision.len() == size && decision[me].is_some() => {
                Ok(last.insert(decision).to_vec())
            }
            End::Decided(_) => {
                Err(error!(RankLost, "the other ranks have gone on without rank {me}, as it was silent")
                    .blaming(me))
            }
            End::Withdrawn(silent) => {
                let first = silent.first().copied().unwrap_or(me);
                Err(error!(
                    RankLost,
                    "rank {first} is silent but may be alive, like {} of the {size} ranks in all; only a majority may go \
                     on without them, and the ranks that rank {me} reaches are not one",
                    silent.len()
                )
                .blaming(first))
            }
        }
    }

    fn view(&self, plane: &mut Plane, rank: usize, round: usize, overdue: bool) -> View {
        let now = Instant::now();
        let Some((watch, lost)) = plane.observe(RankId { rank, ..self.id }, now) else {
            return View::Unknown;
        };
        let ballots = watch.status.as_ref().map_or(&[][..], |status| &status.ballots);
        let has_withdrawn = |ballot: &Ballot| matches!(ballot.end, Some(End::Withdrawn(_)));
        let view = match (ballots.get(round), lost) {
            (Some(ballot @ Ballot { end: Some(End::Decided(_)), .. }), _) => {
                return View::Voting(ballot.clone());
            }
            _ if watch.status.as_ref().is_some_and(|status| status.left_after.is_some()) => {
                return View::Gone;
            }
            (_, Some((Unreachable::Ended(_), _))) => return View::Gone,
            (_, Some((Unreachable::Silent(_), _))) => return View::Silent,
            (Some(ballot), None) => View::Voting(ballot.clone()),
            (None, None) if ballots.iter().any(has_withdrawn) => return View::Silent,
            (None, None) if overdue && watch.status.is_some() && now - watch.answered < UNRESPONSIVE => {
                return View::Silent;
            }
            (None, None) => View::Unknown,
        };
        let unresponsive = watch.unanswered_since.is_some_and(|since| now - since >= UNRESPONSIVE);
        // A vanished host's ranks would otherwise take a heartbeat timeout each.
        let host = |node| self.node.manager.addresses(node).first().map(|address| address.ip());
        if unresponsive && (overdue || plane.silent().any(|node| host(node) == host(self.nodes[rank]))) {
            return View::Silent;
        }
        view
    }
}
