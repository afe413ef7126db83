//! One rank's process, with everything that it starts.

use rustix::{
    fs::{Mode, OFlags},
    process::{self, Pid, Resource, Rlimit, Signal},
    thread::{CpuSet, sched_setaffinity},
};
use std::{
    fmt,
    io::{self, PipeReader, PipeWriter},
    os::{
        fd::AsRawFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Child, Command, ExitStatus},
};

/// From Linux's `fcntl.h` and `sched.h`.
const F_SETSIG: libc::c_int = 10;
const PF_EXITING_OR_SIGNALED: u64 = 0x404;

/// Dropping it kills the rank's process group.
pub struct Rank {
    number: usize,
    /// `None` once it is reaped.
    child: Option<Child>,
    lifeline: Option<(PipeReader, PipeWriter)>,
    was_dying: bool,
}

/// How a rank ended. It prints as a phrase: "exited with code 3".
#[derive(Clone, Copy)]
pub struct End {
    pub rank: usize,
    pub pid: u32,
    /// Whether it was already on its way out when the job's first failure was seen.
    pub was_dying: bool,
    status: ExitStatus,
}

impl Rank {
    pub fn start(
        number: usize,
        mut command: Command,
        cpus: Option<&CpuSet>,
        signal_mask: libc::sigset_t,
        files: Rlimit,
    ) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let (ends, cpus, parent) =
            ([reader.as_raw_fd(), writer.as_raw_fd()], cpus.copied(), process::getpid());
        let prepare = move || {
            // Only the launcher keeps this pipe. When either end closes, however the launcher ends, the kernel
            // signals the other end's owner: so it kills the whole group, and not just a wrapper script.
            let group = -process::getpid().as_raw_pid();
            for end in ends {
                for (request, value) in
                    [(libc::F_SETOWN, group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
                {
                    // SAFETY: each of these requests takes a number.
                    unsafe { libc::fcntl(end, request, value) };
                }
            }
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            // A background group is stopped when it reads its controlling terminal, but not any other.
            if let Ok(terminal) = rustix::fs::open(c"/dev/tty", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            {
                // SAFETY: this request takes no argument.
                unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
            }
            cpus.map(|cpus| sched_setaffinity(None, &cpus)).transpose()?;
            // SAFETY: it is a valid mask.
            unsafe { libc::sigprocmask(libc::SIG_SETMASK, &signal_mask, std::ptr::null_mut()) };
            Ok(process::setrlimit(Resource::Nofile, files)?)
        };
        // SAFETY: the closure only makes system calls, on data prepared before the fork.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }.spawn()?;
        Ok(Self { number, child: Some(child), lifeline: Some((reader, writer)), was_dying: false })
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.as_ref().map(Pid::from_child) {
            let _ = process::kill_process_group(pid, signal).or_else(|_| process::kill_process(pid, signal));
        }
    }

    pub fn kill_group(&mut self) {
        self.lifeline = None;
    }

    pub fn reap(&mut self) -> Option<End> {
        let status = self.child.as_mut()?.try_wait().ok()??;
        Some(End { rank: self.number, pid: self.child.take()?.id(), was_dying: self.was_dying, status })
    }

    pub fn note_if_dying(&mut self) {
        let Some(child) = &self.child else { return };
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap_or_default();
        // The fields after the name, as proc(5) numbers them.
        let field =
            |number: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
        let [flags, pending] = [9, 31].map(|number| field(number).unwrap_or(0));
        self.was_dying = flags & PF_EXITING_OR_SIGNALED != 0 || pending & (1 << (libc::SIGKILL - 1)) != 0;
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.kill_group();
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl End {
    /// As a shell would report it.
    pub fn code(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }

    /// Whether it was killed or crashed. Exiting and aborting are also how ranks answer another's death.
    pub fn is_sudden(&self) -> bool {
        self.status.signal().is_some_and(|signal| signal != libc::SIGABRT)
    }
}

impl fmt::Display for End {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.status.code() {
            Some(code) => write!(out, "exited with code {code}"),
            None => write!(out, "was killed by {}", self.status.to_string().replacen(':', "", 1)),
        }
    }
}
