//! Every collective, type and operator gives the host's bits, on every path.

use crate::rig::*;
use ccl::raw::Collective::*;
use ccl::{DataType, Op};
use test_support::in_ranks;

#[test]
#[ignore = "needs a device"]
fn every_collective_on_every_path() {
    let on_one_host = paths().into_iter().map(|path| (3, path));
    for (size, path) in on_one_host.chain([(1, DEFAULT), (2, DEFAULT), (4, OVER_TCP)]) {
        in_ranks(size, path, |_| Rig::new(2 << 20).check_all(&[0, 1, 131, 100_003]));
    }
}

#[test]
#[ignore = "needs a device"]
fn every_type_and_operator_at_any_alignment() {
    for path in [DEFAULT, OVER_TCP] {
        in_ranks(3, path, |rank| {
            let mut rig = Rig::new(1 << 16);
            for (skew, dtype) in DataType::built_in().enumerate() {
                let own = match dtype.is_float() {
                    true => vec![Op::PreMulSum(0.3 + rank as f64)],
                    false => vec![Op::PreMulSum(rank as f64 - 2.0), Op::BitAnd, Op::BitOr, Op::BitXor],
                };
                for op in [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg].into_iter().chain(own) {
                    rig.check(&Case { dtype, op, skew: skew + rank, ..Case::new(Allreduce, 1031) });
                }
                rig.check(&Case { dtype, op: Op::Avg, skew, ..Case::new(ReduceScatter, 37) });
                rig.check(&Case { dtype, skew: 3 * rank, ..Case::new(Allgather, 37) });
            }
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn other_algorithms_give_the_hosts_bits() {
    let runs = [
        ("ring", SLICES),
        ("double_tree", STAGED),
        ("circulant", DEFAULT),
        ("recursive_doubling", STAGED),
        ("knomial", SLICES),
    ];
    for (algorithm, path) in runs {
        in_ranks(5, &[path, &[("CCL_ALLREDUCE", algorithm)]].concat(), |_| {
            let mut rig = Rig::new(4 << 20);
            rig.check(&Case::new(Allreduce, 1_000_003));
            rig.check(&Case {
                dtype: DataType::BF16,
                op: Op::Avg,
                in_place: true,
                ..Case::new(Allreduce, 300_007)
            });
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn many_ranks() {
    let check = |comm| {
        Rig::with(comm, 0, 1 << 16).check(&Case { dtype: DataType::BF16, ..Case::new(ReduceScatter, 99) });
        Ok(())
    };
    // Threads would share the one queue that a CUDA context or an Intel GPU has at worst.
    if backend() != ccl::device::Backend::OpenCl {
        return in_ranks(17, &[], |_| check(ccl::init().unwrap()).unwrap());
    }
    ccl::local(17, check).unwrap();
}

#[test]
#[ignore = "needs a device"]
fn ranks_on_separate_devices() {
    // The test drivers then report peer access that does not work, which the trial has to find.
    let broken = &[("CUDA_TEST_DRIVER_LINK", "broken"), ("ZE_TEST_DRIVER_LINK", "broken")][..];
    for (size, variables) in [(2, DEFAULT), (3, DEFAULT), (4, DEFAULT), (2, broken)] {
        in_ranks(size, variables, |rank| {
            let count = backend().devices().unwrap().len();
            let comm = ccl::init().unwrap();
            // With 3 ranks, two of them share a device.
            let device = [&[0, 2][..], &[0, 1, 0], &[0, 1, 2, 3]][comm.size() - 2][rank];
            Rig::with(comm, device % count, 1 << 18).check_all(&[5003]);
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn sends_and_receives() {
    for path in [DEFAULT, OVER_TCP] {
        in_ranks(3, path, |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
            for bytes in [0, 5, 100_001, 9_000_001] {
                let message = |from: usize, tag: u64| noise((bytes + from) as u64 + 8 * tag, bytes);
                let sent = [1, 2].map(|tag| queue.upload(&message(rank, tag)).unwrap());
                let [mut first, mut second, mut own] =
                    [0; 3].map(|_| queue.upload(&vec![0u8; bytes]).unwrap());
                comm.on(&mut queue)
                    .group(|group| {
                        group.recv(&mut second, previous, 2)?;
                        group.send(&sent[0], next, 1)?;
                        group.send(&sent[1], rank, 1)?;
                        group.send(&sent[1], next, 2)?;
                        group.recv(&mut own, rank, 1)?;
                        group.recv(&mut first, previous, 1)
                    })
                    .unwrap();
                let got = [&first, &second, &own].map(|buffer| queue.download(buffer).unwrap());
                assert!(
                    got == [message(previous, 1), message(previous, 2), message(rank, 2)],
                    "{bytes} bytes"
                );

                // Either end may be on the host.
                let mut on_host = vec![0u8; bytes];
                match rank {
                    0 => comm.on(&mut queue).send(&sent[0], 1, 7).unwrap(),
                    1 => comm.recv(&mut on_host, 0, 7).and_then(|()| comm.send(&on_host, 2, 7)).unwrap(),
                    _ => {
                        comm.on(&mut queue).recv(&mut first, ccl::raw::Call::ANY_SOURCE, 7).unwrap();
                        assert!(
                            queue.download(&first).unwrap() == message(0, 1),
                            "{bytes} bytes through the host"
                        );
                    }
                }
            }
            comm.close().unwrap();
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn a_long_send_that_its_tag_stages_warns_once() {
    if let Some(rank) = test_support::rank() {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        let mut buffer = queue.upload(&vec![0u8; 1 << 20]).unwrap();
        for tag in [0, 1, 2] {
            match rank {
                0 => comm.on(&mut queue).send(&buffer, 1, tag).unwrap(),
                _ => comm.on(&mut queue).recv(&mut buffer, 0, tag).unwrap(),
            }
        }
        queue.download(&buffer).unwrap();
        return comm.close().unwrap();
    }
    let ends = test_support::start_ranks(2, |_, _| {}).into_iter().map(|rank| rank.finish().success());
    let warnings: Vec<_> =
        ends.map(|end| end.stderr.matches("a send with a tag is staged").count()).collect();
    assert_eq!(warnings, [usize::from(backend() != ccl::device::Backend::OpenCl), 0]);
}

/// These have tag 0, so on one host they go from device to device.
#[test]
#[ignore = "needs a device"]
fn sends_and_receives_without_a_tag_keep_their_order() {
    for path in paths() {
        in_ranks(3, path, |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let lengths = [9_000_001, 0, 5, 100_001];
            let message = |from: usize, to: usize, bytes: usize| noise((bytes + 3 * from + to) as u64, bytes);
            let pairs: Vec<_> = (0..3).flat_map(|peer| lengths.map(|bytes| (peer, bytes))).collect();
            let sent: Vec<_> = pairs
                .iter()
                .map(|&(peer, bytes)| queue.upload(&message(rank, peer, bytes)).unwrap())
                .collect();
            for _ in 0..2 {
                let mut received: Vec<_> =
                    pairs.iter().map(|&(_, bytes)| queue.upload(&vec![0u8; bytes]).unwrap()).collect();
                comm.on(&mut queue)
                    .group(|group| {
                        pairs
                            .iter()
                            .zip(&sent)
                            .try_for_each(|(&(peer, _), buffer)| group.send(buffer, peer, 0))?;
                        pairs
                            .iter()
                            .zip(&mut received)
                            .try_for_each(|(&(peer, _), buffer)| group.recv(buffer, peer, 0))
                    })
                    .unwrap();
                for (&(peer, bytes), buffer) in pairs.iter().zip(&received) {
                    assert!(
                        queue.download(buffer).unwrap() == message(peer, rank, bytes),
                        "{bytes} bytes from {peer}"
                    );
                }
            }
            let is_direct = backend() != ccl::device::Backend::OpenCl
                && std::env::var("CCL_DEVICE_PATH").as_deref() != Ok("staged");
            assert!(!is_direct || ccl::internal::devices(&comm).proxied_bytes() == 0);
            comm.close().unwrap();
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn plain_data_moves_and_is_checked_on_its_way_to_the_host() {
    in_ranks(2, DEFAULT, |rank| {
        let Rig { queue, comm, .. } = &mut Rig::new(0);
        let mut triples = queue.upload(&[[rank as u8; 3]; 2]).unwrap();
        let mut flags = queue.upload(&[rank == 1; 2]).unwrap();
        comm.on(queue).allgather(&mut triples).unwrap();
        comm.on(queue).allgather(&mut flags).unwrap();
        assert_eq!(queue.download(&triples).unwrap(), [[0; 3], [1; 3]]);
        assert_eq!(queue.download(&flags).unwrap(), [false, true]);

        if rank == 0 {
            let mut bytes = queue.upload(&[1u8, 2]).unwrap();
            comm.on(queue).broadcast(&mut bytes, 0).and_then(|()| queue.finish()).unwrap();
        } else {
            comm.on(queue).broadcast(&mut flags, 0).unwrap();
            assert!(queue.download(&flags).unwrap_err().to_string().contains("not a valid bool"));
        }
        comm.barrier().unwrap();
    });
}

/// On one host, messages of up to 8 KiB go as packets of data and flag. They share their FIFO with longer ones.
#[test]
#[ignore = "needs a device"]
fn small_calls_on_both_sides_of_the_limit_for_packets() {
    in_ranks(3, SLICES, |rank| {
        let mut rig = Rig::new(1 << 15);
        for (skew, dtype) in DataType::built_in().enumerate() {
            let op = [Op::Avg, Op::Max, Op::Sum][skew % 3].clone();
            let case = |bytes: usize| Case {
                dtype,
                op: op.clone(),
                skew: skew + rank,
                ..Case::new(Allreduce, bytes / dtype.size())
            };
            [8, 8 << 10, (8 << 10) + 8].into_iter().for_each(|bytes| rig.check(&case(bytes)));
        }
        // Aligned sums of floats have a loop of their own, which rank 2 does not take here.
        for (dtype, op) in [(DataType::F32, Op::Sum), (DataType::BF16, Op::Avg), (DataType::F64, Op::Sum)] {
            for (count, in_place) in [(8, false), (1024, true)] {
                rig.check(&Case {
                    dtype,
                    op: op.clone(),
                    in_place,
                    skew: rank / 2 * 8,
                    ..Case::new(Allreduce, count)
                });
            }
        }
        // The root runs ahead until its peers' slots are full.
        let sent =
            rig.queue.upload(&Vec::from_iter((0..40 * 100).map(|index| index * (rank as u32 + 1)))).unwrap();
        for call in 0..40 {
            rig.comm
                .on(&mut rig.queue)
                .broadcast(&mut sent.slice(100 * call..100 * (call + 1)).unwrap(), 0)
                .unwrap();
        }
        assert!(rig.queue.download(&sent).unwrap() == Vec::from_iter(0..40 * 100));
    });
}

/// Each worker has connections of its own, and narrows the messages that it carries.
#[test]
#[ignore = "needs a device"]
fn workers_share_a_large_call_between_hosts() {
    in_ranks(2, &[OVER_TCP, &[("CCL_WORKER_COUNT", "3")]].concat(), |rank| {
        let mut rig = Rig::new(12 << 20);
        rig.check(&Case::new(Allreduce, 3_000_001));
        rig.check(&Case::new(Alltoallv, 500_001));
        rig.comm.set_wire(ccl::Wire::Int8).unwrap();
        rig.check(&Case::new(Allreduce, 3_000_001));

        // No worker is left with a message of a call that has failed.
        rig.comm.barrier().unwrap();
        let Rig { comm, mut queue, .. } = rig;
        let mut buffer = queue.upload(&vec![1u32; 3_000_000 + rank]).unwrap();
        let error =
            comm.on(&mut queue).allreduce(&mut buffer, Op::Sum).and_then(|()| queue.finish()).unwrap_err();
        assert_eq!(error.kind(), ccl::ErrorKind::Mismatch, "{error}");
    });
}
