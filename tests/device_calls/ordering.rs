//! Calls are ordered on the queue, never hold up the host, and leave nothing behind.

use crate::rig::*;
use ccl::Op;
use ccl::raw::Collective::*;
use test_support::in_ranks;

#[test]
#[ignore = "needs a device"]
fn calls_return_before_a_late_peer_has_made_them() {
    for path in paths() {
        in_ranks(2, path, |rank| {
            let mut rig = Rig::new(1 << 12);
            rig.check(&Case { dtype: ccl::DataType::U32, ..Case::new(Allreduce, 1) });
            let mut buffer = rig.queue.upload(&[rank as u32 + 1; 1000]).unwrap();
            for early in [0, 1] {
                if rank != early {
                    rig.comm.recv::<u8>(&mut [], early, 0).unwrap();
                }
                (0..3).for_each(|_| rig.comm.on(&mut rig.queue).allreduce(&mut buffer, Op::Sum).unwrap());
                if rank == early {
                    // Memory that is allocated and freed meanwhile must not get in the way.
                    rig.comm.send::<u8>(&[], 1 - early, 0).unwrap();
                    drop(rig.device.queue().unwrap().upload(&[0u8; 64]).unwrap());
                }
                rig.queue.finish().unwrap();
            }
            assert_eq!(rig.queue.download(&buffer).unwrap(), [3 << 5; 1000]);
        });
    }
}

/// `TEST_REPEATS` makes the long tests longer.
fn repeats() -> usize {
    std::env::var("TEST_REPEATS").map_or(100, |text| text.parse().unwrap())
}

/// Each call reads what the one before wrote, and nothing waits in between.
#[test]
#[ignore = "needs a device"]
fn a_long_chain_of_mixed_calls() {
    for path in paths() {
        in_ranks(3, path, |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let mut host: Vec<u32> = (0..3 * 700).map(|index| index * 7 + rank as u32).collect();
            let buffer = queue.upload(&host).unwrap();
            macro_rules! step {
                ($calls:expr, $buffer:expr, $call:expr) => {
                    match $call % 5 {
                        0 => $calls.allreduce($buffer, Op::PreMulSum(2.0 * (rank + $call) as f64 + 1.0)),
                        1 => $calls.alltoall($buffer),
                        2 => $calls.reduce_scatter($buffer, Op::Sum),
                        3 => $calls.reduce($buffer, Op::BitXor, $call % 3),
                        _ => $calls.scatter($buffer, $call % 3),
                    }
                    .unwrap()
                };
            }
            let range = |call: usize| {
                let parts = if call % 5 == 4 && rank != call % 3 { 1 } else { 3 };
                call % 50..call % 50 + parts * (call * 37 % 650)
            };
            (0..2 * repeats())
                .for_each(|call| step!(comm.on(&mut queue), &mut buffer.slice(range(call)).unwrap(), call));
            (0..2 * repeats()).for_each(|call| step!(comm, &mut host[range(call)], call));
            assert!(queue.download(&buffer).unwrap() == host);
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn calls_on_two_queues_and_two_communicators() {
    in_ranks(2, &[], |rank| {
        let Rig { comm, queue, device, .. } = Rig::new(0);
        let (comms, mut queues) = ([comm.duplicate().unwrap(), comm], [queue, device.queue().unwrap()]);
        let mut buffers = [1, 10].map(|scale| queues[0].upload(&[scale * (rank as u32 + 1); 5000]).unwrap());
        for call in 0..20 {
            comms[call / 2 % 2].on(&mut queues[call % 2]).allreduce(&mut buffers[call % 2], Op::Sum).unwrap();
        }
        assert_eq!(queues[0].download(&buffers[0]).unwrap(), [3 << 9; 5000]);
        assert_eq!(queues[1].download(&buffers[1]).unwrap(), [30 << 9; 5000]);
    });
}

fn descriptors_and_mappings() -> [usize; 2] {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    [std::fs::read_dir("/proc/self/fd").unwrap().count(), mappings]
}

/// Drivers give a freed address out again, so a stale mapping would show old values.
#[test]
#[ignore = "needs a device"]
fn new_buffers_leave_no_stale_mapping_and_no_growing_cache() {
    for path in paths().into_iter().take(2) {
        in_ranks(2, path, |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let mut before = [0; 2];
            for repeat in 0..repeats() as u32 {
                let len = 1000 << (repeat / 4 % 3 * 5);
                let mut buffer = queue.upload(&vec![repeat + rank as u32; len]).unwrap();
                // Memory is mapped only after a few calls, and sometimes freed before that.
                let calls = 1 + repeat % 5;
                for _ in 0..calls {
                    comm.on(&mut queue)
                        .allreduce(&mut buffer, Op::Sum)
                        .and_then(|()| queue.finish())
                        .unwrap();
                }
                assert!(
                    queue.download(&buffer).unwrap() == vec![(2 * repeat + 1) << (calls - 1); len],
                    "repeat {repeat}"
                );
                if repeat == 30 {
                    before = descriptors_and_mappings();
                }
            }
            let after = descriptors_and_mappings();
            assert!(after[0] <= before[0] + 20 && after[1] <= before[1] + 40, "from {before:?} to {after:?}");
        });
    }
}
