//! The signals that `ccl run` acts on, read from a descriptor.

use rustix::process::Signal;
use std::{
    io,
    mem::zeroed,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

const CAUGHT: [Signal; 10] = [
    Signal::CHILD,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
    Signal::CONT,
    Signal::WINCH,
];

pub struct Signals {
    descriptor: OwnedFd,
    former_mask: libc::sigset_t,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // SAFETY: the sets are plain data that these calls fill, and the new descriptor is owned at once.
        unsafe {
            // If it were inherited as ignored, the kernel would throw exit codes away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            let (mut caught, mut former_mask) = (zeroed(), zeroed());
            libc::sigemptyset(&mut caught);
            for signal in CAUGHT {
                libc::sigaddset(&mut caught, signal.as_raw());
            }
            let descriptor = libc::signalfd(-1, &caught, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
            if descriptor < 0 {
                return Err(io::Error::last_os_error());
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &caught, &mut former_mask);
            Ok(Self { descriptor: OwnedFd::from_raw_fd(descriptor), former_mask })
        }
    }

    pub fn former_mask(&self) -> libc::sigset_t {
        self.former_mask
    }

    /// A signal that has come, and the pid of the process that caused it.
    pub fn next(&self) -> Option<(Signal, u32)> {
        // SAFETY: the record is plain data, and the kernel writes no more than its size.
        let record = unsafe {
            let mut record: libc::signalfd_siginfo = zeroed();
            (libc::read(self.descriptor.as_raw_fd(), (&raw mut record).cast(), size_of_val(&record)) > 0)
                .then_some(record)
        }?;
        Some((Signal::from_named_raw(record.ssi_signo as i32)?, record.ssi_pid))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // These were meant for ranks that have ended.
        while self.next().is_some() {}
        // SAFETY: it is the mask that `catch` was given.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.former_mask, ptr::null_mut()) };
    }
}
