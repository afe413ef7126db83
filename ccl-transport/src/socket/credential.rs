//! What the two ends of a connection have to prove.

use super::{JobKey, key_file::KeyFile};
use ccl_core::Settings;
use rustix::net::{AddressFamily, getsockname};
use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

#[derive(Clone)]
pub enum Credential {
    Key(JobKey),
    /// `CCL_JOB_KEY=none`: a value that keeps out strays, but nobody who means to get in.
    Public(JobKey),
    /// Being this user: by uid over a Unix socket, and by the key file, if there is one, over TCP.
    User {
        job: JobKey,
        key_file: Option<Arc<KeyFile>>,
    },
}

impl From<JobKey> for Credential {
    fn from(key: JobKey) -> Self {
        Self::Key(key)
    }
}

impl Credential {
    /// For a job whose only mark, `job`, is known to strangers too.
    pub fn for_public(job: JobKey, settings: &Settings) -> Self {
        match &settings.job_key {
            Some(text) if text.eq_ignore_ascii_case("none") => Self::Public(job),
            Some(text) => Self::Key(JobKey::from_text(text).derive(&job.0)),
            None => {
                let key_file = KeyFile::new(settings.environment.get("HOME"));
                Self::User { job, key_file: Some(Arc::new(key_file)) }
            }
        }
    }

    /// For a job whose launcher or store has passed on a random key. `CCL_JOB_KEY` adds to it.
    pub fn for_random(key: JobKey, settings: &Settings) -> Self {
        match Self::for_public(key.clone(), settings) {
            Self::Public(_) | Self::User { .. } => Self::Key(key),
            combined => combined,
        }
    }

    /// The same, but it fails over TCP where it would need the key file.
    pub fn without_key_file(&self) -> Self {
        match self {
            Self::User { job, .. } => Self::User { job: job.clone(), key_file: None },
            other => other.clone(),
        }
    }

    /// The key that is proved on `socket`. An error is of the kind `PermissionDenied`.
    pub fn key_for(&self, socket: impl AsFd) -> io::Result<JobKey> {
        let (job, key_file) = match self {
            Self::Key(key) | Self::Public(key) => return Ok(key.clone()),
            Self::User { job, key_file } => (job, key_file),
        };
        let is_local = getsockname(&socket).is_ok_and(|own| own.address_family() == AddressFamily::UNIX);
        let key = match key_file {
            _ if is_local && is_same_user(&socket) => Ok(job.clone()),
            _ if is_local => Err("the other end belongs to another user".into()),
            Some(file) => file.key().map(|key| key.derive(&job.0)),
            None => Err("ranks of one host prove their uid over a Unix socket".into()),
        };
        key.map_err(|cause| io::Error::new(ErrorKind::PermissionDenied, cause))
    }
}

/// Whether the other end of a Unix socket has this process's uid.
pub fn is_same_user(socket: impl AsFd) -> bool {
    // rustix's wrapper assumes a pid, but that of a peer in another PID namespace is 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let number = socket.as_fd().as_raw_fd();
    // SAFETY: the buffer and its length are ours.
    let result = unsafe {
        libc::getsockopt(number, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    result == 0 && peer.uid == rustix::process::geteuid().as_raw()
}
