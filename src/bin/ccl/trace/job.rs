//! A job's trace in memory. Times are nanoseconds: of each rank's own clock when read, and then from the
//! job's start.

use std::collections::{BTreeMap, HashMap};
use std::{hash::Hash, ops::Index};

/// Some 18 years. Sums and differences of a few such times cannot overflow.
pub const MAX_TIME: i64 = 1 << 59;

/// Gives each distinct value a number.
pub struct Table<T> {
    values: Vec<T>,
    numbers: HashMap<T, u16>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { values: Vec::new(), numbers: HashMap::new() }
    }
}

impl<T: Clone + Eq + Hash> Table<T> {
    /// `None` once it has 65,536 others.
    pub fn number(&mut self, value: T) -> Option<u16> {
        if let Some(&number) = self.numbers.get(&value) {
            return Some(number);
        }
        let number = self.values.len().try_into().ok()?;
        self.values.push(value.clone());
        self.numbers.insert(value, number);
        Some(number)
    }
}

impl<T> Index<u16> for Table<T> {
    type Output = T;

    fn index(&self, number: u16) -> &T {
        &self.values[usize::from(number)]
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Kind {
    pub name: String,
    pub dtype: String,
    pub op: String,
    pub algorithm: String,
    pub transport: String,
    /// Empty for a call on host memory.
    pub device: String,
    pub synchronises: bool,
}

/// What many events share.
pub type Names = Table<Kind>;

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Done,
    Failed,
    /// The trace ends inside it.
    Unfinished,
}

/// One rank's part in one call. There are millions, so it is small.
#[derive(Clone, Copy)]
pub struct Event {
    pub start: i64,
    pub end: i64,
    pub waited: i64,
    /// Of the larger buffer.
    pub bytes: u64,
    pub number: u32,
    /// The root, or the other end of a send or receive, or [`NOBODY`].
    pub peer: u32,
    /// The time that the rank spent outside all calls since the event before this one in its list.
    pub away: f32,
    pub kind: u16,
    pub state: State,
}

pub const NOBODY: u32 = u32::MAX;

impl Event {
    pub fn duration(&self) -> i64 {
        (self.end - self.start).max(0)
    }
}

/// A range that the user named. The name is a stretch of the rank's `labels`.
pub struct Range {
    pub start: i64,
    pub end: i64,
    pub thread: u32,
    pub label: std::ops::Range<usize>,
    pub state: State,
}

pub struct Failure {
    pub time: i64,
    pub blamed: Option<u32>,
    pub message: String,
}

/// One rank's part in one communicator.
#[derive(Default)]
pub struct Member {
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    /// In the order of their numbers, as are the next three.
    pub collectives: Vec<Event>,
    pub transfers: Vec<Event>,
    pub tags: Vec<u64>,
    pub meetings: Vec<[i64; 2]>,
    pub device_work: Vec<Event>,
    /// Bytes sent, by peer.
    pub traffic: BTreeMap<u32, u64>,
    pub failure: Option<Failure>,
    pub has_left: bool,
}

/// One file.
#[derive(Default)]
pub struct Rank {
    /// Its rank in the job's largest communicator.
    pub number: u32,
    pub file: String,
    pub host: String,
    pub pid: u32,
    pub clock: String,
    /// At `start`.
    pub unix_time: i64,
    pub start: i64,
    pub end: i64,
    /// The rank went on after the last record that could be read.
    pub is_cut: bool,
    pub members: Vec<Member>,
    pub ranges: Vec<Range>,
    pub labels: String,
}

impl Rank {
    pub fn label(&self, range: &Range) -> &str {
        &self.labels[range.label.clone()]
    }

    pub fn calls(&self) -> impl Iterator<Item = &Event> {
        self.members.iter().flat_map(|member| member.collectives.iter().chain(&member.transfers))
    }

    /// Adds `shift(start)` to all times of each thing, which keeps its duration.
    pub fn shift(&mut self, mut shift: impl FnMut(i64) -> i64) {
        let mut apply = |start: &mut i64, end: &mut i64| {
            let by = shift(*start);
            (*start, *end) = (*start + by, *end + by);
        };
        self.ranges.iter_mut().for_each(|range| apply(&mut range.start, &mut range.end));
        for Member { collectives, transfers, device_work, failure, .. } in &mut self.members {
            let events = [collectives, transfers, device_work].into_iter().flatten();
            events.for_each(|event| apply(&mut event.start, &mut event.end));
            failure.iter_mut().for_each(|failure| apply(&mut failure.time, &mut 0));
        }
        apply(&mut self.start, &mut 0);
        apply(&mut self.end, &mut 0);
    }
}

/// Where a member is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    /// The index into the job's ranks.
    pub rank: usize,
    /// The index into that rank's members.
    pub member: usize,
}

