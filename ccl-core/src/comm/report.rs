//! The flight record in words: for a failure's message, and for `ccl doctor PID`.

use super::{Comm, LANES, diagnosis};
use crate::sync::Mutex;
use crate::{flight_recorder::Snapshot, fork::PerProcess, membership::Liveness};
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

const CALLS_SHOWN: usize = 6;

/// Of a process's communicators, those that wait are all shown, and so many of the others.
const IDLE_SHOWN: usize = 8;

/// By id and rank.
type Comms = BTreeMap<(u64, usize), Weak<Comm>>;

static LIVE: PerProcess<Mutex<Comms>> = PerProcess::new();

pub(super) fn register(comm: &Arc<Comm>) {
    LIVE.get().lock().insert((comm.id, comm.rank), Arc::downgrade(comm));
}

pub(super) fn unregister(comm: &Comm) {
    LIVE.get().lock().remove(&(comm.id, comm.rank));
}

/// The communicators that this process has not left.
pub fn live() -> Vec<Arc<Comm>> {
    LIVE.get().lock().values().filter_map(Weak::upgrade).collect()
}

/// A line for each, each after a line break.
pub(super) fn last_calls(flight_recorder: &Snapshot) -> String {
    let calls =
        flight_recorder.calls[flight_recorder.calls.len().saturating_sub(CALLS_SHOWN)..].iter().map(|call| {
            let state = if call.number > flight_recorder.completed { " (not completed)" } else { "" };
            format!("\n    call #{}: {}{state}", call.number, call.signature)
        });
    calls
        .chain(
            flight_recorder
                .transfer
                .map(|(call, tag)| format!("\n    last send or receive: {}", call.with_tag(tag))),
        )
        .collect()
}

/// What this process's communicators are doing, and who waits for whom.
pub fn report() -> String {
    let comms = live();
    let is_busy = |comm: &&Arc<Comm>| {
        let flight_recorder = comm.flight_recorder().snapshot();
        flight_recorder.completed < flight_recorder.started || comm.has_pending() || comm.check().is_err()
    };
    let (busy, idle): (Vec<_>, Vec<_>) = comms.iter().partition(is_busy);
    let mut parts: Vec<_> =
        busy.iter().chain(idle.iter().take(IDLE_SHOWN)).map(|comm| describe(comm)).collect();
    match idle.len().checked_sub(IDLE_SHOWN) {
        Some(more @ 1..) => parts.push(format!("{more} more communicators are idle")),
        _ if comms.is_empty() => parts.push("this process has no communicator".into()),
        _ => {}
    }
    parts.join("\n\n")
}

fn describe(comm: &Comm) -> String {
    let ours = comm.flight_recorder().snapshot();
    let mut lines = vec![format!(
        "communicator {:016x}, rank {} of {}{}",
        comm.id,
        comm.rank,
        comm.size(),
        last_calls(&ours)
    )];
    let mut verdicts: Vec<_> =
        comm.check().err().map(|error| format!("failed: {error}")).into_iter().collect();
    for &rank in comm.topology.neighbours(comm.rank) {
        let (seen, who) = (comm.membership.observe(rank), comm.membership.identity(rank));
        let flight_recorder = seen.flight_recorder.unwrap_or_default();
        let gone = if seen.liveness == Liveness::Alive { "" } else { "is gone; it " };
        lines.push(format!("  rank {rank} ({who}) {gone}{}", flight_recorder.whereabouts()));
        for (lane, peer) in
            LANES.into_iter().zip(flight_recorder.waiting_for).filter(|(_, peer)| peer.is_some())
        {
            let waits_for_us =
                peer == Some(comm.rank) && ours.waiting_for == [None; 2] && verdicts.is_empty();
            if rank == comm.rank || waits_for_us {
                verdicts.push(format!("verdict: {}", diagnosis::find_missing(comm, lane, peer).1));
            }
        }
    }
    lines.extend(verdicts.iter().map(|verdict| format!("  {verdict}")));
    lines.join("\n")
}
