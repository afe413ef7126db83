//! Windows on device memory.

use crate::rig::*;
use ccl::device::{Backend, Queue};
use ccl::{Communicator, ErrorKind, Op};
use test_support::in_ranks;

fn pass_on(comm: &Communicator, queue: &mut Queue) -> ccl::Result<Vec<u32>> {
    let (rank, size) = (comm.rank(), comm.size());
    let mine = queue.upload(&[rank as u32; 1000])?;
    let mut calls = comm.on(queue);
    let window = calls.window::<u32>(1000)?;
    calls.put(&window, &mine, (rank + 1) % size, 0)?;
    calls.signal(&window, (rank + 1) % size)?;
    calls.wait(&window, (rank + size - 1) % size)?;
    queue.download(&window.part(rank)?)
}

#[test]
#[ignore = "needs a device"]
fn a_put_is_seen_after_its_signal() {
    in_ranks(3, &[], |rank| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        match pass_on(&comm, &mut queue) {
            Err(error) if backend() == Backend::OpenCl => assert_eq!(error.kind(), ErrorKind::Unsupported),
            passed => assert_eq!(passed.unwrap(), [(rank as u32 + 2) % 3; 1000]),
        }
        comm.close().unwrap();
    });
}

#[test]
#[ignore = "needs a device"]
fn signals_add_up_and_a_part_is_an_ordinary_buffer() {
    const LEN: usize = 100_003;
    if backend() == Backend::OpenCl {
        return;
    }
    in_ranks(2, &[], |rank| {
        let (peer, devices) = (1 - rank, backend().devices().unwrap().len());
        let Rig { comm, mut queue, .. } = Rig::with(ccl::init().unwrap(), rank % devices, 0);
        let window = comm.on(&mut queue).window::<u16>(LEN).unwrap();
        let (mut own, mut got) = (window.part(rank).unwrap(), queue.upload(&vec![9u16; LEN - 1]).unwrap());
        assert!(window.peers() == [0, 1] && queue.download(&own).unwrap() == [0; LEN]);
        queue.write(&mut own, &[rank as u16 + 1; LEN]).unwrap();

        let mut calls = comm.on(&mut queue);
        assert_eq!(calls.get(&window, &mut got, peer, 2).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(calls.signal(&window, 2).unwrap_err().kind(), ErrorKind::InvalidArgument);
        for to in [peer, rank] {
            assert!(!calls.test(&window, to).unwrap());
            calls.barrier().and_then(|()| calls.signal(&window, to)).and_then(|()| calls.barrier()).unwrap();
            assert!(calls.test(&window, to).unwrap() && !calls.test(&window, to).unwrap());
            calls.barrier().unwrap();
            (0..10).for_each(|_| calls.signal(&window, to).unwrap());
            (0..10).for_each(|_| calls.wait(&window, to).unwrap());
        }
        calls.get(&window, &mut got, peer, 1).and_then(|()| calls.barrier()).unwrap();
        calls.allreduce(&mut own, Op::Sum).unwrap();
        assert!(
            queue.download(&got).unwrap() == [peer as u16 + 1; LEN - 1]
                && queue.download(&own).unwrap() == [3; LEN]
        );

        comm.barrier().unwrap();
        if rank == 1 {
            std::process::exit(0);
        }
        let error = comm.on(&mut queue).wait(&window, 1).and_then(|()| queue.finish()).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(1)), "{error}");
    });
}

#[test]
#[ignore = "needs a device"]
fn a_rank_of_another_host_is_out_of_reach() {
    in_ranks(2, OVER_TCP, |_| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        assert_eq!(pass_on(&comm, &mut queue).unwrap_err().kind(), ErrorKind::Unsupported);
        comm.close().unwrap();
    });
}

#[test]
#[ignore = "needs a device"]
fn a_test_takes_the_last_signal_of_a_rank_that_is_gone_and_then_fails() {
    if backend() == Backend::OpenCl {
        return println!("skipped: OpenCL has no windows");
    }
    in_ranks(2, &[], |rank| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        let window = comm.on(&mut queue).window::<u8>(0).unwrap();
        if rank == 1 {
            comm.on(&mut queue).signal(&window, 0).and_then(|()| queue.finish()).unwrap();
            std::process::exit(0);
        }
        let mut signals = 0;
        let error = loop {
            match comm.on(&mut queue).test(&window, 1) {
                Ok(has_come) => signals += usize::from(has_come),
                Err(error) => break error,
            }
        };
        assert_eq!((signals, error.kind(), error.rank()), (1, ErrorKind::RankLost, Some(1)), "{error}");
    });
}
