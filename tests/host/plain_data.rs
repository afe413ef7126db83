//! Other types than numbers, in the calls that only move data.

use crate::{options, ranks};
use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use ccl::{Communicator, ErrorKind, Op, PlainData, Result};
use std::fmt::Debug;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Sample {
    id: u32,
    position: [f32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(u16)]
enum Phase {
    Train = 1,
    Stop = 700,
}

fn moves<T: PlainData + Debug + PartialEq>(values: [T; 2]) {
    ranks(options(), 2, |comm| {
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let mine = values[rank];
        let mut both = [mine; 2];
        comm.allgather(&mut both)?;
        assert_eq!(both, values);
        assert_eq!(comm.start_broadcast(vec![mine; 100], 1).wait()?, [values[1]; 100]);
        assert_eq!(comm.start_alltoallv(vec![mine; 2], vec![mine; 2], &[1, 1], &[1, 1]).wait()?.1, values);

        let (sent, mut received) = ([mine], [mine]);
        comm.group(|group| group.send(&sent, other, 0).and(group.recv(&mut received, other, 0)))?;
        assert_eq!(received, [values[other]]);

        let mut window = comm.window::<T>(2)?;
        window.put(&sent, rank, rank)?;
        window.allgather(..)?;
        let mut both = [mine; 2];
        window.get(&mut both, rank, 0)?;
        assert_eq!(both, values);
        Ok(())
    });
}

#[test]
fn any_plain_type_moves() {
    moves([false, true]);
    moves([usize::MAX, 7]);
    moves(['a', '∑']);
    moves([Phase::Train, Phase::Stop]);
    moves([1, 2].map(|id| Sample { id, position: [0.5, id as f32] }));
    moves([[1u8; 5001], [2; 5001]]);
}

#[test]
fn usize_is_reduced_and_pairs_with_u64() {
    ranks(options(), 2, |comm| {
        let (mut count, mut wide) = ([3usize], [4u64]);
        match comm.rank() {
            0 => comm.allreduce(&mut count, Op::Sum).map(|()| assert_eq!(count, [7])),
            _ => comm.allreduce(&mut wide, Op::Sum).map(|()| assert_eq!(wide, [7])),
        }
    });
}

#[test]
fn numbers_of_one_size_are_still_told_apart() {
    let body = |comm: Communicator| match comm.rank() {
        0 => comm.allgather(&mut [0f32; 2]),
        _ => comm.allgather(&mut [0i32; 2]),
    };
    let error = options().local(2, body).unwrap_err();
    // As a `main` that returns it would print it.
    assert_eq!(format!("{error:?}"), "Mismatch: allgather #1: type is f32 on rank 0 but i32 on rank 1");
}

#[test]
fn bytes_that_are_no_value_of_the_type_fail_the_communicator() {
    type Receive = fn(&Communicator, &mut [bool; 3]) -> Result<()>;
    let ways: [Receive; 5] = [
        |comm, flags| comm.recv(flags, 0, 0),
        |comm, flags| comm.recv_any(flags, 0).map(drop),
        |comm, flags| comm.scope(|scope| scope.recv(flags, 0, 0)),
        |comm, flags| comm.start_recv(flags.to_vec(), 0, 0).wait().map(drop),
        |comm, flags| test_support::block_on(comm.start_recv(flags.to_vec(), 0, 0)).0.map(drop),
    ];
    for receive in ways {
        let comms = options().local(2, Ok).unwrap();
        comms[0].send(&[1u8, 2, 255], 1, 0).unwrap();
        let mut flags = [false; 3];
        let error = receive(&comms[1], &mut flags).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("element 1 that rank 1 received is not a valid bool"), "{error}");
        assert!(bytemuck::bytes_of(&flags[1]) == [0] && bytemuck::bytes_of(&flags[2]) == [0]);
        assert_eq!(comms[0].check().unwrap_err().kind(), ErrorKind::Mismatch);
    }
}
