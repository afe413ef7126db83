//! Calls on device memory give the host's bits between hosts, and over each transport.

#[allow(dead_code)]
#[path = "device_calls/rig.rs"]
mod rig;

use ccl::raw::Collective::{Allreduce, ReduceScatter};
use ccl::{DataType, Op, Wire};
use rig::{Case, Rig, noise};
use test_support::{Hosts, Libfabric, Mpi, StrictCounts, in_loopback_namespace, in_ranks, rank, start_ranks};

const MESSAGE_BYTES: usize = 5_000_001;

fn every_kind_of_call() {
    let mut rig = Rig::new(4 << 20);
    rig.check_all(&[3, 20_003]);
    rig.check(&Case::new(Allreduce, 1_000_003));
    for (collective, count) in [(Allreduce, 5), (Allreduce, 300_007), (ReduceScatter, 70_001)] {
        for op in [Op::Avg, Op::PreMulSum(0.3 + rig.comm.rank() as f64)] {
            rig.check(&Case { dtype: DataType::BF16, op, in_place: true, ..Case::new(collective, count) });
        }
    }

    if std::env::var_os("CCL_REPRODUCIBLE").is_none() {
        for wire in [Wire::Int8, Wire::Bf16] {
            rig.comm.set_wire(wire).unwrap();
            for (collective, count) in [(Allreduce, 300_007), (ReduceScatter, 7001)] {
                rig.check(&Case::new(collective, count));
                rig.check(&Case {
                    dtype: DataType::BF16,
                    op: Op::Avg,
                    in_place: true,
                    ..Case::new(collective, count)
                });
            }
        }
    }

    pass_on_a_message(&mut rig);
    rig.comm.close().unwrap();
}

fn pass_on_a_message(Rig { comm, queue, .. }: &mut Rig) {
    let (rank, size, message) = (comm.rank(), comm.size(), |from: usize| noise(from as u64, MESSAGE_BYTES));
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let [sent, mut received] = [0; 2].map(|_| queue.upload(&message(rank)).unwrap());
    let mut calls = comm.on(queue);
    calls.group(|group| group.recv(&mut received, previous, 0).and(group.send(&sent, next, 0))).unwrap();
    assert!(queue.download(&received).unwrap() == message(previous));
}

#[test]
#[ignore = "needs a device and network-tools"]
fn between_hosts_of_several_ranks() {
    if rank().is_some() {
        return every_kind_of_call();
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        let two_levels = &[("CCL_ALLREDUCE", "hierarchical"), ("CCL_ALLREDUCE_SCALEOUT", "circulant")][..];
        for (places, settings) in [
            (&[0, 0, 1, 1][..], &[][..]),
            (&[0, 1, 0, 2, 0], two_levels),
            (&[0, 0, 1, 2], &[("CCL_REPRODUCIBLE", "1"), ("CCL_ALLREDUCE", "leaders")]),
        ] {
            let before = hosts.bytes_sent(1);
            let ranks = start_ranks(places.len(), |rank, command| {
                hosts.enter(places[rank], command).envs(settings.iter().copied());
            });
            ranks.into_iter().for_each(|rank| _ = rank.finish().success());
            assert!(hosts.bytes_sent(1) > before + 5_000_000, "the data did not cross the network");
        }
    });
}

#[test]
#[ignore = "needs a device and libfabric"]
fn over_libfabric() {
    Libfabric::run(&[Libfabric::DebianTcp], &[], || in_ranks(2, &[], |_| every_kind_of_call()));
}

#[test]
#[ignore = "needs CUDA or Level Zero, and libfabric"]
fn straight_to_the_nic() {
    const BYTES: usize = 4 << 20;
    let variables = [("STRICT_HMEM", "any"), ("STRICT_MESSAGE_BYTES", "4194304")];
    Libfabric::run(&[Libfabric::Strict], &variables, || {
        in_ranks(2, &[], |_| {
            let mut rig = Rig::new(BYTES);
            rig.check_all(&[3]);
            rig.check(&Case::new(Allreduce, BYTES / 4));
            assert!(StrictCounts::take().device_registrations > 0);

            let before = ccl::internal::devices(&rig.comm).proxied_bytes();
            rig.check(&Case::new(Allreduce, BYTES / 4));
            let left = ccl::internal::devices(&rig.comm).proxied_bytes() - before;
            let counts = StrictCounts::take();
            assert_eq!(
                [left, counts.device_bytes_sent, counts.device_bytes_received],
                [BYTES; 3],
                "{counts:?}"
            );
            assert_eq!((counts.device_bytes_copied, counts.device_registrations), (0, 0), "{counts:?}");

            pass_on_a_message(&mut rig);
            let counts = StrictCounts::take();
            assert!(
                counts.device_bytes_sent.min(counts.device_bytes_received) >= MESSAGE_BYTES,
                "{counts:?}"
            );
            rig.comm.close().unwrap();
        })
    });
}

#[test]
#[ignore = "needs a device and three MPIs"]
fn over_mpi() {
    Mpi::run(2, every_kind_of_call);
}

/// Each device sends its stripe to the other host, and takes that host's, and nothing else passes through the host.
#[test]
#[ignore = "needs a device and network-tools"]
fn only_a_stripe_leaves_each_device() {
    const BYTES: usize = 12 << 20;
    if rig::backend() == ccl::device::Backend::OpenCl {
        return println!("skipped: on OpenCL every message passes through the host");
    }
    if rank().is_some() {
        let mut rig = Rig::new(BYTES);
        rig.check(&Case::new(Allreduce, BYTES / 4));
        let left = ccl::internal::devices(&rig.comm).proxied_bytes();
        assert!(left.abs_diff(BYTES / 3) < BYTES / 100, "{left} bytes left the device");
        return rig.comm.close().unwrap();
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        test_support::succeed(start_ranks(6, |rank, command| _ = hosts.enter(rank / 3, command)));
    });
}
