//! `ccl run`: starts a job's ranks on this host, and stays until the last has ended.

mod bind;
mod lines;
mod nccl;
mod output;
mod rank;
mod signals;

use super::Outcome;
use bind::Bind;
use ccl_core::{Error, ErrorExt, Settings};
use ccl_transport::{bootstrap::LauncherRoot, socket};
use output::Output;
use rank::{End, Rank};
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};
use signals::Signals;
use std::{
    ffi::OsString,
    io::{self, ErrorKind},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub const MAX_RANKS: i64 = 4096;
/// What `mpirun`, `srun` and `torchrun` call `-n`.
pub const RANKS_ALIASES: [&str; 4] = ["np", "ntasks", "nproc-per-node", "nproc_per_node"];
/// After a failure, how long the other ranks have to report it themselves, and then to act on `SIGTERM`.
const GRACE: [(Duration, Signal); 2] =
    [(Duration::from_secs(1), Signal::TERM), (Duration::from_secs(5), Signal::KILL)];
/// Interrupts closer together than this are one, delivered to both this process and its group.
const DOUBLE_INTERRUPT: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start; -np is the same
    #[arg(short = 'n', long, aliases = RANKS_ALIASES, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS))]
    ranks: u32,
    /// Which CPUs each rank may use
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    bind: Bind,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a rank again when it fails, up to N times in the whole job; implies --keep-going
    #[arg(long, value_name = "N", default_value_t = 0)]
    replace: u32,
    /// Run a program that uses NCCL on ccl-rs instead
    #[arg(long)]
    nccl: bool,
    #[command(flatten)]
    output: output::Options,
    /// The program that every rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    pub fn new(ranks: usize, command: Vec<OsString>) -> Self {
        Self {
            ranks: ranks as u32,
            bind: Bind::Auto,
            keep_going: false,
            replace: 0,
            nccl: false,
            output: Default::default(),
            command,
        }
    }
}

/// Runs copies of the command as one job, and returns the exit code of the first that fails and is not replaced.
pub fn run(Args { ranks, bind, keep_going, replace, nccl, output, command }: Args) -> Outcome {
    let size = ranks as usize;
    let (program, arguments) = command.split_first().ok_or("there is no program to run")?;
    let preload = if nccl { nccl::variables()? } else { Vec::new() };
    // Each rank costs up to six descriptors here, and is given the limit that it would have had.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // Dropped last: it may wait for a slow reader, and signals should then end this process again.
    let forwarder;
    let signals = Signals::catch().map_err(Error::system("catch signals"))?;
    // Its thread inherits the blocked signals.
    forwarder = Output::new(output, size)?;
    let output = &forwarder;
    let mut job = Job {
        root: LauncherRoot::new(Settings::global()?, replace > 0)?,
        output,
        ranks: Vec::new(),
        replacements_left: replace,
        failure: None,
        ending: None,
    };
    let (_reservation, port) = socket::reserve_port().map_err(Error::system("find a free port"))?;
    let shares = bind.shares(size);
    let start = |rank: usize, root: &LauncherRoot| {
        let mut command = Command::new(program);
        command.args(arguments).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("LOCAL_RANK", rank.to_string()).env("LOCAL_WORLD_SIZE", size.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        command.envs(preload.iter().cloned());
        root.set_variables(&mut command, rank, size);
        let started = output
            .attach(rank, &mut command)
            .and_then(|()| Rank::start(rank, command, shares.get(rank), signals.former_mask(), files));
        started.inspect_err(|cause| {
            let advice = advice_on_starting(program.as_ref(), cause);
            output.say(format_args!("cannot start {} as rank {rank}: {cause}{advice}", program.display()))
        })
    };
    for rank in 0..size {
        match start(rank, &job.root) {
            Ok(rank) => job.ranks.push(rank),
            Err(cause) => return Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }),
        }
    }
    job.supervise(&signals, keep_going || replace > 0, &start);
    Ok(job.failure.map_or(0, |end| end.code()))
}

/// Starts a rank's process.
type Start<'a> = &'a dyn Fn(usize, &LauncherRoot) -> io::Result<Rank>;

