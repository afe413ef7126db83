//! Ranks that live but do not come.

use crate::{failed, named, outcomes};
use ccl::{ErrorKind::Timeout, Op};
use rustix::process::Signal;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use test_support::{Process, rank, run, start_ranks};

/// Four ranks in a ring, so that two of them wait for a neighbour that is itself waiting. Rank 2 never comes.
fn stuck_ring(variables: &[(&str, &str)]) -> Option<Vec<Process>> {
    let Some(rank) = rank() else {
        let mut ranks = start_ranks(4, |_, command| {
            _ = command.env("CCL_ALLREDUCE", "ring").envs(variables.iter().copied())
        });
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        return Some(ranks);
    };
    let comm = ccl::init().unwrap();
    comm.broadcast(&mut [0u16; 5], 3).unwrap();
    println!("ready");
    if rank == 2 {
        std::thread::sleep(test_support::DEADLINE);
    }
    comm.set_timeout(std::env::var("LIMIT").ok().map(|limit| Duration::from_secs(limit.parse().unwrap())));
    println!("{}", failed(&comm.allreduce(&mut [0f32; 64], Op::Sum), Timeout, "allreduce #2: gave up after"));
    None
}

const MISSING: &str = "is missing: it has finished its last call, #1, broadcast of 5 u16, root 3";

#[test]
fn the_warning_and_the_error_name_the_rank_that_is_really_missing() {
    let Some(mut ranks) = stuck_ring(&[("CCL_WARN_AFTER", "3"), ("LIMIT", "6")]) else { return };
    let late = ranks.remove(2);
    let verdict = format!("{} {MISSING}", named(2, &late));
    for rank in ranks {
        let finished = rank.finish().success();
        let warnings: Vec<_> =
            finished.stderr.lines().filter(|line| line.starts_with("ccl warning")).collect();
        assert!(
            warnings.len() == 1 && warnings[0].contains(&verdict) && finished.stdout.contains(&verdict),
            "{finished}"
        );
    }
}

#[test]
fn doctor_reads_a_stuck_job_from_any_of_its_ranks() {
    let Some(ranks) = stuck_ring(&[]) else { return };
    let doctor = |pid: u32| run(Command::new(env!("CARGO_BIN_EXE_ccl")).args(["doctor", &pid.to_string()]));
    for asked in [1, 2] {
        let wanted = [
            format!("{} waits for rank 0 in call #2, allreduce of 64 f32, sum", named(1, &ranks[1])),
            format!("verdict: {} {MISSING}", named(2, &ranks[2])),
        ];
        let deadline = Instant::now() + test_support::DEADLINE;
        loop {
            let report = doctor(ranks[asked].id()).success().stdout;
            if wanted.iter().all(|line| report.contains(line)) {
                break;
            }
            assert!(Instant::now() < deadline, "{report}");
        }
    }
    let bystander = Process::spawn(Command::new("sleep").arg("300"));
    doctor(bystander.id()).failure(&["has made no communicator", "these processes use the library"]);
    doctor(u32::MAX).failure(&["there is no process"]);
    ranks[0].signal(libc::SIGSTOP);
    doctor(ranks[0].id()).failure(&["does not answer", "another rank"]);
}

