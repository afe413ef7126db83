//! How the survivors of a failure agree on who they are.
//!
//! Every rank publishes a [`Ballot`] and reads those of others. It follows the lowest rank that it has not given
//! up on. That leader waits until each rank follows it or is given up, proposes, and decides once they have all
//! accepted. As in Paxos, following a leader is a promise to accept nothing from a lower one, and a new leader
//! proposes again the last thing that its followers accepted.
//!
//! A quorum is a majority of the ranks that are not *proven* dead. A proposal is *contested* if the leader has
//! given up on a rank that is not. The death of a rank that accepted such a proposal is never proven, since it may
//! have been part of another quorum. So the quorums of two contested decisions overlap, and any other decision was
//! accepted by every rank that is still alive.

use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, sync::Arc};

/// Each rank's value, or `None` if it is dropped. Most are alike, so it holds runs: a length and a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision(Arc<[(u32, Option<u64>)]>);

impl Decision {
    pub fn new(values: &[Option<u64>]) -> Self {
        Self(values.chunk_by(PartialEq::eq).map(|run| (run.len() as u32, run[0])).collect())
    }

    /// `None` unless it is for `size` ranks.
    pub fn values(&self, size: usize) -> Option<Vec<Option<u64>>> {
        let runs = self.0.iter().map(|&(len, value)| vec![value; len as usize]);
        let is_whole = self.0.iter().map(|&(len, _)| len as usize).sum::<usize>() == size;
        is_whole.then(|| runs.collect::<Vec<_>>().concat())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Decided(Decision),
    /// It takes no further part, because too many of these ranks are silent or for a reason of its own.
    Withdrawn(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Proposal {
    leader: usize,
    is_contested: bool,
    decision: Decision,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ballot {
    pub value: u64,
    pub leader: usize,
    accepted: Option<Proposal>,
    /// Whether any proposal that it has accepted was contested.
    has_contested: bool,
    /// The ranks whose deaths this one, or one that reports to it, can prove.
    pub dead: Vec<usize>,
    pub end: Option<End>,
}

impl Ballot {
    pub fn is_contested(&self) -> bool {
        self.has_contested
    }

    /// Whether both follow one leader, and have accepted the same.
    pub fn is_level_with(&self, other: &Self) -> bool {
        self.leader == other.leader && self.accepted == other.accepted
    }

    fn accept(&mut self, proposal: Proposal) {
        self.has_contested |= proposal.is_contested;
        self.accepted = Some(proposal);
    }
}

/// What is known of another rank. A ballot may be out of date.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    Unknown,
    Voting(Ballot),
    /// It has left with no decision and no contested proposal, which is as good as a proven death.
    Left,
    /// It cannot be reached or is overdue, and may be alive.
    Silent,
}

impl View {
    pub fn is_decided(&self) -> bool {
        matches!(self, Self::Voting(Ballot { end: Some(End::Decided(_)), .. }))
    }
}

pub struct Agreement {
    pub ballot: Ballot,
    /// Whether this rank leads, has heard from all that it can, and needs more proofs of death to go on.
    pub lacks_quorum: bool,
    pub me: usize,
    is_voter: Vec<bool>,
    /// The ranks that this one has given up on, and those of them that are proven dead.
    given_up: BTreeSet<usize>,
    dead: BTreeSet<usize>,
}

impl Agreement {
    /// `voters` are the ranks, of `size`, that earlier rounds have left in.
    pub fn new(me: usize, value: u64, size: usize, voters: &[usize]) -> Self {
        let mut is_voter = vec![false; size];
        voters.iter().for_each(|&rank| is_voter[rank] = true);
        let ballot =
            Ballot { value, leader: 0, accepted: None, has_contested: false, dead: Vec::new(), end: None };
        Self { ballot, lacks_quorum: false, me, is_voter, given_up: BTreeSet::new(), dead: BTreeSet::new() }
    }

    pub fn is_leader(&self) -> bool {
        self.ballot.leader == self.me
    }

    /// Follows the lowest rank that it can, or becomes the leader. For a leader, `view` may give the ballot of any
    /// rank that follows it, and any ballot that is decided.
    pub fn follow(&mut self, view: &mut dyn FnMut(usize) -> View) {
        while self.ballot.end.is_none() && !self.is_leader() {
            let leader = self.ballot.leader;
            if self.is_voter[leader] {
                if self.stays_with(leader, view(leader)) {
                    return;
                }
                self.given_up.insert(leader);
            }
            self.ballot.leader += 1;
        }
    }

    /// The leader's part, with a view of every rank.
    pub fn lead(&mut self, views: &[View]) {
        // Once to propose and once to decide, which is all that a sole survivor needs.
        for _ in 0..2 {
            if self.ballot.end.is_none() {
                self.propose_or_decide(views);
            }
        }
    }

    /// Ends a round that lacks a quorum.
    pub fn withdraw(&mut self) {
        self.ballot
            .end
            .get_or_insert(End::Withdrawn(self.given_up.difference(&self.dead).copied().collect()));
    }

    fn stays_with(&mut self, leader: usize, view: View) -> bool {
        let ballot = match view {
            View::Unknown => return true,
            View::Left | View::Silent => return false,
            View::Voting(ballot) => ballot,
        };
        match ballot.end {
            Some(End::Withdrawn(silent)) if silent.is_empty() || silent.contains(&self.me) => return false,
            // A leader that we follow and that finds no quorum has counted us already.
            Some(end) => self.ballot.end = Some(end),
            None => {
                if let Some(proposal) = ballot.accepted.filter(|proposal| proposal.leader == leader) {
                    self.ballot.accept(proposal);
                }
            }
        }
        true
    }

    fn propose_or_decide(&mut self, views: &[View]) {
        let me = self.me;
        let proposed = self.ballot.accepted.clone().filter(|proposal| proposal.leader == me);
        let mut values = vec![None; self.is_voter.len()];
        values[me] = Some(self.ballot.value);
        let mut latest = self.ballot.accepted.clone();
        let mut proven = self.ballot.dead.clone();
        let mut is_waiting = false;
        for rank in (0..values.len()).filter(|&rank| rank != me && self.is_voter[rank]) {
            match views[rank].clone() {
                View::Voting(Ballot { end: end @ Some(End::Decided(_)), .. }) => {
                    self.ballot.end = end;
                    return;
                }
                View::Left => {
                    self.given_up.insert(rank);
                    proven.push(rank);
                }
                _ if self.given_up.contains(&rank) => {}
                View::Unknown => is_waiting = true,
                View::Voting(ballot) if ballot.end.is_none() && ballot.leader <= me => {
                    is_waiting |= ballot.leader < me || proposed.is_some() && ballot.accepted != proposed;
                    values[rank] = Some(ballot.value);
                    proven.extend(ballot.dead);
                    latest = latest.into_iter().chain(ballot.accepted).max_by_key(|proposal| proposal.leader);
                }
                View::Voting(_) | View::Silent => _ = self.given_up.insert(rank),
            }
        }
        self.dead.extend(proven.into_iter().filter(|rank| self.given_up.contains(rank)));
        let silent = self.given_up.len() - self.dead.len();
        self.lacks_quorum = !is_waiting && values.iter().flatten().count() <= silent;
        if is_waiting || self.lacks_quorum {
            return;
        }
        match proposed {
            Some(proposal) if proposal.is_contested || silent == 0 => {
                self.ballot.end = Some(End::Decided(proposal.decision));
            }
            // A rank has fallen silent since the proposal, so all must accept it again as contested.
            Some(proposal) => self.ballot.accept(Proposal { is_contested: true, ..proposal }),
            None => {
                let decision = latest.map_or_else(|| Decision::new(&values), |proposal| proposal.decision);
                self.ballot.accept(Proposal { leader: me, is_contested: silent > 0, decision });
            }
        }
    }
}
