//! Proportional set size: a shared page counts once in the job, not once for each rank.

use crate::{KIB, MIB, say, show};
use ccl::{Communicator, Op, Result};
use std::{fs, time::Instant};

/// KiB a rank.
fn mean_pss(comm: &Communicator) -> Result<f64> {
    comm.barrier()?;
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").expect("no /proc");
    let kib =
        rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    let mut pss = [kib.expect("no Pss line")];
    comm.allreduce(&mut pss, Op::Avg).map(|()| pss[0])
}

fn descriptors() -> isize {
    fs::read_dir("/proc/self/fd").expect("no /proc").count() as isize
}

/// Every kind of call, since each may touch memory of its own.
fn use_fully(comm: &Communicator, buffer: &mut [f32]) -> Result<()> {
    comm.allreduce(buffer, Op::Avg)?;
    comm.reduce(buffer, Op::Avg, 0)?;
    comm.broadcast(buffer, 0)?;
    comm.reduce_scatter(buffer, Op::Avg)?;
    comm.allgather(buffer)?;
    comm.alltoall(buffer)?;
    let (sent, received) = buffer.split_at_mut(buffer.len() / 2);
    comm.group(|group| {
        group.send(sent, (comm.rank() + 1) % comm.size(), 0)?;
        group.recv(received, (comm.rank() + comm.size() - 1) % comm.size(), 0)
    })
}

pub fn job(comm: &Communicator) -> Result<()> {
    for bytes in [KIB, MIB, 2048 * MIB / comm.size()] {
        let mut buffer = vec![1.5f32; bytes / 4];
        use_fully(comm, &mut buffer)?;
        let beyond = (mean_pss(comm)? - (bytes / KIB) as f64) / KIB as f64;
        say(comm, format_args!("messages of {}  {beyond:.1} MiB a rank", show(bytes)));
    }
    Ok(())
}

pub fn communicators(comm: &Communicator) -> Result<()> {
    let mut alive = Vec::new();
    for (count, bytes) in [(20, 16 * MIB), (10_000, 64)] {
        let mut buffer = vec![1.5f32; bytes / 4];
        use_fully(comm, &mut buffer)?;
        let (pss, open, start) = (mean_pss(comm)?, descriptors(), Instant::now());
        for _ in 0..count {
            let further = comm.duplicate()?;
            use_fully(&further, &mut buffer)?;
            alive.push(further);
        }
        let milliseconds = start.elapsed().as_secs_f64() * 1e3 / f64::from(count);
        let (kib, more) = ((mean_pss(comm)? - pss) / f64::from(count), descriptors() - open);
        let each = format!("{kib:>6.1} KiB a rank and {milliseconds:.2} ms each");
        say(
            comm,
            format_args!("{count:>5} with messages of {}  {each}; {more} descriptors in all", show(bytes)),
        );
    }
    comm.barrier()
}