/// Which of a member's lists an event is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Track {
    Collectives,
    Transfers,
    Device,
}

/// An event, and where it is kept.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub place: Place,
    /// The index into its track.
    pub at: usize,
    pub event: &'a Event,
}

pub struct Communicator {
    pub id: u64,
    pub size: u32,
    /// By rank in the communicator, for those whose files are there.
    pub members: BTreeMap<u32, Place>,
}

pub struct Job {
    /// In the order of their numbers.
    pub ranks: Vec<Rank>,
    /// The largest comes first.
    pub communicators: Vec<Communicator>,
    pub duration: i64,
}

impl Job {
    pub fn member(&self, Place { rank, member }: Place) -> &Member {
        &self.ranks[rank].members[member]
    }

    pub fn unix_time(&self) -> i64 {
        self.ranks[0].unix_time
    }

    /// Also lets what never ended last until the job's end.
    pub fn start_at_zero(&mut self) {
        let starts = self
            .ranks
            .iter()
            .flat_map(|rank| rank.ranges.iter().map(|range| range.start).chain([rank.start]));
        let start = starts.min().unwrap_or(0);
        self.ranks.iter_mut().for_each(|rank| rank.shift(|_| -start));
        self.duration = self.ranks.iter().map(|rank| rank.end).max().unwrap_or(0).max(1);
        for Rank { members, ranges, end, .. } in &mut self.ranks {
            let events = members.iter_mut().flat_map(|it| it.collectives.iter_mut().chain(&mut it.transfers));
            events
                .filter(|event| event.state == State::Unfinished)
                .for_each(|event| event.end = self.duration);
            ranges
                .iter_mut()
                .filter(|range| range.state == State::Unfinished)
                .for_each(|range| range.end = *end);
        }
    }

    /// Visits each collective of a communicator, with each rank's part in it.
    pub fn each_collective<'a>(&'a self, comm: &Communicator, mut visit: impl FnMut(&[Part<'a>])) {
        let lists = comm
            .members
            .values()
            .map(|&place| (place, self.member(place).collectives.iter().enumerate().peekable()));
        let (mut lists, mut parts): (Vec<_>, _) = (lists.collect(), Vec::new());
        while let Some(number) = lists.iter_mut().filter_map(|(_, list)| Some(list.peek()?.1.number)).min() {
            parts.clear();
            for (place, list) in &mut lists {
                parts.extend(list.next_if(|(_, event)| event.number == number).map(|(at, event)| Part {
                    place: *place,
                    at,
                    event,
                }));
            }
            visit(&parts);
        }
    }

    /// Visits each send of a communicator together with its receive, and alone whatever has no other end.
    pub fn each_transfer<'a>(
        &'a self,
        comm: &Communicator,
        names: &Names,
        mut visit: impl FnMut(&[Part<'a>]),
    ) {
        // Messages between two ranks with one tag are received in the order in which they were sent.
        let key = |member: &Member, at: u32| (member.transfers[at as usize].peer, member.tags[at as usize]);
        let sorted = |place: Place, sends: bool| {
            let member = self.member(place);
            let is_wanted = |&at: &u32| (names[member.transfers[at as usize].kind].name == "send") == sends;
            let mut list: Vec<_> = (0..member.transfers.len() as u32).filter(is_wanted).collect();
            list.sort_by_key(|&at| key(member, at));
            list
        };
        let part = |place: Place, at: u32| Part {
            place,
            at: at as usize,
            event: &self.member(place).transfers[at as usize],
        };
        let mut receives: BTreeMap<_, _> =
            comm.members.iter().map(|(&rank, &place)| (rank, (place, sorted(place, false), 0))).collect();
        for (&source, &place) in &comm.members {
            for send in sorted(place, true) {
                let (peer, tag) = key(self.member(place), send);
                let receive = receives.get_mut(&peer).and_then(|(there, list, next)| {
                    let upcoming = |next: usize| list.get(next).map(|&at| key(self.member(*there), at));
                    while upcoming(*next).is_some_and(|key| key < (source, tag)) {
                        visit(&[part(*there, list[*next])]);
                        *next += 1;
                    }
                    upcoming(*next).filter(|&key| key == (source, tag))?;
                    *next += 1;
                    Some(part(*there, list[*next - 1]))
                });
                match receive {
                    Some(receive) => visit(&[part(place, send), receive]),
                    None => visit(&[part(place, send)]),
                }
            }
        }
        for (place, list, next) in receives.values() {
            list[*next..].iter().for_each(|&at| visit(&[part(*place, at)]));
        }
    }
}
