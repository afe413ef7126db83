//! Runs one round of [`Agreement`] over the control plane.

use super::{
    RankId, RemoteMembership,
    agreement::{Agreement, Ballot, End, View},
    membership::{DEFAULT_HEARTBEAT, UNRESPONSIVE},
    message::Vote,
    node::Shared,
    tree::{Heard, Relayed, Tree},
};
use ccl_core::{Deadline, Error, ErrorExt, Result, error};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

/// How long a leader without a quorum waits for proofs of death, which may come after the refusals.
const PROOF_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a report is published while it is incomplete, and changes with every rank that catches up.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

impl RemoteMembership {
    /// As [`Membership::agree`](ccl_core::membership::Membership::agree).
    pub fn agree(
        &self,
        round: usize,
        voters: &[usize],
        value: u64,
        timeout: Option<Duration>,
        on_wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Option<u64>>> {
        let (me, size) = (self.id.rank, self.nodes.len());
        let mut agreement = Agreement::new(me, value, size, voters);
        let tree = Tree::new(self.topology.clone(), voters);
        let mut relayed = Relayed::default();
        let mut reported_at = Duration::ZERO;
        let (waker, news) = sync_channel(1);
        let began = Instant::now();
        let mut deadline = Deadline::new(timeout, None);
        let mut last_had_quorum = Duration::ZERO;
        let end = loop {
            let carry_on = on_wait();
            let waited = deadline.waited();
            let is_overdue = deadline.has_expired();
            self.node.update(|shared| {
                if carry_on.is_err() {
                    agreement.ballot.end = Some(End::Withdrawn(Vec::new()));
                } else {
                    let monitored = self.monitored.iter().map(|&(rank, _)| rank);
                    agreement.ballot.dead =
                        monitored.filter(|&rank| self.is_dead(shared, rank, round)).collect();
                    let ask = &mut |rank| self.ask(shared, rank, round, is_overdue, &waker);
                    let new = tree.advance(&mut agreement, is_overdue, ask);
                    let may_wait = relayed.report.is_some()
                        && new.report.as_ref().is_some_and(|report| !report.is_complete(&agreement.ballot));
                    if !may_wait || waited - reported_at >= REPORT_INTERVAL {
                        relayed = new;
                        reported_at = waited;
                    }
                }
                if !agreement.lacks_quorum {
                    last_had_quorum = waited;
                } else if waited - last_had_quorum >= PROOF_TIMEOUT {
                    agreement.withdraw();
                }
                // The monitors must know before anyone can act on the ballot.
                if agreement.ballot.is_contested() {
                    shared.monitors.announce(self.id.communicator, round);
                }
                let vote = Vote { ballot: agreement.ballot.clone(), relayed: relayed.clone() };
                shared.plane.vote(self.id, round, &vote, Instant::now());
            });
            carry_on?;
            match agreement.ballot.end.take() {
                Some(end) => break end,
                // News wakes it at once. It polls for what takes time to show.
                None => _ = news.recv_timeout(self.pause(began)),
            }
        };
        match end {
            End::Decided(decision) => decision.values(size).filter(|it| it[me].is_some()).ok_or_else(|| {
                error!(RankLost, "the other ranks have gone on without rank {me}, as it was silent")
                    .blaming(me)
            }),
            End::Withdrawn(silent) => Err(self.no_quorum(round, voters, &silent)),
        }
    }

    /// As last heard. It also asks again, if that is due.
    pub fn vote_of(&self, rank: usize, round: usize) -> Option<u64> {
        self.node.update(|shared| {
            let (remote, _) = shared.plane.observe(RankId { rank, ..self.id }, Instant::now())?;
            Some(remote.status.as_ref()?.votes.get(round)?.ballot.value)
        })
    }

    fn no_quorum(&self, round: usize, voters: &[usize], silent: &[usize]) -> Error {
        let me = self.id.rank;
        let has_contested = |shared: &Shared, rank: usize| {
            let node = self.nodes.get(rank);
            node.is_some_and(|&node| shared.monitors.has_contested(node, self.id.communicator, round))
        };
        if let Some(rank) =
            self.node.update(|shared| silent.iter().find(|&&rank| has_contested(shared, rank)))
        {
            return error!(
                RankLost,
                "the other ranks may have gone on without rank {me}: rank {rank} voted to leave out ranks that \
                 were silent, and can no longer be asked"
            )
            .blaming(me);
        }
        let first = silent.first().copied().unwrap_or(me);
        error!(
            RankLost,
            "rank {first} does not answer but may be alive, like {} of the {} ranks in all; only a majority may go \
             on without them, and the ranks that rank {me} reaches are not one",
            silent.len(),
            voters.len()
        )
        .blaming(first)
    }

    /// Whether this rank's own monitor shows that `rank` has ended, and had no part in a contested decision.
    fn is_dead(&self, Shared { monitors, .. }: &Shared, rank: usize, round: usize) -> bool {
        let node = self.nodes[rank];
        monitors.has_exited(node) && !monitors.has_contested(node, self.id.communicator, round)
    }

    /// `waker` is told when there is more to hear.
    fn ask(
        &self,
        Shared { plane, .. }: &mut Shared,
        rank: usize,
        round: usize,
        is_overdue: bool,
        waker: &SyncSender<()>,
    ) -> Heard {
        let now = Instant::now();
        let settled = |view| Heard { view, relayed: Relayed::default(), is_slow: false };
        let Some((remote, lost)) = plane.observe(RankId { rank, ..self.id }, now) else {
            return settled(View::Unknown);
        };
        remote.waiters.insert(self.id.rank, waker.clone());
        let votes = remote.status.as_ref().map_or(&[][..], |status| &status.votes);
        let has_left = remote.status.as_ref().is_some_and(|status| status.left_after.is_some());
        let is_responsive = remote.status.is_some() && now - remote.answered < UNRESPONSIVE;
        let has_withdrawn = |vote: &Vote| matches!(vote.ballot.end, Some(End::Withdrawn(_)));
        let view = match votes.get(round).map(|vote| &vote.ballot) {
            Some(ballot @ Ballot { end: Some(End::Decided(_)), .. }) => {
                return settled(View::Voting(ballot.clone()));
            }
            Some(ballot) if has_left && ballot.is_contested() => return settled(View::Silent),
            _ if has_left => return settled(View::Left),
            _ if lost.is_some() => return settled(View::Silent),
            Some(ballot) => View::Voting(ballot.clone()),
            None if votes.iter().any(has_withdrawn) || is_overdue && is_responsive => {
                return settled(View::Silent);
            }
            None => View::Unknown,
        };
        let relayed = votes.get(round).map(|vote| vote.relayed.clone()).unwrap_or_default();
        let unanswered = remote.unanswered_since.map_or(Duration::ZERO, |since| now - since);
        // A vanished host's ranks would otherwise take a heartbeat timeout each.
        let host = |node| self.node.manager.addresses(node).first().map(|address| address.ip());
        let is_host_silent = || plane.silent().any(|node| host(node) == host(self.nodes[rank]));
        if unanswered >= UNRESPONSIVE && (is_overdue || is_host_silent()) {
            return settled(View::Silent);
        }
        let heartbeat = self.node.keepalive.limit().unwrap_or(DEFAULT_HEARTBEAT);
        Heard { view, relayed, is_slow: unanswered >= UNRESPONSIVE.max(heartbeat / 4) }
    }
}
