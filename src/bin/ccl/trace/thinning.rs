//! Chooses the events that a timeline shows, so that a browser can open it: those that never ended well, the
//! longest, and an even sample of the rest. The ranks' parts in one call are kept or dropped together.

use super::job::{Job, Names, Part, Range, State, Track};
use super::words;
use ccl_core::signature::mix;

/// Durations are told apart by their power of two, and this many steps within it.
const STEPS: usize = 8;

/// A call with each rank's part in it, or a piece of device work.
pub struct Call<'a> {
    pub track: Track,
    pub parts: Vec<Part<'a>>,
}

pub struct Selection<'a> {
    pub calls: Vec<Call<'a>>,
    /// With the index of the rank.
    pub ranges: Vec<(usize, &'a Range)>,
    pub shown: usize,
    pub all: usize,
}

enum Item<'a, 'b> {
    Call(Track, &'b [Part<'a>]),
    Range(usize, &'a Range),
}

impl Item<'_, '_> {
    fn events(&self) -> usize {
        if let Self::Call(_, parts) = self { parts.len() } else { 1 }
    }

    /// Rises with the duration.
    fn grade(&self) -> usize {
        let length = |state, duration: i64| if state == State::Done { duration } else { i64::MAX };
        let duration = match self {
            Self::Call(_, parts) => {
                parts.iter().map(|it| length(it.event.state, it.event.duration())).max().unwrap_or(0)
            }
            Self::Range(_, range) => length(range.state, range.end - range.start),
        };
        let power = duration.max(STEPS as i64).ilog2();
        power as usize * STEPS + (duration.max(0) >> (power - STEPS.ilog2())) as usize % STEPS
    }
}

fn each_item<'a>(job: &'a Job, names: &Names, mut visit: impl FnMut(Item<'a, '_>)) {
    for comm in &job.communicators {
        job.each_collective(comm, |parts| visit(Item::Call(Track::Collectives, parts)));
        job.each_transfer(comm, names, |parts| visit(Item::Call(Track::Transfers, parts)));
        for &place in comm.members.values() {
            let work = job.member(place).device_work.iter().enumerate();
            work.for_each(|(at, event)| visit(Item::Call(Track::Device, &[Part { place, at, event }])));
        }
    }
    for (index, rank) in job.ranks.iter().enumerate() {
        rank.ranges.iter().for_each(|range| visit(Item::Range(index, range)));
    }
}

impl<'a> Selection<'a> {
    /// It has about `budget` events at most.
    pub fn new(job: &'a Job, names: &Names, budget: usize) -> Self {
        let mut grades = [0; 64 * STEPS];
        each_item(job, names, |item| grades[item.grade()] += item.events());
        let (all, mut longest) = (grades.iter().sum::<usize>(), 0);
        let fits = |&grade: &usize| {
            let fits = longest + grades[grade] <= budget / 2;
            longest += if fits { grades[grade] } else { 0 };
            fits
        };
        let least_grade = (0..grades.len()).rev().take_while(fits).last().unwrap_or(grades.len());
        let share = (budget - longest) as f64 / (all - longest).max(1) as f64;

        let (mut selection, mut seen) = (Self { calls: Vec::new(), ranges: Vec::new(), shown: 0, all }, 0);
        each_item(job, names, |item| {
            // Every n-th call would fall in step with the job's own loop.
            seen += 1;
            if item.grade() >= least_grade || mix(mix(0, seen), 0) as f64 <= share * u64::MAX as f64 {
                selection.shown += item.events();
                match item {
                    Item::Call(track, parts) => selection.calls.push(Call { track, parts: parts.to_vec() }),
                    Item::Range(rank, range) => selection.ranges.push((rank, range)),
                }
            }
        });
        selection
    }
}

/// What to tell the reader, if events were left out.
pub fn note(selections: &[Selection]) -> Option<String> {
    let (shown, all) = selections.iter().fold((0, 0), |(shown, all), it| (shown + it.shown, all + it.all));
    (shown < all).then(|| {
        let [shown, all] = [shown, all].map(|count| words::count(count as u64));
        format!("thinned to {shown} of {all} events: the longest, and an even sample of the rest")
    })
}
