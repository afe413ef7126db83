use super::super::agreement::Decision;
use super::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};

struct Voter {
    agreement: Agreement,
    relayed: Relayed,
}

impl Voter {
    fn heard(&self) -> Heard {
        Heard { relayed: self.relayed.clone(), ..only(View::Voting(self.agreement.ballot.clone())) }
    }
}

fn only(view: View) -> Heard {
    Heard { view, relayed: Relayed::default(), is_slow: false }
}

fn everyone(size: usize, value: impl Fn(usize) -> u64) -> Vec<Voter> {
    let voters: Vec<_> = (0..size).collect();
    let agreement = |rank| Agreement::new(rank, value(rank), size, &voters);
    (0..size).map(|rank| Voter { agreement: agreement(rank), relayed: Relayed::default() }).collect()
}

fn own_value(rank: usize) -> u64 {
    100 + rank as u64
}

fn tree_of(hosts: impl Iterator<Item = usize>, fan_out: Option<usize>) -> Tree {
    let topology = Arc::new(Topology::new(hosts));
    Tree::with_fan_out(topology.clone(), &(0..topology.size()).collect::<Vec<_>>(), fan_out)
}

/// Runs ranks in a random order, on a random tree, with old views and with deaths at random moments.
/// `suspects(rank, other)` says who may take whom for silent, and `monitors` who can prove whose death. It gives each
/// rank's end, and whether it died.
fn simulate(
    size: usize,
    mut deaths: usize,
    suspects: &dyn Fn(usize, usize) -> bool,
    monitors: &dyn Fn(usize, usize) -> bool,
    random: &mut SmallRng,
) -> Vec<(Option<End>, bool)> {
    let fan_out = [None, Some(1), Some(2)][random.random_range(0..3)];
    let tree = tree_of((0..size).map(|_| random.random_range(0..size)), fan_out);
    let mut ranks = everyone(size, own_value);
    let mut dead = vec![false; size];
    let mut heard = vec![vec![only(View::Unknown); size]; size];
    let mut without_quorum = vec![0; size];
    for _ in 0..400_000 {
        if ranks.iter().zip(&dead).all(|(rank, &dead)| dead || rank.agreement.ballot.end.is_some()) {
            return ranks.into_iter().map(|rank| rank.agreement.ballot.end).zip(dead).collect();
        }
        let (rank, other) = (random.random_range(0..size), random.random_range(0..size));
        if deaths > 0 && random.random_ratio(1, 4 * (size * size) as u32) {
            // Leaders are the ones whose death matters.
            let victim = if random.random() { dead.iter().position(|dead| !dead).unwrap() } else { rank };
            dead[victim] = true;
            deaths -= 1;
        }
        if dead[rank] || ranks[rank].agreement.ballot.end.is_some() {
            continue;
        }
        let is_silent = dead[other] || suspects(rank, other) && random.random_ratio(1, 3);
        heard[rank][other] = match is_silent {
            true => only(View::Silent),
            false => Heard { is_slow: random.random_ratio(1, 8), ..ranks[other].heard() },
        };
        let is_proven = |&other: &usize| {
            dead[other] && monitors(rank, other) && !ranks[other].agreement.ballot.is_contested()
        };
        let proven = (0..size).filter(is_proven).collect();
        let Voter { agreement, relayed } = &mut ranks[rank];
        agreement.ballot.dead = proven;
        *relayed = tree.advance(agreement, random.random(), &mut |other| heard[rank][other].clone());
        without_quorum[rank] += usize::from(agreement.lacks_quorum);
        if without_quorum[rank] > 30 * size {
            agreement.withdraw();
        }
    }
    panic!("no end");
}

#[test]
fn survivors_agree_whoever_dies_and_when() {
    for seed in 0..1500 {
        let mut random = SmallRng::seed_from_u64(seed);
        let size = random.random_range(1..7);
        let ends = simulate(size, random.random_range(0..size), &|_, _| false, &|_, _| true, &mut random);
        let mut survivors = ends.iter().enumerate().filter(|(_, (_, died))| !died).peekable();
        let first = &survivors.peek().unwrap().1.0;
        let Some(End::Decided(decision)) = first else { panic!("seed {seed}: {ends:?}") };
        let values = decision.values(size).unwrap();
        for (rank, (end, _)) in survivors {
            assert_eq!((end, values[rank]), (first, Some(own_value(rank))), "seed {seed}");
        }
    }
}

/// The decisions of ranks that died afterwards count too: they may have finished the job.
#[test]
fn false_suspicion_never_gives_two_decisions() {
    let (mut with_a_live_rank_dropped, mut by_a_minority) = (0, 0);
    for seed in 0..4000 {
        let mut random = SmallRng::seed_from_u64(seed);
        let size = random.random_range(2..7);
        let (suspected, monitored) =
            (random.random::<u64>() & random.random::<u64>(), random.random::<u64>());
        let cut = if seed % 2 == 0 { random.random_range(0..size) } else { 0 };
        let suspects = |rank: usize, other: usize| match cut {
            0 => suspected >> (rank * 8 + other) & 1 == 1,
            _ => (rank < cut) != (other < cut),
        };
        let monitors = |rank: usize, other: usize| seed % 3 > 0 || monitored >> (rank * 8 + other) & 1 == 1;
        let ends = simulate(size, random.random_range(0..size), &suspects, &monitors, &mut random);
        let decided = |(end, _): &(Option<End>, bool)| match end {
            Some(End::Decided(decision)) => decision.values(size),
            _ => None,
        };
        let decisions: BTreeSet<_> = ends.iter().filter_map(decided).collect();
        assert!(decisions.len() <= 1, "seed {seed}: {ends:?}");
        for decision in decisions {
            with_a_live_rank_dropped +=
                usize::from((0..size).any(|it| decision[it].is_none() && !ends[it].1));
            by_a_minority += usize::from(2 * decision.iter().flatten().count() <= size);
        }
    }
    assert!(
        with_a_live_rank_dropped > 100 && by_a_minority > 20,
        "{with_a_live_rank_dropped} {by_a_minority}"
    );
}

