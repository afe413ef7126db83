//! Aligns the hosts' clocks with that of the first rank.
//!
//! No rank leaves a barrier or an allreduce before all have entered it, so each such call bounds the offset
//! between two clocks from both sides. The barriers at start-up give tight bounds, and later calls follow the drift.

use super::job::{Job, MAX_TIME, Names, Part, Place, State};
use super::words;
use std::collections::{BTreeMap, HashMap};

/// Two hosts' clocks are assumed to drift apart by at most one part in so many: 50 µs in a second.
const DRIFT: i64 = 20_000;

/// Bounds that lie within this time are merged.
const BUCKET: i64 = 10_000_000;

/// The least and the most that has to be added to a host's time.
type Bounds = [i64; 2];

pub struct Alignment {
    pub statement: String,
    /// The error of the worst clock, when it was known best.
    pub least_error: i64,
}

/// The offset at a time of the host's own clock.
struct Knot {
    time: i64,
    offset: i64,
    error: i64,
}

/// For each clock but the first, its bounds by bucket.
fn measure(job: &Job, names: &Names, clock_of: &[usize], clocks: usize) -> Vec<BTreeMap<i64, Bounds>> {
    let mut all = vec![BTreeMap::<i64, Bounds>::new(); clocks];
    let mut note = |parts: &[(usize, [i64; 2])]| {
        let reference = parts.iter().filter(|(clock, _)| *clock == 0).map(|(_, span)| *span);
        let Some([entered, left]) = reference.reduce(narrower) else { return };
        for &(clock, [start, end]) in parts.iter().filter(|(clock, _)| *clock != 0) {
            let bounds = [entered - end, left - start];
            all[clock]
                .entry(end / BUCKET)
                .and_modify(|known| *known = narrower(*known, bounds))
                .or_insert(bounds);
        }
    };
    let mut spans = Vec::new();
    for comm in &job.communicators {
        for round in 0.. {
            let span = |&place: &Place| Some((clock_of[place.rank], *job.member(place).meetings.get(round)?));
            match comm.members.values().filter_map(span).collect::<Vec<_>>() {
                parts if parts.is_empty() => break,
                parts => note(&parts),
            }
        }
        job.each_collective(comm, |parts| {
            let sound = parts
                .iter()
                .filter(|Part { event, .. }| event.state == State::Done && names[event.kind].synchronises);
            spans.clear();
            spans.extend(
                sound.map(|Part { place, event, .. }| (clock_of[place.rank], [event.start, event.end])),
            );
            note(&spans);
        });
    }
    all
}

fn narrower(one: Bounds, other: Bounds) -> Bounds {
    [one[0].max(other[0]), one[1].min(other[1])]
}

/// Where a rank is late, one of its bounds is far off, so the middle is taken only of bounds that are tight.
fn fit(measured: BTreeMap<i64, Bounds>) -> Vec<Knot> {
    let mut points: Vec<_> =
        measured.into_iter().map(|(bucket, bounds)| (bucket * BUCKET + BUCKET / 2, bounds)).collect();
    points.iter_mut().for_each(|(_, bounds)| bounds.sort());
    for _direction in 0..2 {
        for at in 1..points.len() {
            let ((then, [least, most]), (now, own)) = (points[at - 1], points[at]);
            let slack = (now - then).abs() / DRIFT;
            let bounds = narrower(own, [least - slack, most + slack]);
            points[at].1 = if bounds[0] <= bounds[1] { bounds } else { own };
        }
        points.reverse();
    }
    let (tightest, mut last) =
        (points.iter().map(|(_, [least, most])| most - least).min().unwrap_or(0), None::<i64>);
    let knot = |(time, [least, most]): (i64, Bounds)| {
        let kept = last.filter(|_| (most - least) / 2 > tightest);
        let offset = *last.insert(kept.map_or(least.midpoint(most), |offset| offset.clamp(least, most)));
        Knot { time, offset, error: (most - offset).max(offset - least) + BUCKET / DRIFT }
    };
    points.into_iter().map(knot).collect()
}

fn offset_at(knots: &[Knot], time: i64) -> i64 {
    let next = knots.partition_point(|knot| knot.time <= time);
    let (before, after) = (&knots[next.saturating_sub(1)], &knots[next.min(knots.len() - 1)]);
    let share = (time - before.time) as f64 / (after.time - before.time).max(1) as f64;
    before.offset + ((after.offset - before.offset) as f64 * share) as i64
}

pub fn align(job: &mut Job, names: &Names) -> Alignment {
    let mut numbers = HashMap::new();
    let number = |name| {
        let next = numbers.len();
        *numbers.entry(name).or_insert(next)
    };
    let clock_of: Vec<_> = job.ranks.iter().map(|rank| &rank.clock).map(number).collect();
    if numbers.len() == 1 {
        return Alignment {
            statement: "All ranks share one clock, so the error is under 1 µs.".into(),
            least_error: 0,
        };
    }
    let knots: Vec<_> = measure(job, names, &clock_of, numbers.len()).into_iter().map(fit).collect();
    let (first_date, first_start, mut by_date) = (job.ranks[0].unix_time, job.ranks[0].start, Vec::new());
    let (mut least_error, mut most_error) = (0, 0);
    for (rank, clock) in job.ranks.iter_mut().zip(clock_of).filter(|(_, clock)| *clock != 0) {
        let knots = &knots[clock];
        let Some(last) = knots.last() else {
            let offset = (rank.unix_time - first_date).clamp(-MAX_TIME, MAX_TIME) + first_start - rank.start;
            by_date.push(rank.number);
            rank.shift(|_| offset);
            continue;
        };
        let between = knots
            .windows(2)
            .map(|pair| pair[0].error.max(pair[1].error) + (pair[1].time - pair[0].time) / DRIFT / 2);
        most_error =
            between.chain([last.error + (rank.end - last.time).max(0) / DRIFT]).fold(most_error, i64::max);
        least_error = least_error.max(knots.iter().map(|knot| knot.error).min().unwrap_or(0));
        rank.shift(|time| offset_at(knots, time));
    }
    let mut sentences = Vec::new();
    if most_error > 0 {
        let [least, most] = [least_error, most_error].map(|error| words::time(error as f64));
        sentences.push(format!(
            "The {} clocks are aligned with an error of ±{least} at best and ±{most} at worst.",
            knots.len()
        ));
    }
    if !by_date.is_empty() {
        let ranks = words::ranks(by_date);
        sentences.push(format!("Only the date aligns the clock of {ranks}, with an unknown error."));
    }
    Alignment { statement: sentences.join(" "), least_error }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host is 5 ms late to every call after the first, while its clock drifts either way.
    #[test]
    fn a_late_host_is_not_taken_for_a_wrong_clock() {
        for drift in [-300, 0, 300] {
            let truth = |bucket: i64| 7_000_000_000 + drift * bucket;
            let bounds =
                |bucket| [truth(bucket) - if bucket == 0 { 9_000 } else { 5_000_000 }, truth(bucket) + 9_000];
            let knots = fit((0..1000).map(|bucket| (bucket, bounds(bucket))).collect());
            for (bucket, knot) in (0..).zip(&knots) {
                let wrong = (knot.offset - truth(bucket)).abs();
                assert!(wrong <= knot.error && knot.error < 1_000_000, "{wrong} {}", knot.error);
                assert!(drift > 0 || wrong < 20_000, "{wrong}");
            }
        }
    }
}
