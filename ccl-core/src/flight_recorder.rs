//! A rank's flight record for one communicator. It lies in shared memory, where its neighbours read it even
//! after the rank has died; all zeroes is a new one.

use crate::eventcount::Sleepers;
use crate::signature::{Signature, mix};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*, fence};
use std::time::Duration;

/// More than a rank can run ahead of a peer that it sends to.
pub const HISTORY: u64 = 128;

/// The match ids of so many calls are kept for error messages, each in so many words.
const MATCH_IDS: u64 = 32;
const MATCH_ID_WORDS: usize = 7;

/// A waiter renews its mark far more often, so an older one is from a thread that has stopped.
const MARK_LIFETIME: Duration = Duration::from_secs(1);

/// The two orders of calls that a communicator keeps apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Collectives,
    PointToPoint,
}

/// What other ranks read on their fast paths, and is seldom written.
#[repr(C, align(128))]
pub struct Flags {
    pub sleepers: Sleepers,
    /// Set, by anyone, once the communicator has failed.
    pub abort_flag: AtomicBool,
    /// The CPU on which the rank last waited, plus one.
    pub cpu: AtomicU32,
}

#[repr(C)]
struct Slot([AtomicU64; 4]);

impl Slot {
    #[inline]
    fn store(&self, Signature { kind, count, detail }: Signature, last: u64) {
        self.0.iter().zip([kind, count, detail, last]).for_each(|(word, value)| word.store(value, Relaxed));
    }

    fn load(&self) -> (Signature, u64) {
        let [kind, count, detail, last] = self.0.each_ref().map(|word| word.load(Relaxed));
        (Signature { kind, count, detail }, last)
    }
}

/// The start and end of a call's match id.
#[repr(C)]
struct MatchId {
    /// The call's number, or 0 while the text is being written.
    number: AtomicU64,
    text: [AtomicU64; MATCH_ID_WORDS],
}

impl MatchId {
    fn store(&self, number: u64, id: &[u8]) {
        let mut words = [0; MATCH_ID_WORDS];
        let text: &mut [u8] = bytemuck::bytes_of_mut(&mut words);
        if id.len() <= text.len() {
            text[..id.len()].copy_from_slice(id);
        } else {
            let half = text.len() / 2 - 1;
            text.copy_from_slice(&[&id[..half], b"..", &id[id.len() - half..]].concat());
        }
        self.number.store(0, Relaxed);
        fence(Release);
        self.text.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.number.store(number, Release);
    }

    fn load(&self) -> Option<(u64, String)> {
        let number = Some(self.number.load(Acquire)).filter(|&number| number > 0)?;
        let words = self.text.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        let text = String::from_utf8_lossy(bytemuck::bytes_of(&words));
        (self.number.load(Relaxed) == number).then(|| (number, text.trim_end_matches('\0').to_owned()))
    }
}

#[repr(C)]
pub struct FlightRecorder {
    pub flags: Flags,
    started: AtomicU64,
    completed: AtomicU64,
    digest: AtomicU64,
    /// The call and step at which the rank last had to wait, as one rising number.
    pub position: AtomicU64,
    /// For each lane: the rank waited for, plus one, and when that was last true.
    waits: [[AtomicU64; 2]; 2],
    /// The send or receive that was last started or is waited for, and its tag.
    transfer: Slot,
    /// Signatures, each with the digest up to it.
    calls: [Slot; HISTORY as usize],
    match_ids: [MatchId; MATCH_IDS as usize],
    /// A rank whose next message is held back, since the unexpected queue is full, plus one.
    held_back: AtomicU64,
}

fn now_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

impl FlightRecorder {
    /// Enters the next collective, and gives the digest of all so far. One thread at a time calls this.
    #[inline(always)]
    pub fn begin(&self, signature: Signature, hash: u64) -> u64 {
        let (number, digest) = (self.started.load(Relaxed) + 1, mix(self.digest.load(Relaxed), hash));
        // A reader that sees this slot overwritten must see the count that tells it so.
        fence(Release);
        self.calls[(number % HISTORY) as usize].store(signature, digest);
        self.digest.store(digest, Relaxed);
        self.started.store(number, Release);
        digest
    }

    /// Adds the next collective's match id, if it has one, to the digest. It comes just before `begin`.
    #[inline]
    pub fn note_match_id(&self, id: &str) {
        if !id.is_empty() {
            let digest = id.bytes().map(u64::from).fold(self.digest.load(Relaxed), mix);
            self.digest.store(digest, Relaxed);
            let number = self.started.load(Relaxed) + 1;
            self.match_ids[(number % MATCH_IDS) as usize].store(number, id.as_bytes());
        }
    }

