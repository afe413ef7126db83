//! Lines up the ranks' parts in each call, and adds up who waited, for whom, and how fast the data moved.

use super::job::{Event, Job, Names, Part, Place, Rank, State, Track};
use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::collections::{BTreeMap, HashMap};

/// A rank that is late by fewer nanoseconds is only the last of equals.
const MIN_LATENESS: i64 = 20_000;

/// A size has from 0 to 64 bits.
const SIZE_CLASSES: usize = 65;

/// Sends and receives are counted in pairs, under this name.
pub const TRANSFERS: &str = "send/recv";

#[derive(Clone, Copy, Default)]
pub struct Lateness {
    /// Calls with other ranks, and those to which this one came last.
    pub calls: u64,
    pub last: u64,
    /// How long its lateness kept each of the others waiting, on average; and the sum of its squares, call by call.
    pub cost: f64,
    pub squares: f64,
}

impl std::iter::Sum for Lateness {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            calls: sum.calls + one.calls,
            last: sum.last + one.last,
            cost: sum.cost + one.cost,
            squares: sum.squares + one.squares,
        })
    }
}

#[derive(Clone, Default)]
pub struct RankTotals {
    pub calls: u64,
    pub waiting: f64,
    pub moving: f64,
    pub outside: f64,
    /// By index into [`Analysis::collectives`].
    pub lateness: BTreeMap<usize, Lateness>,
}

