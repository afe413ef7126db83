//! What needs streams that do not wait for each other.

use super::*;

/// The mode that lets a thread go on with one graph while it captures another.
const RELAXED: u32 = 2;

#[test]
#[ignore = "needs CUDA"]
fn one_thread_captures_and_replays_for_several_ranks() {
    only_on_cuda!();
    if has_one_queue() {
        return println!("skipped: the streams share one queue");
    }
    in_ranks(1, &[], |_| {
        let (comms, devices) = (ccl::local(2, Ok).unwrap(), backend().devices().unwrap().len());
        let mut rigs: Vec<_> =
            comms.into_iter().enumerate().map(|(rank, comm)| Rig::with(comm, rank % devices, 4000)).collect();
        rigs.iter().for_each(|rig| cuda!(cuStreamBeginCapture_v2(stream_of(&rig.queue), RELAXED)));
        let mut group = ccl::raw::Group::default();
        for rig in &rigs {
            let at = rig.arenas[0].raw().0;
            // SAFETY: the rigs outlive the graphs.
            unsafe {
                group.add_on(
                    &rig.comm,
                    &Call::new(Allreduce, at, at, 1000, DataType::U8),
                    &On::new(rig.queue.raw()),
                )
            }
            .unwrap();
        }
        // SAFETY: as above.
        assert!(unsafe { group.start() }.into_iter().all(|started| started.is_ok()));
        let graphs: Vec<_> = rigs.iter().map(|rig| Graph::end_capture(stream_of(&rig.queue))).collect();
        rigs.iter_mut()
            .for_each(|rig| rig.queue.write(&mut rig.arenas[0].slice(..1000).unwrap(), &[1; 1000]).unwrap());
        (0..5).for_each(|_| graphs.iter().for_each(Graph::replay));
        rigs.iter_mut()
            .for_each(|rig| assert_eq!(rig.queue.download(&rig.arenas[0]).unwrap()[..1000], [32; 1000]));
    });
}

/// Loading a kernel waits for the device, so the first call of a type must not load one.
#[test]
#[ignore = "needs CUDA"]
fn the_first_call_of_a_type_comes_while_a_receive_waits() {
    only_on_cuda!();
    if has_one_queue() {
        return println!("skipped: the streams share one queue");
    }
    for is_set_up in ["yes", "no"] {
        in_ranks(2, &[("IS_SET_UP", is_set_up)], |rank| {
            let Rig { comm, mut queue, device, .. } = Rig::new(0);
            let mut side = device.queue().unwrap();
            let mut message = queue.upload(&[rank as u32; 100]).unwrap();
            let mut sums = queue.upload(&[rank as u16 + 1; 100]).unwrap();
            if std::env::var("IS_SET_UP").unwrap() == "yes" {
                comm.on(&mut queue).barrier().and_then(|()| queue.finish()).unwrap();
            }
            if rank == 0 {
                comm.on(&mut side).recv(&mut message, 1, 0).unwrap();
            }
            comm.on(&mut queue).allreduce(&mut sums, Op::Sum).and_then(|()| queue.finish()).unwrap();
            if rank == 1 {
                comm.on(&mut side).send(&message, 0, 0).unwrap();
            }
            assert_eq!(
                (side.download(&message).unwrap(), queue.download(&sums).unwrap()),
                (vec![1; 100], vec![3; 100])
            );
        });
    }
}

#[test]
#[ignore = "needs CUDA"]
fn ranks_that_are_threads() {
    only_on_cuda!();
    if has_one_queue() {
        return println!("skipped: the streams share one queue");
    }
    // Freeing memory waits for all streams of the context, so no thread does it before the others have finished.
    let check = |comm| {
        let mut rig = Rig::with(comm, 0, 1 << 18);
        [1, 50_003, 50_003].into_iter().for_each(|count| rig.check(&Case::new(Allreduce, count)));
        rig.comm.barrier()
    };
    in_ranks(1, &[], |_| drop(ccl::local(2, check).unwrap()));
}
