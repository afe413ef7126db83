//! How ballots travel in a large communicator: along a tree of host leaders, as at start-up.
//!
//! A rank reports its subtree's ballots to its parent, and reads what the leader proposes from its parent's ballot.
//! The tree only saves links and bytes. Ranks go round a relay that is gone or slow, and no rank is given up on
//! another's word: whom a report calls silent, the leader asks itself. So [`Agreement`] sees what it would see over
//! direct links, only later.

use super::agreement::{Agreement, Ballot, End, View};
use ccl_core::Topology;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ops::Range, sync::Arc};

/// Up to this many voters, the lowest is the parent of all the others.
const MAX_VOTERS_WITHOUT_LEADERS: usize = 32;
/// How many other hosts' leaders a host's leader is the parent of.
const FAN_OUT: usize = 4;

/// A host's lowest voter is its leader, and the parent of its other voters. A parent is lower than its children.
pub struct Tree {
    topology: Arc<Topology>,
    fan_out: usize,
    /// The voters of each host, the hosts in the order of their leaders.
    groups: Vec<Vec<usize>>,
    group_of_host: Vec<Option<usize>>,
}

impl Tree {
    /// `voters` are in order.
    pub fn new(topology: Arc<Topology>, voters: &[usize]) -> Self {
        Self::with_fan_out(topology, voters, (voters.len() > MAX_VOTERS_WITHOUT_LEADERS).then_some(FAN_OUT))
    }

    /// Without a `fan_out`, all voters count as one host's.
    pub fn with_fan_out(topology: Arc<Topology>, voters: &[usize], fan_out: Option<usize>) -> Self {
        let hosts = topology.hosts().len();
        let Some(fan_out) = fan_out else {
            return Self {
                topology,
                fan_out: 1,
                groups: vec![voters.into()],
                group_of_host: vec![Some(0); hosts],
            };
        };
        let mut groups = Vec::<Vec<usize>>::new();
        let mut group_of_host = vec![None; hosts];
        for &rank in voters {
            let group = *group_of_host[topology.host_of(rank)].get_or_insert(groups.len());
            if group == groups.len() {
                groups.push(Vec::new());
            }
            groups[group].push(rank);
        }
        Self { topology, fan_out, groups, group_of_host }
    }

    fn root(&self) -> usize {
        self.groups[0][0]
    }

    fn parent(&self, rank: usize) -> Option<usize> {
        let group = self.group_of_host[self.topology.host_of(rank)]?;
        match self.groups[group][0] {
            leader if leader != rank => Some(leader),
            _ => Some(self.groups[group.checked_sub(1)? / self.fan_out][0]),
        }
    }

    fn children(&self, rank: usize) -> Vec<usize> {
        let group = self.group_of_host[self.topology.host_of(rank)];
        let Some(group) = group.filter(|&group| self.groups[group][0] == rank) else { return Vec::new() };
        let hosts_below = self.groups.iter().skip(group * self.fan_out + 1).take(self.fan_out);
        self.groups[group][1..].iter().copied().chain(hosts_below.map(|voters| voters[0])).collect()
    }
}

/// What a rank knows of the ranks below it. It leaves out those below a rank that has not voted yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report(Vec<Alike>);

/// The ranks whose ballots differ only in their values, so that a proposal travels once for all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Alike {
    view: View,
    values: Vec<(Range<usize>, u64)>,
}

impl Report {
    fn add(&mut self, view: &View, values: &[(Range<usize>, u64)]) {
        match self.0.iter_mut().find(|alike| alike.view == *view) {
            Some(alike) => alike.values.extend_from_slice(values),
            None => self.0.push(Alike { view: view.clone(), values: values.into() }),
        }
    }

    /// Joins neighbouring ranks that have the same value.
    fn compact(&mut self) {
        for Alike { values, .. } in &mut self.0 {
            values.sort_unstable_by_key(|(ranks, _)| ranks.start);
            values.dedup_by(|next, last| {
                let continues = last.0.end == next.0.start && last.1 == next.1;
                if continues {
                    last.0.end = next.0.end;
                }
                continues
            });
        }
    }

    /// Each rank that is below `size`, with its view.
    fn views(&self, size: usize) -> impl Iterator<Item = (usize, View)> {
        self.0.iter().flat_map(move |Alike { view, values }| {
            let ranks = values.iter().flat_map(move |(ranks, value)| {
                (ranks.start..ranks.end.min(size)).map(move |rank| (rank, *value))
            });
            ranks.map(|(rank, value)| {
                let mut view = view.clone();
                if let View::Voting(ballot) = &mut view {
                    ballot.value = value;
                }
                (rank, view)
            })
        })
    }

    /// Whether no rank in it has yet to catch up with the reporter's `own` ballot.
    pub fn is_complete(&self, own: &Ballot) -> bool {
        self.0.iter().all(|alike| match &alike.view {
            View::Unknown => false,
            View::Voting(ballot) => ballot.end.is_some() || ballot.is_level_with(own),
            View::Left | View::Silent => true,
        })
    }
}

