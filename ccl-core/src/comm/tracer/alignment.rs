//! What a reader needs to put several hosts' clocks on one axis.

use super::recording::Recording;
use crate::trace::{format::Record, now};
use crate::{Call, DataType, Result, comm::Comm, signature::Purpose};
use std::ptr;
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// The first of these make connections, and the quickest counts.
const CLOCK_ROUNDS: u32 = 24;

/// Has the ranks of a new communicator pass some barriers, from whose times a reader can align their clocks.
/// All ranks call this, traced or not. The barriers are sends and receives, which leave call numbers alone.
pub fn compare_clocks(comm: &Arc<Comm>) -> Result<()> {
    let recording = comm.tracer.as_ref().and_then(|tracer| tracer.recording.as_deref());
    let mute =
        |is_muted| recording.iter().for_each(|it| it.transfers.meter.is_muted.store(is_muted, Relaxed));
    let (rank, size) = (comm.rank, comm.size());
    mute(true);
    for round in 0..CLOCK_ROUNDS {
        let start = now();
        for distance in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
            let send = Call::send(ptr::null(), 0, DataType::U8, (rank + distance) % size, 0);
            let receive = Call::recv(ptr::null_mut(), 0, DataType::U8, (rank + size - distance) % size, 0);
            for call in [send, receive] {
                // SAFETY: it has no buffer.
                unsafe { comm.run(&call, Purpose::Plain) }?;
            }
        }
        if let (Some(Recording { recorder, comm, .. }), end) = (recording, now()) {
            recorder.write(end, &Record::Meeting { comm: *comm, round, duration: end.saturating_sub(start) });
        }
    }
    mute(false);
    Ok(())
}
