//! One event's medians at one placement of the cores, and what they say of the goals.

use crate::{
    contestants::{Contestant, Library},
    events::{Collective, Event, Goal, name, show_size},
    samples::{Placement, Samples},
};
use std::fmt;

pub struct Table<'a> {
    pub event: &'a Event,
    crossing_ns: f64,
    /// For each library, nanoseconds a step at each of the event's sizes.
    pub columns: Vec<(Library, Vec<Option<f64>>)>,
}

impl<'a> Table<'a> {
    pub fn new(
        event: &'a Event,
        contestants: &[Contestant],
        samples: &Samples,
        placement: Placement,
    ) -> Self {
        let crossing_ns = samples.crossing_ns(placement).unwrap_or(f64::NAN);
        let column = |library: Library| {
            // A root that runs ahead hides the crossing.
            let waits = library == Library::Limit && event.collective != Collective::Broadcast;
            let time = |&bytes: &usize| {
                let variants = (0..contestants.len()).filter(|&index| contestants[index].library == library);
                let best = least(variants.map(|index| samples.median(index, bytes, placement)))?;
                Some(best + if waits { crossing_ns } else { 0.0 })
            };
            (library, event.sizes.iter().map(time).collect())
        };
        let mut libraries: Vec<_> = contestants.iter().map(|contestant| contestant.library).collect();
        libraries.dedup();
        Self { event, crossing_ns, columns: libraries.into_iter().map(column).collect() }
    }

    pub fn is_complete(&self) -> bool {
        self.columns.iter().all(|(_, times)| times.iter().all(Option::is_some))
    }

    pub fn best_peer(&self, row: usize) -> Option<f64> {
        least(
            self.columns
                .iter()
                .filter(|(library, _)| library.component().is_some())
                .map(|(_, times)| times[row]),
        )
    }

    /// The best peer's time over ours.
    fn ratio(&self, row: usize) -> Option<f64> {
        Some(self.best_peer(row)? / self.columns.iter().find(|(library, _)| library.is_ours())?.1[row]?)
    }

    fn judge(&self, goal: &Goal, f: &mut fmt::Formatter) -> fmt::Result {
        let wanted = Event::new(self.event.network, self.event.collective, self.event.ranks).sizes;
        let wanted = wanted.iter().filter(|bytes| goal.sizes.contains(bytes));
        let ratio_at = |&bytes: &usize| {
            Some((bytes, self.ratio(self.event.sizes.iter().position(|&size| size == bytes)?)?))
        };
        let ratios: Vec<_> = wanted.clone().filter_map(ratio_at).collect();
        let Some(&(worst_size, worst)) = ratios.iter().min_by(|left, right| left.1.total_cmp(&right.1))
        else {
            return Ok(());
        };
        let mean = (ratios.iter().map(|(_, ratio)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let verdict = |value: f64, bound: Option<f64>| match bound {
            Some(bound) => format!(" (goal {bound:.2}: {})", if value >= bound { "met" } else { "MISSED" }),
            None => String::new(),
        };
        write!(f, "\n{} to {}", show_size(ratios[0].0), show_size(ratios[ratios.len() - 1].0))?;
        if ratios.len() < wanted.clone().count() {
            write!(f, ", only {} of the goal's {} sizes", ratios.len(), wanted.count())?;
        }
        write!(f, ": geometric mean {mean:.2}{}", verdict(mean, goal.geometric_mean))?;
        writeln!(f, "; lowest {worst:.2} at {}{}", show_size(worst_size), verdict(worst, goal.at_each_size))
    }
}

/// The least of some times. One that is missing might have been it, so then there is none.
fn least(times: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    times.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::min)
}

/// Markdown, to go into the docs as it is.
impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |cells: Vec<String>| {
            cells.iter().try_for_each(|cell| write!(f, "| {cell:>9} "))?;
            writeln!(f, "|")
        };
        let row = |first: String, cells: Vec<String>, last: String| [vec![first], cells, vec![last]].concat();
        line(row(
            "µs a step".into(),
            self.columns.iter().map(|column| name(column.0)).collect(),
            "ratio".into(),
        ))?;
        line(vec!["--------:".into(); self.columns.len() + 2])?;
        for (index, &bytes) in self.event.sizes.iter().enumerate() {
            let times = self.columns.iter().map(|(_, times)| times[index].map_or("-".into(), microseconds));
            let ratio = self.ratio(index).map_or("-".into(), |ratio| format!("{ratio:.2}"));
            line(row(show_size(bytes), times.collect(), ratio))?;
        }
        writeln!(f, "\n{}; a cache line crosses in {:.0} ns", self.event, self.crossing_ns)?;
        self.event.goals.iter().try_for_each(|goal| self.judge(goal, f))
    }
}

/// Three significant digits, or all before the point.
fn microseconds(nanoseconds: f64) -> String {
    let value = nanoseconds / 1e3;
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}
