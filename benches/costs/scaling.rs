//! How the cost grows with the message and with the number of ranks.

use crate::{MIB, race, say, show};
use ccl::{Communicator, Op, Result};

pub fn size(comm: &Communicator) -> Result<()> {
    let mut buffer = vec![1.5f32; 2560 * MIB / 4];
    for mib in [10, 40, 160, 640, 2560] {
        let message = &mut buffer[..mib * MIB / 4];
        let [us] = race(comm, |_| comm.allreduce(message, Op::Avg))?;
        assert!(message.iter().all(|&mean| mean == 1.5));
        say(
            comm,
            format_args!("{}  {:>7.1} ms  {:>5.0} µs a MiB", show(mib * MIB), us / 1e3, us / mib as f64),
        );
    }
    Ok(())
}

pub fn ranks(comm: &Communicator) -> Result<()> {
    let mut cells = Vec::new();
    for bytes in [8, MIB / 16, 16 * MIB] {
        let mut buffer = vec![1.5f32; bytes / 4];
        let [us] = race(comm, |_| comm.allreduce(&mut buffer, Op::Avg))?;
        cells.push(format!("{} {us:>8.1} µs ({:>7.2} a rank)", show(bytes), us / comm.size() as f64));
    }
    say(comm, format_args!("{}", cells.join("  ")));
    Ok(())
}