    #[inline]
    pub fn complete(&self) {
        self.completed.store(self.started.load(Relaxed), Release);
    }

    /// The number of the last collective that was begun. The first is 1.
    #[inline]
    pub fn started(&self) -> u64 {
        self.started.load(Acquire)
    }

    /// The last collective that was begun, for the thread that began it.
    pub fn current(&self) -> Signature {
        self.calls[(self.started() % HISTORY) as usize].load().0
    }

    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    pub fn note_transfer(&self, signature: Signature, tag: u64) {
        self.transfer.store(signature, tag);
    }

    pub fn note_wait(&self, lane: Lane, peer: Option<usize>) {
        let [waited_for, since] = &self.waits[lane as usize];
        since.store(now_ms(), Relaxed);
        waited_for.store(peer.map_or(0, |peer| peer as u64 + 1), Relaxed);
    }

    pub fn note_held_back(&self, source: Option<usize>) {
        self.held_back.store(source.map_or(0, |source| source as u64 + 1), Relaxed);
    }

    pub fn snapshot(&self) -> Snapshot {
        let (completed, started) = (self.completed(), self.started());
        let first = started.saturating_sub(HISTORY - 1) + 1;
        let entry = |number| {
            let (signature, digest) = self.calls[(number % HISTORY) as usize].load();
            Entry { number, signature, digest }
        };
        let mut calls: Vec<_> = (first..=started).map(entry).collect();
        let match_ids = self.match_ids.iter().filter_map(MatchId::load).collect();
        fence(Acquire);
        let newest = self.started();
        calls.retain(|entry| entry.number + HISTORY > newest + 1);
        let waiting_for = self.waits.each_ref().map(|[waited_for, since]| {
            let fresh = now_ms().saturating_sub(since.load(Relaxed)) < MARK_LIFETIME.as_millis() as u64;
            waited_for.load(Relaxed).checked_sub(1).filter(|_| fresh).map(|peer| peer as usize)
        });
        let transfer =
            Some(self.transfer.load()).filter(|(signature, _)| signature.collective().is_point_to_point());
        let held_back = self.held_back.load(Relaxed).checked_sub(1).map(|source| source as usize);
        Snapshot { started, completed, waiting_for, transfer, calls, match_ids, held_back }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub number: u64,
    pub signature: Signature,
    pub digest: u64,
}

/// A copy of a flight recorder, as it travels between hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub started: u64,
    pub completed: u64,
    /// For each [`Lane`].
    pub waiting_for: [Option<usize>; 2],
    pub transfer: Option<(Signature, u64)>,
    /// The last collectives, oldest first.
    pub calls: Vec<Entry>,
    /// Of those that have one and are recent, by number.
    pub match_ids: BTreeMap<u64, String>,
    /// A rank whose next message is held back, since the unexpected queue is full.
    pub held_back: Option<usize>,
}

impl Snapshot {
    pub fn call(&self, number: u64) -> Option<&Entry> {
        self.calls.get(usize::try_from(number.checked_sub(self.calls.first()?.number)?).ok()?)
    }

    /// The match id of a call, in words.
    pub fn match_id(&self, number: u64) -> String {
        match self.match_ids.get(&number) {
            Some(id) => format!("{id:?}"),
            None if number + MATCH_IDS > self.started + 1 => "not set".to_owned(),
            None => "no longer on record".to_owned(),
        }
    }

    /// What the rank is doing, as the end of a sentence about it.
    pub fn whereabouts(&self) -> String {
        let last = self.calls.last().map(|call| format!("#{}, {}", call.number, call.signature));
        let transfer = self.transfer.map(|(signature, tag)| signature.with_tag(tag));
        match (self.waiting_for, last, transfer) {
            ([Some(peer), _], Some(last), _) => format!("waits for rank {peer} in call {last}"),
            ([_, Some(peer)], _, Some(transfer)) => format!("waits for rank {peer} in a {transfer}"),
            (_, Some(last), _) if self.completed < self.started => format!("is inside its last call, {last}"),
            (_, Some(last), None) => format!("has finished its last call, {last}"),
            (_, Some(last), Some(transfer)) => {
                format!("has finished its last call, {last}, and last started a {transfer}")
            }
            (_, None, Some(transfer)) => {
                format!("has made no collective call; its last call was a {transfer}")
            }
            (_, None, None) => "has made no call".to_owned(),
        }
    }
}
