//! What a process asks, answers and remembers. It is told the time, and leaves its messages in an outbox.

use super::message::{Message, RankId, Status, Vote};
use crate::{
    net::{NodeId, Sleeper},
    socket::Shortage,
    tcp::Unreachable,
};
use ccl_core::{Error, ErrorExt, error};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::{Arc, mpsc::SyncSender},
    time::{Duration, Instant},
};

/// A rank is asked again after a quarter of the time for which its answer has not changed, within these.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(400));
/// A process that nobody has asked about for this long needs no link.
const IDLE: Duration = Duration::from_secs(5);
/// A stall that has not been reported again for this long is over.
const STALL_LIFETIME: Duration = Duration::from_secs(3);
/// How many ranks that have left are remembered, and failures for ranks that are not here yet.
const REMEMBERED: usize = 1024;
/// How many of those may have voted after a failure. They cost the most, and only a rank that was left out asks.
const REMEMBERED_RECOVERIES: usize = 128;

/// What the control thread needs of a rank of this process.
pub trait RankState: Sleeper {
    /// Its flight recorder, encoded.
    fn flight_recorder(&self) -> Vec<u8>;

    fn failure(&self) -> Option<Error>;

    /// Fails it, unless it has failed already.
    fn fail(&self, error: &Error);
}

/// Counts the messages that this process has sent to another.
pub type Counter = Arc<dyn Fn(NodeId) -> u64 + Send + Sync>;

/// What this process has heard of a rank.
pub struct RemoteRank {
    pub status: Option<Status>,
    /// When the question that is still open was asked.
    pub unanswered_since: Option<Instant>,
    pub answered: Instant,
    /// When the answer last changed.
    pub changed: Instant,
    /// How to wake each rank of this process that waits for news of it.
    pub waiters: BTreeMap<usize, SyncSender<()>>,
}

impl RemoteRank {
    fn wake_waiters(&mut self) {
        std::mem::take(&mut self.waiters).values().for_each(|waiter| _ = waiter.try_send(()));
    }
}

/// A communicator that has ranks in this process.
struct Group {
    nodes: Arc<[NodeId]>,
    locals: HashMap<usize, LocalRank>,
    remotes: HashMap<usize, RemoteRank>,
}

struct LocalRank {
    state: Arc<dyn RankState>,
    sent: Counter,
    votes: Vec<Vote>,
    askers: BTreeSet<NodeId>,
    /// Once it has been passed on.
    failure: Option<Error>,
}

impl LocalRank {
    fn status(&self) -> Status {
        let failure = self.failure.clone().or_else(|| self.state.failure());
        // The asker takes the failure over, and needs no record to find it.
        let flight_recorder = if failure.is_none() { self.state.flight_recorder() } else { Vec::new() };
        Status { flight_recorder, failure, votes: self.votes.clone(), left_after: None }
    }
}

#[derive(Default)]
pub struct Plane {
    pub outbox: Vec<(NodeId, Message)>,
    /// When each process was last wanted.
    wanted: HashMap<NodeId, Instant>,
    lost: HashMap<NodeId, (Unreachable, Instant)>,
    /// The processes to or from which data does not get through, though control messages do.
    stalls: HashMap<NodeId, (String, Instant)>,
    groups: HashMap<u128, Group>,
    departed: VecDeque<(RankId, Status, Counter)>,
    early_failures: VecDeque<(RankId, Error)>,
}

pub fn remember<T>(memory: &mut VecDeque<T>, item: T) {
    if memory.len() == REMEMBERED {
        memory.pop_front();
    }
    memory.push_back(item);
}

/// The ranks 1, 2, 4 and so on places ahead. News that each passes to these gets round the dead, and nobody
/// needs many links.
pub fn ranks_ahead(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(move |power| (rank + (1 << power)) % size)
}

impl Plane {
    pub fn join(
        &mut self,
        id: RankId,
        nodes: Arc<[NodeId]>,
        state: Arc<dyn RankState>,
        sent: Counter,
        now: Instant,
    ) {
        let group = self.groups.entry(id.communicator).or_insert(Group {
            nodes,
            locals: HashMap::new(),
            remotes: HashMap::new(),
        });
        let local = LocalRank { state, sent, votes: Vec::new(), askers: BTreeSet::new(), failure: None };
        group.locals.insert(id.rank, local);
        if let Some((_, error)) = self.early_failures.iter().find(|early| early.0 == id).cloned() {
            self.fail(id, &error, now);
        }
    }

