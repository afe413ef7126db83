//! One rank's view of the ranks on other hosts.

use super::{
    Node, RankId,
    monitors::MonitorHandle,
    node::Shared,
    plane::{Plane, RankState},
};
use crate::{
    net::{Endpoint, NodeId, Sleeper, Traffic},
    socket::pause,
    tcp::Unreachable,
};
use ccl_core::{Error, Result, Topology};
use std::{
    sync::{Arc, Once},
    thread::sleep,
    time::{Duration, Instant},
};

/// A death is told this much later, so that the error which made the rank exit can get here first.
const CAUSE_HEAD_START: Duration = Duration::from_millis(40);
/// The same where the network cannot tell whether the rank's last messages have all come.
const DATA_HEAD_START: Duration = Duration::from_millis(120);
/// Stands in for the heartbeat timeout where there is none, and a wait needs a bound all the same.
pub(super) const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(20);
/// A control thread that has not answered for this long is not running.
pub(super) const UNRESPONSIVE: Duration = Duration::from_secs(3);
/// How long a rank that fails waits for the news to reach all or any of its peers, since its process may exit next.
const FLUSH_TO_ALL: Duration = Duration::from_millis(100);
const FLUSH_TO_ANY: Duration = Duration::from_secs(1);
const WAIT_FOR_EACH_RANK: Duration = Duration::from_micros(200);

/// Whether a rank still takes part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteStatus {
    Present,
    Left,
    Lost(Unreachable),
}

pub struct RemoteMembership {
    pub(super) node: Arc<Node>,
    /// One for each channel that has its own.
    endpoints: Vec<Arc<Endpoint>>,
    sleeper: Arc<dyn Sleeper>,
    pub(super) id: RankId,
    pub(super) topology: Arc<Topology>,
    pub(super) nodes: Arc<[NodeId]>,
    /// The ranks whose deaths this one can prove.
    pub(super) monitored: Vec<(usize, MonitorHandle)>,
    is_revoked: Once,
}

impl RemoteMembership {
    /// `nodes` holds each rank's process. It begins to connect to the ranks in `monitored`.
    pub fn new(
        node: Arc<Node>,
        endpoints: Vec<Arc<Endpoint>>,
        id: RankId,
        topology: Arc<Topology>,
        nodes: Arc<[NodeId]>,
        state: Arc<dyn RankState>,
        mut monitored: Vec<usize>,
    ) -> Self {
        let (own, network) = (node.clone(), endpoints[0].name().to_owned());
        let sent = Arc::new(move |to| own.traffic(&network, to).sent);
        let sleeper = state.clone();
        monitored.retain(|&rank| nodes[rank] != node.manager.node);
        let monitored = node.update(|Shared { plane, monitors, .. }| {
            plane.join(id, nodes.clone(), state, sent, Instant::now());
            monitored.into_iter().map(|rank| (rank, monitors.open(nodes[rank], &node.manager))).collect()
        });
        Self { node, endpoints, sleeper, id, topology, nodes, monitored, is_revoked: Once::new() }
    }

    /// As [`Membership::watch_network`](ccl_core::membership::Membership::watch_network).
    pub fn watch_network(&self) -> bool {
        self.endpoints.iter().all(|endpoint| endpoint.arm(&self.sleeper))
    }

    /// Until the next look, in a wait for other ranks. A large communicator's waits are longer, and its ranks may
    /// share few cores, so they look less often from the start.
    pub(super) fn pause(&self, began: Instant) -> Duration {
        pause(began.elapsed() + WAIT_FOR_EACH_RANK * self.nodes.len() as u32)
    }

    /// Waits until the monitors stand, or gives a rank that cannot be reached.
    /// `is_overdue` gets the rank that is waited for, and can end the wait.
    pub fn wait_for_monitors(
        &self,
        is_overdue: &mut dyn FnMut(usize) -> Result<bool>,
    ) -> Result<Option<(usize, Unreachable)>> {
        let began = Instant::now();
        for &(rank, _) in &self.monitored {
            loop {
                match self.node.update(|shared| shared.monitors.outcome(self.nodes[rank])) {
                    Some(Ok(())) => break,
                    Some(Err(why)) => return Ok(Some((rank, why))),
                    None if is_overdue(rank)? => return Ok(None),
                    None => sleep(self.pause(began)),
                }
            }
        }
        Ok(None)
    }

    /// Those of `ranks` that this process has lately failed to reach.
    pub fn suspects(&self, ranks: &[usize]) -> Vec<usize> {
        self.node.update(|Shared { plane, .. }| {
            let is_suspect = |node| plane.is_lost(node) || plane.stall(node).is_some();
            ranks.iter().copied().filter(|&rank| is_suspect(self.nodes[rank])).collect()
        })
    }

