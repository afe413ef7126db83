//! Real jobs on uneven hosts, with their ranks out of order.

use crate::collective_check::{COLLECTIVES, check};
use crate::{ccl, json_lines, model, on_hosts};
use ccl::internal::core;
use ccl::raw::Collective::{self, *};
use ccl::{Communicator, Op, bf16};
use ccl_core::selection::{Method, parts};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use test_support::{Finished, Hosts, in_loopback_namespace, this_test};

/// Hosts of 3, 2 and 1 ranks, so that two of them have owners who share several stripes.
pub const UNEVEN: [usize; 6] = [0, 1, 0, 2, 1, 0];

/// Runs `body` in the ranks of a job that has `variables` set.
pub fn job(places: &[usize], variables: &[(&str, &str)], body: impl FnOnce(&Communicator)) {
    if test_support::rank().is_some() {
        let comm = ccl::init().unwrap();
        body(&comm);
        return comm.close().unwrap();
    }
    in_loopback_namespace(|| {
        let ends = on_hosts(&Hosts::new(places.iter().max().unwrap() + 1), places, |rank| {
            let mut command = this_test();
            command.env("TEST_RANK", rank.to_string()).envs(variables.iter().copied());
            command
        });
        assert!(ends.iter().all(|end| end.stdout.contains("1 passed")), "{ends:#?}");
    });
}

fn two_level_methods(comm: &Communicator, collective: Collective) -> impl Iterator<Item = Method> {
    Method::all(collective, &core(comm).topology).into_iter().filter(|method| method.between.is_some())
}

#[test]
#[ignore = "needs network-tools"]
fn every_method_gives_right_values() {
    job(&UNEVEN, &[], |comm| {
        for collective in COLLECTIVES {
            let large = 600_001 / parts(collective, comm.size());
            for (case, count) in [0, 1, 37, 5003, large].into_iter().enumerate() {
                check(comm, collective, count, case + 1, case % 2 == 0);
            }
            for (case, method) in two_level_methods(comm, collective).enumerate() {
                core(comm).try_method(collective, method);
                check(comm, collective, 37, case % comm.size(), case % 2 == 0);
                check(comm, collective, large / 2, (case + 3) % comm.size(), case % 2 == 1);
            }
        }
    });
}

