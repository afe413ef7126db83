//! What ccl-rs costs and gains, measured against itself: `cargo bench --bench costs [-- PART...]`.
//!
//! Each part starts this program again as the ranks of a job, and rank 0 prints.

mod failures;
mod gains;
mod memory;
mod scaling;
mod start;

use ccl::{Communicator, Op, Result};
use std::{process::Command, time::Instant};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

struct Part {
    name: &'static str,
    about: &'static str,
    /// A job is run for each of these rank counts.
    jobs: &'static [usize],
    rank: fn(&Communicator) -> Result<()>,
}

const PARTS: &[Part] = &[
    Part {
        name: "bf16",
        about: "allreduce of the same bytes; the goal is at most 1.5",
        jobs: &[2],
        rank: gains::bf16,
    },
    Part {
        name: "overlap",
        about: "a 32 MiB allreduce beside as long a time of other work",
        jobs: &[2],
        rank: gains::overlap,
    },
    Part {
        name: "requests",
        about: "an allreduce that is started and waited for, over the blocking call",
        jobs: &[2],
        rank: gains::start_and_wait,
    },
    Part {
        name: "alltoallv",
        about: "with counts that change from call to call, over alltoall",
        jobs: &[2],
        rank: gains::changing_counts,
    },
    Part {
        name: "fusion",
        about: "100 allreduces, one by one and as a group",
        jobs: &[2, 4],
        rank: gains::fusion,
    },
    Part {
        name: "window",
        about: "a whole step with an allreduce in place, on a window over ordinary memory",
        jobs: &[2, 8, 16],
        rank: gains::window,
    },
    Part {
        name: "workers",
        about: "a 64 MiB allreduce; workers gain only on spare cores",
        jobs: &[1, 2],
        rank: gains::workers,
    },
    Part {
        name: "memory",
        about: "PSS beyond the user's buffers; the goal is under 32 MiB a rank",
        jobs: &[2, 64],
        rank: memory::job,
    },
    Part {
        name: "communicators",
        about: "each further one; the goals are 100 KiB and 2 MiB a rank",
        jobs: &[2, 8],
        rank: memory::communicators,
    },
    Part {
        name: "failures",
        about: "from a fault to its error; the goals are 2%, 1 s for a mismatch and 0.25 s for a death",
        jobs: &[2, 8],
        rank: failures::job,
    },
    Part {
        name: "size",
        about: "allreduce in place; the time for a MiB should stay level",
        jobs: &[2],
        rank: scaling::size,
    },
    Part {
        name: "ranks",
        about: "allreduce; the time for a rank should stay level on fixed cores",
        jobs: &[2, 4, 8, 16, 32, 64],
        rank: scaling::ranks,
    },
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // `cargo bench` adds `--bench`.
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let names: Vec<_> = ["start"].into_iter().chain(PARTS.iter().map(|part| part.name)).collect();
    if let ["--rank", name] = words[..] {
        let comm = ccl::init()?;
        PARTS.iter().find(|part| part.name == name).map_or(start::rank as fn(&_) -> _, |part| part.rank)(
            &comm,
        )?;
        return Ok(comm.close()?);
    }
    if let Some(unknown) = words.iter().find(|word| !names.contains(word)) {
        return Err(format!("there is no part {unknown}; the parts are {}", names.join(", ")).into());
    }

    let chosen = |name| words.is_empty() || words.contains(&name);
    if chosen("start") {
        start::measure()?;
    }
    for part in PARTS.iter().filter(|part| chosen(part.name)) {
        println!("\n{}: {}", part.name, part.about);
        for &ranks in part.jobs {
            if !job(part.name, ranks)?.status()?.success() {
                return Err(format!("{} failed on {ranks} ranks", part.name).into());
            }
        }
    }
    Ok(())
}

fn job(part: &str, ranks: usize) -> std::io::Result<Command> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(["run", "-n", &ranks.to_string()]).arg(std::env::current_exe()?).args(["--rank", part]);
    Ok(command)
}

fn say(comm: &Communicator, line: std::fmt::Arguments) {
    if comm.rank() == 0 {
        println!("  {:>2} ranks  {line}", comm.size());
    }
}

fn show(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{:>4} MiB", bytes / MIB),
        KIB.. => format!("{:>4} KiB", bytes / KIB),
        _ => format!("{bytes:>4} B  "),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds for each way of doing something: the median over repeats of the slowest rank's mean.
/// The ways take turns, so that all meet the same machine.
fn race<const WAYS: usize>(
    comm: &Communicator,
    mut way: impl FnMut(usize) -> Result<()>,
) -> Result<[f64; WAYS]> {
    const REPEATS: usize = 7;
    const REPEAT_US: f64 = 10_000.0;
    let mut time = |which: usize, calls: usize| {
        comm.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| way(which))?;
        let mut mean = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
        comm.allreduce(&mut mean, Op::Max).map(|()| mean[0])
    };
    let mut calls = [1; WAYS];
    let mut repeats = [const { Vec::new() }; WAYS];
    // The first two rounds warm up, and find how many calls fill a repeat.
    for round in 0..2 + REPEATS {
        for which in 0..WAYS {
            let mean = time(which, calls[which])?;
            match round {
                0 | 1 => calls[which] = (REPEAT_US / mean).ceil() as usize,
                _ => repeats[which].push(mean),
            }
        }
    }
    Ok(repeats.map(median))
}
