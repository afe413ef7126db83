//! How soon a fault becomes an error, and what a long wait costs.

use crate::say;
use ccl::{Communicator, ErrorKind, Op, Result};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};

/// Long enough for the others to be asleep when the fault comes.
const DELAY: Duration = Duration::from_millis(300);

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The last rank comes late, and then does `fault`. Gives the milliseconds from then to this rank's error.
fn notice(
    comm: &Communicator,
    kind: ErrorKind,
    healthy: impl Fn(&Communicator) -> Result<()>,
    fault: impl Fn(&Communicator) -> Result<()>,
) -> Result<f64> {
    let own = comm.duplicate()?;
    let start = Instant::now();
    let outcome = if comm.rank() + 1 == comm.size() {
        std::thread::sleep(DELAY);
        fault(&own)
    } else {
        healthy(&own)
    };
    assert_eq!(outcome.map_err(|error| error.kind()), Err(kind));
    Ok(start.elapsed().saturating_sub(DELAY).as_secs_f64() * 1e3)
}

pub fn job(comm: &Communicator) -> Result<()> {
    let (start, before) = (Instant::now(), cpu_seconds());
    if comm.rank() + 1 == comm.size() {
        std::thread::sleep(10 * DELAY);
    }
    comm.barrier()?;
    let share = 100.0 * (cpu_seconds() - before) / start.elapsed().as_secs_f64();
    say(comm, format_args!("a wait of 3 s            {share:>6.2}% of a core"));

    let sum = |count| move |comm: &Communicator| comm.allreduce(&mut vec![1f32; count], Op::Sum);
    let from = |root| move |comm: &Communicator| comm.broadcast(&mut [1f32], root);
    let abort = |comm: &Communicator| {
        comm.abort();
        comm.check()
    };
    let mut times = [
        notice(comm, ErrorKind::Mismatch, sum(12), sum(3_000_000))?,
        notice(comm, ErrorKind::Mismatch, from(comm.size() - 1), from(0))?,
        notice(comm, ErrorKind::Aborted, sum(12), abort)?,
    ];
    comm.allreduce(&mut times, Op::Max)?;
    for (name, time) in ["counts that differ", "each waits for the other", "an abort"].iter().zip(times) {
        say(comm, format_args!("{name:<24} {time:>6.1} ms"));
    }
    // SAFETY: ends the process as a kill would, but with a status that keeps the launcher from stepping in.
    let time = notice(comm, ErrorKind::RankLost, sum(12), |_| unsafe { libc::_exit(0) })?;
    say(comm, format_args!("a death                  {time:>6.1} ms"));
    std::process::exit(0)
}
