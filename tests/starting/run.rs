//! `ccl run`.

use crate::{as_ranks, assert_joined, is_rank, join, serve_as_rank};
use rustix::{
    process::{Signal, getpid, kill_process},
    thread::sched_getaffinity,
};
use std::{
    process::Command,
    time::{Duration, Instant},
};
use test_support::{DEADLINE, Process, loopback_only, run};

fn ccl_run(options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.arg("run").args(options.split_whitespace());
    command
}

fn script(options: &str, script: &str) -> Command {
    let mut command = ccl_run(options);
    command.args(["sh", "-c", script, "sh"]);
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn ranks_get_their_variables_and_arguments() {
    let text = r#"echo "$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR ${MASTER_PORT:+port} $PMI_FD|$1|$2""#;
    let job = run(script("-n 2", text).args(["a  b", "-n"]).env("PMI_FD", "9")).success();
    assert_eq!(
        sorted_lines(&job.stdout),
        ["0 2 0 2 127.0.0.1 port |a  b|-n", "1 2 1 2 127.0.0.1 port |a  b|-n"]
    );
    assert_eq!(job.stderr, "");
}

#[test]
fn only_rank_0_reads_the_input() {
    let pipeline = r#"echo hello | "$0" run -n 2 sh -c 'echo "$RANK:$(cat)"'"#;
    let job = run(Command::new("sh").args(["-c", pipeline, env!("CARGO_BIN_EXE_ccl")])).success();
    assert_eq!(sorted_lines(&job.stdout), ["0:hello", "1:"]);
}

#[test]
fn programs_in_turn_each_meet() {
    serve_as_rank();
    assert_joined(run(loopback_only(as_ranks(&mut script("-n 3", r#""$@" && "$@""#)))), 3, 4);
}

#[test]
fn twenty_jobs_at_once_do_not_mix() {
    serve_as_rank();
    let jobs: Vec<_> = (0..20).map(|_| Process::spawn(as_ranks(&mut ccl_run("-n 2")))).collect();
    jobs.into_iter().for_each(|job| assert_joined(job.finish(), 2, 2));
}

#[test]
fn the_first_failure_is_named_and_ends_the_rest() {
    let job = run(&mut script("-n 3", "[ $RANK = 1 ] && exit 7; trap '' TERM; exec sleep 1000"));
    let job = job.failure(&["rank 1 (pid ", "exited with code 7"]);
    assert_eq!((job.status.code(), job.stderr.lines().count()), (Some(7), 1));
    let job = run(&mut script("-n 2", "[ $RANK = 1 ] && kill -KILL $$; sleep 1000"))
        .failure(&["rank 1", "SIGKILL"]);
    assert_eq!(job.status.code(), Some(137));
}

#[test]
fn survivors_keep_going() {
    let job = run(&mut script("-n 2 --keep-going", "[ $RANK = 0 ] && exit 3; sleep 2; echo survived"));
    assert_eq!((job.status.code(), &*job.stdout), (Some(3), "survived\n"));
}

#[test]
fn a_rank_that_exits_without_joining_fails_the_others() {
    if is_rank() {
        return join();
    }
    for absent in 0..2 {
        let text = format!(r#"[ $RANK = {absent} ] || exec "$@""#);
        let named = format!("RankLost: rank {absent} (host ");
        run(as_ranks(&mut script("-n 3", &text))).failure(&[&named, "exited with code 0 before"]);
    }
}

#[test]
fn a_death_at_any_moment_of_start_up_is_named() {
    if is_rank() {
        if let Ok(microseconds) = std::env::var("TEST_DIE_AFTER") {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(microseconds.parse().unwrap()));
                kill_process(getpid(), Signal::KILL)
            });
            let _communicator = ccl::init();
            std::thread::sleep(DEADLINE);
        }
        return join();
    }
    for (step, victim) in (0..15).zip((0..3).cycle()) {
        let text =
            format!(r#"[ $RANK = {victim} ] && export TEST_DIE_AFTER={}; exec "$@""#, 100 * step * step);
        let job = run(as_ranks(&mut script("-n 3 --keep-going", &text)));
        let named =
            |line: &&str| line.starts_with("RankLost") && line.contains(&format!("rank {victim} (host "));
        assert_eq!((job.stderr.lines().filter(named).count(), job.status.code()), (2, Some(137)), "{job}");
    }
}

#[test]
fn signals_are_passed_on() {
    for (signal, name) in [(libc::SIGTERM, "TERM"), (libc::SIGUSR1, "USR1")] {
        let text =
            format!("trap 'echo got $RANK; exit 0' {name}; echo ready $RANK; while :; do sleep 0.1; done");
        let mut job = Process::spawn(&mut script("-n 2", &text));
        (0..2).for_each(|rank| job.wait_for_output(&format!("ready {rank}")));
        job.signal(signal);
        assert_eq!(sorted_lines(&job.finish().success().stdout), ["got 0", "got 1", "ready 0", "ready 1"]);
    }
}

#[test]
fn not_even_a_ranks_child_outlives_a_kill() {
    let mut job = Process::spawn(&mut script("-n 2", "sleep 1000 & echo $$ $! ready-$RANK; wait"));
    (0..2).for_each(|rank| job.wait_for_output(&format!("ready-{rank}")));
    job.signal(libc::SIGKILL);
    let pids: Vec<u32> = job.finish().stdout.split_whitespace().flat_map(str::parse).collect();
    assert_eq!(pids.len(), 4);
    let lives = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    let since = Instant::now();
    while pids.iter().any(lives) {
        assert!(since.elapsed() < DEADLINE, "one of {pids:?} lives");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn ranks_share_the_cpus_if_there_are_enough() {
    let cpus = |options: &str| {
        let job = run(&mut script(options, "grep Cpus_allowed_list /proc/self/status | cut -f2")).success();
        job.stdout.lines().map(|list| ccl_core::settings::parse::cpus(list).unwrap()).collect::<Vec<_>>()
    };
    let count = sched_getaffinity(None).unwrap().count() as usize;
    let mut shares = cpus(&format!("-n {count}")).concat();
    shares.sort();
    assert_eq!(vec![shares.clone()], cpus("-n 1 --bind none"));
    assert_eq!(vec![shares; count + 1], cpus(&format!("-n {}", count + 1)));
}

#[test]
fn bad_command_lines_are_explained() {
    run(&mut ccl_run("-n 0 true")).failure(&["0 is not in 1..=4096"]);
    run(&mut ccl_run("-n 2")).failure(&["PROGRAM"]);
    run(&mut ccl_run("-n 2 --keep-gong true")).failure(&["--keep-going"]);
    let job = run(&mut ccl_run("-n 2 ./no-such-program")).failure(&["./no-such-program", "No such file"]);
    assert_eq!(job.status.code(), Some(127));
}
