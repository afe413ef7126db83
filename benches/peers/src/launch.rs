//! One turn of one contestant.

use crate::{
    contestants::{Contestant, Library},
    drivers,
    events::{Event, name},
};
use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::{path::Path, process::Command, time::Duration, time::Instant};
use test_support::Process;

const DEADLINE: Duration = Duration::from_secs(600);

/// Confines this process and all that it starts to two cores, so that figures mean the same on a larger machine.
pub fn keep_two_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let (first, second) = cores.next().zip(cores.next()).context("the benchmark needs two cores")?;
    let mut two = CpuSet::new();
    two.set(first);
    two.set(second);
    sched_setaffinity(None, &two)?;
    Ok([first, second])
}

/// Runs the contestant's driver, and returns what it printed.
pub fn turn(
    contestant: &Contestant,
    event: &Event,
    sizes: &[usize],
    cores: [usize; 2],
    quick: bool,
) -> Result<String> {
    let shared = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let (repeats, milliseconds) = if quick { (5, 4) } else { (5, 15) };
    let start = |mut command: Command| {
        command.arg(shared.path()).args(cores.map(|core| core.to_string())).arg(name(event.collective));
        command.args([repeats, milliseconds].iter().chain(sizes).map(usize::to_string));
        // Without these glibc returns a peer's temporary buffers to the kernel after each call.
        command.env("MALLOC_MMAP_MAX_", "0").env("MALLOC_TRIM_THRESHOLD_", "4000000000");
        command.envs(contestant.variables.split_whitespace().filter_map(|variable| variable.split_once('=')));
        Process::start_captured(&mut command)
    };
    let commands = commands(contestant, event.ranks);
    let processes = commands.into_iter().map(start).collect::<Result<Vec<_>, _>>();
    finish(processes?).with_context(|| format!("{} failed at {event}", name(contestant.library)))
}

fn commands(contestant: &Contestant, ranks: usize) -> Vec<Command> {
    let driver = drivers::program(contestant.library);
    let Some((launcher, component)) = contestant.launcher.and_then(|peer| Some((peer, peer.component()?)))
    else {
        let port = test_support::free_port().to_string();
        let plain = |rank: usize| {
            let mut command = Command::new(&driver);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", &port).env_remove("LD_LIBRARY_PATH");
            command
        };
        return (0..ranks).map(plain).collect();
    };
    let mut command = mpiexec(launcher, &component.dir(), contestant.library.is_ours());
    command.arg("-n").arg(ranks.to_string()).arg(driver);
    vec![command]
}

fn mpiexec(peer: Library, prefix: &Path, for_us: bool) -> Command {
    let program = if peer == Library::OpenMpi { "bin/mpirun" } else { "bin/mpiexec.hydra" };
    let mut command = Command::new(prefix.join(program));
    // Settings that are meant for ccl-rs must not steer oneCCL.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| !for_us && name.as_encoded_bytes().starts_with(b"CCL_"))
    {
        command.env_remove(name);
    }
    let lib = prefix.join("lib");
    // Intel's folder has a libccl.so.2 too.
    let ours = for_us.then(|| drivers::our_tree().join("lib"));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(ours.iter().chain([&lib])).unwrap_or_default());
    match peer {
        Library::OpenMpi => command.args(["--allow-run-as-root", "--oversubscribe", "--host", "localhost:2"]),
        Library::Mpich => command.args(["-launcher", "fork", "-hosts", "localhost"]),
        _ => {
            command.env("I_MPI_ROOT", prefix).env("CCL_ROOT", prefix).env("FI_PROVIDER_PATH", &lib);
            command.env("CCL_KVS_IFACE", "lo").env("CCL_ZE_ENABLE", "0").args(["-bootstrap", "fork"])
        }
    };
    command
}

fn finish(mut processes: Vec<Process>) -> Result<String> {
    let (start, mut succeeded) = (Instant::now(), 0);
    while succeeded < processes.len() {
        // Rare enough not to disturb the ranks.
        std::thread::sleep(Duration::from_millis(100));
        succeeded = 0;
        for process in &mut processes {
            match process.wait(Duration::ZERO) {
                Some(status) if status.success() => succeeded += 1,
                Some(status) => bail!("{status}\n{}{}", process.stdout(), process.stderr()),
                None if start.elapsed() > DEADLINE => {
                    bail!("no end after {DEADLINE:?}\n{}", process.stderr())
                }
                None => {}
            }
        }
    }
    Ok(processes[0].stdout())
}
