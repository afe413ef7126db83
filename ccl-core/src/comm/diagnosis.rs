//! Why a wait does not end: the ranks disagree, one is gone, or one is late.

use super::Comm;
use crate::executor::{Executor, Progress};
use crate::flight_recorder::{Lane, Snapshot};
use crate::membership::Liveness;
use crate::signature::Signature;
use crate::transport::MAX_UNEXPECTED_BYTES;
use crate::{Collective, Deadline, Error, ErrorExt, Result, error};
use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// How long a peer on another host has to show its flight recorder, once a message of its has been refused.
const EXPLANATION_TIME: Duration = Duration::from_secs(2);

/// Following a chain of waiting ranks costs a connection for each one on another host.
const MAX_CHAIN: usize = 256;
const CHAIN_TIME: Duration = Duration::from_secs(10);

struct Stall {
    /// What the lane had done when it began.
    steps: u64,
    deadline: Deadline,
    /// How long it had lasted at the last look.
    looked_at: Option<Duration>,
    /// The rank that was gone at the last look. Its last messages have had time to arrive by the next.
    gone: Option<usize>,
}

/// Looks into one lane's waits, now and then.
pub(super) struct Watchdog {
    lane: Lane,
    stall: Option<Stall>,
}

impl Watchdog {
    pub fn new(lane: Lane) -> Self {
        Self { lane, stall: None }
    }

    /// The lane is no longer waiting.
    #[inline]
    pub fn reset(&mut self, comm: &Comm) {
        if self.stall.is_some() && self.stall.take().is_some_and(|stall| stall.looked_at.is_some()) {
            comm.flight_recorder().note_wait(self.lane, None);
        }
    }

    /// How long the lane has been stuck, if it is time for another look.
    fn due(&mut self, comm: &Comm, steps: u64, at_once: bool) -> Option<Duration> {
        if self.stall.as_ref().is_some_and(|stall| stall.steps != steps) {
            self.reset(comm);
        }
        let new = || Stall { steps, deadline: comm.deadline(), looked_at: None, gone: None };
        let stall = self.stall.get_or_insert_with(new);
        let waited = stall.deadline.waited();
        let due = match stall.looked_at {
            Some(last) => waited >= last + LOOK_EVERY,
            None => at_once || waited >= LOOK_EVERY,
        };
        due.then(|| *stall.looked_at.insert(waited))
    }

    /// For a collective that could not advance. An error is one to fail the communicator with.
    #[inline(never)]
    pub fn inspect(&mut self, comm: &Comm, executor: &Executor, progress: Progress) -> Result<()> {
        comm.check()?;
        let (peer, refused) = match progress {
            Progress::Waiting(peer) | Progress::Watching(peer) => (Some(peer), None),
            Progress::Refused(peer) => (Some(peer), Some(executor.salts)),
            _ => (None, None),
        };
        let Some(waited) = self.due(comm, executor.steps_done, refused.is_some()) else { return Ok(()) };
        comm.flight_recorder().note_wait(self.lane, peer);
        let ours = comm.flight_recorder().snapshot();
        let signature = ours.calls.last().map(|call| call.signature).unwrap_or_default();
        let call = format!("{} #{}", signature.name(), ours.started);

        let neighbours = comm.topology.neighbours(comm.rank);
        let remote = peer.filter(|peer| !neighbours.contains(peer));
        let others = neighbours.iter().copied().filter(|&rank| rank != comm.rank).chain(remote);
        let statuses: Vec<_> = others.map(|rank| (rank, comm.membership.observe(rank))).collect();
        for (rank, theirs) in
            statuses.iter().filter_map(|(rank, seen)| Some((*rank, seen.flight_recorder.as_ref()?)))
        {
            compare((comm.rank, &ours), (rank, theirs))?;
            let scrolled_past = theirs.started > ours.started && theirs.call(ours.started).is_none();
            match refused.filter(|_| Some(rank) == peer && theirs.call(ours.started).is_some()) {
                Some(salts) if signature.collective() == Collective::Alltoallv => {
                    return Err(unequal_pair(comm, rank, signature, salts).within(call));
                }
                _ if Some(rank) == peer && scrolled_past && waited > EXPLANATION_TIME => {
                    return Err(unexplained(rank, &call));
                }
                _ => {}
            }
        }
        if let Some(peer) = peer.filter(|_| refused.is_some() && waited > EXPLANATION_TIME) {
            return Err(unexplained(peer, &call));
        }

        // A neighbour that is gone without having finished this call never will, whoever we wait for.
        let unfinished =
            |seen: &Option<Snapshot>| seen.as_ref().is_some_and(|seen| seen.completed < ours.started);
        let failed =
            statuses.iter().filter(|(rank, seen)| Some(*rank) != remote && unfinished(&seen.flight_recorder));
        let gone = failed.filter(|(_, seen)| seen.liveness != Liveness::Alive);
        if let Some((rank, _)) = gone.min_by_key(|(_, seen)| seen.liveness == Liveness::Left) {
            return Err(lost(comm, *rank).within(call));
        }
        let gone =
            statuses.iter().find(|(rank, seen)| Some(*rank) == peer && seen.liveness != Liveness::Alive);
        self.judge(comm, &call, peer, gone.map(|(rank, _)| *rank).filter(|_| refused.is_none()))
    }

