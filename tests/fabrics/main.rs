//! Whole jobs over libfabric and MPI.

#[path = "../collective_check/mod.rs"]
mod collective_check;
mod devices;
mod faults;
mod mpi;
mod ofi;
mod providers;
mod psm3;
mod stuck;

use ccl::Communicator;
use collective_check::{COLLECTIVES, check};

/// Sizes for an eager message, for one piece, and for several messages.
fn check_every_call(comm: &Communicator) {
    for (round, count) in [0, 1, 1000, 5000, 300_007].into_iter().enumerate() {
        COLLECTIVES
            .into_iter()
            .for_each(|call| check(comm, call, count, round % comm.size(), round % 2 == 1));
    }
    let (rank, size) = (comm.rank(), comm.size());
    let (sent, mut received) = (vec![rank as u64; 100_000], vec![u64::MAX; 100_000]);
    comm.group(|group| {
        group.send(&sent, (rank + 1) % size, 7)?;
        group.recv(&mut received, (rank + size - 1) % size, 7)
    })
    .unwrap();
    assert!(received.iter().all(|&from| from as usize == (rank + size - 1) % size));
}