#[test]
fn doctor_reads_a_stuck_job_from_its_launcher() {
    if rank().is_some() {
        return drop(stuck_ring(&[]));
    }
    let (ccl, test) = (env!("CARGO_BIN_EXE_ccl"), test_support::this_test());
    let mut launcher = Command::new(ccl);
    // The ranks are grandchildren, as under a wrapper script.
    launcher.args(["run", "-n", "4", "sh", "-c", r#"TEST_RANK=$RANK "$0" "$@"; exit"#]);
    let job = Process::spawn(launcher.arg(test.get_program()).args(test.get_args()));
    let doctor = |flags: &[&str]| run(Command::new(ccl).args(["doctor", &job.id().to_string()]).args(flags));
    let deadline = Instant::now() + test_support::DEADLINE;
    let comm = loop {
        let end = doctor(&["--json"]);
        let report: serde_json::Value = serde_json::from_str(&end.stdout).unwrap_or_default();
        let comm = &report["communicators"][0];
        let is_stuck = |rank: usize| comm["ranks"][rank]["state"].to_string().contains("in call #2");
        if [0, 1, 3].into_iter().all(is_stuck)
            && comm["verdicts"].as_array().is_some_and(|all| all.len() == 1)
        {
            assert_eq!(report["communicators"].as_array().unwrap().len(), 1);
            break comm.clone();
        }
        assert!(Instant::now() < deadline, "{end}");
        std::thread::sleep(Duration::from_millis(50));
    };
    assert!(comm["verdicts"][0]["rank"] == 2 && comm["ranks"][2]["waits_for"].is_null(), "{comm}");

    let stopped = rustix::process::Pid::from_raw(comm["ranks"][2]["pid"].as_i64().unwrap() as i32).unwrap();
    rustix::process::kill_process(stopped, Signal::STOP).unwrap();
    let text = doctor(&[]).success().stdout;
    assert_eq!(text.matches("communicator ").count(), 1, "{text}");
    assert!(text.contains(MISSING) && text.contains(&format!("process {stopped} does not answer")), "{text}");
}

#[test]
fn a_deadlock_is_told_as_one() {
    let results = outcomes(2, |comm| {
        comm.set_timeout(Some(Duration::from_secs(3)));
        comm.recv(&mut [0u8; 3], 1 - comm.rank(), 9)
    });
    results.iter().for_each(|result| _ = failed(result, Timeout, "each wait for the next, in a deadlock"));
}

#[test]
fn all_late_ranks_of_the_host_are_listed() {
    let done = Barrier::new(4);
    let results = outcomes(4, |comm| {
        comm.set_timeout(Some(Duration::from_millis(300)));
        let result = if comm.rank() == 0 { comm.start_barrier().wait() } else { Ok(()) };
        done.wait();
        result
    });
    assert_eq!(
        failed(&results[0], Timeout, "it has made no call; ranks [2, 3] have not come either").rank(),
        Some(1)
    );
}

/// Rank 0 is already waiting, at start-up, in a collective, in a receive and in `shrink`, when both are stopped.
#[test]
fn time_during_which_the_job_was_stopped_does_not_count() {
    const TIMEOUT: Duration = Duration::from_secs(4);
    const WAITS: [&str; 4] = ["start-up", "barrier", "recv", "shrink"];
    if let Some(rank) = rank() {
        let arrive = |wait| {
            if std::env::var("STOP_IN").unwrap() == wait {
                println!("at {wait}");
                if rank == 1 {
                    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
                }
            }
        };
        arrive("start-up");
        let comm = ccl::Options::new().timeout(Some(TIMEOUT)).init().unwrap();
        arrive("barrier");
        comm.barrier().unwrap();
        arrive("recv");
        comm.send(&[1u8], 1 - rank, 0).and_then(|()| comm.recv(&mut [0u8], 1 - rank, 0)).unwrap();
        // Either rank's shrink may end the other's barrier.
        let _ = comm.barrier();
        arrive("shrink");
        return assert_eq!(comm.shrink().unwrap().survivors, [0, 1]);
    }
    let jobs = WAITS.map(|wait| {
        let mut ranks = start_ranks(2, |_, command| _ = command.env("STOP_IN", wait));
        ranks.iter_mut().for_each(|rank| rank.wait_for_output(&format!("at {wait}")));
        std::thread::sleep(Duration::from_millis(100));
        ranks[0].signal(libc::SIGSTOP);
        ranks
    });
    std::thread::sleep(TIMEOUT + Duration::from_millis(500));
    for rank in 0..2 {
        jobs.iter().for_each(|ranks| ranks[rank].signal(libc::SIGCONT));
        std::thread::sleep(Duration::from_millis(200));
    }
    test_support::succeed(jobs.into_iter().flatten());
}