/// What this rank's host has sent to the others, packet headers included.
pub fn bytes_sent() -> f64 {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    table.split_once("eth0:").unwrap().1.split_whitespace().nth(8).unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs network-tools"]
fn a_host_sends_no_more_than_one_rank_would() {
    job(&UNEVEN, &[], |comm| {
        let (size, hosts, bytes) = (comm.size(), 3.0, 6 << 20);
        // In buffers, sent by all hosts together.
        let crossing = |collective| {
            let mut counters = [0.0; 2];
            for (turn, counter) in counters.iter_mut().enumerate() {
                if turn == 1 {
                    check(comm, collective, bytes / 4 / parts(collective, size), 4, false);
                }
                comm.barrier().unwrap();
                *counter = bytes_sent();
                comm.barrier().unwrap();
            }
            let mut share =
                [(counters[1] - counters[0]) / core(comm).topology.neighbours(comm.rank()).len() as f64];
            comm.allreduce(&mut share, Op::Sum).unwrap();
            share[0] / bytes as f64
        };
        for collective in [Allreduce, Reduce, Broadcast, Allgather, ReduceScatter] {
            let least = (hosts - 1.0) * if collective == Allreduce { 2.0 } else { 1.0 };
            // A reduce may scatter first and gather after. The rest is for headers, and packets that are sent again.
            let most = 1.2 * if collective == Reduce { least + 1.0 } else { least };
            let sent = crossing(collective);
            assert!((least..most).contains(&sent), "{collective} sends {sent} buffers between hosts");
        }
        core(comm).try_method(Allreduce, Method::flat(&ccl_core::algorithms::RING));
        assert!(crossing(Allreduce) > 8.0, "a flat ring crosses at five of its six hops");
    });
}

/// Values of many magnitudes, so that another order gives other bits.
fn touchy(rank: usize) -> Vec<f32> {
    let mut random = SmallRng::seed_from_u64(rank as u64);
    (0..61).map(|_| random.random_range(-1.0..1.0) * 2f32.powi(random.random_range(-6..6))).collect()
}

#[test]
#[ignore = "needs network-tools"]
fn reproducible_bits_depend_on_neither_size_nor_place() {
    job(&[0, 1, 2, 0, 3, 1, 4, 0], &[("CCL_REPRODUCIBLE", "1")], |comm| {
        let (rank, size, mine) = (comm.rank(), comm.size(), touchy(comm.rank()));
        let inputs: Vec<_> = (0..size).map(touchy).collect();
        // As docs/arithmetic.md has it: hosts in rank order, then the first two of five pair up, and the cube's halves.
        let sum =
            |of: &dyn Fn(usize) -> f32| ((of(0) + of(3) + of(7) + (of(1) + of(5))) + of(4)) + (of(2) + of(6));
        let wide: Vec<_> = (0..61).map(|at| sum(&|rank| inputs[rank][at])).collect();
        let narrow = (0..61).map(|at| bf16::from_f32(sum(&|rank| bf16::from_f32(inputs[rank][at]).to_f32())));
        let narrow: Vec<_> = narrow.collect();
        assert!((0..61).any(|at| wide[at] != inputs.iter().map(|input| input[at]).sum::<f32>()));

        for (root, count) in [1, 61, 1000, 9001, 70_001].into_iter().enumerate() {
            let repeated = |values: &[f32], first, count| {
                (first..first + count).map(|at| values[at % 61]).collect::<Vec<_>>()
            };
            let (input, mut output) = (repeated(&mine, 0, size * count), vec![0.0; size * count]);
            comm.allreduce_into(&input, &mut output, Op::Sum).unwrap();
            assert!(output == repeated(&wide, 0, size * count), "allreduce of {count}");
            output.fill(0.0);
            comm.reduce_into(&input, &mut output, Op::Sum, root).unwrap();
            assert!(rank != root || output == repeated(&wide, 0, size * count), "reduce of {count}");
            comm.reduce_scatter_into(&input, &mut output[..count], Op::Sum).unwrap();
            assert!(output[..count] == repeated(&wide, rank * count, count), "reduce_scatter of {count}");

            let mut halves: Vec<_> = input.iter().copied().map(bf16::from_f32).collect();
            comm.allreduce(&mut halves, Op::Sum).unwrap();
            assert!(halves.iter().enumerate().all(|(at, half)| *half == narrow[at % 61]), "bf16 of {count}");
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn averages_and_factors_pass_through_both_levels() {
    job(&UNEVEN, &[], |comm| {
        for method in two_level_methods(comm, Allreduce) {
            core(comm).try_method(Allreduce, method);
            let (mut bytes, mut scaled) = (vec![i8::MAX - 2 * comm.rank() as i8; 40_000], [bf16::ONE; 70]);
            comm.allreduce(&mut bytes, Op::Avg).unwrap();
            comm.allreduce(&mut scaled, Op::PreMulSum(comm.rank() as f64)).unwrap();
            assert!(bytes == [122; 40_000] && scaled == [bf16::from_f32(15.0); 70], "{method}");
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_tuned_file_steers_the_job_and_must_be_the_same_everywhere() {
    in_loopback_namespace(|| {
        let (hosts, places, folder) = (Hosts::new(2), [0, 1, 0], tempfile::tempdir().unwrap());
        let run = |arguments: &str, file: Option<&str>| {
            on_hosts(&hosts, &places, |rank| {
                let (mut command, home) = (ccl(arguments), folder.path().join(places[rank].to_string()));
                std::fs::create_dir_all(&home).unwrap();
                command.current_dir(home).envs(file.map(|file| ("CCL_TUNING_FILE", file)));
                command
            })
        };
        let tuned = run("tune --collective allgather -b 3K -e 3K --duration 0.002 -o tuned", None);
        tuned.into_iter().for_each(|end| drop(end.success()));
        let text = std::fs::read_to_string(folder.path().join("0/tuned")).unwrap();
        let has_rule = |line: &str| line.split_whitespace().take(4).eq(["allgather", "2", "3", "362-2896"]);
        assert!(text.contains("shm+tcp") && text.lines().any(has_rule), "{text}");

        let bench = |files: [&str; 2]| -> Vec<Finished> {
            (0..2).for_each(|host| {
                std::fs::write(folder.path().join(format!("{host}/tuned")), files[host]).unwrap()
            });
            run("bench --collective allgather -b 3K -e 3K --iters 2 --json", Some("tuned"))
        };
        let edited = format!("{text}allgather 2 3 1K-2K pairwise\n");
        assert_eq!(json_lines(bench([&edited, &edited]).remove(0))[0]["algorithm"], "pairwise");
        for end in bench([&text, &edited]) {
            end.failure(&["CCL_TUNING_FILE is tuned (1 rules", "but tuned (2 rules", "on rank 1"]);
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn no_run_over_a_delayed_link_beats_the_model() {
    in_loopback_namespace(|| {
        // Load can only slow a run down, so the other side is left to the benchmark.
        let (hosts, delay) = model::delayed_hosts();
        for row in
            model::compare(&hosts, &format!("--latency {}us", delay.as_micros()), &model::CASES[..3], 3)
        {
            assert!(row.measured > 0.9 * row.predicted, "{row:?}");
        }
    });
}
