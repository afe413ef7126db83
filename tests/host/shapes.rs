//! Every collective and algorithm gives right values, for awkward rank counts, roots and lengths.

use crate::collective_check::{COLLECTIVES, check};
use crate::options;
use ccl::raw::{Call, Collective, Collective::*};
use ccl::{Communicator, DataType, Options};
use ccl_core::algorithms::serving;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use std::ptr;

fn forcing(collective: Collective, algorithm: &str) -> Options {
    options().set(&format!("CCL_{}", collective.name().to_uppercase()), algorithm)
}

fn roots(comm: &Communicator, collective: Collective) -> std::ops::Range<usize> {
    0..if collective.has_root() { comm.size() } else { 1 }
}

fn for_every_algorithm(sizes: &[usize], body: impl Fn(&Communicator, Collective) + Sync) {
    for collective in COLLECTIVES {
        for (algorithm, &size) in
            serving(collective).flat_map(|algorithm| sizes.iter().map(move |size| (algorithm, size)))
        {
            println!("{collective} by {} on {size} ranks", algorithm.name);
            let rank = |comm| {
                body(&comm, collective);
                comm.close()
            };
            forcing(collective, algorithm.name).local(size, rank).unwrap();
        }
    }
}

#[test]
fn every_algorithm_on_counts_up_to_130() {
    for_every_algorithm(&[1, 2, 3, 5, 6, 7], |comm, collective| {
        let roots = roots(comm, collective);
        for count in 0..=130 {
            check(comm, collective, count, count % roots.end, count % 2 == 0);
        }
        for (root, in_place) in roots.flat_map(|root| [(root, false), (root, true)]) {
            check(comm, collective, 37, root, in_place);
        }
    });
}

#[test]
fn every_algorithm_on_many_chunks() {
    for_every_algorithm(&[2, 3, 4, 7], |comm, collective| {
        let whole = matches!(collective, Allreduce | Reduce | Broadcast);
        let count = if whole { 1_000_003 } else { 1_000_003 / comm.size() / 2 };
        check(comm, collective, count, roots(comm, collective).end - 1, comm.size() % 2 == 0);
        check(comm, collective, count / 7, 0, comm.size() % 2 == 1);
    });
}

#[test]
fn defaults_on_both_sides_of_each_threshold() {
    for size in [2, 3, 8, 9] {
        let rank = |comm: Communicator| {
            let slot = ccl_core::topology::local_message_bytes(size);
            let thresholds =
                (5..=16).map(|shift| 1 << shift).chain([48, 1088, (16 << 10) / size, slot, slot * size]);
            for (bytes, collective) in
                thresholds.flat_map(|bytes| COLLECTIVES.map(|collective| (bytes, collective)))
            {
                for count in bytes / 4 - 1..=bytes / 4 + 1 {
                    check(&comm, collective, count, count % size, count % 2 == 0);
                }
            }
            comm.close()
        };
        options().local(size, rank).unwrap();
    }
}

/// Threads inherit the one core, so these ranks take turns on any machine.
#[test]
fn defaults_of_ranks_that_take_turns() {
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());
    sched_setaffinity(None, &one_core).unwrap();
    for size in [5, 9, 19] {
        let rank = |comm: Communicator| {
            let allreduce = |count| Call::new(Allreduce, ptr::null(), ptr::null_mut(), count, DataType::F32);
            let chosen = [8192, 8193].map(|count| ccl::internal::core(&comm).algorithm(&allreduce(count)));
            assert_eq!(chosen, ["star", "two_shot"]);
            for collective in [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter] {
                let whole = matches!(collective, Allreduce | Reduce | Broadcast);
                let counts = if whole { [4096, 8192, 100_001] } else { [1, 1024 / size, 2000] };
                for (count, root) in counts.into_iter().flat_map(|count| [(count, 0), (count + 1, size - 1)])
                {
                    check(&comm, collective, count, root, count % 2 == 0);
                }
            }
            comm.close()
        };
        options().local(size, rank).unwrap();
    }
}

#[test]
fn sixty_four_ranks() {
    let rank = |comm: Communicator| {
        for (collective, count) in
            COLLECTIVES.into_iter().flat_map(|collective| [(collective, 3), (collective, 1500)])
        {
            check(&comm, collective, count, 63, false);
        }
        check(&comm, Allreduce, 200_001, 0, true);
        comm.close()
    };
    options().local(64, rank).unwrap();
}

#[test]
fn count_0_with_null_pointers_and_then_count_1() {
    test_support::in_ranks(3, &[], |_| {
        let comm = ccl::init().unwrap();
        for collective in COLLECTIVES {
            let call = Call::new(collective, ptr::null(), ptr::null_mut(), 0, DataType::F32)
                .with_counts(&[0; 3], &[0; 3]);
            // SAFETY: there is no data.
            unsafe { comm.run(&call) }.unwrap();
            check(&comm, collective, 1, 2, false);
            check(&comm, collective, 100_003, 1, true);
        }
        comm.close().unwrap();
    });
}
