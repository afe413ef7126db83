//! Asks a live process for its flight records.

use super::Outcome;
use ccl_core::error;
use ccl_transport::shm::DescriptorServerAddress;
use std::io::Write;
use std::time::{Duration, Instant};

/// The thread that answers does nothing else, so only a stopped process takes this long.
const TIMEOUT: Duration = Duration::from_secs(3);

pub fn examine(pid: u32) -> Outcome {
    let asked_at = Instant::now();
    let report = DescriptorServerAddress::of_process(pid)?.report(&mut || {
        if asked_at.elapsed() < TIMEOUT {
            return Ok(());
        }
        Err(error!(
            Timeout,
            "process {pid} does not answer, as when a signal or a debugger has stopped it; ask another rank"
        ))
    })?;
    writeln!(std::io::stdout(), "{report}")?;
    Ok(0)
}
