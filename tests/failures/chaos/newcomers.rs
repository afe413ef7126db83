//! Deaths in the course of `grow` and `repair`. The ranks must end with one and the same communicator, or all with
//! an error.

use crate::collective_check::{COLLECTIVES, try_check};
use ccl::{Communicator, ErrorKind::*, Op, UniqueId};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use std::collections::{BTreeMap, BTreeSet};
use std::{path::Path, thread::sleep, time::Duration, time::Instant};
use test_support::{DEADLINE, Process, free_port, rank, rank_command};

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

fn for_each_seed(mut one_run: impl FnMut(u64, &mut BTreeMap<&'static str, usize>)) {
    let (mut tally, first) = (BTreeMap::new(), number("CHAOS_SEED").unwrap_or(0));
    (first..first + number("CHAOS_RUNS").unwrap_or(8)).for_each(|seed| one_run(seed, &mut tally));
    println!("{tally:?}");
}

/// Up to 2 to the `max_bits` microseconds, with each order of magnitude as likely.
fn pause(random: &mut SmallRng, max_bits: u32) {
    let bits = random.random_range(max_bits - 5..=max_bits);
    sleep(Duration::from_micros(random.random_range(0..1 << bits)));
}

fn some_calls(comm: &Communicator) -> ccl::Result<()> {
    let mut random = SmallRng::seed_from_u64(ccl::internal::core(comm).id ^ comm.completed_calls());
    (0..4).try_for_each(|_| {
        let (collective, count) =
            (*COLLECTIVES.choose(&mut random).unwrap(), 1 << random.random_range(0..15));
        try_check(comm, collective, count, random.random_range(0..comm.size()), random.random())
    })
}

/// What all ranks of a communicator must agree on.
fn describe(comm: &Communicator) -> String {
    format!("{:x} of {} with {:?}", ccl::internal::core(comm).id, comm.size(), comm.newcomers())
}

fn said<'a>(stdout: &'a str, word: &'a str) -> impl Iterator<Item = &'a str> {
    stdout.lines().filter_map(move |line| line.strip_prefix(word))
}

/// Works until all ranks have seen the file `stop`. It fails if it is out, and is then replaced like a dead one.
fn play_repair(rank: usize) -> ccl::Result<()> {
    let work = |comm: &Communicator| loop {
        some_calls(comm)?;
        let mut may_stop = [u8::from(Path::new("stop").exists())];
        comm.allreduce(&mut may_stop, Op::Min)?;
        if may_stop == [1] {
            return ccl::internal::finalize(comm);
        }
        sleep(Duration::from_millis(1));
    };
    let mut comm = ccl::init()?;
    loop {
        assert_eq!(comm.rank(), rank);
        println!("joined: {}", describe(&comm));
        let Err(error) = work(&comm) else { return Ok(()) };
        assert!(matches!(error.kind(), RankLost | Aborted), "{error}");
        comm = loop {
            match comm.repair() {
                Ok(repaired) => break repaired.communicator,
                Err(error) if error.kind() == RankLost => println!("failed: {error}"),
                Err(error) => return Err(error),
            }
        };
    }
}

fn one_run_of_repairs(seed: u64, tally: &mut BTreeMap<&str, usize>) {
    let (mut random, folder) = (SmallRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
    let (size, port) = (random.random_range(2..=5), free_port());
    let start = |rank| {
        let mut command = rank_command(rank, size, port);
        Process::spawn(command.env("CCL_REPLACE_RANKS", (seed % 2).to_string()).current_dir(&folder))
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    let mut outputs = Vec::new();
    if seed % 4 != 3 {
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("joined"));
    }
    let mut replace = |process: &mut Process, rank| {
        process.kill();
        outputs.push((rank, process.stdout()));
        *process = start(rank);
    };
    // Once all ranks have died there is nothing to repair, so most runs spare one.
    let spared = (seed % 4 != 3).then(|| random.random_range(0..size));
    let mortals: Vec<_> = (0..size).filter(|&rank| Some(rank) != spared).collect();
    for _ in 0..random.random_range(3..=8) {
        let (stopped, victim) = (random.random_range(0..size), *mortals.choose(&mut random).unwrap());
        pause(&mut random, 18);
        if random.random_ratio(1, 3) {
            ranks[stopped].signal(libc::SIGSTOP);
            pause(&mut random, 15);
        }
        replace(&mut ranks[victim], victim);
        ranks[stopped].signal(libc::SIGCONT);
    }
    std::fs::write(folder.path().join("stop"), "").unwrap();
    let began = Instant::now();
    while !ranks.iter_mut().all(|rank| rank.wait(Duration::ZERO).is_some_and(|status| status.success())) {
        for (rank, process) in ranks.iter_mut().enumerate() {
            match process.wait(Duration::from_millis(1)).and_then(|status| status.code()) {
                None | Some(0) => {}
                Some(OUT) => replace(process, rank),
                Some(_) => panic!("seed {seed}, rank {rank}: {}{}", process.stdout(), process.stderr()),
            }
        }
        let printed = || ranks.iter().map(|it| it.stdout() + &it.stderr()).collect::<Vec<_>>().join("\n");
        assert!(began.elapsed() < DEADLINE / 3, "seed {seed} is stuck: {}", printed());
    }
    let last: BTreeSet<_> =
        ranks.iter().map(|rank| said(&rank.stdout(), "joined: ").last().unwrap().to_owned()).collect();
    assert_eq!(last.len(), 1, "seed {seed}: {last:?}");

    outputs.extend(ranks.iter().map(Process::stdout).enumerate());
    let (mut places, mut successors) = (BTreeSet::new(), BTreeMap::new());
    for (rank, stdout) in &outputs {
        let history: Vec<_> = said(stdout, "joined: ").collect();
        assert!(history.iter().all(|&comm| places.insert((comm, *rank))), "seed {seed}: {outputs:?}");
        for pair in history.windows(2) {
            assert_eq!(*successors.entry(pair[0]).or_insert(pair[1]), pair[1], "seed {seed}: {outputs:?}");
        }
        *tally.entry("failed repairs").or_default() += said(stdout, "failed: ").count();
        *tally.entry("processes that were out").or_default() += said(stdout, "out: ").count();
    }
    *tally.entry("repairs").or_default() += successors.len();
}

/// The exit code of a process that could not join, or could not go on.
const OUT: i32 = 7;

#[test]
fn every_run_of_repairs_ends_in_one_communicator() {
    let Some(rank) = rank() else { return for_each_seed(one_run_of_repairs) };
    if let Err(error) = play_repair(rank) {
        assert!(matches!(error.kind(), RankLost | InvalidUsage), "{error:?}");
        println!("out: {error}");
        std::process::exit(OUT);
    }
}

fn play_grow(rank: usize) {
    let [members, size] = ["WORLD_SIZE", "GROWN_SIZE"].map(|name| number(name).unwrap() as usize);
    let old = (rank < members).then(|| ccl::init().unwrap());
    if Some(rank as u64) == number("MAKER") {
        std::fs::write("id", UniqueId::new().unwrap().to_bytes()).unwrap();
    }
    println!("starting");
    while !Path::new("go").exists() {
        sleep(Duration::from_micros(200));
    }
    let id = UniqueId::from_bytes(&std::fs::read("id").unwrap()).unwrap();
    // A newcomer that is killed before it has met anyone can only be timed out on.
    let timeout = Some(if number("KILLS_LATE") == Some(1) { DEADLINE } else { Duration::from_secs(2) });
    old.iter().for_each(|old| old.set_timeout(timeout));
    let grown = match &old {
        Some(old) => old.grow(Some(&id), size),
        None => ccl::Options::new().timeout(timeout).join_unique_id(&id, rank, size),
    };
    match &grown {
        Ok(grown) => println!("outcome: {}", describe(grown)),
        Err(error) => println!("outcome: error\n{error}"),
    }
    let Some(comm) = grown.as_ref().ok().or(old.as_ref()) else { return };
    comm.set_timeout(Some(DEADLINE));
    // The victim is dead by then, so what follows can be checked.
    while !Path::new("killed").exists() {
        sleep(Duration::from_millis(1));
    }
    let shrunk = comm.shrink().unwrap();
    some_calls(&shrunk.communicator).unwrap();
    println!("survivors: {:?}", shrunk.survivors);
    shrunk.communicator.close().unwrap();
}

fn one_run_of_grow(seed: u64, tally: &mut BTreeMap<&str, usize>) {
    let (mut random, folder) = (SmallRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
    let (members, port) = (random.random_range(1..=3), free_port());
    let size = members + random.random_range(1..=2);
    let [maker, victim] = [(); 2].map(|()| random.random_range(0..size));
    // A newcomer may take far longer to open its network than the start took, so time alone would never reach the end.
    let kills_late = seed % 4 == 1;
    let start = |rank| {
        let mut command = rank_command(rank, members, port);
        command.env("KILLS_LATE", u8::from(kills_late).to_string());
        command.env("GROWN_SIZE", size.to_string()).env("MAKER", maker.to_string());
        Process::spawn(command.current_dir(&folder))
    };
    let began = Instant::now();
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("starting"));
    std::fs::write(folder.path().join("go"), "").unwrap();
    if kills_late {
        ranks[maker].wait_for_output("outcome: ");
    } else {
        sleep(began.elapsed().mul_f64(2f64.powf(random.random_range(-3.0..1.5))));
    }
    ranks.remove(victim).kill();
    std::fs::write(folder.path().join("killed"), "").unwrap();

    let ends = test_support::succeed(ranks);
    let outcomes: BTreeSet<_> = ends.iter().flat_map(|end| said(&end.stdout, "outcome: ")).collect();
    assert_eq!(outcomes.len(), 1, "seed {seed}: {ends:?}");
    let has_grown = !outcomes.contains("error");
    assert!(has_grown || !kills_late, "seed {seed}: {ends:?}");
    let survivors: Vec<_> =
        (0..if has_grown { size } else { members }).filter(|&rank| rank != victim).collect();
    let lists: Vec<_> = ends.iter().flat_map(|end| said(&end.stdout, "survivors: ")).collect();
    assert_eq!(lists, vec![format!("{survivors:?}"); survivors.len()], "seed {seed}: {ends:?}");
    *tally.entry(if has_grown { "grown" } else { "an error on all" }).or_default() += 1;
}

#[test]
fn every_run_of_grow_ends_in_one_communicator_or_an_error_on_all() {
    match rank() {
        Some(rank) => play_grow(rank),
        None => for_each_seed(one_run_of_grow),
    }
}
