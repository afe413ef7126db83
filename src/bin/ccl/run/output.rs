//! `--label` and `--log-dir`: a thread reads the ranks' output, and passes it on in whole lines.

use super::lines::Console;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, FdFlags};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{process::Command, ptr, thread};

const READ_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe, and a bound for a process that has outlived its rank and keeps writing.
const MAX_DRAINED_BYTES: usize = 1 << 20;
/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
/// After this long a terminal is shown an unfinished line, which may be a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(250);

const STDOUT: usize = 0;
const STDERR: usize = 1;

#[derive(Default, clap::Args)]
pub struct Options {
    /// Begin each line of output with its rank, as in `[3] text`
    #[arg(short, long, aliases = ["tag-output", "prepend-rank"])]
    label: bool,
    /// Also write each rank's output to DIR/rank-N.log
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
}

/// Dropping it waits until all that the ranks have written is passed on.
pub struct Output(Option<ForwarderHandle>);

struct ForwarderHandle {
    messages: mpsc::Sender<Message>,
    wake: Arc<OwnedFd>,
    thread: thread::JoinHandle<()>,
}

enum Message {
    Add(Source),
    /// A line of the command's own. It comes after what the ranks have written so far.
    Say(String),
    Finish,
}

impl Output {
    /// With no option set, the ranks write straight to this process's output.
    pub fn new(options: Options, ranks: usize) -> Result<Self, String> {
        if !options.label && options.log_dir.is_none() {
            return Ok(Self(None));
        }
        let logs = options.log_dir.map(|dir| create_logs(&dir, ranks)).transpose()?.unwrap_or_default();
        let start = || {
            let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            let label_width = options.label.then(|| (ranks - 1).to_string().len());
            let forwarder = Forwarder {
                sources: Vec::new(),
                consoles: [Console::new(io::stdout(), label_width), Console::new(io::stderr(), label_width)],
                is_terminal: [io::stdout().is_terminal(), io::stderr().is_terminal()],
                logs,
                buffer: vec![0; READ_BYTES],
            };
            let ((messages, inbox), woken) = (mpsc::channel(), wake.clone());
            let thread = thread::Builder::new().spawn(move || forwarder.serve(&inbox, &woken))?;
            io::Result::Ok(ForwarderHandle { messages, wake, thread })
        };
        start()
            .map(|handle| Self(Some(handle)))
            .map_err(|cause| format!("cannot read the ranks' output: {cause}"))
    }

    /// Gives a rank's process its standard output and error.
    pub fn attach(&self, rank: usize, command: &mut Command) -> io::Result<()> {
        let Some(handle) = &self.0 else { return Ok(()) };
        let channel = |stream, own: BorrowedFd| {
            let (reader, writer) = match terminal_like(own) {
                Some(ends) => ends,
                None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
            };
            rustix::io::ioctl_fionbio(&reader, true)?;
            let (unfinished, read_at) = (Vec::new(), Instant::now());
            handle.send(Message::Add(Source { rank, stream, reader: Some(reader), unfinished, read_at }));
            io::Result::Ok(writer)
        };
        command.stdout(channel(STDOUT, io::stdout().as_fd())?).stderr(channel(STDERR, io::stderr().as_fd())?);
        // Python would hold its output back from a pipe, and lose it when it is killed.
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        Ok(())
    }

    pub fn say(&self, text: std::fmt::Arguments) {
        let line = format!("ccl run: {text}\n");
        match &self.0 {
            Some(handle) => handle.send(Message::Say(line)),
            // One write keeps the line whole among the ranks' own.
            None => _ = io::stderr().write_all(line.as_bytes()),
        }
    }
}

impl ForwarderHandle {
    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(handle) = self.0.take() {
            handle.send(Message::Finish);
            let _ = handle.thread.join();
        }
    }
}

fn create_logs(dir: &Path, ranks: usize) -> Result<Vec<Option<Log>>, String> {
    let create = |rank| {
        let path = dir.join(format!("rank-{rank}.log"));
        match fs::create_dir_all(dir).and_then(|()| File::create(&path)) {
            Ok(file) => Ok(Some(Log { file, path })),
            Err(cause) => Err(format!("cannot write {}: {cause}", path.display())),
        }
    };
    (0..ranks).map(create).collect()
}

/// If `own` is a terminal, the reading and the writing end of a new one, so that the rank still writes each line at
/// once. `None` also if the host has no more of them.
fn terminal_like(own: BorrowedFd) -> Option<(OwnedFd, OwnedFd)> {
    let (mut reader, mut writer) = (0, 0);
    // SAFETY: both structs are plain data that the calls fill, and the new descriptors are owned at once.
    let ends = unsafe {
        let (mut modes, mut size): (libc::termios, libc::winsize) = (std::mem::zeroed(), std::mem::zeroed());
        if libc::tcgetattr(own.as_raw_fd(), &mut modes) != 0 {
            return None;
        }
        libc::ioctl(own.as_raw_fd(), libc::TIOCGWINSZ, &mut size);
        modes.c_oflag &= !libc::OPOST;
        if libc::openpty(&mut reader, &mut writer, ptr::null_mut(), &modes, &size) != 0 {
            return None;
        }
        (OwnedFd::from_raw_fd(reader), OwnedFd::from_raw_fd(writer))
    };
    for end in [&ends.0, &ends.1] {
        rustix::io::fcntl_setfd(end, FdFlags::CLOEXEC).ok()?;
    }
    Some(ends)
}

