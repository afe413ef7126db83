//! Seeded random jobs. All ranks draw the same numbers, and so make the same calls.

use crate::collective_check::{COLLECTIVES, check};
use crate::{options, ranks};
use ccl::{Communicator, Op};
use ccl_core::algorithms::serving;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

fn random_calls(comm: &Communicator, random: &mut SmallRng, calls: usize, large_one_in: u32) {
    for _ in 0..calls {
        let bits = if random.random_ratio(1, large_one_in) {
            random.random_range(9..18)
        } else {
            random.random_range(0..9)
        };
        let (count, root) = (random.random_range(0..=1 << bits), random.random_range(0..comm.size()));
        let before =
            random.random_ratio(1, 20).then(|| comm.start_allreduce(vec![count as u64; count / 4], Op::Sum));
        before.iter().for_each(|_| comm.barrier().unwrap());
        check(comm, *COLLECTIVES.choose(random).unwrap(), count, root, random.random());
        let sums = before.map(|request| request.wait().unwrap());
        assert!(sums.is_none_or(|sums| sums == vec![(count * comm.size()) as u64; count / 4]));
    }
}

#[test]
fn a_hundred_thousand_mixed_calls() {
    test_support::in_ranks(2, &[], |_| {
        let comm = ccl::init().unwrap();
        random_calls(&comm, &mut SmallRng::seed_from_u64(1), 100_000, 100);
        comm.close().unwrap();
    });
}

/// Algorithms change from call to call, so one's last messages meet the next one's first.
#[test]
fn random_algorithms_by_size_on_random_rank_counts() {
    for seed in 0..24 {
        let (mut random, mut options) = (SmallRng::seed_from_u64(seed), options());
        for collective in COLLECTIVES {
            let names: Vec<_> = serving(collective).map(|algorithm| algorithm.name).collect();
            let rules =
                [0, 100, 5000].map(|from| format!("{}:{from}-max", names.choose(&mut random).unwrap()));
            options = options.set(&format!("CCL_{}", collective.name().to_uppercase()), &rules.join(";"));
        }
        println!("seed {seed}");
        ranks(options, random.random_range(2..=11), |comm| {
            random_calls(comm, &mut random.clone(), 100, 12);
            Ok(())
        });
    }
}
