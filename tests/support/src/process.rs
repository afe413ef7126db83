//! A child in a process group of its own, which ends with its handle.

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};
use std::{
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

/// Far more than a healthy test needs on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(300);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Runs a command to its end, within [`DEADLINE`].
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).finish()
}

/// A running command. Dropping it kills its whole process group, and so does its end.
///
/// The command itself is also killed when the thread that started it ends.
pub struct Process {
    child: Child,
    description: String,
    /// Standard output and error. Files, unlike pipes, never fill and never wait for a grandchild.
    captured: Option<[File; 2]>,
    status: Option<ExitStatus>,
}

impl Process {
    /// Starts a command and captures what it prints.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::start_captured(command).unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"))
    }

    /// [`Self::spawn`], for callers that are not tests.
    pub fn start_captured(command: &mut Command) -> io::Result<Self> {
        let files = [append_only_file()?, append_only_file()?];
        let mut process = Self::start(command.stdout(files[0].try_clone()?).stderr(files[1].try_clone()?))?;
        process.captured = Some(files);
        Ok(process)
    }

    /// Starts a command without capturing anything.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let die_with_parent = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(die_with_parent) };
        let child = command.stdin(Stdio::null()).process_group(0).spawn()?;
        Ok(Self { child, description: format!("{command:?}"), captured: None, status: None })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal (`libc::SIGKILL`, ...) to the command alone.
    pub fn signal(&self, signal: i32) {
        let signal = Signal::from_named_raw(signal).expect("not a signal");
        if self.status.is_none() {
            kill_process(Pid::from_child(&self.child), signal).expect("cannot send a signal");
        }
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.printed(0)
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.printed(1)
    }

    /// Waits until the command has printed `text`, to either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        let deadline = Instant::now() + DEADLINE;
        loop {
            let over = self.wait(POLL_INTERVAL).is_some() || Instant::now() > deadline;
            if self.stdout().contains(text) || self.stderr().contains(text) {
                return;
            }
            assert!(!over, "{} never printed {text:?}\n{}{}", self.description, self.stdout(), self.stderr());
        }
    }

    /// The exit status, if the command ends within `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        // Left unreaped, the child keeps its group's id from being given to a stranger.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while self.status.is_none() {
            if matches!(waitid(WaitId::Pid(Pid::from_child(&self.child)), options), Ok(Some(_))) {
                self.kill();
            } else if Instant::now() >= deadline {
                break;
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        self.status
    }

    /// Waits for the end, within [`DEADLINE`].
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(DEADLINE)
    }

    #[track_caller]
    pub(crate) fn finish_within(mut self, timeout: Duration) -> Finished {
        let status = self.wait(timeout);
        let (stdout, stderr) = (self.stdout(), self.stderr());
        let Some(status) = status else {
            panic!("{} still runs after {timeout:?}\n{stdout}{stderr}", self.description)
        };
        Finished { status, stdout, stderr, description: std::mem::take(&mut self.description) }
    }

    /// Kills the whole process group, and reaps the command.
    pub fn kill(&mut self) {
        if self.status.is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.kill();
            self.status = self.child.wait().ok();
        }
    }

    fn printed(&self, stream: usize) -> String {
        let Some(files) = &self.captured else { return String::new() };
        let mut bytes = vec![0; files[stream].metadata().expect("cannot read the output").len() as usize];
        files[stream].read_exact_at(&mut bytes, 0).expect("cannot read the output");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn append_only_file() -> io::Result<File> {
    let file = tempfile::tempfile()?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
    Ok(file)
}

/// How a command ended, and what it printed.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    description: String,
}

impl Finished {
    /// Asserts that the command succeeded.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// Asserts that the command failed, and that its standard error has each of `parts`.
    #[track_caller]
    pub fn failure(self, parts: &[&str]) -> Self {
        assert!(!self.status.success(), "expected a failure: {self}");
        for part in parts {
            assert!(self.stderr.contains(part), "expected {part:?}: {self}");
        }
        self
    }
}

impl std::fmt::Display for Finished {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} ended with {}\n{}{}", self.description, self.status, self.stdout, self.stderr)
    }
}