struct Job<'a> {
    root: LauncherRoot,
    output: &'a Output,
    ranks: Vec<Rank>,
    replacements_left: u32,
    /// The one that decides the exit code.
    failure: Option<End>,
    /// Since when, and at which step of [`GRACE`], the job is being ended.
    ending: Option<(Instant, usize)>,
}

impl Job<'_> {
    fn supervise(&mut self, signals: &Signals, keep_going: bool, start: Start) {
        let mut interrupted: Option<Instant> = None;
        self.root.wake_on(signals);
        while self.ranks.iter().any(Rank::is_running) {
            // The limit is for a host process whose other threads take our SIGCHLD.
            self.root.serve(Some(Duration::from_millis(100)));
            let mut first_child = None;
            while let Some((signal, sender)) = signals.next() {
                if matches!(signal, Signal::HUP | Signal::INT | Signal::QUIT | Signal::TERM) {
                    self.replacements_left = 0;
                }
                match signal {
                    Signal::CHILD => first_child = first_child.or(Some(sender)),
                    Signal::INT
                        if interrupted.get_or_insert_with(Instant::now).elapsed() > DOUBLE_INTERRUPT =>
                    {
                        self.signal(Signal::KILL);
                    }
                    Signal::TSTP => {
                        self.signal(signal);
                        let _ = kill_process(getpid(), Signal::STOP);
                    }
                    _ => self.signal(signal),
                }
            }
            self.reap(first_child, start);
            if self.failure.is_some() && !keep_going {
                self.escalate();
            }
        }
    }

    fn signal(&self, signal: Signal) {
        self.ranks.iter().for_each(|rank| rank.signal(signal));
    }

    fn reap(&mut self, first_child: Option<u32>, start: Start) {
        let mut ends: Vec<_> = self.ranks.iter_mut().filter_map(Rank::reap).collect();
        ends.sort_by_key(|end| (!end.is_sudden(), Some(end.pid) != first_child));
        let ended_by_us = self.ending.is_some_and(|(_, step)| step > 0);
        for end in ends {
            if end.code() != 0 && self.replace(end, start) {
                continue;
            }
            // A repair needs every rank, so none can succeed from now on.
            self.replacements_left = 0;
            self.root.exited(end.rank, end.pid, end);
            if end.code() == 0 || ended_by_us {
                continue;
            }
            self.output.say(format_args!("rank {} (pid {}) {end}", end.rank, end.pid));
            match self.failure {
                None => self.ranks.iter_mut().for_each(Rank::note_if_dying),
                // Survivors can notice a death, and exit, before the kernel has freed the victim's memory.
                Some(first) if end.was_dying && end.is_sudden() && !first.is_sudden() => {}
                Some(_) => continue,
            }
            self.failure = Some(end);
        }
    }

    /// Whether a new process has taken the rank's place.
    fn replace(&mut self, end: End, start: Start) -> bool {
        let Some(left) = self.replacements_left.checked_sub(1) else { return false };
        self.replacements_left = left;
        self.output.say(format_args!(
            "rank {} (pid {}) {end}, and is started again ({left} more allowed)",
            end.rank, end.pid
        ));
        // What is left of the old process group may hold the rank's devices and ports.
        self.ranks[end.rank].kill_group();
        start(end.rank, &self.root).map(|rank| self.ranks[end.rank] = rank).is_ok()
    }

    fn escalate(&mut self) {
        let (since, step) = *self.ending.get_or_insert((Instant::now(), 0));
        if let Some(&(grace, signal)) = GRACE.get(step)
            && since.elapsed() >= grace
        {
            self.signal(signal);
            // A stopped rank acts on SIGTERM only once it runs.
            self.signal(Signal::CONT);
            self.ending = Some((Instant::now(), step + 1));
        }
    }
}

/// For those who name a program as they would to a shell, to `torchrun` or to `mpirun`.
fn advice_on_starting(program: &Path, cause: &io::Error) -> String {
    let name = program.display();
    match cause.kind() {
        ErrorKind::NotFound if name.to_string().contains('=') => format!("; put `{name}` before `ccl run`"),
        _ if !program.is_file() => String::new(),
        _ if program.extension().is_some_and(|extension| extension == "py") => {
            format!("; try `python {name}`")
        }
        ErrorKind::NotFound if program.components().count() == 1 => format!("; try `./{name}`"),
        _ => String::new(),
    }
}
