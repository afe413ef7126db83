//! Growing a communicator.

use crate::collective_check::{COLLECTIVES, check};
use crate::{die, failed, outcomes};
use ccl::{Communicator, ErrorKind::*, Options, UniqueId};
use std::{thread, time::Duration};
use test_support::{Process, rank, start_ranks};

pub fn check_all(comm: &Communicator) {
    COLLECTIVES.into_iter().for_each(|collective| check(comm, collective, 3000, comm.size() - 1, false));
}

#[test]
fn members_keep_their_ranks_and_newcomers_know_what_they_are() {
    for shared_memory in ["1", "0"] {
        let options = Options::new().set("CCL_ATL_SHM", shared_memory);
        let ids = [(); 2].map(|()| UniqueId::new().unwrap());
        let grow_again = |five: Communicator| {
            assert_eq!(
                (five.size(), five.newcomers(), five.is_newcomer()),
                (5, &[3, 4][..], five.rank() >= 3)
            );
            check_all(&five);
            let six = five.grow(Some(&ids[1]), 6).unwrap();
            assert_eq!((six.rank(), six.newcomers(), six.is_newcomer()), (five.rank(), &[5][..], false));
            check_all(&six);
            six.close()
        };
        thread::scope(|scope| {
            let (options, ids, grow_again) = (&options, &ids, &grow_again);
            for rank in [3, 4] {
                scope.spawn(move || grow_again(options.join_unique_id(&ids[0], rank, 5).unwrap()).unwrap());
            }
            scope.spawn(|| {
                let six = options.join_unique_id(&ids[1], 5, 6).unwrap();
                check_all(&six);
                six.close().unwrap();
            });
            let member = |comm: Communicator| {
                assert!(!comm.is_newcomer() && comm.newcomers().is_empty());
                let five = comm.grow((comm.rank() == 1).then_some(&ids[0]), 5)?;
                assert_eq!((five.rank(), comm.completed_calls()), (comm.rank(), 1));
                check_all(&comm);
                grow_again(five)
            };
            options.local(3, member).unwrap();
        });
    }
}

#[test]
fn wrong_arguments_fail_all_members_and_leave_the_communicator_working() {
    let ids = [(); 2].map(|()| UniqueId::new().unwrap());
    let results = outcomes(2, |comm| {
        failed(&comm.grow(None, 3), InvalidArgument, "no rank gave an id");
        failed(&comm.grow(Some(&ids[0]), 1), InvalidArgument, "size is 1, but must be 2 or more");
        failed(&comm.grow(Some(&ids[0]), usize::MAX), InvalidArgument, "the world size is");
        failed(&comm.grow(Some(&ids[0]), 3 + comm.rank()), Mismatch, "size is 3 on rank 0 but 4 on rank 1");
        failed(&comm.grow(Some(&ids[comm.rank()]), 3), Mismatch, "ranks 0 and 1 gave different ids");
        comm.barrier()
    });
    assert_eq!(results, [Ok(()), Ok(())]);
}

#[test]
fn a_newcomer_that_never_comes_is_named_to_all() {
    let id = UniqueId::new().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| failed(&Communicator::from_unique_id(&id, 2, 4), Timeout, "never came"));
        let results = outcomes(2, |comm| {
            // One member's timeout is enough.
            comm.set_timeout((comm.rank() == 1).then_some(Duration::from_secs(2)));
            failed(&comm.grow(Some(&id), 4), Timeout, "3");
            comm.set_timeout(None);
            check_all(comm);
            Ok(comm.completed_calls() - COLLECTIVES.len() as u64)
        });
        assert_eq!(results, [Ok(2), Ok(2)]);
    });
}

#[test]
fn a_newcomer_with_another_key_is_refused_and_disturbs_nobody() {
    let id = UniqueId::new().unwrap();
    let mut altered = id.to_bytes();
    // The key follows a mark and a version.
    altered[10] ^= 1;
    let altered = UniqueId::from_bytes(&altered).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            failed(&Communicator::from_unique_id(&altered, 2, 3), Startup, "another job key");
            check_all(&Communicator::from_unique_id(&id, 2, 3).unwrap());
        });
        assert_eq!(outcomes(2, |comm| comm.grow(Some(&id), 3).map(|it| check_all(&it))), [Ok(()), Ok(())]);
    });
}

#[test]
fn a_member_that_dies_while_they_wait_fails_the_grow_and_the_others_can_shrink() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        let id = (rank == 0).then(|| UniqueId::new().unwrap());
        thread::scope(|scope| {
            if rank == 1 {
                scope.spawn(|| {
                    while comm.completed_calls() == 0 {
                        thread::yield_now();
                    }
                    die()
                });
            }
            let error = comm.grow(id.as_ref(), 4).unwrap_err();
            assert!(error.kind() == Aborted || error.to_string().contains("rank 1"), "{error}");
        });
        let shrunk = comm.shrink().unwrap();
        assert_eq!(shrunk.survivors, [0, 2]);
        return check_all(&shrunk.communicator);
    }
    for (rank, finished) in start_ranks(3, |_, _| ()).into_iter().map(Process::finish).enumerate() {
        assert_eq!(finished.status.success(), rank != 1, "{finished}");
    }
}