impl RankTotals {
    pub fn all_lateness(&self) -> Lateness {
        self.lateness.values().copied().sum()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Volume {
    pub calls: u64,
    pub bytes: f64,
    /// From the last rank's arrival to the last rank's end.
    pub time: f64,
}

impl Volume {
    /// In bytes a second.
    pub fn bandwidth(&self) -> f64 {
        self.bytes / self.time.max(1.0) * 1e9
    }
}

pub struct CollectiveTotals {
    pub name: String,
    /// By the number of bits in the size.
    pub sizes: [Volume; SIZE_CLASSES],
}

impl CollectiveTotals {
    pub fn all(&self) -> Volume {
        self.sizes.iter().fold(Volume::default(), |sum, one| Volume {
            calls: sum.calls + one.calls,
            bytes: sum.bytes + one.bytes,
            time: sum.time + one.time,
        })
    }
}

#[derive(Default)]
pub struct Analysis {
    /// As the job's ranks.
    pub ranks: Vec<RankTotals>,
    pub collectives: Vec<CollectiveTotals>,
    /// Bytes by sender and receiver, as indices of the job's ranks.
    pub traffic: BTreeMap<(usize, usize), f64>,
    /// Of all calls.
    pub first_start: i64,
    pub last_end: i64,
    /// The index into `collectives` for each kind that has been seen.
    by_kind: Vec<Option<usize>>,
    least_lateness: i64,
}

/// Sets each event's `away`, and gives all the time outside calls. Calls count in the order of their ends, and
/// each from the end before it at the earliest, so that a receive which is posted early hides no computing.
fn measure_absence(rank: &mut Rank) -> f64 {
    let members = rank.members.iter_mut();
    let mut lists: Vec<_> =
        members.flat_map(|it| [&mut it.collectives, &mut it.transfers]).map(|list| (list, 0)).collect();
    let order = |list: &[Event]| {
        let mut order: Vec<_> = (0..list.len() as u32).collect();
        order.sort_by_key(|&at| list[at as usize].end);
        order.into_iter().peekable()
    };
    let mut orders: Vec<_> = lists.iter().map(|(list, _)| order(list)).collect();
    let firsts = orders.iter_mut().enumerate();
    let mut next: BinaryHeap<_> = firsts
        .filter_map(|(list, order)| Some(Reverse((lists[list].0[*order.peek()? as usize].end, list))))
        .collect();
    let (mut now, mut outside) = (rank.start, 0);
    while let Some(mut earliest) = next.peek_mut() {
        let Reverse((_, list)) = *earliest;
        let ((events, outside_before), order) = (&mut lists[list], &mut orders[list]);
        if let Some(event) = order.next().map(|at| &mut events[at as usize]) {
            outside += (event.start - now).max(0);
            event.away = (outside - std::mem::replace(outside_before, outside)) as f32;
            now = now.max(event.end);
        }
        match order.peek() {
            Some(&at) => *earliest = Reverse((events[at as usize].end, list)),
            None => drop(PeekMut::pop(earliest)),
        }
    }
    (outside + (rank.end - now).max(0)) as f64
}

/// How long `event` lasted before a rank that came at `arrival` was there.
fn before(event: &Event, arrival: i64) -> i64 {
    (arrival.min(event.end) - event.start).max(0)
}

impl Analysis {
    /// This also sets `waited` where the recorder cannot know it: in sends, receives and device calls.
    pub fn new(job: &mut Job, names: &Names, clock_error: i64) -> Self {
        let totals = |rank| RankTotals { outside: measure_absence(rank), ..RankTotals::default() };
        let ranks = job.ranks.iter_mut().map(totals).collect();
        let mut analysis =
            Self { ranks, least_lateness: MIN_LATENESS.max(2 * clock_error), ..Self::default() };
        for comm in 0..job.communicators.len() {
            for track in [Track::Collectives, Track::Transfers] {
                analysis.add_calls(job, comm, names, track);
            }
            let members = &job.communicators[comm].members;
            for &place in members.values() {
                for (peer, &bytes) in &job.member(place).traffic {
                    let Some(receiver) = members.get(peer) else { continue };
                    *analysis.traffic.entry((place.rank, receiver.rank)).or_default() += bytes as f64;
                }
            }
        }
        analysis.first_start = job.duration;
        for (rank, totals) in job.ranks.iter().zip(&mut analysis.ranks) {
            for event in rank.calls() {
                analysis.first_start = analysis.first_start.min(event.start);
                analysis.last_end = analysis.last_end.max(event.end);
                totals.calls += 1;
                totals.waiting += event.waited as f64;
                totals.moving += (event.duration() - event.waited) as f64;
            }
        }
        analysis
    }

    fn add_calls(&mut self, job: &mut Job, comm: usize, names: &Names, track: Track) {
        let are_transfers = track == Track::Transfers;
        let mut waits = HashMap::<Place, Vec<(u32, f32)>>::new();
        let visit = |parts: &[Part]| {
            let Some(&Part { place: late, event: last, .. }) = parts.iter().max_by_key(|it| it.event.start)
            else {
                return;
            };
            for &Part { place, at, event } in parts {
                let waited = match event.state {
                    State::Unfinished => event.duration(),
                    State::Failed if are_transfers => event.duration(),
                    _ if are_transfers || !names[event.kind].device.is_empty() => before(event, last.start),
                    _ => continue,
                };
                waits.entry(place).or_default().push((at as u32, waited as f32));
            }
            if parts.iter().all(|part| part.event.state == State::Done) {
                let collective = self
                    .collective(last.kind, if are_transfers { TRANSFERS } else { &names[last.kind].name });
                self.add_call(collective, parts, late, last);
            }
        };
        match are_transfers {
            true => job.each_transfer(&job.communicators[comm], names, visit),
            false => job.each_collective(&job.communicators[comm], visit),
        }
        for (Place { rank, member }, waits) in waits {
            let member = &mut job.ranks[rank].members[member];
            let events = if are_transfers { &mut member.transfers } else { &mut member.collectives };
            for (at, waited) in waits {
                let event = &mut events[at as usize];
                event.waited = (waited as i64).min(event.duration());
            }
        }
    }

    fn collective(&mut self, kind: u16, name: &str) -> usize {
        let kind = usize::from(kind);
        self.by_kind.resize(self.by_kind.len().max(kind + 1), None);
        *self.by_kind[kind].get_or_insert_with(|| {
            self.collectives.iter().position(|known| known.name == name).unwrap_or_else(|| {
                self.collectives.push(CollectiveTotals {
                    name: name.to_owned(),
                    sizes: [Volume::default(); SIZE_CLASSES],
                });
                self.collectives.len() - 1
            })
        })
    }

    fn add_call(&mut self, collective: usize, parts: &[Part], late: Place, last: &Event) {
        let (bytes, end) = parts
            .iter()
            .fold((0, last.end), |(bytes, end), it| (it.event.bytes.max(bytes), it.event.end.max(end)));
        let volume = &mut self.collectives[collective].sizes[(u64::BITS - bytes.leading_zeros()) as usize];
        volume.calls += 1;
        volume.bytes += bytes as f64;
        volume.time += (end - last.start) as f64;

        // A rank that is late since it was held up in another call, or by the call before, is not the cause.
        let others = parts.iter().filter(|part| part.place != late);
        let costs =
            others.map(|Part { event, .. }| before(event, last.start).min((last.away - event.away) as i64));
        let (others, cost) = costs.fold((0, 0.0), |(others, sum), cost| {
            (others + 1, sum + if cost < self.least_lateness { 0.0 } else { cost as f64 })
        });
        for Part { place, .. } in parts.iter().filter(|_| others > 0) {
            let lateness = self.ranks[place.rank].lateness.entry(collective).or_default();
            lateness.calls += 1;
            if *place == late {
                let cost = cost / f64::from(others);
                lateness.last += 1;
                lateness.cost += cost;
                lateness.squares += cost * cost;
            }
        }
    }
}
