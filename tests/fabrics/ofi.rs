//! Whole jobs over each build of libfabric.

use crate::{check_every_call, collective_check::check, faults};
use ccl::{ErrorKind, Op, raw::Collective};
use std::process::Command;
use std::time::{Duration, Instant};
use test_support::{Hosts, Libfabric, Process, StrictCounts, in_ranks, rank, run, start_ranks, succeed};

#[test]
#[ignore = "needs libfabric"]
fn every_call_is_right() {
    Libfabric::run(&Libfabric::ALL, &[], || in_ranks(3, &[], |_| check_every_call(&ccl::init().unwrap())));
}

#[test]
#[ignore = "needs libfabric"]
fn a_fault_is_an_error_that_harms_no_other_communicator() {
    Libfabric::run(&Libfabric::ALL, &[], || in_ranks(2, &[], |_| faults::check_all(&ccl::init().unwrap())));
}

#[test]
#[ignore = "needs libfabric"]
fn a_root_may_exit_while_far_ahead_of_a_slow_reader() {
    Libfabric::run(&[Libfabric::DebianTcp, Libfabric::CondaTcp, Libfabric::IntelTcp], &[], || {
        // Each reader is a chance to lose the last messages, and more so on an oversubscribed host.
        in_ranks(8, &[("CCL_BCAST", "one_shot")], |rank| {
            let comm = ccl::init().unwrap();
            for _ in 0..100 {
                std::thread::sleep(Duration::from_millis(2 * rank.min(1) as u64));
                check(&comm, Collective::Broadcast, 4000, 0, true);
            }
        })
    });
}

/// Sums until a call fails, which must name `lost`, and goes on with the survivors.
pub fn outlive(comm: ccl::Communicator, lost: usize) {
    let mut values = vec![0u32; 1 << 20];
    comm.allreduce(&mut values, Op::Sum).unwrap();
    println!("summing");
    let error =
        std::iter::repeat_with(|| comm.allreduce(&mut values, Op::Sum)).find_map(Result::err).unwrap();
    drop(values);
    if comm.rank() != lost {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(lost)), "{error}");
        let survivors = comm.shrink().unwrap().communicator;
        check(&survivors, Collective::Allreduce, 300_007, 0, false);
        survivors.close().unwrap();
    }
}

/// Strikes once all ranks are summing, and asserts that all but `lost` succeed.
pub fn strike(mut ranks: Vec<Process>, lost: usize, blow: impl FnOnce(&Process)) {
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("summing"));
    let victim = ranks.remove(lost);
    blow(&victim);
    succeed(ranks);
}

#[test]
#[ignore = "needs libfabric"]
fn survivors_name_a_killed_rank_and_shrink() {
    // The shm provider's processes share spin locks, which a killed one may hold.
    let builds = Libfabric::ALL.into_iter().filter(|&build| build != Libfabric::DebianShm);
    Libfabric::run(&builds.collect::<Vec<_>>(), &[], || match rank() {
        Some(_) => outlive(ccl::init().unwrap(), 1),
        None => strike(start_ranks(3, |_, _| ()), 1, |victim| victim.signal(libc::SIGKILL)),
    });
}

#[test]
#[ignore = "needs libfabric"]
fn survivors_name_a_host_that_vanishes_and_shrink() {
    let variables = [("CCL_HEARTBEAT_TIMEOUT", "5")];
    Libfabric::run(&[Libfabric::DebianTcp, Libfabric::CondaTcp], &variables, || match rank() {
        Some(_) => outlive(ccl::init().unwrap(), 2),
        None => {
            let hosts = Hosts::new(3);
            let ranks =
                start_ranks(3, |rank, command| _ = hosts.enter(rank, command).env_remove("FI_TCP_IFACE"));
            strike(ranks, 2, |_| hosts.cut(2));
        }
    });
}

/// Gives this thread and its children the RDMA devices nic0 and nic1, of which nic1 is near all CPUs.
pub fn pretend_rdma_devices() {
    const MAKE_DEVICES: &str = "mount -t tmpfs none /sys/class && cd /sys/class \
        && mkdir -p infiniband/nic0/device infiniband/nic1/device \
        && cat ../devices/system/cpu/online > infiniband/nic1/device/local_cpulist";
    // SAFETY: this thread gets mounts of its own, which its children inherit; no memory is touched.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    run(Command::new("sh").args(["-ec", &format!("mount --make-rprivate / && {MAKE_DEVICES}")])).success();
}

