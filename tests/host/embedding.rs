//! The library inside someone else's process, and in a bare container.

use crate::collective_check::{COLLECTIVES, check};
use ccl::{Communicator, ErrorKind, Op, raw::Collective::Allreduce};
use std::ptr::null_mut;
use std::time::Duration;
use test_support::{in_ranks, rank, start_ranks};

/// Every collective, with a rank late enough for the others to sleep.
fn healthy_job() -> Communicator {
    let world = ccl::init().unwrap();
    let comm = world.duplicate().unwrap();
    for (turn, collective) in COLLECTIVES.into_iter().enumerate() {
        std::thread::sleep(Duration::from_millis(if turn % comm.size() == comm.rank() { 30 } else { 0 }));
        check(&comm, collective, 100_000, 0, false);
    }
    assert!(comm.start_allreduce(vec![1u8; 1 << 20], Op::Max).wait().unwrap() == vec![1; 1 << 20]);
    world
}

#[test]
fn a_timer_signal_every_millisecond() {
    extern "C" fn ignore(_: libc::c_int) {}
    in_ranks(3, &[], |_| {
        // SAFETY: the handler does nothing, and all structures are valid when zeroed. Without SA_RESTART, and
        // aimed at this thread, every tick interrupts whatever the library is doing.
        unsafe {
            let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGALRM, &action, null_mut()), 0);
            let (mut event, mut timer): (libc::sigevent, _) = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
            event.sigev_notify_thread_id = libc::gettid();
            assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
            let tick = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
            assert_eq!(
                libc::timer_settime(
                    timer,
                    0,
                    &libc::itimerspec { it_interval: tick, it_value: tick },
                    null_mut()
                ),
                0
            );
        }
        healthy_job().close().unwrap();
    });
}

#[test]
fn the_environment_is_read_once_and_never_written() {
    in_ranks(2, &[], |_| {
        let before: Vec<_> = std::env::vars_os().collect();
        let first = healthy_job();
        assert_eq!(std::env::vars_os().collect::<Vec<_>>(), before);
        for name in ["CCL_ALLREDUCE", "CCL_TIMEOUT", "RANK"] {
            // SAFETY: no other thread reads the environment, which is what this test shows.
            unsafe { std::env::set_var(name, "nonsense") };
        }
        healthy_job().close().and(first.close()).unwrap();
    });
}

#[test]
fn a_healthy_job_prints_nothing_and_pins_nothing() {
    if rank().is_some() {
        let affinity = || rustix::thread::sched_getaffinity(None).unwrap();
        let before = affinity();
        healthy_job().close().unwrap();
        return assert!(affinity() == before);
    }
    for rank in start_ranks(2, |_, _| ()) {
        assert_eq!(rank.finish().success().stderr, "");
    }
}

#[test]
fn a_forked_child_harms_nobody_and_can_make_its_own() {
    in_ranks(2, &[], |rank| {
        let comm = ccl::init().unwrap();
        let side = comm.duplicate().unwrap();
        // Rank 1 joins this call only after rank 0 has forked in the middle of it.
        let start = || comm.start_allreduce(vec![1u32; 1 << 20], Op::Sum);
        let running = (rank == 0).then(start);
        // SAFETY: the child uses only the allocator and this library, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::InvalidUsage);
                assert!(
                    comm.duplicate().is_err() && comm.shrink().is_err() && comm.send(&[0], 0, 0).is_err()
                );
                assert!(running.is_none_or(|request| request.wait().is_err()));
                comm.abort();
                drop((comm, side));
                let sums = crate::ranks(crate::options(), 2, |own| {
                    own.start_allreduce(vec![1u8; 1 << 20], Op::Sum).wait()
                });
                assert_eq!(sums[0][5], 2);
            }));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(passed.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is ours.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        side.barrier().unwrap();
        assert!(running.unwrap_or_else(start).wait().unwrap() == vec![2; 1 << 20]);
        comm.close().unwrap();
    });
}

/// Runs the command with /dev/shm and /tmp of 1 MB, only loopback and no variables, and lists what is left there.
const BARE_CONTAINER: &str = "ip link set lo up; exec 3<\"$2\" 4<\"$1\"; shift 2
    mount -t tmpfs -o size=1m none /dev/shm; mount -t tmpfs -o size=1m none /tmp
    env -i TEST_RANK=0 /proc/self/fd/4 run -n 3 /proc/self/fd/3 \"$@\"; find /dev/shm /tmp -mindepth 1 >&2";

#[test]
fn a_bare_container_will_do() {
    if rank().is_some() {
        test_support::forbid(&[
            libc::SYS_pidfd_open,
            libc::SYS_pidfd_getfd,
            libc::SYS_process_vm_readv,
            libc::SYS_ptrace,
        ]);
        let comm = healthy_job();
        assert_eq!(comm.size(), 3);
        return check(&comm, Allreduce, 4 << 20, 0, true);
    }
    let (test, mut command) = (test_support::this_test(), std::process::Command::new("unshare"));
    command.args([
        "--map-root-user",
        "--mount",
        "--net",
        "sh",
        "-ec",
        BARE_CONTAINER,
        "sh",
        env!("CARGO_BIN_EXE_ccl"),
    ]);
    let finished = test_support::run(command.arg(test.get_program()).args(test.get_args())).success();
    assert_eq!((finished.stdout.matches("1 passed").count(), finished.stderr.as_str()), (3, ""));
}
