//! Kills, stops and delays real processes at random moments, start-up included. Every run has to end in
//! right values or an error that names the victim. `CHAOS_RUNS=1000` makes the long version.

mod newcomers;

use crate::collective_check::{COLLECTIVES, try_check};
use ccl::{Communicator, ErrorKind};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;
use test_support::{Process, rank, start_ranks};

const CALLS: usize = 150;

fn work(comm: &Communicator, seed: u64) -> ccl::Result<()> {
    let (mut shared, mut own) =
        (SmallRng::seed_from_u64(seed), SmallRng::seed_from_u64(seed << 8 | comm.rank() as u64));
    for _ in 0..CALLS {
        if own.random_ratio(1, 100) {
            std::thread::sleep(Duration::from_micros(own.random_range(0..5000)));
        }
        let (collective, count) =
            (*COLLECTIVES.choose(&mut shared).unwrap(), 1 << shared.random_range(0..15));
        try_check(comm, collective, count, shared.random_range(0..comm.size()), shared.random())?;
        if shared.random_ratio(1, 50) {
            comm.duplicate()?.start_barrier().wait()?;
        }
    }
    ccl::internal::finalize(comm)
}

fn play_rank(seed: u64) {
    println!("starting");
    let blame = |stage: &str, error: ccl::Error| {
        assert!(
            matches!(
                error.kind(),
                ErrorKind::RankLost | ErrorKind::Timeout | ErrorKind::Startup | ErrorKind::Aborted
            ),
            "{error}"
        );
        println!("outcome: {stage}: {error}");
    };
    // A rank that is killed before it has met anyone can only be timed out on.
    let comm = match ccl::Options::new().timeout(Some(Duration::from_secs(5))).init() {
        Ok(comm) => comm,
        Err(error) => return blame("lost at start-up", error),
    };
    comm.set_timeout(Some(Duration::from_secs(120)));
    let Err(error) = work(&comm, seed) else { return println!("outcome: right") };
    let shrunk = comm.shrink().unwrap();
    work(&shrunk.communicator, seed).unwrap();
    println!("survivors: {:?}", shrunk.survivors);
    blame("recovered", error);
}

fn one_run(seed: u64, tally: &mut BTreeMap<String, usize>) {
    let (mut random, folder) = (SmallRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
    let size = random.random_range(2..=5);
    let configure = |_, command: &mut Command| {
        _ = command.env("SEED", seed.to_string()).env("TMPDIR", folder.path()).current_dir(&folder)
    };
    let mut ranks = start_ranks(size, configure);
    let victim = random.random_range(0..size);
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("starting"));
    let mut pause = |most_bits| {
        std::thread::sleep(Duration::from_micros(random.random_range(0..1u64 << (seed % most_bits + 8))))
    };
    for _ in 0..seed % 3 {
        pause(5);
        ranks[victim].signal(libc::SIGSTOP);
        pause(10);
        ranks[victim].signal(libc::SIGCONT);
    }
    pause(11);
    let killed = (!seed.is_multiple_of(4)).then(|| ranks.remove(victim));
    killed.iter().for_each(|killed| killed.signal(libc::SIGKILL));
    let (mut recovered, mut lists) = (Vec::new(), Vec::new());
    let others = (0..size).filter(|&rank| killed.is_none() || rank != victim);
    for (rank, finished) in others.zip(ranks.into_iter().map(Process::finish)) {
        let said = |word| finished.stdout.lines().find_map(|line| line.strip_prefix(word));
        let outcome = said("outcome: ").unwrap_or_default();
        let names_victim = killed.is_some() && outcome.contains(&format!("rank {victim}"));
        assert!(
            finished.status.success() && (outcome == "right" || names_victim),
            "seed {seed}, victim {victim}: {finished}"
        );
        if let Some(list) = said("survivors: ") {
            recovered.push(rank);
            lists.push(list.to_owned());
        }
        *tally.entry(outcome.split(':').next().unwrap().to_owned()).or_default() += 1;
    }
    // Start-up, or the last call, can end one way on some ranks and the other way on the rest.
    assert!(
        lists.iter().all(|list| *list == format!("{recovered:?}")),
        "seed {seed}: {recovered:?}, {lists:?}"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0, "seed {seed} left a file");
}

#[test]
fn every_run_ends_in_right_values_or_a_named_error() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    if rank().is_some() {
        return play_rank(number("SEED").unwrap());
    }
    let mut tally = BTreeMap::new();
    (0..number("CHAOS_RUNS").unwrap_or(24)).for_each(|seed| one_run(seed, &mut tally));
    println!("survivors by outcome: {tally:?}");
}

/// With tmpfs of its own on every place where a file could be left.
#[test]
fn killing_all_ranks_at_random_moments_leaves_no_file() {
    const SCRIPT: &str = "ip link set lo up; exec 3<\"$1\"; for place in /dev/shm /tmp /run /var/tmp; do mount -n -t tmpfs none $place; done; cd /tmp
        for run in $(seq 100); do
            for rank in 0 1 2; do RANK=$rank WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + run)) /proc/self/fd/3 & ranks=\"$ranks $!\"; done
            sleep 0.0$((run % 5))$((run * 7 % 10)); kill -9 $ranks || true; wait; ranks=
        done >/dev/null 2>&1
        find /dev/shm /tmp /run /var/tmp -mindepth 1 ! -path /run/mount; grep ccl /proc/net/unix; echo done";
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "--net", "sh", "-c", SCRIPT, "sh"])
        .arg(test_support::example("survive"));
    assert_eq!(test_support::run(&mut command).success().stdout, "done\n");
}