/// What the two ranks of a job log on a host with those devices.
fn logs_on_a_fabric(build: Libfabric, check: impl Fn(usize, &str)) {
    Libfabric::run(&[build], &[("CCL_ATL_TRANSPORT", ""), ("CCL_LOG_LEVEL", "info")], || {
        if rank().is_some() {
            return ccl::init().unwrap().close().unwrap();
        }
        pretend_rdma_devices();
        succeed(start_ranks(2, |_, _| ()))
            .iter()
            .enumerate()
            .for_each(|(rank, end)| check(rank, &end.stderr));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_real_fabric_is_the_default_and_ranks_take_the_nearest_nic() {
    logs_on_a_fabric(Libfabric::Strict, |_, log| {
        assert!(log.contains("provider strict on nic1\n") && log.contains("uses ofi (strict)"), "{log}");
        assert!(!log.contains("RDMA devices"), "{log}");
    });
}

/// Gives nic0 and nic1 places beside four GPUs, of which the second and the third are near nic0.
fn pretend_gpus() {
    const MAKE_DEVICES: &str = "mount -t tmpfs none /sys/bus/pci/devices && cd /sys/bus/pci/devices
        for place in 1/0000:10:00.0 0/0000:20:00.0 0/0000:30:00.0 1/0000:40:00.0; do
            mkdir -p switch$place && ln -s switch$place .
            echo 0x030200 > switch$place/class && echo 0x10de > switch$place/vendor
        done
        for nic in 0 1; do
            mkdir switch$nic/nic && rm -r /sys/class/infiniband/nic$nic/device
            ln -s $PWD/switch$nic/nic /sys/class/infiniband/nic$nic/device
        done
        if [ -d /proc/driver/nvidia ]; then mount -t tmpfs none /proc/driver/nvidia; fi";
    pretend_rdma_devices();
    run(Command::new("sh").args(["-ec", MAKE_DEVICES])).success();
}

#[test]
#[ignore = "needs libfabric"]
fn each_rank_takes_the_nic_nearest_its_gpu() {
    Libfabric::run(&[Libfabric::Strict], &[("CCL_LOG_LEVEL", "info")], || {
        if rank().is_some() {
            if std::env::var_os("TEST_CHOOSES_GPU").is_some() {
                ccl_transport::ofi::set_gpu_finder(|| Some("0000:30:00.0".into()));
            }
            return ccl::init().unwrap().close().unwrap();
        }
        pretend_gpus();
        for (variable, nics) in [
            (("CUDA_VISIBLE_DEVICES", ""), ["nic1", "nic0"]),
            (("CUDA_VISIBLE_DEVICES", "3,0"), ["nic1", "nic1"]),
            (("TEST_CHOOSES_GPU", "1"), ["nic0", "nic0"]),
        ] {
            let ends = succeed(start_ranks(2, |_, command| _ = command.envs([variable])));
            for (end, nic) in ends.iter().zip(nics) {
                assert!(end.stderr.contains(&format!("provider strict on {nic}\n")), "{variable:?}: {end}");
            }
        }
    });
}

/// How often this thread has given up its core.
fn sleeps() -> usize {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
        .unwrap()
}

#[test]
#[ignore = "needs libfabric"]
fn a_waiter_sleeps_on_its_completion_queues() {
    use Libfabric::*;
    Libfabric::run(&[DebianTcp, CondaTcp, IntelTcp, StrictStriped], &[], || {
        in_ranks(2, &[], |rank| {
            let comm = ccl::init().unwrap();
            (0..2).for_each(|_| check(&comm, Collective::Allreduce, 300_007, 0, false));
            std::thread::sleep(Duration::from_secs(rank as u64));
            let (before, began) = (sleeps(), Instant::now());
            comm.barrier().unwrap();
            // Naps last 4 ms at most, and a sleep 50 ms.
            let (sleeps, allowed) = (sleeps() - before, 40 + began.elapsed().as_millis() as usize / 25);
            assert!(sleeps < allowed, "{sleeps} sleeps");
            let is_strict = std::env::var_os("CCL_MNIC").is_some();
            assert!(
                rank == 1 || !is_strict || StrictCounts::take().sleeps > 0,
                "fi_trywait allowed no sleep"
            );
        })
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_provider_without_a_wait_object_is_polled() {
    Libfabric::run(&[Libfabric::Strict], &[("STRICT_NO_WAIT_OBJECT", "1")], || {
        in_ranks(2, &[], |rank| {
            let comm = ccl::init().unwrap();
            std::thread::sleep(Duration::from_millis(100 * rank as u64));
            check(&comm, Collective::Allreduce, 1000, 0, false);
        })
    });
}

#[test]
#[ignore = "needs libfabric"]
fn tcp_beside_an_rdma_device_warns_once_a_host() {
    logs_on_a_fabric(Libfabric::DebianTcp, |rank, log| {
        assert!(log.contains("uses tcp") && log.contains("the best provider of libfabric"), "{log}");
        assert_eq!(log.contains("warning: this host has RDMA devices (nic0, nic1)"), rank == 0, "{log}");
    });
}

#[test]
fn a_missing_libfabric_is_an_error_and_no_fallback() {
    let variables =
        [("CCL_ATL_TRANSPORT", "ofi"), ("CCL_ATL_SHM", "0"), ("CCL_OFI_LIBRARY_PATH", "/nowhere.so")];
    in_ranks(2, &variables, |_| assert!(ccl::init().unwrap_err().to_string().contains("Debian: libfabric1")));
}
