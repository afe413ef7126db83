//! Healthy jobs over loopback.

use crate::{TCP_ONLY, every_collective, sends_and_receives};
use ccl::{Op, Options};
use test_support::in_ranks;

#[test]
fn every_call_is_right_among_processes() {
    for size in [2, 3, 5] {
        in_ranks(size, &TCP_ONLY, |_| {
            let comm = ccl::init().unwrap();
            every_collective(&comm, &[0, 1, 130, 4096, 4097, 300_007]);
            sends_and_receives(&comm, &[0, 5, 8193, 1_000_003]);
            comm.close().unwrap();
        });
    }
}

#[test]
fn ranks_may_be_threads_with_a_communicator_each_for_two_of_them() {
    let options = TCP_ONLY.iter().fold(Options::new(), |options, (name, value)| options.set(name, value));
    let job = options.local(3, |comm| {
        let (twin, pair) =
            (comm.duplicate()?, comm.split(Some(comm.rank() as u64 % 2), -(comm.rank() as i64))?.unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| every_collective(&twin, &[3, 70_000]));
            every_collective(&pair, &[3, 70_000]);
        });
        let (first, second) = (
            comm.start_allreduce(vec![1u8; 2 << 20], Op::Sum),
            twin.start_allreduce(vec![2u8; 2 << 20], Op::Sum),
        );
        let sums = match comm.rank() {
            0 => [first.wait()?, second.wait()?],
            _ => second.wait().and_then(|second| Ok([first.wait()?, second]))?,
        };
        assert!(sums == [vec![3; 2 << 20], vec![6; 2 << 20]]);
        comm.close()
    });
    job.unwrap();
}