#[test]
fn only_the_larger_side_of_a_cut_decides_and_the_dead_count_for_neither() {
    let cases = [(5, 2, 0), (5, 3, 0), (4, 2, 0), (8, 2, 0), (5, 2, 1), (7, 2, 4)];
    for ((size, cut, dead), fan_out) in cases.into_iter().flat_map(|it| [(it, None), (it, Some(2))]) {
        let alive = size - dead;
        let tree = tree_of(0..size, fan_out);
        let mut ranks = everyone(size, own_value);
        ranks.truncate(alive);
        for (step, rank) in (0..alive).cycle().take(20 * alive).enumerate() {
            let heard: Vec<_> = ranks.iter().map(Voter::heard).collect();
            let mut ask = |other: usize| match heard.get(other) {
                Some(heard) if (other < cut) == (rank < cut) => heard.clone(),
                _ => only(View::Silent),
            };
            let Voter { agreement, relayed } = &mut ranks[rank];
            agreement.ballot.dead = (alive..size).collect();
            *relayed = tree.advance(agreement, false, &mut ask);
            if agreement.lacks_quorum && step > 10 * alive {
                agreement.withdraw();
            }
        }
        for (rank, voter) in ranks.iter().enumerate() {
            let (side, across): (Vec<_>, Vec<_>) =
                (0..alive).partition(|&other| (other < cut) == (rank < cut));
            let values: Vec<_> = (0..size).map(|it| side.contains(&it).then_some(own_value(it))).collect();
            let expected = match side.len() > across.len() {
                true => End::Decided(Decision::new(&values)),
                false => End::Withdrawn(across),
            };
            assert_eq!(voter.agreement.ballot.end, Some(expected), "rank {rank} of {size}");
        }
    }
}

/// Runs a round among hosts of 8 ranks, of which some are `missing`. `ask` may change what a rank hears of another.
/// Gives the most live ranks that any one has had a link with, and the longest vote.
fn cost(size: usize, missing: &[usize], ask: impl Fn(usize, usize, Heard) -> Heard) -> (usize, usize) {
    let tree = tree_of((0..size).map(|rank| rank / 8), Some(FAN_OUT));
    let mut ranks = everyone(size, |_| 7);
    let mut heard: Vec<_> = (0..size).map(|_| only(View::Unknown)).collect();
    missing.iter().for_each(|&rank| heard[rank] = only(View::Silent));
    let present: Vec<_> = (0..size).filter(|rank| !missing.contains(rank)).collect();
    let mut links = vec![BTreeSet::new(); size];
    let mut longest = 0;
    for (step, &rank) in present.iter().cycle().take(20 * size).enumerate() {
        let Voter { agreement, relayed } = &mut ranks[rank];
        if agreement.ballot.end.is_some() {
            continue;
        }
        *relayed = tree.advance(agreement, rank == 0 && step >= 10 * size, &mut |other| {
            if !missing.contains(&other) {
                links[rank].insert(other);
                links[other].insert(rank);
            }
            ask(rank, other, heard[other].clone())
        });
        longest = longest.max(postcard::to_stdvec(&(&agreement.ballot, relayed)).unwrap().len());
        heard[rank] = ranks[rank].heard();
    }
    let values: Vec<_> = (0..size).map(|rank| (!missing.contains(&rank)).then_some(7)).collect();
    let expected = Some(End::Decided(Decision::new(&values)));
    assert!(present.iter().all(|&rank| ranks[rank].agreement.ballot.end == expected), "{missing:?}");
    (links.iter().map(BTreeSet::len).max().unwrap(), longest)
}

#[test]
fn a_rank_has_few_links_whichever_leaders_have_died() {
    // The root, a host's leader, another rank, and the whole first and second hosts.
    for missing in [vec![0], vec![8], vec![1001], (0..16).collect()] {
        let (links, longest) = cost(2048, &missing, |_, _, heard| heard);
        assert!(links <= 64 && longest < 2048, "{missing:?}: {links} links, {longest} bytes");
    }
}

#[test]
fn no_rank_is_dropped_on_the_word_of_a_relay() {
    // Rank 8 reaches no rank but the root.
    cost(
        256,
        &[],
        |rank, other, heard| {
            if rank.min(other) > 0 && (rank == 8 || other == 8) { only(View::Silent) } else { heard }
        },
    );
    // Rank 40 is late, which only the root and the ranks below it have waited long enough to see.
    cost(256, &[40], |rank, other, heard| if (rank, other) == (8, 40) { only(View::Unknown) } else { heard });
}
