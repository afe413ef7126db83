//! Going on without the ranks that were lost.

use crate::collective_check::{COLLECTIVES, check};
use crate::{die, failed, outcomes};
use ccl::{ErrorKind::*, Op};
use std::sync::Barrier;
use std::time::Duration;
use test_support::{rank, start_ranks};

#[test]
fn survivors_agree_when_rank_0_dies_another_dies_meanwhile_and_one_leaves() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        let side = comm.duplicate().unwrap();
        (0..5).try_for_each(|_| comm.barrier()).unwrap();
        let pairs = comm.split(Some(rank as u64 / 2), 0).unwrap().unwrap();
        // Rank 0 dies only once all have finished call 9. Rank 3, a root, may finish one more.
        let _ = side.barrier();
        if rank == 0 {
            die();
        }
        let _ = (rank == 3).then(|| comm.broadcast(&mut [0u8], 3));
        while comm.check().is_ok() {
            let _ = comm.recv(&mut [0u8], 0, 0);
        }
        match rank {
            2 => return,
            4 => {
                std::thread::spawn(move || comm.shrink());
                std::thread::sleep(Duration::from_millis(100));
                die();
            }
            // Late, so that rank 4 has voted and died before the first agreement is reached.
            5 => drop(failed(&pairs.barrier(), RankLost, "rank 0")),
            _ => {}
        }
        let shrunk = comm.shrink().unwrap();
        assert_eq!((&shrunk.survivors[..], shrunk.last_call), (&[1, 3, 5][..], 9));
        assert_eq!(shrunk.survivors[shrunk.communicator.rank()], rank);
        COLLECTIVES
            .into_iter()
            .for_each(|collective| check(&shrunk.communicator, collective, 30_000, 1, false));
        failed(&comm.shrink(), InvalidUsage, "already");
        return shrunk.communicator.close().unwrap();
    }
    for (rank, process) in start_ranks(6, |_, _| ()).into_iter().enumerate() {
        let finished = process.finish();
        assert_eq!(finished.status.success(), ![0, 4].contains(&rank), "{finished}");
    }
}

#[test]
fn shrinking_after_a_mismatch_keeps_everyone() {
    let results = outcomes(3, |comm| {
        failed(&comm.allreduce(&mut vec![0u8; 1 + comm.rank()], Op::Sum), Mismatch, "count");
        let shrunk = comm.shrink()?;
        check(&shrunk.communicator, COLLECTIVES[0], 10, 0, true);
        Ok((shrunk.survivors, shrunk.last_call))
    });
    assert_eq!(results, vec![Ok((vec![0, 1, 2], 0)); 3]);
}

#[test]
fn a_rank_that_stays_silent_is_dropped_and_told() {
    let gone_on = Barrier::new(2);
    let results = outcomes(2, |comm| {
        comm.set_timeout(Some(Duration::from_millis(200)));
        let first = (comm.rank() == 1).then(|| comm.shrink());
        gone_on.wait();
        first.unwrap_or_else(|| comm.shrink()).map(|shrunk| shrunk.survivors)
    });
    failed(&results[0], Timeout, "the others have gone on without rank 0");
    assert_eq!(results[1], Ok(vec![1]));
}

#[test]
fn the_example_loses_a_rank_and_trains_on() {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(["run", "-n", "3", "--keep-going"]).arg(test_support::example("survive"));
    let finished = test_support::run(&mut command);
    assert!(
        finished.stdout.contains("ranks [1, 2] go on") && finished.stdout.contains("converged on 2 ranks"),
        "{finished}"
    );
}
