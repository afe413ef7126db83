use super::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};

fn everyone(size: usize) -> Vec<Agreement> {
    let voters: Vec<_> = (0..size).collect();
    (0..size).map(|rank| Agreement::new(rank, 100 + rank as u64, size, &voters)).collect()
}

/// Runs ranks in a random order, with old views and with deaths at random moments. `suspects(rank, other)` says who
/// may take whom for silent, and `monitors` who can prove whose death. It gives each rank's end, and whether it died.
fn simulate(
    size: usize,
    mut deaths: usize,
    suspects: &dyn Fn(usize, usize) -> bool,
    monitors: &dyn Fn(usize, usize) -> bool,
    random: &mut SmallRng,
) -> Vec<(Option<End>, bool)> {
    let mut ranks = everyone(size);
    let mut dead = vec![false; size];
    let mut views = vec![vec![View::Unknown; size]; size];
    let mut without_quorum = vec![0; size];
    for _ in 0..400_000 {
        if ranks.iter().all(|rank| dead[rank.me] || rank.ballot.end.is_some()) {
            return ranks.into_iter().map(|rank| rank.ballot.end).zip(dead).collect();
        }
        let (rank, other) = (random.random_range(0..size), random.random_range(0..size));
        if deaths > 0 && random.random_ratio(1, 4 * (size * size) as u32) {
            // Leaders are the ones whose death matters.
            let victim = if random.random() { dead.iter().position(|dead| !dead).unwrap() } else { rank };
            dead[victim] = true;
            deaths -= 1;
        }
        if dead[rank] {
            continue;
        }
        let is_silent = dead[other] || suspects(rank, other) && random.random_ratio(1, 3);
        views[rank][other] = if is_silent { View::Silent } else { View::Voting(ranks[other].ballot.clone()) };
        let is_proven =
            |&other: &usize| dead[other] && monitors(rank, other) && !ranks[other].ballot.is_contested();
        ranks[rank].ballot.dead = (0..size).filter(is_proven).collect();
        ranks[rank].advance(&mut |other| views[rank][other].clone());
        without_quorum[rank] += usize::from(ranks[rank].lacks_quorum);
        if without_quorum[rank] > 30 * size {
            ranks[rank].withdraw();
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
        for (rank, (end, _)) in survivors {
            assert_eq!((end, decision[rank]), (first, Some(100 + rank as u64)), "seed {seed}");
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
            Some(End::Decided(decision)) => Some(decision.clone()),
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
    for (size, cut, dead) in [(5, 2, 0), (5, 3, 0), (4, 2, 0), (8, 2, 0), (5, 2, 1), (7, 2, 4)] {
        let alive = size - dead;
        let mut ranks = everyone(size);
        ranks.truncate(alive);
        for (step, rank) in (0..alive).cycle().take(20 * alive).enumerate() {
            let ballots: Vec<_> = ranks.iter().map(|rank| rank.ballot.clone()).collect();
            let mut view = |other: usize| match ballots.get(other) {
                Some(ballot) if (other < cut) == (rank < cut) => View::Voting(ballot.clone()),
                _ => View::Silent,
            };
            ranks[rank].ballot.dead = (alive..size).collect();
            ranks[rank].advance(&mut view);
            if ranks[rank].lacks_quorum && step > 10 * alive {
                ranks[rank].withdraw();
            }
        }
        for (rank, agreement) in ranks.iter().enumerate() {
            let (side, across): (Vec<_>, Vec<_>) =
                (0..alive).partition(|&other| (other < cut) == (rank < cut));
            let expected = if side.len() > across.len() {
                End::Decided(
                    (0..size).map(|other| side.contains(&other).then_some(100 + other as u64)).collect(),
                )
            } else {
                End::Withdrawn(across)
            };
            assert_eq!(agreement.ballot.end, Some(expected), "rank {rank} of {size}");
        }
    }
}
