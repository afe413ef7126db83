//! The flight record in words: for a failure's message, and for `ccl doctor PID`.

use super::{Comm, LANES, diagnosis};
use crate::sync::Mutex;
use crate::{flight_recorder::Snapshot, fork::PerProcess, membership::Identity, membership::Liveness};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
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

fn calls(flight_recorder: &Snapshot) -> Vec<String> {
    let shown = &flight_recorder.calls[flight_recorder.calls.len().saturating_sub(CALLS_SHOWN)..];
    let collectives = shown.iter().map(|call| {
        let state = if call.number > flight_recorder.completed { " (not completed)" } else { "" };
        format!("call #{}: {}{state}", call.number, call.signature)
    });
    let transfer =
        flight_recorder.transfer.map(|(call, tag)| format!("last send or receive: {}", call.with_tag(tag)));
    collectives.chain(transfer).collect()
}

/// A line for each, each after a line break.
pub(super) fn last_calls(flight_recorder: &Snapshot) -> String {
    calls(flight_recorder).iter().map(|call| format!("\n    {call}")).collect()
}

/// What a process's communicators are doing, and who waits for whom.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Those that wait or have failed come first.
    pub communicators: Vec<CommReport>,
    pub omitted: usize,
}

#[derive(Serialize, Deserialize)]
pub struct CommReport {
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    pub last_calls: Vec<String>,
    /// The ranks of this host.
    pub ranks: Vec<RankReport>,
    pub failure: Option<String>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Serialize, Deserialize)]
pub struct RankReport {
    pub rank: usize,
    pub identity: Identity,
    pub is_alive: bool,
    pub waits_for: Option<usize>,
    /// As in "waits for rank 0 in call #2".
    pub state: String,
}

/// The rank at the end of a chain of waits.
#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub rank: usize,
    pub text: String,
}

/// Of this process.
pub fn report() -> Report {
    let comms = live();
    let is_busy = |comm: &&Arc<Comm>| {
        let flight_recorder = comm.flight_recorder().snapshot();
        flight_recorder.completed < flight_recorder.started || comm.has_pending() || comm.check().is_err()
    };
    let (busy, idle): (Vec<_>, Vec<_>) = comms.iter().partition(is_busy);
    let shown = busy.iter().chain(idle.iter().take(IDLE_SHOWN));
    Report {
        communicators: shown.map(|comm| describe(comm)).collect(),
        omitted: idle.len().saturating_sub(IDLE_SHOWN),
    }
}

fn describe(comm: &Comm) -> CommReport {
    let ours = comm.flight_recorder().snapshot();
    let failure = comm.check().err().map(|error| error.to_string());
    let (mut ranks, mut verdicts) = (Vec::new(), Vec::new());
    for &rank in comm.topology.neighbours(comm.rank) {
        let seen = comm.membership.observe(rank);
        let flight_recorder = seen.flight_recorder.unwrap_or_default();
        ranks.push(RankReport {
            rank,
            identity: comm.membership.identity(rank),
            is_alive: seen.liveness == Liveness::Alive,
            waits_for: flight_recorder.waiting_for.into_iter().flatten().next(),
            state: flight_recorder.whereabouts().to_string(),
        });
        for (lane, peer) in
            LANES.into_iter().zip(flight_recorder.waiting_for).filter(|(_, peer)| peer.is_some())
        {
            let is_unexplained = ours.waiting_for == [None; 2] && failure.is_none() && verdicts.is_empty();
            if rank == comm.rank || peer == Some(comm.rank) && is_unexplained {
                let (rank, text) = diagnosis::find_missing(comm, lane, peer);
                verdicts.push(Verdict { rank, text });
            }
        }
    }
    let last_calls = calls(&ours);
    CommReport { id: comm.id, rank: comm.rank, size: comm.size(), last_calls, ranks, failure, verdicts }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts: Vec<_> = self.communicators.iter().map(ToString::to_string).collect();
        if self.omitted > 0 {
            parts.push(format!("{} more communicators are not shown", self.omitted));
        }
        if parts.is_empty() {
            parts.push("there is no communicator: the ranks have not met yet, or have left".into());
        }
        f.write_str(&parts.join("\n\n"))
    }
}

impl fmt::Display for CommReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "communicator {:016x}, rank {} of {}", self.id, self.rank, self.size)?;
        for call in &self.last_calls {
            write!(f, "\n    {call}")?;
        }
        for RankReport { rank, identity, is_alive, state, .. } in &self.ranks {
            write!(f, "\n  rank {rank} ({identity}) {}{state}", if *is_alive { "" } else { "is gone; it " })?;
        }
        if let Some(error) = &self.failure {
            write!(f, "\n  failed: {error}")?;
        }
        self.verdicts.iter().try_for_each(|verdict| write!(f, "\n  verdict: {}", verdict.text))
    }
}
