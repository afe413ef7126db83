//! Which process this is, which started it, and where our code lies.

use crate::socket::random;
use ccl_core::{Result, fork::PerProcess, membership::Identity};
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, sync::OnceLock};

/// Tells a process from every other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub name: Identity,
    /// Containers can share a host name and a pid.
    pub nonce: u64,
}

impl ProcessId {
    pub fn own() -> Result<Self> {
        static NONCE: PerProcess<OnceLock<Result<u64>>> = PerProcess::new();
        let nonce = NONCE.get().get_or_init(|| random().map(u64::from_le_bytes)).clone()?;
        Ok(Self { name: Identity::own(), nonce })
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(out)
    }
}

/// The pids of this process's parent, of its parent, and so on.
pub fn ancestors() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(std::os::unix::process::parent_id()), |process| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    })
}

/// A variable's value at the time when a process started its program.
pub fn initial_variable(pid: u32, name: &str) -> Option<String> {
    let all = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let all = String::from_utf8_lossy(&all);
    all.split('\0').find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

/// Whether this process and its parent run the same executable.
pub fn runs_parents_program() -> bool {
    let parents = std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
    parents.is_ok_and(|parents| std::env::current_exe().is_ok_and(|own| own == parents))
}

/// The folder of the library or program that holds this code.
pub fn own_folder() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data. After a success its name is a string that lasts while we are loaded.
    let (name, is_program) = unsafe {
        let (mut ours, mut program): (libc::Dl_info, libc::Dl_info) = std::mem::zeroed();
        if libc::dladdr(own_folder as *const _, &mut ours) == 0 || ours.dli_fname.is_null() {
            return None;
        }
        libc::dladdr(libc::getauxval(libc::AT_PHDR) as *const _, &mut program);
        (CStr::from_ptr(ours.dli_fname), ours.dli_fbase == program.dli_fbase)
    };
    // For the program, the loader only knows the word that it was called by.
    let file =
        if is_program { Path::new("/proc/self/exe") } else { OsStr::from_bytes(name.to_bytes()).as_ref() };
    Some(file.canonicalize().ok()?.parent()?.to_owned())
}
