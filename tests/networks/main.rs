//! Jobs whose ranks do not all share memory. Those in `hosts` need the component `network-tools`.

mod calls;
#[path = "../collective_check/mod.rs"]
mod collective_check;

use ccl::Communicator;
use collective_check::{COLLECTIVES, check};

const TCP_ONLY: [(&str, &str); 2] = [("CCL_ATL_SHM", "0"), ("CCL_ATL_TRANSPORT", "tcp")];

fn every_collective(comm: &Communicator, counts: &[usize]) {
    for (case, &count) in counts.iter().enumerate() {
        for collective in COLLECTIVES {
            check(comm, collective, count, (case + 1) % comm.size(), case % 2 == 1);
        }
    }
}

/// Passes messages round a ring, and then from everyone to rank 0, which takes them from any source.
fn sends_and_receives(comm: &Communicator, counts: &[usize]) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for &count in counts {
        let of = |rank: usize| (0..count).map(|place| (place * size + rank) as u32).collect::<Vec<_>>();
        let (sending, mut got) = (comm.start_send(of(rank), next, 1), vec![0; count]);
        comm.recv(&mut got, previous, 1).unwrap();
        assert!(got == of(previous) && sending.wait().unwrap() == of(rank));
        if rank != 0 {
            comm.send(&of(rank), 0, 2).unwrap();
        }
        for _ in (1..size).filter(|_| rank == 0) {
            let source = comm.recv_any(&mut got, 2).unwrap();
            assert!(got == of(source));
        }
        comm.barrier().unwrap();
    }
}