    /// For sends and receives that could not advance. `awaited` is asked only now and then, and gives each call,
    /// its tag and the rank that it needs, the oldest first; `None` is any rank.
    pub fn inspect_transfers(
        &mut self,
        comm: &Comm,
        steps: u64,
        awaited: impl FnOnce() -> Vec<(Signature, u64, Option<usize>)>,
    ) -> Result<()> {
        comm.check()?;
        if self.due(comm, steps, false).is_none() {
            return Ok(());
        }
        let awaited = awaited();
        let mut known = std::collections::HashMap::new();
        let mut is_gone = |rank| {
            *known.entry(rank).or_insert_with(|| comm.membership.observe(rank).liveness != Liveness::Alive)
        };
        let others = || (0..comm.size()).filter(|&rank| rank != comm.rank);
        let hopeless = awaited.iter().find_map(|&(signature, tag, peer)| {
            let gone = match peer {
                Some(peer) => Some(peer).filter(|&peer| is_gone(peer)),
                None => others().next().filter(|_| others().all(&mut is_gone)),
            };
            gone.map(|gone| (signature, tag, Some(gone)))
        });
        let Some((signature, tag, peer)) = hopeless.or(awaited.first().copied()) else { return Ok(()) };
        // A collective that waits for an internal message has its own entry.
        if signature.collective().is_point_to_point() {
            comm.flight_recorder().note_transfer(signature, tag);
            comm.flight_recorder().note_wait(self.lane, peer);
        }
        self.judge(comm, &signature.with_tag(tag), peer, peer.filter(|_| hopeless.is_some()))
    }

    /// Gives up on a rank that stays gone, and warns of, then gives up on, one that is late.
    fn judge(&mut self, comm: &Comm, call: &str, peer: Option<usize>, gone: Option<usize>) -> Result<()> {
        let Some(stall) = &mut self.stall else { return Ok(()) };
        if let Some(rank) = std::mem::replace(&mut stall.gone, gone).filter(|&rank| gone == Some(rank)) {
            return Err(lost(comm, rank).within(call));
        }
        stall.deadline.timeout = comm.timeout();
        // Answers from other hosts take a look for each link of the chain, so the asking starts early.
        if !stall.deadline.is_near(CHAIN_TIME) {
            return Ok(());
        }
        let (culprit, cause) = find_missing(comm, self.lane, peer);
        stall.deadline.check(comm.rank, call, || (Some(culprit), cause))
    }
}

/// Fails with the first call in which two ranks differ.
pub(super) fn compare(ours: (usize, &Snapshot), theirs: (usize, &Snapshot)) -> Result<()> {
    let (low, high) = if ours.0 < theirs.0 { (ours, theirs) } else { (theirs, ours) };
    let mut common = low.1.calls.iter().filter_map(|call| Some((call, high.1.call(call.number)?)));
    let Some((first, second)) = common.find(|(first, second)| first.digest != second.digest) else {
        return Ok(());
    };
    let [low_id, high_id] = [low.1, high.1].map(|snapshot| snapshot.match_id(first.number));
    let has_id = [low.1, high.1].iter().any(|snapshot| snapshot.match_ids.contains_key(&first.number));
    let difference = if first.signature != second.signature {
        Signature::difference((low.0, first.signature), (high.0, second.signature))
    } else if has_id {
        format!("match_id is {low_id} on rank {} but {high_id} on rank {}", low.0, high.0)
    } else {
        format!("ranks {} and {} differ in an earlier call, which is no longer on record", low.0, high.0)
    };
    Err(error!(Mismatch, "{} #{}: {difference}", first.signature.name(), first.number).blaming(theirs.0))
}

fn unequal_pair(comm: &Comm, peer: usize, signature: Signature, bytes: [u64; 2]) -> Error {
    let [sent, expected] = bytes.map(|bytes| bytes / signature.dtype().size().max(1) as u64);
    let rank = comm.rank;
    error!(
        Mismatch,
        "the count from rank {peer} to rank {rank} is {sent} on rank {peer} but {expected} on rank {rank}"
    )
    .blaming(peer)
}

