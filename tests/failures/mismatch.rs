//! Ranks that disagree.

use crate::{failed, outcomes};
use ccl::{Communicator, ErrorKind::*, Op, Options, Result, UniqueId};

type Calls<'a> = &'a (dyn Fn(&Communicator) -> Result<()> + Sync);

/// Two ranks agree on 40 calls and then each make their own. Both must fail, at the latest in `close`.
#[track_caller]
fn disagree(message: &str, calls: [Calls; 2]) {
    let results = outcomes(2, |comm| {
        (0..40).try_for_each(|_| comm.barrier())?;
        calls[comm.rank()](comm).and_then(|()| ccl::internal::finalize(comm))
    });
    for result in &results {
        assert_eq!(failed(result, Mismatch, "").to_string(), message);
    }
}

/// Also checks that no data of the other rank's has been taken.
fn sum(comm: &Communicator, count: usize) -> Result<()> {
    let mut output = vec![0; count];
    let result = comm.allreduce_into(&vec![1u32; count], &mut output, Op::Sum);
    assert!(output == vec![0; count], "the output was written");
    result
}

#[test]
fn counts() {
    for (first, second) in [(12, 3_000_000), (409_600, 409_598), (409_600, 32_768_000), (0, 1)] {
        let message = format!("allreduce #41: count is {first} on rank 0 but {second} on rank 1");
        disagree(&message, [&|comm| sum(comm, first), &|comm| sum(comm, second)]);
    }
}

#[test]
fn types_operators_and_collectives() {
    let float = |op: Op| move |comm: &Communicator| comm.allreduce(&mut [1f32], op.clone());
    let integer = |comm: &Communicator| comm.allreduce(&mut [1i32], Op::Sum);
    disagree("allreduce #41: type is f32 on rank 0 but i32 on rank 1", [&float(Op::Sum), &integer]);
    disagree(
        "allreduce #41: operator is sum on rank 0 but max on rank 1",
        [&float(Op::Sum), &float(Op::Max)],
    );
    let message = "barrier #41: collective is barrier on rank 0 but broadcast on rank 1";
    disagree(message, [&|comm| comm.barrier(), &|comm| comm.broadcast(&mut [0u8], 0)]);
    disagree(
        "close #41: collective is close on rank 0 but barrier on rank 1",
        [&|_| Ok(()), &|comm| comm.barrier()],
    );
}

#[test]
fn roots_whether_all_wait_or_none_does() {
    for (count, [first, second]) in [(1, [0, 1]), (1, [1, 0]), (1 << 20, [0, 1])] {
        let from = |root| move |comm: &Communicator| comm.broadcast(&mut vec![0u32; count], root);
        disagree(
            &format!("broadcast #41: root is {first} on rank 0 but {second} on rank 1"),
            [&from(first), &from(second)],
        );
    }
}

#[test]
fn a_refused_call_does_not_let_the_next_pair_with_the_others_last() {
    let refused_then_valid = |comm: &Communicator| {
        failed(&comm.allreduce_into(&[1u32; 2], &mut [0; 1], Op::Sum), InvalidArgument, "output");
        sum(comm, 1)
    };
    let message = "allreduce #41: the call is refused for a bad argument on rank 0 but valid on rank 1";
    disagree(message, [&refused_then_valid, &|comm| sum(comm, 1)]);
}

#[test]
fn uneven_counts() {
    let swap = |sent: [usize; 2], received: [usize; 2]| {
        move |comm: &Communicator| {
            comm.alltoallv_into(
                &vec![0u32; sent[0] + sent[1]],
                &mut vec![0; received[0] + received[1]],
                &sent,
                &received,
            )
        }
    };
    for (sent, expected) in [(5, 6), (0, 1), (1, 0), (500_000, 400_000)] {
        let message = format!(
            "alltoallv #41: the count from rank 0 to rank 1 is {sent} on rank 0 but {expected} on rank 1"
        );
        disagree(&message, [&swap([1, sent], [1, 2]), &swap([2, 1], [expected, 1])]);
    }
    let divisions = outcomes(2, |comm| comm.allgatherv(&mut [0u8; 4], &[[1, 3], [3, 1]][comm.rank()]));
    divisions
        .iter()
        .for_each(|result| _ = failed(result, Mismatch, "allgatherv #1: the division of the count is 4"));
}

#[test]
fn groups() {
    let grouped = |cut| {
        move |comm: &Communicator| {
            let mut values = [1u32; 10];
            let (first, second) = values.split_at_mut(cut);
            comm.group(|group| group.allreduce(first, Op::Sum).and(group.allreduce(second, Op::Sum)))
        }
    };
    let message =
        "allreduce #41: the call is fused with others of a group on rank 0 but on its own on rank 1";
    disagree(message, [&grouped(3), &|comm| sum(comm, 10)]);
    let divisions = outcomes(2, |comm| grouped(3 + comm.rank())(comm));
    divisions.iter().for_each(|result| _ = failed(result, Mismatch, "the division of the count"));
}

#[test]
fn sends_and_receives() {
    for count in [2, 200_000] {
        let send = |comm: &Communicator| comm.send(&vec![1f32; count], 1, 7);
        let message = format!("recv with tag 7: count is {count} on rank 0 but 3 on rank 1");
        disagree(&message, [&send, &|comm| comm.recv(&mut [0f32; 3], 0, 7)]);
        let message = "recv with tag 7: type is f32 on rank 0 but i32 on rank 1";
        disagree(message, [&send, &|comm| comm.recv(&mut vec![0i32; count], 0, 7)]);
    }
}

#[test]
fn every_rank_learns_of_one_that_differs_even_by_testing() {
    let results = outcomes(7, |comm| {
        let request = comm.start_allreduce(vec![1u8; if comm.rank() == 4 { 100_000 } else { 9 }], Op::Sum);
        while !request.test()? {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    });
    results.iter().for_each(|result| _ = failed(result, Mismatch, "100000 on rank 4"));
}

#[test]
fn settings_that_shape_plans() {
    let meet = |values: [&str; 2]| {
        let id = UniqueId::new().unwrap();
        outcomes(2, |threads| {
            Options::new().set("CCL_ALLREDUCE", values[threads.rank()]).join_unique_id(&id, threads.rank(), 2)
        })
    };
    for result in meet(["", "ring"]) {
        failed(&result, Mismatch, "CCL_ALLREDUCE is its default on rank 0 but ring on rank 1");
    }
    for same in [["RING", "ring:0-max"], ["auto", ""]] {
        assert!(meet(same).iter().all(Result::is_ok));
    }
}

#[test]
fn match_ids_that_differ_are_both_named() {
    let long = format!("model.{}bias", "layer.".repeat(20));
    for (ids, shown) in [
        (["a", "b"], r#"match_id is "a" on rank 0 but "b" on rank 1"#),
        (["a", ""], r#"match_id is "a" on rank 0 but not set on rank 1"#),
        (["a", &long], r#"layer.layer.bias" on rank 1"#),
    ] {
        let results = outcomes(2, |comm| {
            let mut value = 1u8;
            let place = &raw mut value;
            let mut call =
                ccl::raw::Call::new(ccl::raw::Collective::Allreduce, place, place, 1, ccl::DataType::U8);
            for id in ["same", ids[comm.rank()]] {
                call.match_id = id;
                // SAFETY: the value outlives the call.
                unsafe { comm.run(&call) }?;
            }
            Ok(())
        });
        for result in &results {
            assert!(failed(result, Mismatch, shown).to_string().starts_with("allreduce #2"));
        }
    }
}