    /// Tries `ranks` anew, and gives one that cannot be reached, or has not answered once `is_overdue` says so.
    pub fn probe(
        &self,
        mut ranks: Vec<usize>,
        is_overdue: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<Option<usize>> {
        let began = Instant::now();
        self.node.update(|shared| ranks.iter().for_each(|&rank| shared.plane.forgive(self.nodes[rank])));
        loop {
            let mut unreachable = None;
            self.node.update(|Shared { plane, .. }| {
                ranks.retain(|&rank| {
                    let is_stalled = plane.stall(self.nodes[rank]).is_some();
                    let Some((remote, lost)) = plane.observe(RankId { rank, ..self.id }, Instant::now())
                    else {
                        return false;
                    };
                    if is_stalled || lost.is_some() {
                        unreachable.get_or_insert(rank);
                    }
                    remote.status.as_ref().is_none_or(|it| it.left_after.is_none() && remote.answered < began)
                })
            });
            if unreachable.is_some() || ranks.is_empty() || is_overdue()? {
                return Ok(unreachable.or(ranks.first().copied()));
            }
            sleep(self.pause(began));
        }
    }

    /// A rank's status and flight record, as last heard. It stays present until all that it sent is here.
    pub fn observe(&self, rank: usize) -> (RemoteStatus, Option<Vec<u8>>) {
        let node = self.nodes[rank];
        let (record, departure, has_exited) = self.node.update(|Shared { plane, monitors, .. }| {
            let (record, departure) = self.last_heard(plane, rank);
            (record, departure, monitors.has_exited(node))
        });
        let Some(Departure { mut status, sent, since }) = departure else {
            return (RemoteStatus::Present, record);
        };
        if let RemoteStatus::Lost(Unreachable::Refused(_)) = status
            && has_exited
        {
            status = RemoteStatus::Lost(Unreachable::Exited("the connection was closed".into()));
        }
        let heartbeat = self.node.keepalive.limit().unwrap_or(DEFAULT_HEARTBEAT);
        // A process that has ended does not say how many messages it sent.
        let Traffic { arrived, may_deliver, .. } = self.node.traffic(self.endpoints[0].name(), node);
        let expects_more =
            sent.map_or(may_deliver, |sent| Some(arrived < sent && may_deliver != Some(false)));
        let delay = match (&status, expects_more) {
            (RemoteStatus::Lost(Unreachable::Silent(_) | Unreachable::Stalled(_)), _) => Duration::ZERO,
            (RemoteStatus::Left, Some(false)) => Duration::ZERO,
            (_, Some(false)) => CAUSE_HEAD_START,
            (_, None) => DATA_HEAD_START,
            (RemoteStatus::Lost(Unreachable::Refused(_)), Some(true)) => heartbeat,
            (_, Some(true)) => {
                // After an outage TCP may take as long again to retransmit.
                let delay = 2 * heartbeat + UNRESPONSIVE;
                status = RemoteStatus::Lost(Unreachable::Stalled(format!(
                    "it has finished or died, and its last messages have not arrived in {} s; if the path drops \
                     large packets, compare the MTU of the hosts, switches and tunnels",
                    delay.as_secs_f64()
                )));
                delay
            }
        };
        (if since.elapsed() >= delay { status } else { RemoteStatus::Present }, record)
    }

    fn last_heard(&self, plane: &mut Plane, rank: usize) -> (Option<Vec<u8>>, Option<Departure>) {
        let now = Instant::now();
        let stall = plane.stall(self.nodes[rank]).map(|why| (Unreachable::Stalled(why.into()), now));
        let Some((remote, lost)) = plane.observe(RankId { rank, ..self.id }, now) else {
            return (None, None);
        };
        let sent = remote.status.as_ref().and_then(|status| status.left_after);
        // An old flight record would say that the rank waits for a third, or blame it for the wrong call.
        let is_current = sent.is_some() || now - remote.answered < UNRESPONSIVE;
        let record = remote.status.as_ref().map(|status| &status.flight_recorder);
        let record = record.filter(|record| is_current && !record.is_empty()).cloned();
        let departure = if sent.is_some() && stall.is_none() {
            Some(Departure { status: RemoteStatus::Left, sent, since: remote.changed })
        } else {
            let lost = stall.or(lost.cloned());
            lost.map(|(why, since)| Departure { status: RemoteStatus::Lost(why), sent: None, since })
        };
        (record, departure)
    }

    /// Passes on this rank's failure, whoever found it. The first call waits briefly for the news to leave.
    pub fn revoke(&self, error: &Error) {
        self.is_revoked.call_once(|| {
            let began = Instant::now();
            let peers = self.node.update(|Shared { plane, .. }| {
                plane.fail(self.id, error, began);
                plane.next_to_hear(self.id)
            });
            loop {
                let untold = self
                    .node
                    .update(|shared| peers.iter().filter(|&&node| !shared.links.is_flushed(node)).count());
                let limit = if untold == peers.len() { FLUSH_TO_ANY } else { FLUSH_TO_ALL };
                if untold == 0 || began.elapsed() >= limit {
                    return;
                }
                sleep(self.pause(began));
            }
        });
    }

    pub fn leave(&self) {
        self.node.update(|shared| shared.plane.leave(self.id));
    }
}

struct Departure {
    status: RemoteStatus,
    /// How many messages its process had sent to this one, if it said so.
    sent: Option<u64>,
    since: Instant,
}
