//! The real `mpirun`, `mpiexec` and `torchrun`.

use crate::{as_ranks, assert_joined, is_rank, join, serve_as_rank};
use std::{ffi::c_void, path::PathBuf, process::Command, ptr};
use test_support::{component, loopback_only, run};

/// An MPI's launcher, for three ranks, and its library.
pub fn mpis() -> [(Command, PathBuf); 5] {
    let [open_mpi, mpich, intel] = ["openmpi5", "mpich5", "oneccl"].map(component);
    let oversubscribe = &["--oversubscribe", "--allow-run-as-root"][..];
    [
        ("mpirun.openmpi".into(), oversubscribe, "libmpi.so.40".into()),
        (open_mpi.join("bin/mpirun"), oversubscribe, open_mpi.join("lib/libmpi.so.40")),
        ("mpiexec.mpich".into(), &[], "libmpich.so.12".into()),
        (mpich.join("bin/mpiexec"), &[], mpich.join("lib/libmpi.so.12")),
        (intel.join("bin/mpiexec.hydra"), &[], intel.join("lib/libmpi.so.12")),
    ]
    .map(|(launcher, options, library): (PathBuf, _, PathBuf)| {
        let mut command = Command::new(launcher);
        if library.starts_with(&intel) {
            command
                .env("I_MPI_ROOT", &intel)
                .env("I_MPI_FABRICS", "shm")
                .env("FI_PROVIDER_PATH", intel.join("lib"))
                .env("LD_LIBRARY_PATH", intel.join("lib"));
        }
        command.args(options).args(["-n", "3"]);
        (command, library)
    })
}

pub fn torchrun() -> Command {
    Command::new(component("pytorch-newest").join("bin/torchrun"))
}

/// In a rank, joins before and after `MPI_Init` of the library `TEST_LIBMPI`, and exits.
pub fn serve_as_mpi_program() {
    if is_rank() {
        let path = std::ffi::CString::new(std::env::var("TEST_LIBMPI").unwrap()).unwrap();
        // SAFETY: these are the two functions' signatures in every MPI, and each is called once.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            assert!(!library.is_null(), "{path:?}");
            let [init, finalize] =
                [c"MPI_Init", c"MPI_Finalize"].map(|name| libc::dlsym(library, name.as_ptr()));
            join();
            type Init = extern "C" fn(*mut c_void, *mut c_void) -> i32;
            assert_eq!(std::mem::transmute::<*mut c_void, Init>(init)(ptr::null_mut(), ptr::null_mut()), 0);
            join();
            assert_eq!(std::mem::transmute::<*mut c_void, extern "C" fn() -> i32>(finalize)(), 0);
        }
        std::process::exit(0);
    }
}

#[test]
#[ignore = "needs the MPIs"]
fn every_mpi_launcher_starts_a_job() {
    serve_as_rank();
    for (mut launcher, _) in mpis() {
        assert_joined(run(as_ranks(loopback_only(&mut launcher))), 3, 2);
    }
}

#[test]
#[ignore = "needs the MPIs"]
fn the_programs_own_mpi_starts_between_two_meetings() {
    serve_as_mpi_program();
    for (mut launcher, library) in mpis() {
        assert_joined(run(as_ranks(loopback_only(&mut launcher).env("TEST_LIBMPI", library))), 3, 2);
    }
}

#[test]
#[ignore = "needs the MPIs"]
fn a_rank_that_never_comes_is_named() {
    serve_as_rank();
    for (mut launcher, _) in mpis().into_iter().skip(1).step_by(2) {
        let script = r#"[ "$PMI_RANK$PMIX_RANK" = 2 ] && exec sleep 15; exec "$@""#;
        run(as_ranks(loopback_only(&mut launcher).args(["sh", "-c", script, "sh"]).env("CCL_TIMEOUT", "5")))
            .failure(&["Timeout", "rank 2 never came"]);
    }
}

#[test]
#[ignore = "needs the MPIs"]
fn a_ranks_child_with_variables_of_its_own_is_a_job_of_its_own() {
    serve_as_rank();
    let script = r#"[ "$PMI_RANK$PMIX_RANK" = 1 ] && RANK=0 WORLD_SIZE=1 "$@"; true"#;
    for (mut launcher, _) in mpis().into_iter().skip(1).step_by(2) {
        assert_joined(run(as_ranks(loopback_only(&mut launcher).args(["sh", "-c", script, "sh"]))), 1, 2);
    }
    // The same variables from outside the launcher say nothing about its ranks.
    let [(mut launcher, _), ..] = mpis();
    launcher.env("RANK", "0").env("WORLD_SIZE", "1").args(["sh", "-c", r#""$@"; true"#, "sh"]);
    assert_joined(run(as_ranks(loopback_only(&mut launcher))), 3, 2);
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_starts_and_restarts_a_job() {
    serve_as_rank();
    // The first attempt fails after its meetings, whose keys stay in the store.
    let script = r#"[ $TORCHELASTIC_RESTART_COUNT = 0 ] && { "$@" > /dev/null; exit 1; }; "$@" && "$@""#;
    for options in ["--standalone", "--master-port=29500"] {
        let mut torchrun = torchrun();
        torchrun.args([
            options,
            "--nproc-per-node=2",
            "--max-restarts=1",
            "--no-python",
            "sh",
            "-c",
            script,
            "sh",
        ]);
        assert_joined(run(loopback_only(as_ranks(&mut torchrun))), 2, 4);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_pytorch_script_runs_under_ccl_run() {
    let script = "import torch, torch.distributed as dist\n\
        dist.init_process_group('gloo')\n\
        value = torch.tensor([dist.get_rank() + 1])\n\
        dist.all_reduce(value)\n\
        print(f'rank {dist.get_rank()} of {dist.get_world_size()} has {value.item()}\\n', end='')\n\
        dist.destroy_process_group()";
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(["run", "-n", "2"]).arg(component("pytorch-newest").join("bin/python")).args(["-c", script]);
    assert_joined(run(loopback_only(command.env("GLOO_SOCKET_IFNAME", "lo"))), 2, 1);
}