    pub fn leave(&mut self, id: RankId) {
        let Some(group) = self.groups.get_mut(&id.communicator) else { return };
        let Some(local) = group.locals.remove(&id.rank) else { return };
        if group.locals.is_empty() {
            self.groups.remove(&id.communicator);
        }
        remember(&mut self.departed, (id, local.status(), local.sent));
        let has_recovered = |status: &Status| status.failure.is_some() && !status.votes.is_empty();
        let mut recoveries = (0..self.departed.len()).rev().filter(|&at| has_recovered(&self.departed[at].1));
        if let Some(oldest) = recoveries.nth(REMEMBERED_RECOVERIES) {
            self.departed.remove(oldest);
        }
        local.askers.into_iter().for_each(|asker| self.answer(asker, id));
    }

    /// Publishes a rank's vote for a round, and tells those that have asked about the rank.
    pub fn vote(&mut self, id: RankId, round: usize, vote: &Vote, now: Instant) {
        let Some(Group { locals, remotes, .. }) = self.groups.get_mut(&id.communicator) else { return };
        if let Some(local) = locals.get_mut(&id.rank).filter(|local| local.votes.get(round) != Some(vote)) {
            local.votes.truncate(round);
            local.votes.push(vote.clone());
            remotes.values_mut().for_each(|remote| remote.changed = now);
            local.askers.clone().into_iter().for_each(|asker| self.answer(asker, id));
        }
    }

    /// What is known of a rank, and since when its process is lost. It is asked again if that is due.
    pub fn observe(
        &mut self,
        id: RankId,
        now: Instant,
    ) -> Option<(&mut RemoteRank, Option<&(Unreachable, Instant)>)> {
        let group = self.groups.get_mut(&id.communicator)?;
        let node = *group.nodes.get(id.rank)?;
        self.wanted.insert(node, now);
        let fresh = RemoteRank {
            status: None,
            unanswered_since: None,
            answered: now,
            changed: now,
            waiters: BTreeMap::new(),
        };
        let (remote, lost) = (group.remotes.entry(id.rank).or_insert(fresh), self.lost.get(&node));
        let pause = ((now - remote.changed) / 4).clamp(POLL_INTERVAL.0, POLL_INTERVAL.1);
        let due = remote
            .status
            .as_ref()
            .is_none_or(|last| last.left_after.is_none() && now - remote.answered >= pause);
        if due && lost.is_none() && remote.unanswered_since.is_none() {
            remote.unanswered_since = Some(now);
            self.outbox.push((node, Message::Ask(id)));
        }
        Some((remote, lost))
    }

    /// Fails a rank of this process, and has it tell the ranks ahead, and those that have asked about it.
    pub fn fail(&mut self, id: RankId, error: &Error, now: Instant) {
        let Some(Group { nodes, locals, .. }) = self.groups.get_mut(&id.communicator) else { return };
        let Some(local) = locals.get_mut(&id.rank).filter(|local| local.failure.is_none()) else { return };
        local.state.fail(error);
        let first = local.state.failure().unwrap_or_else(|| error.clone());
        local.failure = Some(first.clone());
        for rank in ranks_ahead(id.rank, nodes.len()) {
            if !self.lost.contains_key(&nodes[rank]) {
                self.wanted.insert(nodes[rank], now);
                self.outbox.push((nodes[rank], Message::Fail(RankId { rank, ..id }, first.clone())));
            }
        }
        local.askers.clone().into_iter().for_each(|asker| self.answer(asker, id));
    }

    /// Fails this process's ranks in each communicator that also has ranks in `node`.
    pub fn fail_for_shortage(&mut self, node: NodeId, shortage: Shortage, now: Instant) {
        let mut failures = Vec::new();
        for (&communicator, group) in &self.groups {
            let Some(peer) = group.nodes.iter().position(|&other| other == node) else { continue };
            for &rank in group.locals.keys() {
                let (culprit, limit) = match shortage {
                    Shortage::Here(limit) => (rank, limit),
                    Shortage::There(limit) => (peer, limit),
                };
                let error =
                    error!(System, "rank {rank} cannot connect to rank {peer}: rank {culprit} is {limit}");
                failures.push((RankId { communicator, rank }, error.blaming(culprit)));
            }
        }
        failures.into_iter().for_each(|(id, error)| self.fail(id, &error, now));
    }

    /// The processes to which a rank passes a failure, and which are not known to be lost.
    pub fn next_to_hear(&self, id: RankId) -> Vec<NodeId> {
        let nodes = self.groups.get(&id.communicator).map_or(&[][..], |group| &group.nodes);
        let ahead = ranks_ahead(id.rank, nodes.len()).map(|rank| nodes[rank]);
        ahead.filter(|node| !self.lost.contains_key(node)).collect()
    }

