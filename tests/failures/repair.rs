//! Replacing the ranks that were lost.

use crate::{die, failed, grow::check_all, outcomes};
use ccl::{Communicator, ErrorKind::*, Op, UniqueId};
use std::{process::Command, thread, time::Duration};
use test_support::{Process, free_port, rank, rank_command, replacing, run, succeed};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// `victims` die once all ranks have completed their calls. The others return when they have noticed.
fn lose(comm: &Communicator, victims: &[usize]) {
    let side = comm.duplicate().unwrap();
    let _ = side.barrier();
    if victims.contains(&comm.rank()) {
        die();
    }
    assert!(comm.barrier().is_err());
}

#[test]
fn ccl_run_replaces_any_ranks_again_and_again() {
    const VICTIMS: [&[usize]; 4] = [&[0], &[2], &[2], &[0, 1, 3]];
    if let Some(rank) = rank() {
        let mut comm = ccl::init().unwrap();
        let mut is_new = true;
        let mut generation = [0u32];
        loop {
            comm.allreduce(&mut generation, Op::Max).unwrap();
            let past = &VICTIMS[..generation[0] as usize];
            assert_eq!((comm.rank(), comm.size()), (rank, 4));
            assert_eq!(comm.newcomers(), past.last().copied().unwrap_or_default());
            assert_eq!(comm.is_newcomer(), is_new && !past.is_empty());
            check_all(&comm);
            let Some(victims) = VICTIMS.get(past.len()) else { return comm.close().unwrap() };
            lose(&comm, victims);
            let repaired = comm.repair().unwrap();
            assert!(repaired.survivors.iter().copied().eq((0..4).filter(|rank| !victims.contains(rank))));
            assert_eq!(repaired.last_call, comm.completed_calls());
            failed(&comm.shrink(), InvalidUsage, "already");
            (comm, is_new) = (repaired.communicator, false);
            generation[0] += 1;
        }
    }
    let finished = run(&mut replacing(CCL, 0..4, 4, 6)).success();
    assert_eq!(finished.stderr.matches("is started again").count(), 6, "{finished}");
}

#[test]
fn once_the_replacements_are_used_up_repair_fails_at_once_and_shrink_works() {
    if rank().is_some() {
        let mut comm = ccl::init().unwrap();
        if !comm.is_newcomer() {
            lose(&comm, &[1]);
            comm = comm.repair().unwrap().communicator;
        }
        lose(&comm, &[2]);
        assert_eq!(failed(&comm.repair(), Startup, "ccl run does not replace it").rank(), Some(2));
        let shrunk = comm.shrink().unwrap();
        check_all(&shrunk.communicator);
        return println!("survivors: {:?}", shrunk.survivors);
    }
    let finished = run(&mut replacing(CCL, 0..3, 3, 1));
    assert_eq!(finished.stdout.matches("survivors: [0, 1]").count(), 2, "{finished}");
    assert_eq!(finished.status.code(), Some(128 + libc::SIGKILL));
}

#[test]
fn ranks_that_ccl_run_was_told_to_end_are_not_replaced() {
    if rank().is_some() {
        ccl::init().unwrap().close().unwrap();
        println!("ready");
        return thread::sleep(test_support::DEADLINE);
    }
    let mut job = Process::spawn(&mut replacing(CCL, 0..2, 2, 5));
    job.wait_for_output("ready");
    job.signal(libc::SIGTERM);
    let finished = job.finish();
    assert!(!finished.status.success() && !finished.stderr.contains("started again"), "{finished}");
}