struct Log {
    file: File,
    path: PathBuf,
}

/// One stream of one process.
struct Source {
    rank: usize,
    stream: usize,
    /// `None` once it has ended.
    reader: Option<OwnedFd>,
    unfinished: Vec<u8>,
    read_at: Instant,
}

struct Forwarder {
    sources: Vec<Source>,
    /// By stream, as is the next.
    consoles: [Console; 2],
    is_terminal: [bool; 2],
    /// By rank, if there are logs. One that could not be written is `None`.
    logs: Vec<Option<Log>>,
    buffer: Vec<u8>,
}

impl Forwarder {
    fn serve(mut self, inbox: &mpsc::Receiver<Message>, wake: &OwnedFd) {
        loop {
            for index in self.wait(wake) {
                self.read(index);
            }
            self.show_prompts();
            let _ = rustix::io::read(wake, &mut [0; 8]);
            let messages: Vec<_> = inbox.try_iter().collect();
            let mut is_drained = false;
            for message in messages {
                match message {
                    Message::Add(source) => {
                        self.sources.push(source);
                        is_drained = false;
                    }
                    Message::Say(line) => {
                        if !std::mem::replace(&mut is_drained, true) {
                            self.drain();
                        }
                        self.consoles[STDERR].say(&line);
                    }
                    Message::Finish => {
                        self.drain();
                        return (0..self.sources.len()).for_each(|index| self.close(index));
                    }
                }
            }
            self.sources.retain(|source| source.reader.is_some());
        }
    }

    /// Gives the indices of the sources that can be read.
    fn wait(&self, wake: &OwnedFd) -> Vec<usize> {
        let readers = self.sources.iter().map(|source| source.reader.as_ref().unwrap_or(wake));
        let mut polled: Vec<_> = readers.chain([wake]).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let has_prompt =
            self.sources.iter().any(|it| self.is_terminal[it.stream] && !it.unfinished.is_empty());
        let limit = Timespec::try_from(PROMPT_DELAY).ok().filter(|_| has_prompt);
        let _ = poll(&mut polled, limit.as_ref());
        (0..self.sources.len()).filter(|&index| !polled[index].revents().is_empty()).collect()
    }

    fn drain(&mut self) {
        for index in 0..self.sources.len() {
            let mut bytes = 0;
            while bytes < MAX_DRAINED_BYTES
                && let length @ 1.. = self.read(index)
            {
                bytes += length;
            }
        }
    }

    /// Passes on what one read gives, and returns its length.
    fn read(&mut self, index: usize) -> usize {
        let source = &mut self.sources[index];
        let Some(reader) = &source.reader else { return 0 };
        let length = match rustix::io::read(reader, &mut self.buffer[..]) {
            Ok(length @ 1..) => length,
            Err(Errno::AGAIN | Errno::INTR) => return 0,
            // A terminal ends with an error, and a pipe with 0.
            Ok(0) | Err(_) => {
                self.close(index);
                return 0;
            }
        };
        let bytes = &self.buffer[..length];
        if let Some(slot) = self.logs.get_mut(source.rank)
            && let Some(log) = slot
            && let Err(cause) = log.file.write_all(bytes)
        {
            let line = format!("ccl run: cannot write {}: {cause}; it ends here\n", log.path.display());
            self.consoles[STDERR].say(&line);
            *slot = None;
        }

        source.read_at = Instant::now();
        source.unfinished.extend_from_slice(bytes);
        let after_last_line = bytes.iter().rev().position(|byte| matches!(byte, b'\n' | b'\r'));
        let held = after_last_line.unwrap_or(source.unfinished.len());
        let passed = source.unfinished.len() - if held < MAX_LINE_BYTES { held } else { 0 };
        let console = &mut self.consoles[source.stream];
        console.write(source.rank, source.unfinished.drain(..passed).as_slice());
        if console.is_closed() && self.logs.is_empty() {
            // The rank then gets `SIGPIPE`, as it would without us.
            source.reader = None;
        }
        length
    }

    fn show_prompts(&mut self) {
        for source in &mut self.sources {
            if self.is_terminal[source.stream] && source.read_at.elapsed() >= PROMPT_DELAY {
                self.consoles[source.stream].write(source.rank, &std::mem::take(&mut source.unfinished));
            }
        }
    }

    fn close(&mut self, index: usize) {
        let source = &mut self.sources[index];
        let console = &mut self.consoles[source.stream];
        console.write(source.rank, &std::mem::take(&mut source.unfinished));
        console.end_line_of(source.rank);
        source.reader = None;
    }
}
