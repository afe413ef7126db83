//! `ccl run`.

use crate::{as_ranks, assert_joined, is_rank, join, serve_as_rank};
use rustix::{
    process::{Signal, getpid, kill_process},
    thread::sched_getaffinity,
};
use std::{
    fs::File,
    io::Read,
    os::fd::FromRawFd,
    process::Command,
    ptr::{null, null_mut},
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
fn the_number_of_ranks_is_taken_as_other_launchers_take_it() {
    for options in
        ["-np 2", "-np2", "--np=2", "--bind none -l -np 2", "--nproc_per_node 2", "-prepend-rank --ntasks=2"]
    {
        let job = run(ccl_run(options).args(["echo", "-np", "3"])).success();
        assert_eq!(job.stdout.matches("-np 3\n").count(), 2, "{job}");
    }
}

#[test]
fn labelled_lines_stay_whole_and_in_their_stream() {
    let text = "printf 'one '; sleep 0.1; echo $RANK; echo oops >&2; seq 20000; printf unfinished";
    let job = run(&mut script("-n 2 --label", text)).success();
    for rank in 0..2 {
        let label = format!("[{rank}] ");
        let lines: Vec<_> = job.stdout.lines().filter_map(|line| line.strip_prefix(&label)).collect();
        let numbers = (1..=20000).map(|number| number.to_string());
        assert!([format!("one {rank}")].into_iter().chain(numbers).chain(["unfinished".into()]).eq(lines));
    }
    assert_eq!(job.stdout.lines().count(), 2 * 20002);
    assert_eq!(sorted_lines(&job.stderr), ["[0] oops", "[1] oops"]);
}

#[test]
fn each_rank_has_a_log_that_its_replacement_goes_on_with() {
    let folder = tempfile::tempdir().unwrap();
    let log = |rank| std::fs::read_to_string(folder.path().join(format!("logs/rank-{rank}.log"))).unwrap();
    let text = "[ $RANK = 1 ] && mkdir tried 2> /dev/null && { echo last words >&2; exit 3; }
        [ $RANK = 1 ] && mkdir replaced; until [ -e replaced ]; do sleep 0.05; done; echo rank $RANK";
    let job = run(script("-n 2 --replace 1 --log-dir logs", text).current_dir(&folder)).success();
    assert_eq!([log(0), log(1)], ["rank 0\n", "last words\nrank 1\n"]);
    assert_eq!(sorted_lines(&job.stdout), ["rank 0", "rank 1"]);
    assert!(job.stderr.starts_with("last words\nccl run: rank 1 (pid "), "{job}");

    run(script("-n 2 --log-dir logs", "echo again").current_dir(&folder)).success();
    assert_eq!(log(1), "again\n");
    run(&mut ccl_run("-n 2 --log-dir /dev/null/logs true"))
        .failure(&["cannot write /dev/null/logs/rank-0.log"]);
}

#[test]
fn labelled_output_ends_with_its_reader_and_waits_for_no_background_child() {
    let pipeline = r#""$0" run -n 2 -l yes | head -1; "$0" run -n 1 -l sh -c 'sleep 1000 & echo done'"#;
    let job = run(Command::new("sh").args(["-c", pipeline, env!("CARGO_BIN_EXE_ccl")])).success();
    assert!(job.stdout.ends_with("] y\n[0] done\n"), "{job}");
}

#[test]
fn labelled_ranks_keep_their_terminal_and_their_prompts_show() {
    let (mut reader, mut writer) = (0, 0);
    // SAFETY: the call fills the two numbers, which are then owned.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut reader, &mut writer, null_mut(), null(), null()), 0);
        (File::from_raw_fd(reader), File::from_raw_fd(writer))
    };
    let text = "[ -t 1 ] && printf 'name? ' || echo 'no terminal? '; sleep 100";
    let _job = Process::start(script("-n 1 -l", text).stdout(terminal)).unwrap();
    let mut shown = [0; 10];
    screen.read_exact(&mut shown).unwrap();
    assert_eq!(&shown, b"[0] name? ");
}

#[test]
fn bad_command_lines_are_explained() {
    run(&mut ccl_run("-n 0 true")).failure(&["0 is not in 1..=4096"]);
    run(&mut ccl_run("-n 2")).failure(&["PROGRAM"]);
    run(&mut ccl_run("-n 2 --keep-gong true")).failure(&["--keep-going"]);
    run(&mut ccl_run("-n 2 -hostfile hosts true")).failure(&["across hosts, use mpirun"]);
    run(&mut ccl_run("-n 2 -m package")).failure(&["python -m package"]);
    run(&mut ccl_run("-n 2 NAME=value true")).failure(&["put `NAME=value` before"]);
    run(ccl_run("-n 2 allreduce.py").current_dir("examples/python")).failure(&["try `python allreduce.py`"]);
    let job = run(&mut ccl_run("-n 2 ./no-such-program")).failure(&["./no-such-program", "No such file"]);
    assert_eq!(job.status.code(), Some(127));
}