    pub fn receive(&mut self, from: NodeId, message: Message, now: Instant) {
        match message {
            Message::Ping => {}
            Message::Stalled(why) => _ = self.stalls.insert(from, (why, now)),
            Message::Ask(id) => self.answer(from, id),
            Message::Fail(id, error) if self.local(id).is_some() => self.fail(id, &error, now),
            Message::Fail(id, _) if self.departed.iter().any(|departed| departed.0 == id) => {}
            Message::Fail(id, error) => remember(&mut self.early_failures, (id, error)),
            Message::Answer(id, status) => {
                let group = self.groups.get_mut(&id.communicator);
                let Some(group) = group.filter(|it| it.nodes.get(id.rank) == Some(&from)) else { return };
                let Some(remote) = group.remotes.get_mut(&id.rank) else { return };
                let failure = status.failure.clone();
                (remote.answered, remote.unanswered_since) = (now, None);
                if remote.status.as_ref() != Some(&status) {
                    (remote.status, remote.changed) = (Some(status), now);
                    remote.wake_waiters();
                }
                if let Some(error) = failure {
                    let ranks: Vec<_> = group.locals.keys().copied().collect();
                    ranks.into_iter().for_each(|rank| self.fail(RankId { rank, ..id }, &error, now));
                }
            }
        }
    }

    fn local(&mut self, id: RankId) -> Option<&mut LocalRank> {
        self.groups.get_mut(&id.communicator)?.locals.get_mut(&id.rank)
    }

    fn answer(&mut self, asker: NodeId, id: RankId) {
        let status = if let Some(local) = self.local(id) {
            local.askers.insert(asker);
            local.status()
        } else if let Some((_, last, sent)) = self.departed.iter().rfind(|departed| departed.0 == id) {
            Status { left_after: Some(sent(asker)), ..last.clone() }
        } else {
            Status::default()
        };
        self.outbox.push((asker, Message::Answer(id, status)));
    }

    pub fn lose(&mut self, node: NodeId, why: Unreachable, now: Instant) {
        self.lost.entry(node).or_insert((why, now));
        self.reset(node);
    }

    pub fn is_lost(&self, node: NodeId) -> bool {
        self.lost.contains_key(&node)
    }

    pub fn is_member(&self, communicator: u128) -> bool {
        self.groups.contains_key(&communicator)
    }

    pub fn ping(&mut self, node: NodeId, now: Instant) {
        if !self.is_lost(node) {
            self.wanted.insert(node, now);
            self.outbox.push((node, Message::Ping));
        }
    }

    /// Notes that our data does not reach a process, and tells that process, which is most likely waiting for it.
    pub fn report_stall(&mut self, node: NodeId, why: String, now: Instant) {
        self.wanted.insert(node, now);
        self.outbox.push((node, Message::Stalled(why.clone())));
        self.stalls.insert(node, (why, now));
    }

    pub fn stall(&self, node: NodeId) -> Option<&str> {
        self.stalls.get(&node).map(|(why, _)| why.as_str())
    }

    /// Has a lost process tried anew.
    pub fn forgive(&mut self, node: NodeId) {
        self.lost.remove(&node);
    }

    /// The processes whose hosts have fallen silent.
    pub fn silent(&self) -> impl Iterator<Item = NodeId> {
        self.lost.iter().filter(|(_, (why, _))| matches!(why, Unreachable::Silent(_))).map(|(&node, _)| node)
    }

    /// The link to a process is gone, and with it the questions that were open.
    pub fn reset(&mut self, node: NodeId) {
        for Group { nodes, remotes, .. } in self.groups.values_mut() {
            for (_, remote) in remotes.iter_mut().filter(|(rank, _)| nodes[**rank] == node) {
                remote.unanswered_since = None;
                remote.wake_waiters();
            }
        }
    }

    /// Forgets the processes that are no longer wanted. One that was lost is tried anew if it is wanted again,
    /// as its host may have come back.
    pub fn forget_idle(&mut self, now: Instant) {
        self.wanted.retain(|_, last| now - *last < IDLE);
        self.stalls.retain(|_, (_, reported)| now - *reported < STALL_LIFETIME);
        self.lost.retain(|node, (_, since)| self.wanted.contains_key(node) || now - *since < IDLE);
    }

    pub fn wants(&self, node: NodeId) -> bool {
        self.wanted.contains_key(&node)
    }
}

#[cfg(test)]
mod tests;
