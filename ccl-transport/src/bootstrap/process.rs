//! Which process this is, and what it keeps for all its meetings. A forked child starts afresh.

use super::UniqueId;
use crate::socket::random;
use ccl_core::Result;
use serde::{Deserialize, Serialize};
use std::{
    fmt, ptr,
    sync::{
        Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
    /// Containers can share a host name and a pid.
    pub nonce: u64,
}

impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "host {}, pid {}", self.host, self.pid)
    }
}

pub struct Process {
    pub identity: Identity,
    /// The first unique id made here, whose hub serves all later ones.
    pub first_id: Mutex<Option<UniqueId>>,
}

impl Process {
    /// It takes no lock, which a thread might have held when the parent forked.
    pub fn current() -> Result<&'static Self> {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        let pid = std::process::id();
        loop {
            let known = CURRENT.load(Ordering::Acquire);
            // SAFETY: it is null or was leaked below.
            if let Some(process) = unsafe { known.as_ref() }.filter(|process| process.identity.pid == pid) {
                return Ok(process);
            }
            let identity = Identity { host: host_name(), pid, nonce: u64::from_le_bytes(random()?) };
            let fresh = Box::leak(Box::new(Self { identity, first_id: Mutex::new(None) }));
            let _ = CURRENT.compare_exchange(known, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
