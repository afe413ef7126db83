//! The builds of libfabric and MPI that tests run on. `cargo xtask test ofi mpi` prepares them.

use crate::{
    component,
    namespace::{INSIDE_VARIABLE, is_inside, loopback_only},
    run, this_test,
};
use std::{ffi::CStr, ffi::CString, path::PathBuf, process::Command};

const MPI_VARIABLE: &str = "TEST_MPI";

/// A file that the suite has built.
fn built(name: &str) -> PathBuf {
    std::env::current_exe().expect("cannot find the test").with_file_name("..").join(name)
}

/// Runs copies of the calling test in a namespace with only `lo`, and asserts that so many pass.
#[track_caller]
fn run_copies(command: &mut Command, copies: usize) {
    let end = run(loopback_only(command.env(INSIDE_VARIABLE, "1"))).success();
    assert_eq!(end.stdout.matches("1 passed").count(), copies, "{end}");
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Libfabric {
    DebianTcp,
    DebianShm,
    CondaTcp,
    IntelTcp,
    /// tests/fabrics/strict_libfabric.c
    Strict,
    StrictStriped,
}

impl Libfabric {
    pub const ALL: [Self; 6] =
        [Self::DebianTcp, Self::DebianShm, Self::CondaTcp, Self::IntelTcp, Self::Strict, Self::StrictStriped];

    /// The library's file.
    pub fn path(self) -> PathBuf {
        match self {
            Self::DebianTcp | Self::DebianShm => "libfabric.so.1".into(),
            Self::CondaTcp => component("libfabric2").join("lib/libfabric.so.1"),
            Self::IntelTcp => component("oneccl").join("lib/libfabric.so.1"),
            Self::Strict | Self::StrictStriped => built("libstrict_fabric.so"),
        }
    }

    /// Makes a command use this libfabric between all its ranks.
    pub fn select(self, command: &mut Command) -> &mut Command {
        command.envs([("CCL_ATL_TRANSPORT", "ofi"), ("CCL_ATL_SHM", "0"), ("FI_TCP_IFACE", "lo")]);
        command.env("FI_PROVIDER", if self == Self::DebianShm { "shm" } else { "tcp" });
        match self {
            Self::IntelTcp => {
                let folder = component("oneccl").join("lib");
                command.env("FI_PROVIDER_PATH", &folder).env("LD_LIBRARY_PATH", folder)
            }
            Self::StrictStriped => command.env("CCL_OFI_LIBRARY_PATH", self.path()).env("CCL_MNIC", "global"),
            _ => command.env("CCL_OFI_LIBRARY_PATH", self.path()),
        }
    }

    /// Runs `body` on each of these builds, in a copy of the calling test that has `variables` set.
    #[track_caller]
    pub fn run(builds: &[Self], variables: &[(&str, &str)], body: impl FnOnce()) {
        if is_inside() {
            return body();
        }
        for build in builds {
            run_copies(build.select(&mut this_test()).envs(variables.iter().copied()), 1);
        }
    }
}

/// A function of the strict libfabric, which this process has loaded.
///
/// # Safety
/// `T` is the function's type.
pub unsafe fn strict_function<T: Copy>(name: &CStr) -> T {
    let path = CString::new(Libfabric::Strict.path().into_os_string().into_encoded_bytes()).expect("a path");
    // SAFETY: the library is never unloaded, and the caller gives the type.
    unsafe {
        let function = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!function.is_null(), "the strict libfabric lacks {name:?}");
        std::mem::transmute_copy(&function)
    }
}

/// What the strict libfabric has seen in this process.
#[derive(Debug)]
#[repr(C)]
pub struct StrictCounts {
    /// Of transfers of 64 KiB or more: the most that were open at once, and how many were sent.
    pub open_sends: usize,
    pub open_receives: usize,
    pub large_sends: usize,
    /// Those that were sent before this same process had posted their receives.
    pub unexpected: usize,
    pub longest: usize,
    pub staging_registrations: usize,
    pub transfer_registrations: usize,
    pub device_registrations: usize,
    pub dmabuf_registrations: usize,
    /// Those that stand now.
    pub live_transfer_registrations: usize,
    pub live_device_registrations: usize,
    pub device_bytes_sent: usize,
    pub device_bytes_received: usize,
    /// Those of both that the process sent to itself.
    pub device_bytes_copied: usize,
    pub open_device_receives: usize,
    pub endpoints_closed: usize,
    /// How often `fi_trywait` has allowed a sleep.
    pub sleeps: usize,
}

impl StrictCounts {
    /// The counts since they were last taken. No call is under way meanwhile.
    pub fn take() -> Self {
        // SAFETY: that is its type.
        unsafe { strict_function::<extern "C" fn() -> Self>(c"strict_take_counts")() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    DebianOpenMpi,
    DebianMpich,
    Intel,
}

impl Mpi {
    pub const ALL: [Self; 3] = [Self::DebianOpenMpi, Self::DebianMpich, Self::Intel];

    /// The one whose launcher started this process.
    pub fn current() -> Option<Self> {
        Self::ALL.into_iter().find(|mpi| std::env::var(MPI_VARIABLE) == Ok(format!("{mpi:?}")))
    }

    /// tests/fabrics/mpi_program.c, linked to this MPI.
    pub fn program(self) -> PathBuf {
        built(&format!("libprogram_{self:?}.so"))
    }

    /// A command that has this MPI's launcher start `program` so many times, with MPI between all ranks.
    pub fn launch(self, ranks: usize, program: &Command) -> Command {
        let mut command = Command::new(match self {
            Self::DebianOpenMpi => "mpirun.openmpi".into(),
            Self::DebianMpich => "mpiexec.mpich".into(),
            Self::Intel => component("oneccl").join("bin/mpiexec.hydra"),
        });
        match self {
            Self::DebianOpenMpi => {
                command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"])
            }
            Self::DebianMpich => command.args(["-hosts", "127.0.0.1"]),
            Self::Intel => {
                let prefix = component("oneccl");
                command.env("FI_PROVIDER_PATH", prefix.join("lib")).env("I_MPI_ROOT", prefix);
                command.envs([("I_MPI_FABRICS", "shm"), ("I_MPI_PIN", "0"), ("I_MPI_THREAD_YIELD", "2")])
            }
        };
        command.envs([
            ("CCL_ATL_TRANSPORT", "mpi"),
            ("CCL_ATL_SHM", "0"),
            (MPI_VARIABLE, &format!("{self:?}")),
        ]);
        command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.args(["-n", &ranks.to_string()]).arg(program.get_program()).args(program.get_args());
        command
    }

    /// Runs `body` under each MPI, in so many copies of the calling test.
    #[track_caller]
    pub fn run(ranks: usize, body: impl FnOnce()) {
        if is_inside() {
            return body();
        }
        Self::ALL.iter().for_each(|mpi| run_copies(&mut mpi.launch(ranks, &this_test()), ranks));
    }
}