/// With plain variables, where rank 0 holds the root. The first process in the victim's place has another key.
#[test]
fn survivors_shrink_if_nobody_comes_and_repair_when_somebody_does() {
    if let Some(rank) = rank() {
        let mut comm = ccl::init().unwrap();
        let victim: usize = std::env::var("VICTIM").unwrap().parse().unwrap();
        if !comm.is_newcomer() {
            lose(&comm, &[victim]);
            comm.set_timeout(Some(Duration::from_secs(2)));
            failed(&comm.repair(), Timeout, &format!("rank {victim} never came"));
            comm.set_timeout(None);
            let smaller = comm.shrink().unwrap().communicator;
            check_all(&smaller);
            smaller.barrier().unwrap();
            println!("has shrunk");
            let repaired = smaller.repair().unwrap();
            assert_eq!(repaired.survivors, [0, 1]);
            comm = repaired.communicator;
        }
        assert_eq!((comm.rank(), comm.size(), comm.newcomers()), (rank, 3, &[victim][..]));
        check_all(&comm);
        return comm.close().unwrap();
    }
    for victim in [0, 1] {
        let port = free_port();
        let start = |rank, key| {
            Process::spawn(
                rank_command(rank, 3, port).env("VICTIM", victim.to_string()).env("CCL_JOB_KEY", key),
            )
        };
        let mut ranks: Vec<_> = (0..3).map(|rank| start(rank, "right")).collect();
        let _dead = ranks.remove(victim);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("has shrunk"));
        if victim != 0 {
            start(victim, "wrong").finish().failure(&["cannot prove the job's key"]);
        }
        ranks.push(start(victim, "right"));
        succeed(ranks);
    }
}

#[test]
fn an_id_repairs_a_communicator_that_no_launcher_knows() {
    let id = UniqueId::new().unwrap();
    let results = ccl::local(3, |comm| {
        let comm = if comm.rank() == 0 {
            drop(comm);
            Communicator::from_unique_id(&id, 0, 3)?
        } else {
            failed(&comm.repair(), InvalidUsage, "repair it with an id");
            let repaired = comm.repair_with_id(&id)?;
            assert_eq!((repaired.survivors, repaired.last_call), (vec![1, 2], 0));
            repaired.communicator
        };
        check_all(&comm);
        Ok((comm.rank(), comm.is_newcomer()))
    });
    assert_eq!(results, Ok(vec![(0, true), (1, false), (2, false)]));
}

#[test]
fn a_repair_that_cannot_work_is_refused_and_leaves_the_communicator_working() {
    let under_mpirun = ccl::Options::new().set("OMPI_COMM_WORLD_SIZE", "2");
    let refused = |comm: Communicator, kind, words| {
        failed(&comm.repair(), kind, words);
        comm.close()
    };
    under_mpirun.local(2, |comm| refused(comm, Unsupported, "mpirun cannot start one rank again")).unwrap();
    ccl::local(2, |comm| refused(comm.split(Some(comm.rank() as u64), 0)?.unwrap(), InvalidUsage, "split"))
        .unwrap();
}

#[test]
fn survivors_that_disagree_on_shrink_and_repair_are_told() {
    let id = UniqueId::new().unwrap();
    for result in outcomes(2, |comm| if comm.rank() == 0 { comm.shrink() } else { comm.repair_with_id(&id) })
    {
        failed(&result, Mismatch, "the call is shrink on rank 0 but repair on rank 1");
    }
}

#[test]
fn a_deliberate_abort_prints_nothing_on_any_rank() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        if rank == 1 {
            comm.abort();
        }
        failed(&comm.barrier(), Aborted, "rank 1");
        return check_all(&comm.repair().unwrap().communicator);
    }
    succeed(test_support::start_ranks(3, |_, _| ())).iter().for_each(|end| assert_eq!(end.stderr, ""));
}

#[test]
fn the_example_reaches_exactly_the_loss_of_an_undisturbed_run() {
    let train = |arguments: &[&str]| {
        let mut command = Command::new(CCL);
        command.args(["run", "-n", "3", "--replace", "100"]).arg(test_support::example("repair"));
        let stdout = run(command.args(arguments)).success().stdout;
        let loss = stdout.lines().find(|line| line.starts_with("loss ")).map(str::to_owned);
        (loss.expect(&stdout), stdout.matches("is back at step").count())
    };
    let (loss, replacements) = train(&[]);
    assert_eq!(replacements, 0);
    for _ in 0..3 {
        let (disturbed, replacements) = train(&["--kill"]);
        assert!(disturbed == loss && replacements > 0, "{disturbed} after {replacements}, not {loss}");
    }
}