fn unexplained(peer: usize, call: &str) -> Error {
    error!(
        Mismatch,
        "{call}: rank {peer} made another call here or earlier, and its record of that cannot be had"
    )
    .blaming(peer)
}

pub(super) fn lost(comm: &Comm, rank: usize) -> Error {
    let (seen, who) = (comm.membership.observe(rank), comm.membership.identity(rank));
    let fate = match seen.liveness {
        Liveness::Left => "has dropped the communicator",
        Liveness::Unreachable => "cannot be reached",
        _ => "has died or exited",
    };
    let last = seen
        .flight_recorder
        .and_then(|flight_recorder| flight_recorder.calls.last().copied())
        .filter(|_| comm.membership.flight_recorder(rank).is_some());
    let last = last
        .map(|call| format!("; its last call was #{}, {}", call.number, call.signature))
        .unwrap_or_default();
    let evidence = comm.membership.evidence(rank).map(|evidence| format!(": {evidence}")).unwrap_or_default();
    error!(RankLost, "rank {rank} ({who}) {fate}{evidence}{last}").blaming(rank)
}

impl Comm {
    /// The error that a timeout would give the running collective now, once it has waited long enough to know.
    pub fn find_late(&self) -> Result<()> {
        self.check()?;
        let Some(peer) = self.flight_recorder().snapshot().waiting_for[0] else { return Ok(()) };
        let (culprit, cause) = find_missing(self, Lane::Collectives, Some(peer));
        Err(error!(Timeout, "{cause}").blaming(culprit))
    }
}

/// Follows who waits for whom, from `peer` to the rank that waits for nobody. Gives that rank, and a sentence.
pub(super) fn find_missing(comm: &Comm, lane: Lane, peer: Option<usize>) -> (usize, String) {
    let (culprit, mut cause) = follow_waits(comm, lane, peer);
    let held_back = |rank| Some((rank, comm.membership.observe(rank).flight_recorder?.held_back?));
    if let Some((receiver, sender)) = [comm.rank, culprit].into_iter().chain(peer).find_map(held_back) {
        let mebibytes = MAX_UNEXPECTED_BYTES >> 20;
        cause += &format!(
            "; rank {receiver} takes no more messages from rank {sender}, since those that it has not received \
             yet fill its unexpected queue of {mebibytes} MiB"
        );
    }
    (culprit, cause)
}

fn follow_waits(comm: &Comm, lane: Lane, peer: Option<usize>) -> (usize, String) {
    let Some(mut rank) = peer else {
        let cause =
            if lane == Lane::Collectives { "its own device has not finished" } else { "no rank has sent it" };
        return (comm.rank, format!("rank {} waits for no rank in particular: {cause}", comm.rank));
    };
    let mut chain = vec![comm.rank];
    let mut all_in_collectives = lane == Lane::Collectives;
    let (flight_recorder, circle) = loop {
        let flight_recorder = comm.membership.observe(rank).flight_recorder;
        let next = flight_recorder
            .as_ref()
            .and_then(|flight_recorder| flight_recorder.waiting_for[0].or(flight_recorder.waiting_for[1]));
        chain.push(rank);
        all_in_collectives &= flight_recorder.as_ref().is_some_and(|it| it.waiting_for[0].is_some());
        match next.filter(|&next| next < comm.size() && chain.len() < MAX_CHAIN) {
            Some(next) if !chain.contains(&next) => rank = next,
            next => break (flight_recorder, next.is_some()),
        }
    };
    let doing = flight_recorder
        .map_or("does not say what it is doing".into(), |flight_recorder| flight_recorder.whereabouts());
    let who = comm.membership.identity(rank);
    // Plans are proved free of deadlock, and ranks whose calls differ have been told so before this.
    if circle && all_in_collectives {
        let cause = format!(
            "ranks {chain:?} have all come to the call and each waits for the next, so their messages are not \
             arriving; check the network, and its MTU: rank {rank} ({who}) {doing}"
        );
        return (rank, cause);
    }
    if circle {
        return (
            rank,
            format!("ranks {chain:?} each wait for the next, in a deadlock: rank {rank} ({who}) {doing}"),
        );
    }
    let started = comm.flight_recorder().started();
    let is_behind = |other: &&usize| {
        comm.membership
            .flight_recorder(**other)
            .is_some_and(|flight_recorder| flight_recorder.started() < started)
    };
    let late =
        comm.topology.neighbours(comm.rank).iter().filter(|other| !chain.contains(other)).filter(is_behind);
    let late: Vec<_> = late.filter(|_| lane == Lane::Collectives).collect();
    let others =
        if late.is_empty() { String::new() } else { format!("; ranks {late:?} have not come either") };
    (rank, format!("rank {rank} ({who}) is missing: it {doing}{others}"))
}
