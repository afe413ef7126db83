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
pub struct Credential {
    proof: Proof,
    /// Whether connections over TCP go on to be encrypted.
    pub encrypts: bool,
}

#[derive(Clone)]
enum Proof {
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
        Self { proof: Proof::Key(key), encrypts: false }
    }
}

impl Credential {
    /// For a key that only the job's processes have.
    pub fn for_key(key: JobKey, settings: &Settings) -> Self {
        Self { proof: Proof::Key(key), encrypts: settings.encrypt }
    }

    /// For a job whose only mark, `job`, is known to strangers too.
    pub fn for_public(job: JobKey, settings: &Settings) -> Self {
        let proof = match &settings.job_key {
            Some(text) if text.eq_ignore_ascii_case("none") => Proof::Public(job),
            Some(text) => Proof::Key(JobKey::from_text(text).derive(&job.0)),
            None => {
                let key_file = KeyFile::new(settings.environment.get("HOME"));
                Proof::User { job, key_file: Some(Arc::new(key_file)) }
            }
        };
        Self { proof, encrypts: settings.encrypt }
    }

    /// For a job whose launcher or store has passed on a random key. `CCL_JOB_KEY` adds to it.
    pub fn for_random(key: JobKey, settings: &Settings) -> Self {
        let combined = Self::for_public(key.clone(), settings);
        if matches!(combined.proof, Proof::Key(_)) { combined } else { Self::for_key(key, settings) }
    }

    /// The same, but it fails over TCP where it would need the key file.
    pub fn without_key_file(&self) -> Self {
        let mut copy = self.clone();
        if let Proof::User { key_file, .. } = &mut copy.proof {
            *key_file = None;
        }
        copy
    }

    pub fn is_public(&self) -> bool {
        matches!(self.proof, Proof::Public(_))
    }

    pub fn is_user(&self) -> bool {
        matches!(self.proof, Proof::User { .. })
    }

    /// Whether a connection on `socket` is to be encrypted. A Unix socket never leaves the kernel.
    pub(super) fn encrypts_on(&self, socket: impl AsFd) -> bool {
        self.encrypts && !is_local(socket)
    }

    /// The key that is proved on `socket`. An error is of the kind `PermissionDenied`.
    pub fn key_for(&self, socket: impl AsFd) -> io::Result<JobKey> {
        let (job, key_file) = match &self.proof {
            Proof::Key(key) | Proof::Public(key) => return Ok(key.clone()),
            Proof::User { job, key_file } => (job, key_file),
        };
        let is_local = is_local(&socket);
        let key = match key_file {
            _ if is_local && is_same_user(&socket) => Ok(job.clone()),
            _ if is_local => Err("the other end belongs to another user".into()),
            Some(file) => file.key().map(|key| key.derive(&job.0)),
            None => Err("ranks of one host prove their uid over a Unix socket".into()),
        };
        key.map_err(|cause| io::Error::new(ErrorKind::PermissionDenied, cause))
    }
}

pub fn is_local(socket: impl AsFd) -> bool {
    getsockname(socket).is_ok_and(|own| own.address_family() == AddressFamily::UNIX)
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
