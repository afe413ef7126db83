//! Whole jobs over each MPI, alone and beside a program that uses it too.

use crate::{check_every_call, collective_check::check, faults};
use ccl::{Communicator, ErrorKind, Op, Options, raw::Collective};
use libloading::os::unix::Library;
use rustix::process::{Signal, getpid, kill_process};
use std::time::Duration;
use test_support::{Mpi, in_loopback_namespace, in_ranks, loopback_only, run, this_test};

/// mpi_program.c, linked to the MPI that launched this process.
struct Program(Library);

impl Program {
    fn load(visibility: i32) -> Self {
        // SAFETY: it has no constructor, and is never unloaded.
        Self(
            unsafe {
                Library::open(
                    Some(Mpi::current().unwrap().program()),
                    libc::RTLD_NOW | libc::RTLD_NODELETE | visibility,
                )
            }
            .unwrap(),
        )
    }

    fn call(&self, name: &str, argument: i32) -> i32 {
        // SAFETY: all its functions have this type.
        unsafe {
            self.0.get::<extern "C" fn(i32) -> i32>(format!("program_{name}").as_bytes()).unwrap()(argument)
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn every_call_is_right_and_we_start_and_end_mpi() {
    Mpi::run(3, || {
        let comm = ccl::init().unwrap();
        check_every_call(&comm);
        assert_eq!(Program::load(libc::RTLD_LOCAL).call("sum", 5), 15);
        // Never received, which MPI_Finalize must not mind.
        comm.send(&[1u8; 100], (comm.rank() + 1) % 3, 9).unwrap();
    });
}

#[test]
#[ignore = "needs MPI"]
fn a_fault_is_an_error_that_harms_no_other_communicator() {
    Mpi::run(2, || faults::check_all(&ccl::init().unwrap()));
}

#[test]
#[ignore = "needs MPI"]
fn some_ranks_wrap_a_communicator_beside_the_programs_own_calls() {
    Mpi::run(3, || {
        // As Python loads mpi4py.
        let program = Program::load(libc::RTLD_LOCAL);
        let rank = program.call("start", 1);
        for (left_out, network) in [(0, "mpi"), (2, "mpi"), (1, "tcp")] {
            let handle = program.call("without", left_out);
            // SAFETY: the handle is a new communicator's, or null.
            let wrapped = unsafe {
                match network {
                    "mpi" => Communicator::from_mpi(handle),
                    _ => Options::new().set("CCL_ATL_TRANSPORT", network).join_mpi(handle),
                }
            };
            if rank == left_out {
                assert_eq!(wrapped.unwrap_err().kind(), ErrorKind::InvalidArgument);
                continue;
            }
            let (comm, mut ranks) = (wrapped.unwrap(), [0; 2]);
            comm.allgather_into(&[rank], &mut ranks).unwrap();
            assert!(ranks.into_iter().eq((0..3).rev().filter(|&rank| rank != left_out)));
            check(&comm, Collective::Allreduce, 300_007, 0, false);
        }
        let world = ccl::init().unwrap();
        let request = world.start_allreduce(vec![1u32; 300_007], Op::Sum);
        assert_eq!(program.call("sum", 2), 6);
        assert!(request.wait().unwrap().iter().all(|&sum| sum == 3));
        world.barrier().unwrap();

        assert_eq!(program.call("finish", 41), 41);
        let error = world.barrier().unwrap_err();
        assert!(error.to_string().contains("MPI_Finalize") || error.kind() == ErrorKind::RankLost, "{error}");
    });
}

#[test]
#[ignore = "needs MPI"]
fn below_thread_multiple_no_thread_of_ours_calls_mpi() {
    Mpi::run(2, || {
        let program = Program::load(libc::RTLD_GLOBAL);
        program.call("start", 0);
        let comm = ccl::init().unwrap();
        let request = comm.start_allreduce(vec![1u32; 300_007], Op::Sum);
        std::thread::sleep(Duration::from_millis(300));
        while !request.test().unwrap() {
            std::thread::yield_now();
        }
        assert!(request.wait().unwrap().iter().all(|&sum| sum == 2));
        std::thread::sleep(Duration::from_millis(100 * comm.rank() as u64));
        let (sums, _) = test_support::block_on(comm.start_allreduce(vec![1u32; 300_007], Op::Sum));
        assert!(sums.unwrap().iter().all(|&sum| sum == 2));
        check_every_call(&comm);
        comm.close().unwrap();
        assert!(program.call("calls", 1) > 0);
        assert_eq!(program.call("calls", 0), 0);
        assert_eq!(program.call("finish", 41), 41);
    });
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_exits_early_or_is_killed_ends_the_job() {
    if Mpi::current().is_some() {
        let comm = ccl::init().unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            match std::env::var("STATUS").unwrap().parse() {
                Ok(status) => std::process::exit(status),
                Err(_) => kill_process(getpid(), Signal::KILL).unwrap(),
            }
        }
        eprintln!("{}", comm.barrier().unwrap_err());
        std::process::exit(1);
    }
    for mpi in Mpi::ALL {
        for status in ["3", "killed"] {
            run(loopback_only(&mut mpi.launch(2, this_test().env("STATUS", status)))).failure(&[]);
        }
        run(loopback_only(&mut mpi.launch(2, this_test().env("STATUS", "0")))).failure(&["rank 1"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn ranks_that_no_mpirun_started_are_refused() {
    let variables =
        [("CCL_ATL_TRANSPORT", "mpi"), ("CCL_ATL_SHM", "0"), ("CCL_MPI_LIBRARY_PATH", "libmpich.so.12")];
    in_loopback_namespace(|| {
        in_ranks(2, &variables, |_| {
            assert!(ccl::init().unwrap_err().to_string().contains("not in one MPI_COMM_WORLD"))
        });
    });
}

#[test]
#[ignore = "needs MPI"]
fn an_mpi_that_starts_as_a_singleton_is_refused() {
    if std::env::var_os("PMIX_RANK").is_some() {
        let error = ccl::init().unwrap_err().to_string();
        return assert!(error.contains("started 2 ranks") && error.contains("sees one"), "{error}");
    }
    for rank in ["0", "1"] {
        let mut test = this_test();
        test.env("PMIX_RANK", rank).env("SLURM_STEP_NUM_TASKS", "2");
        run(loopback_only(
            test.env("CCL_ATL_TRANSPORT", "mpi").env("CCL_MPI_LIBRARY_PATH", "libmpich.so.12"),
        ))
        .success();
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_running_mpi_of_any_name_joins_ranks_that_no_variable_shows() {
    if let Some(path) = std::env::var_os("TEST_RENAMED_MPI") {
        // SAFETY: these are the standard's signatures, and no other thread of the test reads the environment.
        unsafe {
            let mpi =
                Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE).unwrap();
            assert_eq!(mpi.get::<extern "C" fn(usize, usize) -> i32>(b"MPI_Init").unwrap()(0, 0), 0);
            std::env::vars()
                .filter(|(name, _)| name.starts_with("PMI_"))
                .for_each(|(name, _)| std::env::remove_var(name));
            let (comm, mut sum) = (ccl::init().unwrap(), [1u32]);
            comm.allreduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [2]);
            comm.close().unwrap();
            return assert_eq!(mpi.get::<extern "C" fn() -> i32>(b"MPI_Finalize").unwrap()(), 0);
        }
    }
    // The loader also knows a library by the name inside it.
    let (known, novel) = (b"libmpich.so.12", b"libmpi_x.so.12");
    let mut bytes =
        std::fs::read(format!("/usr/lib/{}-linux-gnu/libmpich.so.12", std::env::consts::ARCH)).unwrap();
    let at = bytes.windows(known.len()).position(|window| window == known).unwrap();
    bytes[at..][..novel.len()].copy_from_slice(novel);
    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&copy, bytes).unwrap();
    let mut launcher = Mpi::DebianMpich.launch(2, this_test().env("TEST_RENAMED_MPI", copy.path()));
    run(loopback_only(&mut launcher)).success();
}

#[test]
#[ignore = "needs MPI"]
fn the_plugin_is_found_from_the_programs_folder_or_asked_for() {
    if Mpi::current().is_some() {
        return ccl::init().unwrap().close().unwrap();
    }
    let (prefix, built) = (tempfile::tempdir().unwrap(), std::env::current_exe().unwrap());
    ["bin", "lib"].iter().for_each(|folder| std::fs::create_dir(prefix.path().join(folder)).unwrap());
    std::fs::copy(&built, prefix.path().join("bin/program")).unwrap();
    let mut program = std::process::Command::new(prefix.path().join("bin/program"));
    program.args(this_test().get_args());
    let launch =
        || run(loopback_only(&mut Mpi::DebianMpich.launch(2, &program)).env_remove("LD_LIBRARY_PATH"));
    launch().failure(&["libccl_mpi_mpich.so", "cargo xtask mpi-plugins"]);
    let plugin = "libccl_mpi_mpich.so";
    std::fs::copy(built.with_file_name("..").join(plugin), prefix.path().join("lib").join(plugin)).unwrap();
    launch().success();
}

#[test]
fn a_missing_mpi_is_an_error_and_no_fallback() {
    let variables =
        [("CCL_ATL_TRANSPORT", "mpi"), ("CCL_ATL_SHM", "0"), ("CCL_MPI_LIBRARY_PATH", "/nowhere.so")];
    in_ranks(2, &variables, |_| {
        assert!(ccl::init().unwrap_err().to_string().contains("openmpi-bin or mpich"))
    });
    // SAFETY: without an MPI the handle is not looked at.
    assert_eq!(unsafe { Communicator::from_mpi(0) }.unwrap_err().kind(), ErrorKind::InvalidUsage);
}