/// What a rank publishes for the others' sake, beside its ballot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relayed {
    /// A leader has none.
    pub report: Option<Arc<Report>>,
    /// It gets no answer from its leader, so the ranks below had better try for themselves.
    pub is_cut_off: bool,
}

/// What this rank has heard from another one directly.
#[derive(Clone, Debug)]
pub struct Heard {
    pub view: View,
    pub relayed: Relayed,
    /// It has left a question open for so long that it is not worth waiting for as a relay.
    pub is_slow: bool,
}

type Ask<'a> = &'a mut dyn FnMut(usize) -> Heard;

impl Tree {
    /// Takes `agreement` as far as what is known allows. It calls `ask` only for ranks that this one needs a link to.
    /// The ballot's `dead` are this rank's own proofs, to which it adds those that it hears of.
    pub fn advance(&self, agreement: &mut Agreement, is_overdue: bool, ask: Ask) -> Relayed {
        let me = agreement.me;
        let mut is_cut_off = false;
        agreement.follow(&mut |leader| {
            is_cut_off = false;
            self.leader_through_relay(me, leader, ask).unwrap_or_else(|| {
                let heard = ask(leader);
                is_cut_off = heard.is_slow;
                heard.view
            })
        });
        if agreement.ballot.end.is_some() {
            return Relayed::default();
        }
        if agreement.is_leader() {
            let views = self.views_of_all(agreement, is_overdue, ask);
            agreement.lead(&views);
            return Relayed::default();
        }
        Relayed { report: Some(self.collect(me, agreement, ask).into()), is_cut_off }
    }

    /// A ballot that stands in for the leader's: that of the nearest ancestor which follows the same leader.
    /// `None` if the leader itself has to be asked.
    fn leader_through_relay(&self, me: usize, leader: usize, ask: Ask) -> Option<View> {
        let ancestors = std::iter::successors(self.parent(me), |&rank| self.parent(rank));
        // This rank has given up on those below its leader.
        for relay in ancestors.take_while(|&relay| relay > leader) {
            let Heard { view, relayed, is_slow } = ask(relay);
            let ballot = match view {
                _ if view.is_decided() => return Some(view),
                View::Unknown if !is_slow => return Some(view),
                View::Voting(ballot) if !is_slow => ballot,
                _ => continue,
            };
            match &ballot.end {
                _ if ballot.leader > leader || relayed.is_cut_off => return None,
                Some(End::Withdrawn(silent)) if silent.is_empty() || ballot.leader < leader => {}
                _ if ballot.leader < leader => return Some(View::Unknown),
                _ => return Some(View::Voting(ballot)),
            }
        }
        None
    }

    /// The report on `top` and the ranks below it. The children of a rank that cannot report are asked in its place.
    fn collect(&self, top: usize, agreement: &mut Agreement, ask: Ask) -> Report {
        let mut report = Report::default();
        let mut pending = vec![top];
        while let Some(rank) = pending.pop() {
            if rank == agreement.me {
                pending.extend(self.children(rank));
                continue;
            }
            let Heard { mut view, relayed, is_slow } = ask(rank);
            if is_slow && !view.is_decided() {
                view = View::Silent;
            }
            match (&view, relayed.report) {
                _ if view.is_decided() => {}
                (View::Voting(Ballot { end: None, .. }), Some(theirs)) => {
                    theirs.0.iter().for_each(|alike| report.add(&alike.view, &alike.values));
                }
                // The leader has to wait for it anyway, unless it has given up on it.
                (View::Unknown, _) if rank > agreement.ballot.leader => {}
                _ => pending.extend(self.children(rank)),
            }
            let mut value = 0;
            if let View::Voting(ballot) = &mut view {
                value = std::mem::take(&mut ballot.value);
                agreement.ballot.dead.extend(std::mem::take(&mut ballot.dead));
            }
            report.add(&view, &[(rank..rank + 1, value)]);
        }
        agreement.ballot.dead.sort_unstable();
        agreement.ballot.dead.dedup();
        report.compact();
        report
    }

    fn views_of_all(&self, agreement: &mut Agreement, is_overdue: bool, ask: Ask) -> Vec<View> {
        let mut views = vec![View::Unknown; self.topology.size()];
        let mut pending = vec![self.root()];
        let mut asked = BTreeSet::from([self.root()]);
        while let Some(top) = pending.pop() {
            for (rank, view) in self.collect(top, agreement, ask).views(views.len()) {
                match view {
                    View::Silent => views[rank] = ask(rank).view,
                    // A relay's timeout may be longer than the leader's, or have begun later.
                    View::Unknown if is_overdue && asked.insert(rank) => pending.push(rank),
                    view => views[rank] = view,
                }
            }
        }
        views
    }
}

#[cfg(test)]
mod tests;
