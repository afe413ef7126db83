//! How the survivors of a failure agree on who they are.
//!
//! Every rank publishes a [`Ballot`] and reads those of others. It follows the lowest rank that it has not given
//! up on. That leader waits until each rank follows it or is given up, proposes, and decides once they have all
//! accepted. As in Paxos, following a leader is a promise to accept nothing from a lower one, and a new leader
//! proposes again the last thing that its followers accepted. A death is certain, so all who are alive make a
//! quorum; silence is not, so a leader that gives up on a silent rank needs a majority.

use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, sync::Arc};

/// Each rank's value, or `None` if it is dropped.
pub type Decision = Arc<[Option<u64>]>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Decided(Decision),
    /// It takes no further part, because too many of these ranks are silent or for a reason of its own.
    Withdrawn(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ballot {
    value: u64,
    leader: usize,
    /// The last proposal accepted, and whose it was.
    accepted: Option<(usize, Decision)>,
    pub end: Option<End>,
}

/// What is known of another rank. A ballot may be out of date.
#[derive(Clone, Debug)]
pub enum View {
    Unknown,
    Voting(Ballot),
    /// It is dead, or has left without a decision.
    Gone,
    Silent,
}

pub struct Agreement {
    pub ballot: Ballot,
    me: usize,
    /// For each rank, whether earlier rounds have left it in.
    electorate: Vec<bool>,
    silent: BTreeSet<usize>,
}

impl Agreement {
    pub fn new(me: usize, value: u64, electorate: Vec<bool>) -> Self {
        Self {
            ballot: Ballot { value, leader: 0, accepted: None, end: None },
            me,
            electorate,
            silent: BTreeSet::new(),
        }
    }

    /// Goes as far as what is known allows. It asks for a view only of ranks that it waits for.
    pub fn advance(&mut self, view: &mut dyn FnMut(usize) -> View) {
        while self.ballot.end.is_none() && self.ballot.leader != self.me {
            let leader = self.ballot.leader;
            match if self.electorate[leader] { view(leader) } else { View::Gone } {
                View::Unknown => return,
                View::Gone => {}
                View::Silent => _ = self.silent.insert(leader),
                View::Voting(Ballot { end: Some(End::Withdrawn(silent)), .. })
                    if silent.is_empty() || silent.contains(&self.me) =>
                {
                    self.silent.insert(leader);
                }
                // A leader that we follow and that finds no majority has counted us already.
                View::Voting(Ballot { end: end @ Some(_), .. }) => return self.ballot.end = end,
                View::Voting(Ballot { accepted, .. }) => {
                    self.ballot.accepted =
                        accepted.filter(|(by, _)| *by == leader).or(self.ballot.accepted.take());
                    return;
                }
            }
            self.ballot.leader += 1;
        }
        // Once to propose and once to decide, which is all that a sole survivor needs.
        for _ in 0..2 {
            if self.ballot.end.is_none() {
                self.lead(view);
            }
        }
    }

    fn lead(&mut self, view: &mut dyn FnMut(usize) -> View) {
        let me = self.me;
        let is_mine = |ballot: &Ballot| ballot.accepted.as_ref().is_some_and(|(by, _)| *by == me);
        let proposed = is_mine(&self.ballot);
        let (mut values, mut last, mut waiting) =
            (vec![None; self.electorate.len()], self.ballot.accepted.clone(), false);
        values[me] = Some(self.ballot.value);
        for rank in (0..values.len()).filter(|&rank| rank != me && self.electorate[rank]) {
            match view(rank) {
                View::Voting(Ballot { end: end @ Some(End::Decided(_)), .. }) => {
                    return self.ballot.end = end;
                }
                View::Gone => _ = self.silent.remove(&rank),
                _ if self.silent.contains(&rank) => {}
                View::Unknown => waiting = true,
                View::Voting(ballot) if ballot.end.is_none() && ballot.leader <= me => {
                    if ballot.leader < me || proposed && !is_mine(&ballot) {
                        waiting = true;
                    } else {
                        values[rank] = Some(ballot.value);
                        last = last.into_iter().chain(ballot.accepted).max_by_key(|(by, _)| *by);
                    }
                }
                View::Voting(_) | View::Silent => _ = self.silent.insert(rank),
            }
        }
        if waiting {
            return;
        }
        let voters = self.electorate.iter().filter(|&&is_in| is_in).count();
        let proposal = last.map_or_else(|| values.as_slice().into(), |(_, decision)| decision);
        if !self.silent.is_empty() && 2 * values.iter().flatten().count() <= voters {
            self.ballot.end = Some(End::Withdrawn(self.silent.iter().copied().collect()));
        } else if proposed {
            self.ballot.end = Some(End::Decided(proposal));
        } else {
            self.ballot.accepted = Some((me, proposal));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    /// Runs ranks in a random order, with old views, deaths at random moments and `suspects(rank, other)` taken
    /// for silence. It gives the survivors' ends.
    fn simulate(
        size: usize,
        deaths: usize,
        suspects: &dyn Fn(usize, usize) -> bool,
        random: &mut SmallRng,
    ) -> Vec<(usize, End)> {
        let mut ranks: Vec<_> =
            (0..size).map(|rank| Agreement::new(rank, 100 + rank as u64, vec![true; size])).collect();
        let (mut dead, mut deaths_left) = (vec![false; size], deaths);
        let mut views = vec![vec![View::Unknown; size]; size];
        for _ in 0..200_000 {
            if ranks.iter().all(|rank| dead[rank.me] || rank.ballot.end.is_some()) {
                let survivors = ranks.iter().filter(|rank| !dead[rank.me]);
                return survivors.map(|rank| (rank.me, rank.ballot.end.clone().unwrap())).collect();
            }
            let (rank, other) = (random.random_range(0..size), random.random_range(0..size));
            if deaths_left > 0 && random.random_ratio(1, 8 * size as u32 * size as u32 / 2) {
                // Leaders are the ones whose death matters.
                let victim = if random.random() { dead.iter().position(|dead| !dead).unwrap() } else { rank };
                (dead[victim], deaths_left) = (true, deaths_left - 1);
            }
            views[rank][other] = match () {
                () if suspects(rank, other) && random.random_ratio(1, 3) => View::Silent,
                () if dead[other] => View::Gone,
                () => View::Voting(ranks[other].ballot.clone()),
            };
            if !dead[rank] {
                ranks[rank].advance(&mut |other| views[rank][other].clone());
            }
        }
        panic!("no end");
    }

    #[test]
    fn survivors_agree_whoever_dies_and_when() {
        for seed in 0..1500 {
            let mut random = SmallRng::seed_from_u64(seed);
            let size = random.random_range(1..7);
            let ends = simulate(size, random.random_range(0..size), &|_, _| false, &mut random);
            let End::Decided(decision) = &ends[0].1 else { panic!("seed {seed}: {ends:?}") };
            for (rank, end) in &ends {
                assert_eq!((end, decision[*rank]), (&ends[0].1, Some(100 + *rank as u64)), "seed {seed}");
            }
        }
    }

    #[test]
    fn false_suspicion_never_gives_two_decisions() {
        let mut with_a_rank_dropped = 0;
        for seed in 0..3000 {
            let mut random = SmallRng::seed_from_u64(seed);
            let size = random.random_range(2..7);
            let pairs = random.random::<u64>() & random.random::<u64>();
            let suspects = |rank: usize, other: usize| pairs >> (rank * 8 + other) & 1 == 1;
            let ends = simulate(size, random.random_range(0..2), &suspects, &mut random);
            let decided =
                |(_, end): &(usize, End)| if let End::Decided(it) = end { Some(it.clone()) } else { None };
            let decisions: BTreeSet<_> = ends.iter().filter_map(decided).collect();
            assert!(decisions.len() <= 1, "seed {seed}: {ends:?}");
            with_a_rank_dropped +=
                decisions.iter().filter(|it| ends.iter().any(|end| it[end.0].is_none())).count();
        }
        assert!(with_a_rank_dropped > 100);
    }

    #[test]
    fn only_the_larger_side_of_a_cut_decides() {
        for (size, cut) in [(5, 2), (5, 3), (4, 2), (8, 2)] {
            let mut ranks: Vec<_> = (0..size).map(|rank| Agreement::new(rank, 7, vec![true; size])).collect();
            for rank in (0..size).cycle().take(10 * size) {
                let ballots: Vec<_> = ranks.iter().map(|rank| rank.ballot.clone()).collect();
                let view = |other| {
                    if (other < cut) == (rank < cut) {
                        View::Voting(Ballot::clone(&ballots[other]))
                    } else {
                        View::Silent
                    }
                };
                ranks[rank].advance(&mut { view });
            }
            for (rank, agreement) in ranks.iter().enumerate() {
                let (side, across): (Vec<_>, Vec<_>) =
                    (0..size).partition(|&other| (other < cut) == (rank < cut));
                let expected = match 2 * side.len() > size {
                    true => End::Decided((0..size).map(|other| side.contains(&other).then_some(7)).collect()),
                    false => End::Withdrawn(across),
                };
                assert_eq!(agreement.ballot.end, Some(expected), "rank {rank} of {size}");
            }
        }
    }
}
